"""Printing an evaluation for a person."""

import click

from cattctl.cli.console import print_fields, print_table
from cattctl.evaluation.clinical import baseline_table
from cattctl.evaluation.exhibits import with_interval
from cattctl.evaluation.figures import Comparison, Evaluation, Figures
from cattctl.evaluation.rates import RATES
from cattctl.evaluation.titles import is_rate

METRICS_OF_GROUPS = (
    "auc",
    "map",
    "accuracy",
    "balanced_accuracy",
    "ece",
    "accuracy_of_ok",
    "pearson",
    "mae",
    "c_index",
)
METRICS_OF_COPY = ("ece", "accuracy", "balanced_accuracy")


def print_evaluation(evaluation: Evaluation, by: str | None, *, early_stop: bool) -> None:
    """Print each model's figures, with their 95% intervals, and then the differences of two."""
    comparison = evaluation.comparison
    for each in evaluation.of_each_model:
        if comparison:
            click.secho(each.model, bold=True)
        _print_summary(each, early_stop=early_stop)
        _print_rates(each)
        _print_baselines(each)
        _print_groups(each, by or "")
        if comparison:
            click.echo()
    if comparison:
        _print_differences(evaluation, comparison)


def _print_summary(evaluation: Evaluation, *, early_stop: bool) -> None:
    of_scored = f"{evaluation.review} for review, {evaluation.rescored} scored again in float"
    left_out = f"{len(evaluation.left_out)}{' slides' if evaluation.unit == 'patient' else ''} left out"
    fields = [(f"{evaluation.unit}s", f"{evaluation.scored} scored ({of_scored}), {left_out}")]
    if early_stop:
        encoded = f"{evaluation.tiles_scored:,} of {evaluation.tiles:,} tiles were encoded"
        fields.append(("early stop", f"{evaluation.stopped_early} stopped early; {encoded}"))
    fields += [("warning", warning) for warning in evaluation.warnings]
    fields += [(name, _figure(evaluation, name)) for name in evaluation.metrics if not is_rate(name)]
    if evaluation.confusion:
        for label, row in zip(evaluation.classes, evaluation.confusion, strict=True):
            counts = [f"{count} called {name}" for name, count in zip(evaluation.classes, row, strict=True)]
            fields.append((f"label {label}", ", ".join(counts)))
    if evaluation.reasons:
        fields.append(("reasons", _reasons_text(evaluation)))
    if evaluation.recalibrated:
        fields.append(("recalibrated", _copy_text(evaluation)))
    print_fields(fields)


def _print_rates(evaluation: Evaluation) -> None:
    if not evaluation.classes:
        return
    rows = [[name, *(_figure(evaluation, f"{rate}_{name}") for rate in RATES)] for name in evaluation.classes]
    click.echo()
    print_table([["label", *RATES], *rows])


def _print_baselines(evaluation: Evaluation) -> None:
    if not evaluation.clinical:
        return
    table = baseline_table(evaluation.clinical)
    click.echo()
    print_table([[str(cell) for cell in row] for row in (table.header, *table.rows)])


def _print_differences(evaluation: Evaluation, comparison: Comparison) -> None:
    rows = [["figure", f"{comparison.other.model} minus {evaluation.model} (95% interval)"]]
    for name, difference in comparison.differences.items():
        rows.append([name, with_interval(difference, comparison.intervals.get(name), "+")])
    print_table(rows)


def _figure(figures: Figures, name: str) -> str:
    return with_interval(figures.metrics.get(name), figures.intervals.get(name))


def _copy_text(evaluation: Evaluation) -> str:
    copy = evaluation.recalibrated
    assert copy
    if not copy.metrics:
        return str(copy.path)
    if evaluation.training_doubt:  # the model may have seen these slides, even though the calibration has not
        method = "with each slide left out of the calibration"
    else:
        method = "cross-validated on these slides"
    figures = ", ".join(f"{name} {copy.metrics[name]:.3f}" for name in METRICS_OF_COPY)
    return f"{copy.path}; {method}: {figures}"


def _print_groups(evaluation: Evaluation, column: str) -> None:
    if not evaluation.groups:
        return
    rows = [[column, "scored", "left_out", "review", *METRICS_OF_GROUPS, "reasons"]]
    for name, group in evaluation.groups.items():
        counts = [str(group.scored), str(len(group.left_out)), str(group.review)]
        figures = [
            with_interval(group.metrics[each], None) if each in group.metrics else "" for each in METRICS_OF_GROUPS
        ]
        rows.append([name, *counts, *figures, _reasons_text(group)])
    click.echo()
    print_table(rows)


def _reasons_text(figures: Figures) -> str:
    return ", ".join(f"{count} {code}" for code, count in figures.reasons.items())

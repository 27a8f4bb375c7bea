"""The folder that `evaluate` writes: a report, the figures as JSON, the predictions as CSV, and each plot as SVG."""

import json
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from cattctl.cohort.units import WHOSE, whose
from cattctl.csv_files import csv_text
from cattctl.engine.outputs.contents import UNREADABLE
from cattctl.errors import CattctlError, listed
from cattctl.evaluation.clinical import baseline_table
from cattctl.evaluation.exhibits import COLOURS, FIGURES, Exhibit, Plot, Table, figure_files, with_interval
from cattctl.evaluation.figures import Evaluation, Figures
from cattctl.evaluation.pages import render
from cattctl.evaluation.predictions import Predictions, predictions_of
from cattctl.evaluation.titles import MAIN_METRICS, is_rate, title_of
from cattctl.files import write_text
from cattctl.version import VERSION

METRICS = "metrics.json"  # It is written first, and lists the other files.
PREDICTIONS = "predictions.csv"
REPORT = "report.html"
FEWEST_AT_A_SITE = 10  # cases, for a row of its own


def require_free(folder: Path, names: Iterable[str] = ()) -> None:
    """Refuse a folder in which anything but an earlier evaluation might be replaced. `names` are files to write."""
    if folder.exists() and not folder.is_dir():
        raise CattctlError(f"{folder} is a file, and a folder is needed.")
    ours = _files_of_earlier(folder)
    at_risk = {folder / name for name in (METRICS, PREDICTIONS, REPORT, *names)}
    if not ours:  # the plots' names are not known until the cases have been scored
        at_risk.update(folder.glob(f"{FIGURES}/*.svg"))
    if others := sorted(path.relative_to(folder).as_posix() for path in at_risk if path.exists() and path not in ours):
        raise CattctlError(
            f"{folder} holds files that are not of an evaluation, and might be replaced: {listed(others)}. "
            "Give another folder as output (--output)."
        )


def require_writable(folder: Path) -> None:
    """Refuse a folder that cannot be made or written to, which would otherwise show only after all the scoring."""
    nearest = next(place for place in (folder, *folder.absolute().parents) if place.exists())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise CattctlError(f"The report cannot be written to {folder}: {error.strerror}.") from error


def write_report(folder: Path, evaluation: Evaluation, models: Sequence[Predictions], by: str | None) -> None:
    """Write the folder, in place of any earlier evaluation. `models` has the predictions of each bundle."""
    evaluations = evaluation.of_each_model
    exhibits = [_figures_table(evaluation), *_task_exhibits(evaluations, models)]
    if evaluation.groups:
        exhibits.append(_groups_table(f"By {by}", evaluations, [each.groups for each in evaluations]))
    if (by or "").casefold() != "site" and (table := _sites_table(evaluations, models)):
        exhibits.append(table)
    texts = figure_files(exhibits)
    texts[PREDICTIONS] = _predictions_csv(evaluations, models)
    manifests = [model.manifest for model in models]
    texts[REPORT] = render(
        "report.html",
        evaluation=evaluation,
        items=exhibits,
        models=zip(evaluations, manifests, strict=True),
        version=VERSION,
    )

    require_free(folder, texts)
    for path in _files_of_earlier(folder):
        path.unlink(missing_ok=True)
    write_text(folder / METRICS, json.dumps(evaluation.to_dict() | {"files": list(texts)}, indent=1) + "\n")
    for name, text in texts.items():
        write_text(folder / name, text)


def _files_of_earlier(folder: Path) -> list[Path]:
    """Return the files of the evaluation that the folder holds, if it holds one. Its list comes last."""
    with suppress(*UNREADABLE):
        listed_files = set(json.loads((folder / METRICS).read_bytes())["files"])
        possible = [folder / PREDICTIONS, folder / REPORT, *folder.glob(f"{FIGURES}/*.svg")]
        ours = [path for path in possible if path.relative_to(folder).as_posix() in listed_files]
        if REPORT in listed_files:
            return [*ours, folder / METRICS]
    return []


def _figures_table(evaluation: Evaluation) -> Table:
    comparison = evaluation.comparison
    if not comparison:
        names = [name for name in evaluation.metrics if not is_rate(name)]  # those have a table of their own
        rows = [[title_of(name), _figure(evaluation, name)] for name in names]
        return Table("Figures", ["", "Value (95% interval)"], rows, "The intervals are from a bootstrap over patients.")
    rows = []
    for name, difference in comparison.differences.items():
        figures = [_figure(each, name) for each in evaluation.of_each_model]
        rows.append([title_of(name), *figures, with_interval(difference, comparison.intervals.get(name), "+")])
    note = (
        f"The difference is {comparison.other.model} minus {evaluation.model}, on the same cases. Its 95% interval is "
        "from a bootstrap that draws the same patients for both. A difference whose interval holds 0 may be chance. "
        "Among many figures, so may another, so choose the one that matters before you look."
    )
    return Table("Figures", ["", evaluation.model, comparison.other.model, "Difference"], rows, note)


def _figure(figures: Figures, name: str) -> str:
    return with_interval(figures.metrics.get(name), figures.intervals.get(name))


def _task_exhibits(evaluations: Sequence[Evaluation], models: Sequence[Predictions]) -> list[Exhibit]:
    """Return the task's tables and plots. Two models share a plot where their curves can be told apart."""
    by_model = [
        model.exhibits() + ([baseline_table(each.clinical)] if each.clinical else [])
        for each, model in zip(evaluations, models, strict=True)
    ]
    if len(by_model) == 1:
        return by_model[0]
    exhibits: list[Exhibit] = []
    names = [each.model for each in evaluations]
    for pair in zip(*by_model, strict=True):
        first, second = pair
        if isinstance(first, Plot) and isinstance(second, Plot) and _can_share(first, second):
            plots = zip(names, (first, second), strict=True)
            lines = [replace(line, label=f"{name}: {line.label}") for name, plot in plots for line in plot.lines]
            exhibits.append(replace(first, lines=lines))
            continue
        for number, (name, exhibit) in enumerate(zip(names, pair, strict=True), 1):
            titled = replace(exhibit, title=f"{name}: {exhibit.title}")
            exhibits.append(replace(titled, name=f"{titled.name}-{number}") if isinstance(titled, Plot) else titled)
    return exhibits


def _can_share(first: Plot, second: Plot) -> bool:
    lines = [*first.lines, *second.lines]
    are_plain_curves = not first.counts and all(line.style != "dots" for line in lines)
    return are_plain_curves and len(lines) <= len(COLOURS)


def _groups_table(title: str, evaluations: Sequence[Evaluation], groups: Sequence[Mapping[str, Figures]]) -> Table:
    """Return each group's main figures. `groups` are those of each model."""
    metrics = [name for name in MAIN_METRICS if name in evaluations[0].metrics][:2]
    header = ["", "Scored", "For review"]
    for each in evaluations:
        header += [title_of(name) + (f", {each.model}" if len(evaluations) > 1 else "") for name in metrics]
    rows = []
    for name, first in groups[0].items():
        figures = [_figure(of_model[name], metric) for of_model in groups for metric in metrics]
        rows.append([name or "None given", first.scored, first.review, *figures])
    return Table(title, header, rows)


def _sites_table(evaluations: Sequence[Evaluation], models: Sequence[Predictions]) -> Table | None:
    """Return the figures of each site with enough cases, the largest first, if there are several sites."""
    rows_at = defaultdict[str, list[int]](list)
    for row, case in enumerate(models[0].cases):
        if case.site:
            rows_at[case.site].append(row)
    large = [site for site, rows in rows_at.items() if len(rows) >= FEWEST_AT_A_SITE]
    if len(rows_at) < 2 or not large:
        return None

    def figures_at(site: str, model: Predictions) -> Figures:
        cases = [model.cases[row] for row in rows_at[site]]
        results = [model.results[row] for row in rows_at[site]]
        by_id = {case.slide_id: result for case, result in zip(cases, results, strict=True)}
        return Figures.of(predictions_of(model.manifest, cases, results), by_id, {})

    large.sort(key=lambda site: -len(rows_at[site]))
    table = _groups_table(
        "By site", evaluations, [{site: figures_at(site, model) for site in large} for model in models]
    )
    if small := len(rows_at) - len(large):
        return replace(table, note=f"{small} sites with fewer than {FEWEST_AT_A_SITE} cases are not shown.")
    return table


def _predictions_csv(evaluations: Sequence[Evaluation], models: Sequence[Predictions]) -> str:
    """Return a row for each case. With two models, each case has two, and a column `model` tells them apart."""
    tables = []
    for evaluation, model in zip(evaluations, models, strict=True):
        columns = {"file" if model.manifest.image else "slide_id": [case.slide_id for case in model.cases]}
        if len(models) > 1:
            columns["model"] = [evaluation.model] * len(model.cases)
        columns |= model.columns()
        columns["status"] = [result.status for result in model.results]
        columns["reasons"] = [";".join(reason.code for reason in result.reasons) for result in model.results]
        tables.append(columns)
    header = list(tables[0])  # The second model may have its classes in another order.
    rows = [
        [*(columns[name][row] for name in header), *whose(case)]
        for columns in tables
        for row, case in enumerate(models[0].cases)
    ]
    return csv_text([[*header, *WHOSE], *rows])

"""The tables and curves of a classifier or of a multi-label model, which `train` and `evaluate` both report."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.metrics import average_precision_score, precision_recall_curve, roc_auc_score, roc_curve

from cattctl.aliases import Labels, Probabilities, Targets
from cattctl.engine.outputs.colours import positive_class
from cattctl.evaluation.exhibits import Axis, Exhibit, Line, Plot, Table, with_interval
from cattctl.evaluation.rates import RATES, measure_rates, rate_intervals

MOST_BINS = 10  # of the calibration plot
CASES_A_BIN = 10


@dataclass(frozen=True)
class Answers:
    """What some cases are and what a model made of them, with a row for each case and a column for each class."""

    names: Sequence[str]
    truth: Targets
    probabilities: Probabilities  # as a result shows them
    called: Targets
    patients: Labels  # a number for each case, which those of one patient share
    are_labels: bool = False  # whether a case can have several, as an image can


def class_exhibits(answers: Answers) -> list[Exhibit]:
    """Return the rates, the confusion matrix, and the ROC, precision-recall and calibration curves."""
    exhibits: list[Exhibit] = [_rates_table(answers)]
    if not answers.are_labels:
        exhibits.append(_confusion_table(answers))
    if plotted := _plotted(answers):
        exhibits += [_roc(answers, plotted), _precision_recall(answers, plotted), _calibration(answers, plotted)]
    return exhibits


def _rates_table(answers: Answers) -> Table:
    rates = measure_rates(answers.truth, answers.called, answers.names)
    intervals = rate_intervals(answers.truth, answers.called, answers.names, answers.patients)
    rows = []
    for name, count in zip(answers.names, answers.truth.sum(0).tolist(), strict=True):
        keys = [f"{rate}_{name}" for rate in RATES]
        rows.append([name, count, *(with_interval(rates.get(key), intervals.get(key)) for key in keys)])
    note = (
        "The 95% intervals are Wilson's, widened if a patient counts more than once. "
        "PPV and NPV hold only at the prevalence of these cases."
    )
    title = "Each label" if answers.are_labels else "Each class against the rest"
    return Table(title, ["", "Cases", *RATES.values()], rows, note)


def _confusion_table(answers: Answers) -> Table:
    counts = answers.truth.T.astype(int) @ answers.called
    rows = [[name, *row] for name, row in zip(answers.names, counts.tolist(), strict=True)]
    return Table("Confusion matrix", ["Label", *(f"Predicted {name}" for name in answers.names)], rows)


def _plotted(answers: Answers) -> list[int]:
    """Return the classes that some cases have and some have not. Of two, the curve of the finding says all."""
    mixed = np.flatnonzero(answers.truth.any(0) & ~answers.truth.all(0)).tolist()
    positive = None if answers.are_labels else positive_class(answers.names)
    return [number for number in mixed if positive in (None, answers.names[number])]


def _roc(answers: Answers, plotted: Sequence[int]) -> Plot:
    lines = []
    for number in plotted:
        column = answers.truth[:, number], answers.probabilities[:, number]
        false_rates, true_rates, _ = roc_curve(*column)
        lines.append(Line(f"{answers.names[number]}, AUC {roc_auc_score(*column):.3f}", false_rates, true_rates))
    return Plot("roc", "ROC", Axis("1 \N{MINUS SIGN} specificity"), Axis("Sensitivity"), lines, diagonal=True)


def _precision_recall(answers: Answers, plotted: Sequence[int]) -> Plot:
    lines = []
    for number in plotted:
        column = answers.truth[:, number], answers.probabilities[:, number]
        precisions, recalls, _ = precision_recall_curve(*column)
        # As steps, the area under the curve is the average precision. Straight lines would flatter the model.
        label = f"{answers.names[number]}, AP {average_precision_score(*column):.3f}"
        lines.append(Line(label, recalls, precisions, "steps"))
    return Plot(
        "precision-recall", "Precision and recall", Axis("Recall (sensitivity)"), Axis("Precision (PPV)"), lines
    )


def _calibration(answers: Answers, plotted: Sequence[int]) -> Plot:
    cases = len(answers.truth)
    bins = np.clip(cases // CASES_A_BIN, 2, MOST_BINS)
    lines = []
    for number in plotted:
        scores = answers.probabilities[:, number]
        groups = np.array_split(np.argsort(scores, kind="stable"), bins)
        given = [scores[group].mean() for group in groups]
        found = [answers.truth[group, number].mean() for group in groups]
        lines.append(Line(answers.names[number], given, found, "joined"))
    note = "Each dot is an equal share of the cases. On the diagonal, a probability means what it says."
    x = Axis("Predicted probability")
    return Plot("calibration", "Calibration", x, Axis("Observed share"), lines, diagonal=True, note=note)

"""How well predictions agree with the true answers. outcomes.py has the figures of regression and survival."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from sklearn.metrics import average_precision_score, precision_recall_fscore_support, roc_auc_score

from cattctl.aliases import Labels, Probabilities, Targets
from cattctl.cohort.cases import Case
from cattctl.cohort.targets import answers_of, class_numbers
from cattctl.engine.bundle.tasks import Classification, MultiLabel, Regression, Survival, Task
from cattctl.evaluation.label_figures import measure_trust
from cattctl.evaluation.outcomes import Risks, Values
from cattctl.results import Result

CALIBRATION_BINS = 10


# Classification. Classes are given by their numbers.


def measure(labels: Labels, probabilities: Probabilities, predictions: Labels) -> dict[str, float]:
    """Return the figures of a classifier. `auc` and `map` are left out when the labels hold only one class."""
    present = np.unique(labels)
    _, recall, f1, _ = precision_recall_fscore_support(
        labels, predictions, labels=present, average="macro", zero_division=0
    )
    figures = {"accuracy": float(np.mean(labels == predictions)), "balanced_accuracy": float(recall), "f1": float(f1)}
    if len(present) == 1:
        return figures
    precisions = [average_precision_score(labels == number, probabilities[:, number]) for number in present]
    return {"auc": auc(labels, probabilities), **figures, "map": float(np.mean(precisions))}


def auc(labels: Labels, probabilities: Probabilities) -> float:
    """Return the AUC of each class against the rest, as a mean over the classes that are present."""
    by_class = [roc_auc_score(labels == number, probabilities[:, number]) for number in np.unique(labels)]
    return float(np.mean(by_class))


def calibration_error(labels: Labels, probabilities: Probabilities) -> float:
    """Return the expected calibration error: how far the likeliest class's probability is from its hit rate."""
    confidence = probabilities.max(1)
    hits = (probabilities.argmax(1) == labels).astype(confidence.dtype)
    bins = (confidence * CALIBRATION_BINS).astype(int).clip(max=CALIBRATION_BINS - 1)
    gap_in_bin = np.bincount(bins, weights=confidence - hits)
    return float(np.abs(gap_in_bin).sum() / len(labels))


def confusion(labels: Labels, predictions: Labels, classes: int) -> list[list[int]]:
    """Count the cases, with a row for each true class and a column for each prediction."""
    return [np.bincount(predictions[labels == number], minlength=classes).tolist() for number in range(classes)]


# Multi-label. Each array has a row for each image and a column for each label.


def measure_labels(
    targets: Targets, probabilities: Probabilities, predictions: Targets, names: Sequence[str]
) -> dict[str, float]:
    """Return the figures of a multi-label model.

    Those that papers report use a threshold of 0.5. Those named `tuned_` are the same figures, of `predictions`.
    Each label that has a positive also gets its average precision.
    """
    figures = {"map": mean_average_precision(targets, probabilities)}
    figures |= _over_labels(targets, probabilities > 0.5)
    figures |= {f"tuned_{name}": value for name, value in _over_labels(targets, predictions).items()}
    for name, value in zip(names, average_precisions(targets, probabilities), strict=True):
        if value is not None:
            figures[f"ap_{name}"] = value
    return figures


def average_precisions(targets: Targets, probabilities: Probabilities) -> list[float | None]:
    """Return each label's average precision, or None for one with no positive."""
    columns = zip(targets.T, probabilities.T, strict=True)
    return [float(average_precision_score(truth, scores)) if truth.any() else None for truth, scores in columns]


def mean_average_precision(targets: Targets, probabilities: Probabilities) -> float:
    """Return the mean over the labels that have a positive, or 0 if none has."""
    values = [value for value in average_precisions(targets, probabilities) if value is not None]
    return float(np.mean(values)) if values else 0.0


def _over_labels(targets: Targets, predictions: Targets) -> dict[str, float]:
    """Return precision, recall and F1, as means over the classes (c) and over all answers together (o)."""
    if targets.shape[1] == 1:
        # scikit-learn would count "absent" as a second label. Two copies of the column have the same figures as one.
        targets = np.tile(targets, 2)
        predictions = np.tile(predictions, 2)
    figures: dict[str, float] = {}
    for prefix, average in (("c", "macro"), ("o", "micro")):
        precision, recall, f1, _ = precision_recall_fscore_support(
            targets, predictions, average=average, zero_division=0
        )
        figures |= {f"{prefix}p": float(precision), f"{prefix}r": float(recall), f"{prefix}f1": float(f1)}
    return figures


# What `evaluate` reports for each task.


@dataclass(frozen=True)
class Measures:
    """A model's figures on some cases. It is empty if there were none."""

    metrics: dict[str, float] = field(default_factory=dict)
    confusion: list[list[int]] | None = None


def measure_classification(cases: Sequence[Case], results: Sequence[Result], classes: Sequence[str]) -> Measures:
    """Compare the results of slides with their labels."""
    labels = np.array(class_numbers(cases, classes))
    probabilities = _probabilities_in(results)
    predictions = np.array([classes.index(result.prediction) for result in results])
    metrics = measure(labels, probabilities, predictions)
    metrics["ece"] = calibration_error(labels, probabilities)
    is_ok = np.array([result.status == "ok" for result in results])
    if is_ok.any():
        metrics["accuracy_of_ok"] = float(np.mean(labels[is_ok] == predictions[is_ok]))
    return Measures(metrics, confusion(labels, predictions, len(classes)))


def measure_multilabel(cases: Sequence[Case], results: Sequence[Result], classes: Sequence[str]) -> Measures:
    """Compare the results of images with their answers."""
    predictions = np.array([np.isin(classes, result.prediction or []) for result in results])
    is_uncertain = np.array([np.isin(classes, result.uncertain_labels or []) for result in results])
    answers = answers_of(cases), _probabilities_in(results), predictions
    return Measures(measure_labels(*answers, classes) | measure_trust(*answers, is_uncertain))


def measure_regression(cases: Sequence[Case], results: Sequence[Result], _classes: Sequence[str]) -> Measures:
    """Compare predicted values with the true ones."""
    return Measures(Values.of_results(cases, results).figures())


def measure_survival(cases: Sequence[Case], results: Sequence[Result], _classes: Sequence[str]) -> Measures:
    """Compare risks with the times of the events."""
    return Measures(Risks.of_results(cases, results).figures())


def _probabilities_in(results: Sequence[Result]) -> Probabilities:
    return np.array([list((result.probabilities or {}).values()) for result in results])


Measurer = Callable[[Sequence[Case], Sequence[Result], Sequence[str]], Measures]

MEASURERS: dict[type[Task], Measurer] = {
    Classification: measure_classification,
    Regression: measure_regression,
    Survival: measure_survival,
    MultiLabel: measure_multilabel,
}

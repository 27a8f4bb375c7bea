"""How well probabilities and calls agree with labels. Classes are numbered; every figure runs from 0 to 1."""

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import average_precision_score, f1_score, recall_score, roc_auc_score

Labels = NDArray[np.int_]
Probabilities = NDArray[np.floating]


def measure(labels: Labels, probabilities: Probabilities, calls: Labels) -> dict[str, float]:
    """`auc` and `map` are left out when the labels hold only one class."""
    present = np.unique(labels)
    figures = {
        "accuracy": np.mean(labels == calls),
        "balanced_accuracy": recall_score(labels, calls, labels=present, average="macro"),
        "f1": f1_score(labels, calls, labels=present, average="macro"),
    }
    if len(present) > 1:
        precision = np.mean([average_precision_score(labels == c, probabilities[:, c]) for c in present])
        figures = {"auc": auc(labels, probabilities), **figures, "map": precision}
    return {name: float(value) for name, value in figures.items()}


def auc(labels: Labels, probabilities: Probabilities) -> float:
    """The mean, over the classes present, of each against the rest."""
    return float(np.mean([roc_auc_score(labels == c, probabilities[:, c]) for c in np.unique(labels)]))


def confusion(labels: Labels, calls: Labels, classes: int) -> list[list[int]]:
    """A row for each true class, and a column for each call."""
    return [np.bincount(calls[labels == c], minlength=classes).tolist() for c in range(classes)]

"""Sensitivity, specificity, PPV and NPV, of each class against the rest or of each label.

Each array has a row for each case and a column for each class.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from cattctl.aliases import Floats, Labels, Targets

RATES = {"sensitivity": "Sensitivity", "specificity": "Specificity", "ppv": "PPV", "npv": "NPV"}
Z = 1.959964  # The middle 95% of a normal distribution lie within this many deviations.

Cases = NDArray[np.bool_]


def one_hot(numbers: Labels, classes: int) -> Targets:
    """Return whether each case is of each class."""
    return np.asarray(numbers[:, None] == np.arange(classes))


def measure_rates(truth: Targets, called: Targets, names: Sequence[str]) -> dict[str, float]:
    """Return each rate of each class, as `sensitivity_<class>`. A rate of no cases is left out."""
    return {name: float(right[among].mean()) for name, right, among in _each_rate(truth, called, names) if among.any()}


def drawn_rates(truth: Targets, called: Targets, names: Sequence[str], weights: Floats) -> dict[str, Floats]:
    """Return each rate in each draw of the bootstrap. It is NaN where a draw has no case to measure it on."""
    with np.errstate(invalid="ignore"):
        rates = _each_rate(truth, called, names)
        return {name: (weights @ (right & among)) / (weights @ among) for name, right, among in rates}


def rate_intervals(
    truth: Targets, called: Targets, names: Sequence[str], patients: Labels
) -> dict[str, tuple[float, float]]:
    """Return each rate's 95% interval.

    It is not from the bootstrap, which would call 20 right out of 20 a sensitivity of exactly 1.
    """
    rates = _each_rate(truth, called, names)
    return {name: wilson_interval(right[among], patients[among]) for name, right, among in rates if among.any()}


def wilson_interval(is_right: Cases, patients: Labels) -> tuple[float, float]:
    """Return Wilson's 95% interval for the share that is right. Slides of one patient that agree count for less."""
    share = float(is_right.mean())
    count = _effective_count(is_right, patients)
    centre = (share + Z**2 / (2 * count)) / (1 + Z**2 / count)
    reach = Z * math.sqrt(share * (1 - share) / count + Z**2 / (4 * count**2)) / (1 + Z**2 / count)
    return max(0.0, centre - reach), min(1.0, centre + reach)


def _effective_count(is_right: Cases, patients: Labels) -> float:
    """Return how many independent cases would give the share the variance that it has between these patients."""
    _, patient_of_case = np.unique(patients, return_inverse=True)
    share = is_right.mean()
    by_patient = np.bincount(patient_of_case, weights=is_right - share)
    variance = np.square(by_patient).sum() / len(is_right) ** 2
    if not variance:
        return len(by_patient)
    return float(min(len(is_right), share * (1 - share) / variance))


def _each_rate(truth: Targets, called: Targets, names: Sequence[str]) -> Iterator[tuple[str, Cases, Cases]]:
    """Yield each rate's name, which cases are right, and the cases that it is measured among."""
    for name, has_class, is_called in zip(names, truth.T, called.T, strict=True):
        is_right = has_class == is_called
        for rate, among in zip(RATES, (has_class, ~has_class, is_called, ~is_called), strict=True):
            yield f"{rate}_{name}", is_right, among

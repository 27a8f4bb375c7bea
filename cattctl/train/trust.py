"""Fitting a calibration, an abstention band and a reference. docs/trust.md gives the reasons."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import minimize
from sklearn.model_selection import GroupKFold

from cattctl.engine.manifest import Decision
from cattctl.engine.trust import Calibration, Floats, Reference, lead
from cattctl.metrics import Labels, Probabilities, calibration_error

FEWEST_SLIDES, FEWEST_OF_A_CLASS = 20, 5
SCALES = (0.02, 5.0)
MOST_ERRORS = 0.05  # among the calls outside the band
NARROWEST_BAND, ALL = float(np.log(2)), 100.0  # odds of two to one; and wider than any lead
USUAL, LEEWAY = 0.95, 1.5  # a slide is novel beyond this many times the distance within which that share lies


def is_enough(labels: Labels, classes: int) -> bool:
    return len(labels) >= FEWEST_SLIDES and np.bincount(labels, minlength=classes).min() >= FEWEST_OF_A_CLASS


def fit_calibration(
    labels: Labels, raw: Probabilities, decision: Decision, balanced: bool = False, local: bool = False
) -> Calibration:
    """A `local` one has offsets too, and `decision` is then about its output. Otherwise calls stay as they were."""
    classes = len(decision.classes)
    counts, is_label = np.bincount(labels, minlength=classes), labels[:, None] == np.arange(classes)
    weights = 1 / counts[labels] if balanced else np.ones(len(labels))
    doubt = 1 / (counts[labels, None] + 2)  # Platt's targets: a few slides that are all right do not prove certainty
    targets = np.where(is_label, 1 - doubt, doubt / (classes - 1))

    def candidate(values: Floats) -> Calibration:
        offsets = values[1:] - values[1:].mean() if local else np.zeros(classes)
        return Calibration(float(values[0]), tuple(offsets.tolist()), 0, len(labels), local)

    def loss(values: Floats) -> float:
        said = candidate(values).apply(raw, decision.link).clip(1e-15, 1 - 1e-15)
        fits = targets * np.log(said) + (decision.link == "sigmoid") * (1 - targets) * np.log1p(-said)
        return -float(np.average(fits.sum(1), weights=weights))

    free = classes * local
    found = candidate(minimize(loss, np.r_[0.5, np.zeros(free)], bounds=[SCALES, *[(-20, 20)] * free]).x)
    said, rule = found.apply(raw, decision.link), decision if local else decision.calibrated(found)
    calls = np.array([rule.winner(row) for row in said])
    leads = np.array([lead(row, rule.thresholds, call) for row, call in zip(said, calls, strict=True)])
    band = _band(leads, calls != labels, weights)
    figures = {
        "ece_before": calibration_error(labels, raw, weights),
        "ece": calibration_error(labels, said, weights),
        "uncertain": float(np.average(leads < band, weights=weights)),
    }
    return replace(found, band=band, figures=figures)


def _band(leads: Floats, wrong: ArrayLike, weights: Floats) -> float:
    """The narrowest outside which few calls are wrong."""
    order = np.argsort(-leads)
    errors = np.cumsum(np.multiply(wrong, weights)[order]) / np.cumsum(weights[order])
    sound = np.flatnonzero((errors <= MOST_ERRORS) & (np.arange(len(leads)) >= FEWEST_SLIDES // 2 - 1))
    if not len(sound):
        return ALL
    return max(NARROWEST_BAND, float(leads[order[sound[-1]]]) if sound[-1] < len(leads) - 1 else 0)


def fit_reference(means: Floats, groups: Labels) -> Reference | None:
    """Its reach is set on slides of patients whom it has not seen. None for too few patients to hide each among."""
    if len(set(groups)) < FEWEST_SLIDES // 2 or len(means) < FEWEST_SLIDES or not np.ptp(means, axis=0).any():
        return None
    folds = GroupKFold(5).split(means, groups=groups)
    distances = np.concatenate([_spread(means[known]).novelty(means[unseen]) for known, unseen in folds])
    return _spread(means, LEEWAY * float(np.quantile(distances, USUAL)))


def _spread(means: Floats, times: float = 1) -> Reference:
    variances = means.var(0)
    reach = times * np.sqrt(variances + variances.mean() / 4) + 1e-12  # or a nearly dead feature would decide
    return Reference(*(tuple(float(f"{value:.6g}") for value in values) for values in (means.mean(0), reach)))

"""Intervals from drawing patients with replacement. A draw is a row of weights, so all are worked out at once."""

import math
import warnings
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from cattctl.aliases import Labels, Probabilities
from cattctl.engine.bundle.manifest import Estimate
from cattctl.evaluation.held_out import HeldOut

DRAWS = 1000
MOST_WEIGHTS = 1 << 21  # that `draw` holds at a time

# In cross-validation each patient also trains the other folds' models, which a bootstrap of the predictions cannot see.
# For a model that has learned nothing, that up to doubles the variance.
WIDENING = math.sqrt(2)

Values = NDArray[np.float64]
Draws = dict[str, Values]  # each figure in each draw
Intervals = dict[str, tuple[float, float]]


def draw_weights(patients: Labels) -> Values:
    """Return how often each slide's patient was drawn, with a row for each draw and a column for each slide."""
    return next(_weights_in_parts(patients, DRAWS))


def draw(measure: Callable[[Values], Draws], patients: Labels) -> Draws:
    """Return what `measure` gives for `draw_weights`. A large cohort's draws are made a few at a time."""
    parts = [measure(weights) for weights in _weights_in_parts(patients, max(1, MOST_WEIGHTS // len(patients)))]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _weights_in_parts(patients: Labels, draws_a_part: int) -> Iterator[Values]:
    distinct, patient_of_slide = np.unique(patients, return_inverse=True)
    chances = np.full(len(distinct), 1 / len(distinct))
    rng = np.random.default_rng(0)
    for done in range(0, DRAWS, draws_a_part):
        counts = rng.multinomial(len(distinct), chances, min(draws_a_part, DRAWS - done))
        yield counts[:, patient_of_slide].astype(float)


def drawn_metrics(held_out: HeldOut, weights: Values) -> dict[str, Values]:
    """Return each figure in each draw, as a mean over the folds. It is NaN where a draw cannot give it."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        by_fold = [_weighted_metrics(fold, weights[:, fold.slides]) for fold in held_out.by_fold()]
        return {name: np.nanmean([figures[name] for figures in by_fold], 0) for name in by_fold[0]}


def interval(draws: Values) -> tuple[float, float] | None:
    """Return the bounds of the middle 95% of the draws, or None if none of them has a value."""
    if np.isnan(draws).all():
        return None
    low, high = np.nanquantile(draws, (0.025, 0.975))
    return float(low), float(high)


def estimate_of(value: float, draws: Values, folds: int, limits: tuple[float, float] = (0, 1)) -> Estimate:
    """Return a figure with its 95% interval, which is widened if the figure is a mean over several folds."""
    if folds > 1:
        draws = (value + WIDENING * (draws - value)).clip(*limits)
    return Estimate(value, interval(draws))


def interval_of_difference(difference: float, draws: Values, folds: int) -> tuple[float, float] | None:
    """Return the 95% interval of the difference between two models that were tested on the same folds."""
    return estimate_of(difference, draws, folds, (-math.inf, math.inf)).interval


def intervals(draws: Draws) -> Intervals:
    """Return the interval of each figure that has one."""
    return {name: bounds for name, values in draws.items() if (bounds := interval(values))}


def _weighted_metrics(fold: HeldOut, weights: Values) -> dict[str, Values]:
    is_right = fold.labels == fold.predictions
    aucs = []
    recalls = []
    for number in np.unique(fold.labels):
        belongs = fold.labels == number
        aucs.append(_weighted_auc(belongs, fold.probabilities[:, number], weights))
        recalls.append(_weight_of(is_right & belongs, weights) / _weight_of(belongs, weights))
    return {
        "auc": np.nanmean(aucs, 0),
        "accuracy": _weight_of(is_right, weights) / weights.sum(1),
        "balanced_accuracy": np.nanmean(recalls, 0),
    }


def _weight_of(chosen: NDArray[np.bool_], weights: Values) -> Values:
    return np.asarray(weights[:, chosen].sum(1))


def _weighted_auc(is_positive: NDArray[np.bool_], scores: Probabilities, weights: Values) -> Values:
    """Return, for each draw, the share of pairs in which the positive has the higher score. A tie counts half."""
    order = np.argsort(scores)
    _, starts_of_ties = np.unique(scores[order], return_index=True)

    def weight_at_each_score(chosen: NDArray[np.bool_]) -> Values:
        return np.add.reduceat(np.where(chosen, weights, 0)[:, order], starts_of_ties, axis=1)

    positives = weight_at_each_score(is_positive)
    negatives = weight_at_each_score(~is_positive)
    beaten = negatives.cumsum(1) - negatives / 2
    pairs = positives.sum(1) * negatives.sum(1)
    return np.asarray((positives * beaten).sum(1) / pairs)

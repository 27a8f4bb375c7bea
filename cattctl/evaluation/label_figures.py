"""How far a multi-label model's answers can be trusted, and intervals for its average precision.

Each array has a row for each image and a column for each label.
"""

import warnings
from collections.abc import Sequence

import numpy as np
from sklearn.metrics import roc_auc_score

from cattctl.aliases import Floats, Probabilities, Targets

CALIBRATION_BINS = 10


def measure_trust(
    targets: Targets, probabilities: Probabilities, predictions: Targets, is_uncertain: Targets
) -> dict[str, float]:
    """Return how honest the probabilities and the bands are, over the predictions of all labels together.

    `wrong_of_certain` needs a prediction that is not uncertain, and `uncertainty_auc` a right one and a wrong one.
    """
    is_wrong = predictions != targets
    figures = {"ece": _calibration_error(targets, probabilities), "uncertain": float(is_uncertain.mean())}
    if not is_uncertain.all():
        figures["wrong_of_certain"] = float(is_wrong[~is_uncertain].mean())
    if is_wrong.any() and not is_wrong.all():
        uncertainty = np.where(predictions, 1 - probabilities, probabilities)
        figures["uncertainty_auc"] = float(roc_auc_score(is_wrong.ravel(), uncertainty.ravel()))
    return figures


def _calibration_error(targets: Targets, probabilities: Probabilities) -> float:
    """Return how far a probability is from the share of labels that are present, among those that were given it."""
    bins = (probabilities * CALIBRATION_BINS).astype(int).clip(max=CALIBRATION_BINS - 1)
    gap_in_bin = np.bincount(bins.ravel(), weights=(probabilities - targets).ravel())
    return float(np.abs(gap_in_bin).sum() / targets.size)


def drawn_label_metrics(
    targets: Targets, probabilities: Probabilities, weights: Floats, names: Sequence[str]
) -> dict[str, Floats]:
    """Return `map` and each `ap_<label>` in each draw of the bootstrap. One is NaN where a draw has no positive."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        columns = zip(names, targets.T, probabilities.T, strict=True)
        by_label = {f"ap_{name}": _weighted_precision(truth, scores, weights) for name, truth, scores in columns}
        return {"map": np.nanmean(list(by_label.values()), 0), **by_label}


def _weighted_precision(has_label: Targets, scores: Probabilities, weights: Floats) -> Floats:
    """Return the average precision in each draw. Images with equal scores pass the threshold together."""
    order = np.argsort(-scores)
    _, starts_of_ties = np.unique(-scores[order], return_index=True)
    at_each_score = np.add.reduceat(weights[:, order], starts_of_ties, axis=1)
    positives = np.add.reduceat(np.where(has_label, weights, 0)[:, order], starts_of_ties, axis=1)
    precisions = positives.cumsum(1) / at_each_score.cumsum(1).clip(min=1)
    return np.asarray((positives * precisions).sum(1) / positives.sum(1))

"""How often the 95% intervals of cross-validation hold the truth, with and without their widening.

    python -m benchmarks.intervals

Each study draws 100 patients with 20 features, and cross-validates a linear classifier in five folds. The truth is the
mean AUC of those five classifiers on endless new patients, which has a formula. For a difference, the second classifier
has 20 other features that are just as good.
"""

import numpy as np
from scipy.stats import norm

from cattctl.evaluation import bootstrap
from cattctl.evaluation.held_out import HeldOut

PATIENTS = 100
WIDTH = 20
FOLDS = 5
STUDIES = 400
SEPARATIONS = (0, 1, 2.5)  # of the classes' means, in deviations

LABELS = np.arange(PATIENTS) % 2
FOLD_OF = np.arange(PATIENTS) % FOLDS


def cross_validate(separation, weights, rng):
    """Return a study's AUC, its bootstrap draws, and the truth."""
    features = rng.normal(size=(PATIENTS, WIDTH))
    features[:, 0] += separation * LABELS
    slopes = np.stack([(LABELS - 0.5)[fold != FOLD_OF] @ features[fold != FOLD_OF] for fold in range(FOLDS)])
    scores = (features * slopes[FOLD_OF]).sum(1)
    held_out = HeldOut(np.arange(PATIENTS), FOLD_OF, LABELS, np.stack([-scores, scores], 1), LABELS)
    auc = bootstrap.drawn_metrics(held_out, np.ones((1, PATIENTS)))["auc"][0]
    truth = norm.cdf(separation * slopes[:, 0] / np.linalg.norm(slopes, axis=1) / np.sqrt(2)).mean()
    return auc, bootstrap.drawn_metrics(held_out, weights)["auc"], truth


def coverage(separation, studies):
    """Return the share of studies whose interval holds the truth: the AUC's and a difference's, plain and widened."""
    rng = np.random.default_rng(0)
    weights = bootstrap.draw_weights(np.arange(PATIENTS))
    holds = []
    for _ in range(studies):
        first = cross_validate(separation, weights, rng)
        second = cross_validate(separation, weights, rng)
        auc, draws, truth = first
        difference, drawn_differences, true_difference = (b - a for a, b in zip(first, second, strict=True))
        intervals = {
            "AUC, plain": (bootstrap.interval(draws), truth),
            "AUC, widened": (bootstrap.estimate_of(auc, draws, FOLDS).interval, truth),
            "difference, plain": (bootstrap.interval(drawn_differences), true_difference),
            "difference, widened": (
                bootstrap.interval_of_difference(difference, drawn_differences, FOLDS),
                true_difference,
            ),
        }
        holds.append([low <= true <= high for (low, high), true in intervals.values()])
    return dict(zip(intervals, np.mean(holds, 0).tolist(), strict=True))


if __name__ == "__main__":
    for separation in SEPARATIONS:
        print(f"separation {separation}: {coverage(separation, STUDIES)}", flush=True)

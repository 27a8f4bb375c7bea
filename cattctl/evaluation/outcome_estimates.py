"""The figures of values and risks as means over the folds, with their spread or their intervals."""

import math

from cattctl.aliases import Floats
from cattctl.engine.bundle.manifest import Estimate
from cattctl.evaluation.bootstrap import estimate_of
from cattctl.evaluation.held_out import Summary, summarise
from cattctl.evaluation.outcomes import Outcomes

RANGES = {
    **dict.fromkeys(("pearson", "spearman"), (-1, 1)),
    **dict.fromkeys(("mae", "rmse"), (0, math.inf)),
    **dict.fromkeys(("coverage", "c_index"), (0, 1)),
    "r2": (-math.inf, 1),
}


def summary_of(rows: Outcomes) -> Summary:
    """Return each figure's mean and deviation, over the folds that have it."""
    return summarise([fold.figures() for fold in rows.by_fold()])


def estimates_of(rows: Outcomes, weights: Floats) -> dict[str, Estimate]:
    """Return each figure's mean over the folds, and its 95% interval. `weights` has a column for each case."""
    draws = rows.drawn(weights)
    folds = len(set(rows.folds))
    return {
        name: estimate_of(found["mean"], draws[name], folds, RANGES[name]) for name, found in summary_of(rows).items()
    }

"""The figures of values and risks as means over the folds, with their spread or their intervals."""

import math

from cattctl.aliases import Floats
from cattctl.engine.bundle.manifest import Estimate
from cattctl.evaluation import bootstrap
from cattctl.evaluation.held_out import Summary, summarise
from cattctl.evaluation.outcomes import Outcomes

# In cross-validation each patient also trains the other folds' models, which a bootstrap of the predictions cannot see.
# For a model that has learned nothing, that up to doubles the variance.
WIDENING = math.sqrt(2)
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


def estimate_of(value: float, draws: Floats, folds: int, limits: tuple[float, float]) -> Estimate:
    """Return a figure with its 95% interval, which is widened if the figure is a mean over several folds."""
    if folds > 1:
        draws = (value + WIDENING * (draws - value)).clip(*limits)
    return Estimate(value, bootstrap.interval(draws))

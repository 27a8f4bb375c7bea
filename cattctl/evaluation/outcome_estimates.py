"""The figures of values and risks as means over the folds, with their spread or their intervals."""

from cattctl.aliases import Floats
from cattctl.engine.bundle.manifest import Estimate
from cattctl.evaluation import bootstrap
from cattctl.evaluation.held_out import Summary, summarise
from cattctl.evaluation.outcomes import Outcomes


def summary_of(rows: Outcomes) -> Summary:
    """Return each figure's mean and deviation, over the folds that have it."""
    return summarise([fold.figures() for fold in rows.by_fold()])


def estimates_of(rows: Outcomes, weights: Floats) -> dict[str, Estimate]:
    """Return each figure's mean over the folds, and its 95% interval. `weights` has a column for each case."""
    draws = rows.drawn(weights)
    return {name: Estimate(found["mean"], bootstrap.interval(draws[name])) for name, found in summary_of(rows).items()}

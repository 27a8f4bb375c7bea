"""The margin about a threshold within which rounding may have changed a prediction, so that `auto` scores again.

Export measures a shift in log-odds, and a graph stores it as a margin in probability. `margin_for` is that conversion,
and `shift_for` undoes it. A regression or survival model has no `decision`, and stores its shift as it is.
"""

from dataclasses import replace

import numpy as np

from cattctl.aliases import MEASURED_PRECISIONS, Floats, Probabilities
from cattctl.engine.bundle.manifest import Decision, Graph, most_moved
from cattctl.odds import log_odds, sigmoid

LARGEST_SHIFT = 40.0  # in log-odds. It carries any probability over any threshold.
# Under this rule two classes can meet at any probability, so its margins hold wherever a threshold lies.
ANYWHERE = Decision(("first", "second", "third"), (1 / 3,) * 3)


def margin_for(shift: float, decision: Decision | None) -> float:
    """Return the margin within which a shift in log-odds may have changed a prediction."""
    if decision is None:
        return shift
    if _holds_anywhere(decision):
        return float(most_moved(np.array(shift)))
    edges = _edges(decision)
    return float(np.max(sigmoid(log_odds(edges) + shift) - edges))


def shift_for(margin: float, decision: Decision | None) -> float:
    """Return the shift for which `margin_for` gives this margin."""
    if decision is None:
        return margin
    if _holds_anywhere(decision):
        return 4 * float(np.arctanh(margin)) if margin < 1 else LARGEST_SHIFT
    edges = _edges(decision)
    edges = edges[edges + margin < 1]
    return float(np.min(log_odds(edges + margin) - log_odds(edges), initial=LARGEST_SHIFT))


def shift_of(graph: Graph, decision: Decision) -> float:
    """Return the shift that the graph's `score_error` stands for. That of fp16 holds wherever the thresholds lie."""
    return shift_for(graph.score_error, decision if graph.precision in MEASURED_PRECISIONS else ANYWHERE)


def with_scaled_margin(graph: Graph, decision: Decision | None, factor: float) -> Graph:
    """Return the graph with the margin that it needs if it shifts the outputs `factor` times as far as at export."""

    def scaled(margin: float, rule: Decision | None) -> float:
        return max(margin, margin_for(factor * shift_for(margin, rule), rule))

    parity = dict(graph.parity)
    if "move_limit" in parity:
        parity["move_limit"] = scaled(parity["move_limit"], ANYWHERE if decision else None)
    return replace(graph, score_error=scaled(graph.score_error, decision), parity=parity)


def with_moved_margin(graph: Graph, old: Decision, new: Decision) -> Graph:
    """Return the graph with the margin that the `new` thresholds need."""
    if graph.precision not in MEASURED_PRECISIONS or old.has_rivals:
        return graph
    shift = shift_of(graph, old)
    if shift == LARGEST_SHIFT:
        return replace(graph, score_error=1.0)
    return replace(graph, score_error=margin_for(shift, new))


def margin_needed(pair: Probabilities, decision: Decision) -> float:
    """Return the least margin whose shift can carry the first row of probabilities to the second.

    A move counts most near the threshold, where it can change a prediction, however low that threshold is.
    """
    if _holds_anywhere(decision):
        return float(np.ptp(pair, axis=0).max())
    with_thresholds_at_a_half = sigmoid(log_odds(pair) - log_odds(decision.thresholds))
    move = float(np.ptp(with_thresholds_at_a_half, axis=0).max())
    return margin_for(shift_for(move, ANYWHERE), decision)


def _holds_anywhere(decision: Decision) -> bool:
    return decision.has_rivals or decision.rule == "each"


def _edges(decision: Decision) -> Floats:
    """Return the thresholds and their mirror images. A rise from a mirror image is a fall from its threshold."""
    thresholds = np.array(decision.thresholds)
    return np.concatenate([thresholds, 1 - thresholds])

"""From a bag of features to a call, and the doubts that go with it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cattctl.engine.backends import Runner, on_host
from cattctl.engine.bags import Bag
from cattctl.engine.layout import Layout
from cattctl.engine.manifest import Decision, Graph, Manifest
from cattctl.engine.result import Reason, TopTile
from cattctl.errors import CattctlError

TOP_TILES = 10


class NotFinite(CattctlError):
    """The model overflowed."""


@dataclass(frozen=True)
class Score:
    prediction: str
    probabilities: dict[str, float]
    slack: float
    evidence: NDArray[np.float32]  # each tile's, for the predicted class
    dictionary: list[float] | None

    def top_tiles(self, layout: Layout) -> list[TopTile]:
        best = np.argsort(-self.evidence, kind="stable")[:TOP_TILES]
        return [
            TopTile(int(x), int(y), layout.span, rounded(self.evidence[i])) for i in best for x, y in [layout.coords[i]]
        ]


def ordered(bag: Bag, manifest: Manifest) -> Bag:
    foreign = not (bag.layout and bag.layout.reader)
    return bag if not manifest.order or (manifest.keeps_stored_order and foreign) else bag.in_order(manifest.order)


def score_bag(head: Runner, decision: Decision, bag: Bag) -> Score:
    outputs = {name: on_host(output) for name, output in head(bag.features).items()}
    require_finite(outputs["total"] if "total" in outputs else on_host(bag.features))  # older heads have no total
    probabilities = outputs["probabilities"]
    require_finite(probabilities)
    require_finite(outputs["evidence"])
    winner = decision.winner(probabilities)
    return Score(
        decision.classes[winner],
        dict(zip(decision.classes, map(rounded, probabilities), strict=True)),
        decision.slack(probabilities),
        outputs["evidence"][:, winner],
        list(map(rounded, outputs["dictionary"][winner])) if "dictionary" in outputs else None,
    )


def rounded(value: np.float32) -> float:
    """Only the digits that a float32 has."""
    return float(str(value))


def require_finite(values: NDArray[np.float32]) -> None:
    if not np.isfinite([values.min(), values.max()]).all():
        raise NotFinite("The model gave NaN or infinity, so there is no score")


def encoder_doubts(manifest: Manifest) -> list[Reason]:
    message = "Nothing shows that this encoder made the model's training features. Export it with --check-slides."
    return [] if manifest.verified else [Reason("unverified_model", message)]


def precision_doubts(slack: float, graphs: Sequence[Graph]) -> list[Reason]:
    """`graphs` gave the score, the coarsest first."""
    for graph in graphs:
        if graph.doubt:
            return [
                Reason("unverified_model", f"The {graph.precision} {graph.role} is in doubt: {graph.doubt}. Use fp32.")
            ]
    if not is_close_call(slack, graphs):
        return []
    message = (
        f"The score is within the error of {graphs[0].precision} of the threshold. Score it with --precision auto."
    )
    return [Reason("uncertain", message)]


def is_close_call(slack: float, graphs: Sequence[Graph]) -> bool:
    rounding = [graph.score_error for graph in graphs if graph.precision != "fp32"]
    return bool(rounding) and slack <= sum(rounding)


def decision_doubts(score: Score, decision: Decision) -> list[Reason]:
    """With a sigmoid for each class, the model can say yes to none of them, or to several."""
    passing = sum(
        p >= threshold for p, threshold in zip(score.probabilities.values(), decision.thresholds, strict=True)
    )
    if decision.link == "softmax" or passing == 1:
        return []
    found = "No class passes its threshold" if not passing else f"{passing} classes pass their thresholds"
    return [Reason("uncertain", f"{found}, so the call is only the likeliest. Have a person look at the slide.")]

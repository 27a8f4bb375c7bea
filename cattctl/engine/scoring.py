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
from cattctl.engine.trust import Calibration, lead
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
    raw: NDArray[np.float32]  # the head's own probabilities
    mean: NDArray[np.float32]  # of the features
    novelty: float | None

    def top_tiles(self, layout: Layout) -> list[TopTile]:
        best = np.argsort(-self.evidence, kind="stable")[:TOP_TILES]
        return [
            TopTile(int(x), int(y), layout.span, rounded(self.evidence[i])) for i in best for x, y in [layout.coords[i]]
        ]


def ordered(bag: Bag, manifest: Manifest) -> Bag:
    foreign = not (bag.layout and bag.layout.reader)
    return bag if not manifest.order or (manifest.keeps_stored_order and foreign) else bag.in_order(manifest.order)


def score_bag(head: Runner, manifest: Manifest, bag: Bag) -> Score:
    decision, calibration = manifest.decision, manifest.calibration
    assert decision
    outputs = {name: on_host(output) for name, output in head(bag.features).items()}
    total = outputs["total"] if "total" in outputs else on_host(bag.features).sum(0)  # older heads have no total
    raw, mean = outputs["probabilities"], total / len(bag.features)
    for values in (mean, raw, outputs["evidence"]):
        require_finite(values)
    probabilities = calibration.apply(raw, decision.link).astype(np.float32) if calibration else raw
    winner = decision.winner(probabilities)
    return Score(
        decision.classes[winner],
        dict(zip(decision.classes, map(rounded, probabilities), strict=True)),
        _raw_slack(raw, winner, decision, calibration) if calibration else decision.slack(raw),
        outputs["evidence"][:, winner],
        list(map(rounded, outputs["dictionary"][winner])) if "dictionary" in outputs else None,
        raw,
        mean,
        min((round(float(reference.novelty(mean)), 3) for reference in manifest.references), default=None),
    )


def _raw_slack(raw: NDArray[np.float32], winner: int, decision: Decision, calibration: Calibration) -> float:
    """How far the head's own probabilities may move before the call changes, since that is what export measures."""
    against, safe, unsafe = np.where(np.arange(len(raw)) == winner, -1, 1), 0.0, 1.0
    while unsafe - safe > 1e-6:
        move = (safe + unsafe) / 2
        holds = decision.winner(calibration.apply(raw + move * against, decision.link)) == winner
        safe, unsafe = (move, unsafe) if holds else (safe, move)
    return safe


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


def decision_doubts(score: Score, manifest: Manifest) -> list[Reason]:
    """With a sigmoid for each class, the model can say yes to none of them, or to several."""
    decision, probabilities = manifest.decision, list(score.probabilities.values())
    assert decision
    passing = np.greater_equal(probabilities, decision.thresholds).sum()
    clearness = lead(probabilities, decision.thresholds, decision.classes.index(score.prediction))
    if decision.link == "sigmoid" and passing != 1:
        found = "No class passes its threshold" if not passing else f"{passing} classes pass their thresholds"
        found += ", so the call is only the likeliest"
    elif manifest.calibration and clearness < manifest.calibration.band:
        found = "The model is not sure enough of this call for it to be relied on"
    else:
        return []
    return [Reason("uncertain", f"{found}. Have a person look at the slide.")]


def novelty_doubts(score: Score) -> list[Reason]:
    message = "It does not look like the slides that the model learned from. Check its organ, stain and scanner."
    return [Reason("unlike_training", message)] if (score.novelty or 0) > 1 else []

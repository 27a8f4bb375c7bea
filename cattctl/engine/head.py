"""Step 3: from a bag of features to a score."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cattctl.aliases import Floats, Link
from cattctl.engine.backends import on_host
from cattctl.engine.backends.selection import Selection
from cattctl.engine.bundle.manifest import Graph, Manifest
from cattctl.engine.bundle.novelty import Reference
from cattctl.engine.bundle.tasks import Numbers, NumericTask, Task, rounded, task_of
from cattctl.engine.features.bag import Bag
from cattctl.engine.pipeline import Clock
from cattctl.engine.tiling.positions import TilePositions
from cattctl.odds import to_logits, to_probabilities
from cattctl.results import TopTile

TOP_TILES = 10
# `whole_evidence` recovers a probability by subtraction. Nearer than this to 0 or 1, it is only rounding error.
FAINTEST = 1e-4
USUAL_OUTPUT_SCALE = 2.0  # the evidence scale of a regression or survival model whose run measured none

Values = NDArray[np.float32]


@dataclass(frozen=True, kw_only=True)
class Score:
    """What the model makes of one slide or image. If it `overflowed`, its figures mean nothing."""

    task: Task
    raw: Values  # the head's own probabilities, before calibration, or its one output
    prediction: str | list[str] | None
    probabilities: dict[str, float]
    thresholds: dict[str, float]
    evidence: Values  # a slide's is (tiles, classes), in the bag's order. An image's is attention: (patches, labels)
    graphs: tuple[Graph, ...]  # those that gave it, the encoder first. Stored features went through the head alone
    overflowed: bool
    rescored: bool = False  # whether the image, or enough tiles, were encoded again in float to settle the prediction
    critical: NDArray[np.intp] = field(default_factory=lambda: np.empty(0, np.intp))  # DSMIL's strongest tiles' rows
    attention: Values | None = None  # a slide's, as the graph gives it. A bundle of format 4 gives none
    evidence_scale: float | None = None  # the density of evidence at which the heatmap has its full colour
    dictionary: list[float] | None = None
    novelty: float | None = None
    # Only an image has these four, which are the `Result`'s fields of the same names.
    bands: dict[str, list[float]] | None = None
    uncertain_labels: list[str] | None = None
    uncertainty: dict[str, float] | None = None
    variance: dict[str, float] | None = None
    numbers: Numbers | None = None  # a regression or survival model's, which has no probabilities or thresholds

    @property
    def classes(self) -> list[str]:
        """What each column of the evidence is for: the model's classes, or a lower and a higher number."""
        if isinstance(self.task, NumericTask):
            return list(self.task.directions)
        return list(self.probabilities)

    @property
    def predicted_labels(self) -> list[str]:
        """An image's prediction."""
        assert isinstance(self.prediction, list)
        return self.prediction

    @property
    def predicted_class(self) -> str:
        """A slide's prediction. A number is always explained by what raises it."""
        if isinstance(self.task, NumericTask):
            return self.task.directions[1]
        assert isinstance(self.prediction, str)
        return self.prediction

    @property
    def is_close_call(self) -> bool:
        """Whether the rounding of its graphs may have changed the prediction."""
        return not self.rescored and self.task.is_close_call(self.raw, self.graphs)

    def evidence_for(self, name: str) -> Values:
        """Return each tile's evidence for the class."""
        return self.evidence[:, self.classes.index(name)]

    def top_tiles(self, positions: TilePositions) -> list[TopTile]:
        """Return the tiles that speak most for the predicted class."""
        return strongest_tiles(self.evidence_for(self.predicted_class), positions)


class Head:
    """Owns the head's graph and its task. It never sees a pixel.

    Only with `rescoring`, which `precision="auto"` turns on, does it ask for tiles to be encoded again.
    """

    def __init__(self, manifest: Manifest, selection: Selection, clock: Clock, *, rescoring: bool) -> None:
        self._manifest = manifest
        self._task = task_of(manifest)
        self._selection = selection
        self._clock = clock
        self._rescoring = rescoring
        # A device scores one bag at a time, which bounds its memory.
        self._locks = [threading.Lock() for _ in selection.backends]

    def score(self, bag: Bag) -> Score:
        """Score the bag, on the device that holds it."""
        with self._locks[bag.device], self._clock.timing("score"):
            rows = self._rows_in_trained_order(bag)
            features = bag.features if rows is None else bag.features[rows]
            found = self._selection.heads[bag.device](features)
            outputs = {name: on_host(output) for name, output in found.items()}
            return self._read_outputs(outputs, bag, rows)

    def must_encode_again(self, bag: Bag, score: Score) -> bool:
        """Tell whether tiles must be encoded again in float before the score can be relied on."""
        return self._rescoring and bag.numbers is not None and needs_float(score)

    @property
    def takes_maxima(self) -> bool:
        """Whether the aggregator keeps only the largest value of each feature."""
        return self._manifest.architecture == "max"

    def in_trained_order(self, bag: Bag) -> Bag:
        """Return the bag with its rows in the order in which the head must see them."""
        if self._manifest.order and self._rows_in_trained_order(bag) is not None:
            return bag.in_order(self._manifest.order)
        return bag

    def _rows_in_trained_order(self, bag: Bag) -> NDArray[np.intp] | None:
        """Return the order in which the head must see the rows, or None if they can stay as they are."""
        if not self._manifest.order:
            return None
        is_another_tool_s = not (bag.positions and bag.positions.reader)
        if self._manifest.keeps_stored_order and is_another_tool_s:
            return None
        return bag.rows_in_order(self._manifest.order)

    def _read_outputs(self, outputs: Mapping[str, Values], bag: Bag, rows: NDArray[np.intp] | None) -> Score:
        manifest = self._manifest
        raw = own_outputs(outputs)
        evidence = outputs["evidence"]
        mean_features = outputs["total"] / len(bag.features)
        overflowed = not (is_finite(raw) and is_finite(evidence) and is_finite(mean_features))
        evidence_scale = manifest.evidence_scale
        if rule := manifest.numeric_rule:
            # It is in the units of the value or the risk, and has a column for each direction, as two classes would.
            evidence = np.hstack([-evidence, evidence]) * np.float32(rule.scale)
            evidence_scale = (evidence_scale or USUAL_OUTPUT_SCALE) * rule.scale
        elif manifest.decision and manifest.averages_strongest_tile and not overflowed:
            evidence = whole_evidence(outputs, manifest.decision.link)
        critical = np.ravel(outputs.get("critical", ())).astype(np.intp)
        attention = outputs.get("attention")
        if rows is not None:
            in_bag_order = np.argsort(rows)
            evidence = evidence[in_bag_order]
            attention = None if attention is None else attention[in_bag_order]
            critical = rows[critical]

        graphs: tuple[Graph, ...] = (self._selection.head_graph,)
        if bag.numbers is not None:
            graphs = (self._selection.encoder_graph(bag.precision), *graphs)

        with np.errstate(all="ignore"):  # an overflow is reported by `overflowed`
            prediction = self._task.predict(raw)
            novelty = novelty_of(mean_features, manifest.references)
        dictionary = None
        if "dictionary" in outputs:
            predicted = manifest.decision.classes.index(prediction.answer) if manifest.decision else 0
            dictionary = [rounded(share) for share in outputs["dictionary"][predicted]]
        return Score(
            task=self._task,
            raw=raw,
            prediction=prediction.answer,
            probabilities=prediction.probabilities,
            thresholds=prediction.thresholds,
            evidence=evidence,
            graphs=graphs,
            overflowed=overflowed,
            critical=critical,
            attention=attention,
            evidence_scale=evidence_scale,
            numbers=prediction.numbers,
            dictionary=dictionary,
            novelty=novelty,
        )


def novelty_of(features: Values | Floats, references: Sequence[Reference]) -> float | None:
    """Return the distance of a slide's or an image's pooled features from the nearest reference, if there is one."""
    return min((round(float(reference.novelty(features)), 3) for reference in references), default=None)


def own_outputs(outputs: Mapping[str, Values]) -> Values:
    """Return what a task decides on, among all that a head's graph gives."""
    return outputs["score"] if "score" in outputs else outputs["probabilities"]


def needs_float(score: Score) -> bool:
    """Tell whether a score from an INT8 or fp16 encoder should be made again in fp32.

    It should if the encoder overflowed, or if fp32 might give another prediction or find this one uncertain.
    """
    encoder = score.graphs[0]
    if encoder.precision == "fp32":
        return False
    return score.overflowed or score.is_close_call or score.task.may_hide_uncertainty(score.raw, encoder)


def is_finite(values: Values | Floats) -> bool:
    """Tell whether the array is free of NaN and infinity, without making another array of its size."""
    return bool(np.isfinite([values.min(), values.max()]).all())


def strongest_tiles(evidence: Values, positions: TilePositions) -> list[TopTile]:
    """Return the tiles with the most evidence, the strongest first."""
    tiles = []
    for row in np.argsort(-evidence, kind="stable")[:TOP_TILES]:
        x, y = positions.coords[row].tolist()
        tiles.append(TopTile(x, y, positions.span, rounded(evidence[row])))
    return tiles


def whole_evidence(outputs: Mapping[str, NDArray[Any]], link: Link) -> Values:
    """Return the evidence of a DSMIL head, half of whose score is the bag's and half its strongest tile's.

    The graph gives only the evidence of the bag's half. Its probabilities are the mean of both halves, so the
    strongest tile's half is found by subtracting the bag's.
    docs/researcher/models.md defines evidence.
    """
    members, columns = outputs["critical"].shape  # a model with a single sigmoid has one column for two classes
    of_bag = to_probabilities(outputs["logits"].astype(float), link).mean(0)
    of_tile = 2 * outputs["probabilities"][-columns:].astype(float) - of_bag
    logits = to_logits(of_tile.clip(FAINTEST, 1 - FAINTEST), link)
    if link == "softmax":
        logits -= logits.min()  # only differences count, and this way no tile speaks against its own class
    shares = np.zeros((len(outputs["evidence"]), columns), np.float32)
    np.add.at(shares, (outputs["critical"], np.arange(columns)), logits / members)
    if columns == 1:
        shares = np.hstack([-shares, shares])
    elif link == "softmax":
        shares -= shares.mean(1, keepdims=True)
    return np.asarray((outputs["evidence"] + shares) / 2, np.float32)

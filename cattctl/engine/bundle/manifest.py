"""What a bundle says about itself.

The fields of these dataclasses are the keys of manifest.json, so they are never renamed.
docs/contributor/formats.md describes each.
"""

from dataclasses import dataclass, field, fields
from typing import Literal

import numpy as np

from cattctl.aliases import Icc, Link, Order, Precision, Probabilities, Unit
from cattctl.engine.bundle.calibration import Calibration
from cattctl.engine.bundle.novelty import Reference
from cattctl.engine.bundle.rules import RiskRule, ValueRule
from cattctl.engine.bundle.stop_rule import StopRule
from cattctl.limits import MAX_SPAN
from cattctl.odds import log_odds, to_logits, to_probabilities
from cattctl.version import VERSION

FORMAT = 5

Role = Literal["encoder", "head"]
Target = Literal["cpu", "tensorrt", "torch"]  # the export target that a graph was written for
Measure = Literal["sensitivity", "specificity"]


@dataclass(frozen=True)
class Tiling:
    """The tiles that an encoder takes: `size` pixels square, at `mpp` microns a pixel."""

    size: int = 224
    mpp: float = 0.5
    icc: Icc = "ignore"
    normalised: bool = False  # whether each slide's stain is brought to the same mean colour

    def __post_init__(self) -> None:
        if not (1 <= self.size <= MAX_SPAN and self.mpp > 0):
            raise ValueError(f"tiles cannot be {self}")

    def __str__(self) -> str:
        words = f"{self.size} px at {self.mpp:g} mpp"
        if self.icc == "srgb":
            words += " in sRGB"
        if self.normalised:
            words += " with the stain normalised"
        return words


@dataclass(frozen=True)
class TissueRule:
    """How tissue is told from glass. A model keeps the rule that it was trained with, so a new method needs a name."""

    method: Literal["stain"] = "stain"
    mpp: float = 16.0  # of the tissue map
    min_chroma: float = 0.03  # the least colour that counts as stain
    min_cover: float = 0.25  # the share of a tile that must be tissue
    min_tiles: int = 16  # A slide with fewer has the reason `little_tissue`.

    def __post_init__(self) -> None:
        if self.mpp < 8:
            raise ValueError("the tissue map cannot be finer than 8 mpp")


@dataclass(frozen=True)
class Fingerprint:
    """All that decides what a tile's features are."""

    extractor: str = field(compare=False)  # The encoder's name decides nothing, and is only for people.
    architecture: str
    weights_sha256: str
    pooling: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    input_size: int
    tiling: Tiling
    width: int
    resize: str = "bilinear"

    def differences(self, expected: "Fingerprint") -> str:
        """Say in which fields this differs from the expected one. It is "" if they are equal."""
        found = []
        for compared in fields(self):
            ours = getattr(self, compared.name)
            theirs = getattr(expected, compared.name)
            if compared.compare and ours != theirs:
                found.append(f"{compared.name} is {ours!s:.60}, not {theirs!s:.60}")
        return "; ".join(found)


@dataclass(frozen=True)
class ImageRule:
    """An image is stretched to a square of `resized` px, of which the model sees the middle `size`."""

    size: int
    resized: int
    filter: Literal["bilinear", "bicubic"]

    def __post_init__(self) -> None:
        if not 1 <= self.size <= self.resized <= MAX_SPAN:
            raise ValueError(f"images cannot be {self.size} px out of {self.resized}")


@dataclass(frozen=True)
class Claim:
    """What another tool's file says of its features. It is only a name and a nominal tile width."""

    tool: str
    encoder: str
    microns: float | None = None

    def __str__(self) -> str:
        name = f"{self.tool}'s {self.encoder or 'features'}"
        return f"{name} on {self.microns:g} micron tiles" if self.microns else name


def most_moved(shifts: Probabilities) -> Probabilities:
    """Return the most that each of these shifts in log-odds can move a probability."""
    return np.tanh(shifts / 4)


@dataclass(frozen=True)
class Decision:
    """How the head's own probabilities give the prediction, which calibration therefore cannot change.

    The predicted class is the one that is above its threshold by the `largest_margin`, or by the `largest_ratio`.
    For an image, `each` label that is above its threshold is predicted.
    """

    classes: tuple[str, ...]
    thresholds: tuple[float, ...]
    link: Link = "softmax"
    rule: Literal["largest_margin", "largest_ratio", "each"] = "largest_margin"

    def __post_init__(self) -> None:
        fewest = 1 if self.rule == "each" else 2
        are_distinct = len(set(self.classes)) == len(self.classes)
        if not are_distinct or len(self.classes) < fewest or len(self.thresholds) != len(self.classes):
            raise ValueError("a model needs two or more distinct classes, each with a threshold")

    @property
    def has_rivals(self) -> bool:
        """Whether over two classes share one softmax, so that two of them can tie at any probability."""
        return self.link == "softmax" and len(self.classes) > 2

    def predict(self, probabilities: Probabilities) -> int:
        """Return the number of the predicted class."""
        thresholds = np.array(self.thresholds)
        if self.rule == "largest_ratio":
            return int(np.argmax(probabilities / thresholds))
        return int(np.argmax(probabilities - thresholds))

    def margin(self, probabilities: Probabilities) -> float:
        """Return how far each probability may move before the prediction can change."""
        thresholds = np.array(self.thresholds)
        if self.rule == "each":
            # This goes by log-odds, or under a low threshold even a clear negative would be close.
            distances = np.abs(log_odds(probabilities) - log_odds(thresholds))
            return float(most_moved(distances).min())
        if self.rule == "largest_ratio":
            predicted = self.predict(probabilities)
            gaps = probabilities[predicted] * thresholds - probabilities * thresholds[predicted]
            margins = gaps / (thresholds + thresholds[predicted])
            return float(np.delete(margins, predicted).min())
        second, first = np.sort(probabilities - thresholds)[-2:]
        return float(first - second) / 2

    def lead(self, probabilities: Probabilities, scale: float = 1.0) -> float:
        """Return how clear the prediction is, in log-odds times `scale`.

        With two classes, this is the distance from the threshold.
        """
        past_thresholds = scale * (to_logits(probabilities, self.link) - to_logits(self.thresholds, self.link))
        odds = log_odds(to_probabilities(past_thresholds, self.link))
        predicted = self.predict(probabilities)
        return float(odds[predicted] - np.delete(odds, predicted).max()) / 2

    def tied_at(self, calibration: Calibration, shown: tuple[float, ...]) -> "Decision":
        """Return the rule under which the classes tie where their calibrated probabilities are `shown`."""
        thresholds = tuple(calibration.undo(shown, self.link).tolist())
        return Decision(self.classes, thresholds, self.link, "largest_ratio" if self.has_rivals else "largest_margin")


Rule = Decision | ValueRule | RiskRule  # what turns a head's outputs into its answer


@dataclass(frozen=True)
class Graph:
    """One form of the encoder or of the head, and how it compared with PyTorch at export."""

    role: Role
    precision: Precision
    parity: dict[str, float]
    target: Target = "cpu"
    # A probability this close to its threshold may be on the wrong side of it.
    # For regression and survival, it is how far the head's output may be off.
    score_error: float = 0.0
    doubt: str | None = None  # why `auto` leaves this graph alone
    shares_fp32: bool = False  # whether it is the fp32 graph, run in fewer bits, and so has no file of its own

    @property
    def name(self) -> str:
        """Such as "encoder.int8.cpu"."""
        return f"{self.role}.{self.precision}.{self.target}"


@dataclass(frozen=True)
class Estimate:
    """A figure of held-out slides, and its 95% interval."""

    value: float
    interval: tuple[float, float] | None


@dataclass(frozen=True)
class Goal:
    """The sensitivity or the specificity that a user wants for one class."""

    measure: Measure
    level: float
    positive: str

    def __post_init__(self) -> None:
        if not 0 < self.level < 1:
            raise ValueError(f"a {self.measure} must be between 0 and 1")

    def __str__(self) -> str:
        return f"{100 * self.level:g}% {self.measure} for {self.positive}"


@dataclass(frozen=True)
class OperatingPoint:
    """The goal for which a decision's thresholds were set, and what they gave on the patients who set them."""

    goal: Goal
    sensitivity: Estimate
    specificity: Estimate
    positives: int  # patients
    negatives: int


@dataclass(frozen=True)
class TrainingSummary:
    """What a model learned from, and how it did on what it had not seen."""

    cases: int
    by_class: dict[str, int]
    metrics: dict[str, dict[str, float]]
    folds: int | None = None
    patients: int | None = None
    sites: int | None = None
    events: int | None = None  # of a survival model's patients
    test_cases: int = 0  # those that a split kept from the model. The counts above leave them out.
    sites_held_out_auc: Estimate | None = None
    site_alone_auc: float | None = None
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The whole of manifest.json, for every kind of bundle."""

    # `slide` has an encoder and a head, `features` only a head, and `encoder` only an encoder.
    # `image` has a whole multi-label model, in the role of the encoder.
    kind: Literal["slide", "features", "encoder", "image"]
    name: str
    width: int  # the number of values that the encoder gives for each tile or image
    graphs: tuple[Graph, ...]
    fingerprint: Fingerprint | None = None
    tissue: TissueRule = field(default_factory=TissueRule)
    architecture: str | None = None  # the head's
    # A head has one of these three: for classes or labels, for regression, or for survival.
    decision: Decision | None = None
    value_rule: ValueRule | None = None
    risk_rule: RiskRule | None = None

    # What the head learned from, or was last calibrated on.
    unit: Unit = "slide"
    pooled_share: float = 0.0  # of the patients, who had several slides in their bag

    # For a head that learned from another tool's features, or was imported.
    # `verified` is False if nothing shows that this encoder made those features, or that the classes are in order.
    verified: bool = True
    classes_checked: bool = True  # False if the order of an imported head's classes is only the user's word
    check: dict[str, float] = field(default_factory=dict)  # the figures that showed the encoder to be right
    claim: Claim | None = None
    imported: bool = False

    # For a head that depends on the order of the tiles.
    order: Order | None = None
    keeps_stored_order: bool = False  # whether it learned from another tool's files as they were stored

    # For an image model.
    image: ImageRule | None = None
    backbone: str | None = None
    pooled_width: int = 0  # how many of the graph's last values are the backbone's pooled features
    label_calibrations: tuple[Calibration | None, ...] = ()  # each is of two classes, absent and present
    unlearned: tuple[str, ...] = ()  # the labels that it did no better than guess on held-out images

    operating_point: OperatingPoint | None = None
    calibration: Calibration | None = None
    averages_strongest_tile: bool = False  # whether that tile's probabilities count as much as the bag's
    evidence_scale: float | None = None  # the evidence, times the number of tiles, that has a heatmap's full colour
    references: tuple[Reference, ...] = ()
    stop_rule: StopRule | None = None
    no_stop_rule: str | None = None  # why a bundle that scores slides has none
    card: TrainingSummary | None = None
    licences: dict[str, str] = field(default_factory=dict)
    note: str | None = None
    intended_use: str | None = None  # as its maker stated it
    members: dict[str, str] = field(default_factory=dict)  # the SHA-256 of each other file in the bundle
    producer: str = f"cattctl {VERSION}"
    format: int = FORMAT

    def __post_init__(self) -> None:
        classes = self.decision.classes if self.decision else None
        if self.calibration and (classes is None or len(self.calibration.offsets) != len(classes)):
            raise ValueError("a calibration needs an offset for each class")
        if self.operating_point and self.operating_point.goal.positive not in (classes or ()):
            raise ValueError("an operating point must be for one of the classes")
        features = self.pooled_width if self.image else self.width
        if any(len(reference.centre) != features for reference in self.references):
            raise ValueError("a reference needs a value for each feature")
        if sum(rule is not None for rule in (self.decision, self.value_rule, self.risk_rule)) > 1:
            raise ValueError("a head can have only one of a decision, a value rule and a risk rule")
        if self.kind == "image" or self.image:
            self._require_image_model()
            return
        if self.kind != "features" and not (self.fingerprint and self._has_fp32("encoder")):
            raise ValueError(f"a {self.kind} bundle needs a fingerprint and an fp32 encoder")
        if self.kind != "encoder" and not ((self.decision or self.numeric_rule) and self._has_fp32("head")):
            raise ValueError(f"a {self.kind} bundle needs a decision rule and an fp32 head")

    def _require_image_model(self) -> None:
        decision = self.decision
        if not (self.kind == "image" and self.image and decision and decision.rule == "each"):
            raise ValueError("an image bundle needs an image rule and a threshold for each label")
        labels = len(decision.classes)
        if not 0 <= self.pooled_width < self.width or (self.width - self.pooled_width) % labels:
            raise ValueError("an image bundle's graph must give the same number of values for each label")
        if not self._has_fp32("encoder"):
            raise ValueError("an image bundle needs an fp32 graph")
        are_binary = all(len(each.offsets) == 2 for each in self.label_calibrations if each)
        if len(self.label_calibrations) not in (0, labels) or not are_binary:
            raise ValueError("an image bundle's calibrations must be one for each label, of absent and present")

    def _has_fp32(self, role: Role) -> bool:
        return any(graph.role == role and graph.precision == "fp32" for graph in self.graphs)

    @property
    def numeric_rule(self) -> ValueRule | RiskRule | None:
        """The rule of a regression or survival model."""
        return self.value_rule or self.risk_rule

    @property
    def input_size(self) -> int:
        """The side of a tile or an image as the encoder takes it, in pixels."""
        if self.image:
            return self.image.size
        if self.fingerprint:
            return self.fingerprint.tiling.size
        return Tiling.size

    @property
    def thresholds(self) -> dict[str, float]:
        """Each class's threshold, on the scale of the probabilities that a result shows."""
        assert self.decision
        shown = np.array(self.decision.thresholds)
        if self.calibration:
            shown = self.calibration.apply(shown, self.decision.link)
        for number, calibration in enumerate(self.label_calibrations):
            if calibration:
                _, shown[number] = calibration.apply([1 - shown[number], shown[number]], "softmax")
        return {name: float(f"{value:.7g}") for name, value in zip(self.decision.classes, shown, strict=True)}

    @property
    def knows_its_encoder(self) -> bool:
        """Whether the encoder of `fingerprint` is known to have made the head's training features."""
        return self.fingerprint is not None and (self.verified or bool(self.check))

    @property
    def why_no_stop_rule(self) -> str:
        """Why a bundle without a `stop_rule` cannot stop early."""
        if self.kind != "slide":
            return "only a bundle that scores slides can"
        return self.no_stop_rule or "an earlier release exported it, so its run must be exported again"

    @property
    def first_role(self) -> Role:
        """The role of the graph that takes the bundle's inputs."""
        return "head" if self.kind == "features" else "encoder"

    @property
    def targets(self) -> set[Target]:
        """The export targets that can take its inputs. A head for the Triton kernels does not alone add `torch`."""
        return {graph.target for graph in self.graphs if graph.role == self.first_role}

    def graph(self, role: Role, precision: str, target: Target = "cpu") -> Graph | None:
        """Return that graph, or None if the bundle lacks it."""
        return next((graph for graph in self.graphs if graph.name == f"{role}.{precision}.{target}"), None)

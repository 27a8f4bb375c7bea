"""What the engine takes, and what it answers. result.schema.json describes a result as JSON."""

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from cattctl.records import parse_record

SCHEMA = 1

Status = Literal["ok", "review", "rejected", "error"]


@dataclass(frozen=True)
class Request:
    """A slide, feature file, image or video, with what only the caller knows about it.

    Attributes:
        path: Where it is.
        slide_mpp: The slide's microns per pixel, in place of what its file states.
        external_id: The caller's own id, which is copied to the result.
        key: Which array of an .npz to score.
        roi: A GeoJSON file of the region to score, or a folder of `<slide>.geojson`.
        name: The name of the result and of its folder, in place of the file's name.
        subfolder: Where that folder goes below the output folder, such as "lung/2026".
        replaces: An earlier result of this name, which may be overwritten even if it is of another source.
            For a `Panel`, it may be a list with one for each model.
    """

    path: str | os.PathLike[str]
    slide_mpp: float | None = field(default=None, kw_only=True)
    external_id: str | None = field(default=None, kw_only=True)
    key: str | None = field(default=None, kw_only=True)
    roi: str | os.PathLike[str] | None = field(default=None, kw_only=True)
    name: str | None = field(default=None, kw_only=True)
    subfolder: str = field(default="", kw_only=True)
    replaces: "Result | Sequence[Result] | None" = field(default=None, kw_only=True)

    @property
    def replaced(self) -> "Sequence[Result]":
        """The results of `replaces`, as a list."""
        if isinstance(self.replaces, Result):
            return [self.replaces]
        return self.replaces or []


@dataclass(frozen=True)
class CaseRequest:
    """The slides of one patient or case, which are scored together.

    Attributes:
        name: The name of the result and of its folder.
        slides: Its slides, or else its feature files, in any order.
        missing: The names of its slides that have no file. A case with any is never `ok`.
        external_id: The caller's own id, which is copied to the result.
    """

    name: str
    slides: Sequence[str | os.PathLike[str] | Request]
    missing: Sequence[str] = field(default=(), kw_only=True)
    external_id: str | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class Reason:
    """Why a result is not `ok`: a stable code for programs, and a message that tells a person what to do."""

    code: str
    message: str


@dataclass(frozen=True)
class TopTile:
    """A tile in level-0 pixels, and its signed share of the predicted class's logit, or of the value or the risk."""

    x: int
    y: int
    size: int
    score: float


@dataclass(frozen=True)
class Interval:
    """A range about a predicted value. Such ranges hold the true value for the share `coverage` of patients."""

    low: float
    high: float
    coverage: float


@dataclass(frozen=True)
class Curve:
    """The probability of having had no event by each of the `times`, which are in the training table's unit."""

    times: list[float]
    probabilities: list[float]


@dataclass(frozen=True)
class Quality:
    """What was seen of the slide itself. docs/hospital/tissue.md defines each figure."""

    tissue_mm2: float
    ink_mm2: float
    ink_share: float
    blurred_share: float = 0.0
    damaged_tiles: int = 0
    stated_magnification: float | None = None
    in_roi: bool = False
    unscored_share: float = 0.0  # of the section, for any cause


@dataclass(frozen=True, kw_only=True)
class CaseSlide:
    """One slide in the result of a case. It has no score of its own, and is part of the case's if it has `tiles`."""

    slide: str
    status: Status
    reasons: list[Reason]
    tiles: int = 0
    top_tiles: list[TopTile] = field(default_factory=list)  # those that speak most for the case's prediction
    mpp: float | None = None
    quality: Quality | None = None
    source_id: str | None = None


@dataclass(frozen=True, kw_only=True)
class Episode:
    """A stretch of a video in which a label is present. Its times are in seconds from the video's start."""

    label: str
    start: float
    end: float
    best_time: float  # of the frame in which the label is likeliest
    probability: float  # in that frame
    frames: int  # how many of those that were scored show the label
    uncertain: bool  # whether the model is unsure of it in over half of them


@dataclass(frozen=True, kw_only=True)
class Video:
    """How much of a video or a live stream could be judged. docs/hospital/video.md defines each figure."""

    seconds: float
    frames: int  # those that were taken for scoring
    judged_frames: int
    dropped_frames: int  # by a live stream, to keep up
    unjudged_share: float  # of `seconds`
    unjudged_seconds: dict[str, float]  # by the code of the fault
    longest_unjudged: float  # seconds in a row
    doubtful_seconds: dict[str, float]  # by label: in frames that predict it, or are uncertain of it
    is_cut: bool


@dataclass(frozen=True)
class Model:
    """The bundle that gave a result."""

    name: str
    sha256: str


@dataclass(frozen=True, kw_only=True)
class Runtime:
    """How a result was computed. `rescored` is true if tiles were encoded again in fp32 to settle it."""

    backend: str
    precision: str
    rescored: bool = False
    reader: str | None = None


@dataclass(frozen=True)
class Seconds:
    """How long an input took, from opening it to its score."""

    total: float


@dataclass(frozen=True, eq=False, kw_only=True)
class TileArrays:
    """A scored slide's tiles as NumPy arrays, in which one row is one tile. An early stop leaves some out.

    Attributes:
        positions: (tiles, 2): the x and y of each tile's top left corner, in level-0 pixels. It is None for a feature
            file that does not say where its tiles lie.
        size: The side of a tile, in level-0 pixels. It is None if that is not known.
        evidence: (tiles, classes): each tile's signed share of each class's logit, in the order of `Engine.classes`.
            For regression and survival it is (tiles, 1): the tile's signed share of the value or of the risk.
        features: (tiles, width): the encoder's features, in float32.
        raw_probabilities: (classes,): the slide's probabilities before calibration. For regression and survival, it
            holds the head's one output.
        attention: (tiles,): each tile's weight in the head's pooling. They sum to 1.
        embedding: (width,): the slide as one vector, which is the mean of `features` weighted by `attention`.
            Both are None if release 0.1.0 exported the bundle.
    """

    positions: NDArray[np.int64] | None
    size: int | None
    evidence: NDArray[np.float32]
    features: NDArray[np.float32]
    raw_probabilities: NDArray[np.float32]
    attention: NDArray[np.float32] | None = None
    embedding: NDArray[np.float32] | None = None


@dataclass(frozen=True, kw_only=True)
class Result:
    """The engine's answer for one input. One that is `rejected` or `error` has no score, and its `reasons` say why."""

    slide: str
    status: Status
    reasons: list[Reason]
    prediction: str | list[str] | None = None  # an image's is a list, a survival model's is the risk group
    probabilities: dict[str, float] | None = None
    thresholds: dict[str, float] | None = None  # on the scale of `probabilities`
    bands: dict[str, list[float]] | None = None  # an image's: between which probabilities each label is uncertain
    uncertain_labels: list[str] | None = None  # those of an image's or a video's labels that cannot be relied on
    uncertainty: dict[str, float] | None = None  # an image's: the chance that each label's prediction is wrong
    variance: dict[str, float] | None = None  # the image model's own figure, which does not find mistakes
    target: str | None = None  # the column that a regression or survival model learned
    value: float | None = None
    interval: Interval | None = None  # about `value`
    risk: float | None = None  # the log of the hazard ratio to the median training patient
    risk_group: str | None = None
    survival: Curve | None = None
    tiles: int = 0  # with tissue
    tiles_scored: int = 0  # those that were encoded, which after an early stop is not all of them
    why_whole: str | None = None  # why every tile was encoded, although `early_stop` was on
    top_tiles: list[TopTile] = field(default_factory=list)
    dictionary: list[float] | None = None
    mpp: float | None = None
    mpp_source: Literal["file", "override"] | None = None
    quality: Quality | None = None
    novelty: float | None = None  # above 1, the slide or image is unlike those of training
    slides: list[CaseSlide] | None = None  # a case's, in the order in which they were pooled. `slide` is then its name
    episodes: list[Episode] | None = None  # a video's, in the order of their starts
    video: Video | None = None
    model: Model
    runtime: Runtime
    device: str = "cpu"
    seconds: Seconds
    external_id: str | None = None
    source_id: str | None = None  # a digest of the input's path
    content_id: str | None = None  # of its bytes
    stamp_id: str | None = None  # of its size and time
    # It is there only if it was asked for, with `arrays=True`, and is never part of the JSON.
    arrays: TileArrays | None = field(default=None, compare=False, repr=False)

    @property
    def succeeded(self) -> bool:
        """Whether the status is `ok` or `review`."""
        return self.status in ("ok", "review")

    @property
    def stopped_early(self) -> bool:
        """Whether the score rests on only some of the slide's tiles."""
        return 0 < self.tiles_scored < self.tiles

    def without_score(self, status: Status, reasons: list[Reason]) -> Self:
        """Return this input's result as a failure, with nothing left of the model's answer."""
        blank = Result(
            slide=self.slide, status=status, reasons=[], model=self.model, runtime=self.runtime, seconds=self.seconds
        )
        return replace(self, status=status, reasons=reasons, **{name: getattr(blank, name) for name in _SCORE_FIELDS})

    def to_dict(self) -> dict[str, Any]:
        """Return the result as `cattctl infer --json` prints it."""
        stored = asdict(replace(self, arrays=None))
        del stored["arrays"]
        return {"schema": SCHEMA, **stored}

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        """Read back what `to_dict` gave, in any release that writes this schema.

        Fields that a later release has added are left out. Raises ValueError if it is not such a result.
        """
        if fields.get("schema") != SCHEMA:
            raise ValueError(f"it is not a result of schema {SCHEMA}")
        known = _without_unknown(cls, {**fields, "arrays": None})
        result = parse_record(cls, known)
        if "tiles_scored" not in known and result.succeeded:  # Earlier releases scored every tile.
            return replace(result, tiles_scored=result.tiles)
        return result


_SCORE_FIELDS = (
    *("prediction", "probabilities", "thresholds", "bands", "uncertain_labels", "uncertainty", "variance"),
    *("target", "value", "interval", "risk", "risk_group", "survival"),
    *("tiles_scored", "top_tiles", "dictionary", "slides", "episodes", "video", "arrays"),
)
_NESTED_RECORDS = {
    "reasons": Reason,
    "top_tiles": TopTile,
    "interval": Interval,
    "survival": Curve,
    "quality": Quality,
    "slides": CaseSlide,
    "episodes": Episode,
    "video": Video,
    "model": Model,
    "runtime": Runtime,
    "seconds": Seconds,
}


def _without_unknown(kind: type, value: Any) -> Any:
    """Return a record, or a list of them, with only the fields that the dataclass has, at any depth."""
    if isinstance(value, list):
        return [_without_unknown(kind, item) for item in value]
    if not isinstance(value, dict):
        return value  # `parse_record` refuses it if it is wrong
    names = {known.name for known in dataclasses.fields(kind)}
    kept = {name: item for name, item in value.items() if name in names}
    for name in kept.keys() & _NESTED_RECORDS.keys():
        kept[name] = _without_unknown(_NESTED_RECORDS[name], kept[name])
    return kept

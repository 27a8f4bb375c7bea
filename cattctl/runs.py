"""The run folder: what training leaves and export reads."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn

from cattctl.engine.files import whole_file, write_text
from cattctl.engine.manifest import Claim, Decision, Fingerprint, Tiling, TissueRule
from cattctl.errors import CattctlError
from cattctl.models.extractors import Extractor
from cattctl.models.head import Head, HeadSpec
from cattctl.records import parse_record
from cattctl.version import VERSION

FORMAT = 1
SETTINGS = "run.json"
EXTRACTOR = "extractor.safetensors"
RESULTS = ("predictions.csv", "metrics.json", "audit.json", "report.html")


@dataclass(frozen=True)
class RunSlide:
    slide_id: str
    label: str | None
    fold: int | None = None  # a fold that held it out
    path: str | None = None  # of the slide, if the run had slides
    features: str | None = None  # relative to the run, or absolute
    mpp: float | None = None


@dataclass(frozen=True)
class Run:
    head: HeadSpec
    decision: Decision
    slides: tuple[RunSlide, ...]
    fingerprint: Fingerprint | None = None
    claim: Claim | None = None  # what another tool's training features said of themselves
    imported: bool = False  # if so, `fingerprint` is only the user's word
    tissue: TissueRule = field(default_factory=TissueRule)
    training: dict[str, Any] = field(default_factory=dict)  # for the record: nothing reads it
    producer: str = f"cattctl {VERSION}"
    format: int = FORMAT


@dataclass(frozen=True)
class References:
    """The user's own slides with their feature files, and the probabilities that their own code gave."""

    slides: tuple[RunSlide, ...]
    predictions: dict[str, tuple[float, ...]]


def fingerprint_of(extractor: Extractor) -> Fingerprint:
    return Fingerprint(
        extractor.name,
        extractor.encoder.identity,
        extractor.weights_sha256(),
        extractor.pooling,
        *extractor.encoder.norm,
        extractor.input_size,
        Tiling(extractor.tile_size, extractor.mpp),
        extractor.width,
        extractor.encoder.resize,
    )


def head_path(folder: Path, fold: int | None = None) -> Path:
    return folder / ("head.safetensors" if fold is None else f"folds/{fold}.safetensors")


def _save_weights(path: Path, module: nn.Module) -> None:
    with whole_file(path) as partial:
        save_file({name: tensor.contiguous() for name, tensor in module.state_dict().items()}, partial)


def save_heads(folder: Path, final: Head, folds: Sequence[Head] = (), extractor: Extractor | None = None) -> None:
    """The settings go first and come last, so a run that is cut short never passes for a finished one."""
    for stale in (
        *(folder / name for name in (SETTINGS, EXTRACTOR, *RESULTS)),
        *folder.glob("folds/[0-9]*.safetensors"),
    ):
        stale.unlink(missing_ok=True)
    for fold, head in ((None, final), *enumerate(folds)):
        _save_weights(head_path(folder, fold), head)
    if extractor:
        _save_weights(folder / EXTRACTOR, extractor.network)


def save_run(folder: Path, run: Run) -> None:
    write_text(folder / SETTINGS, json.dumps(asdict(run), indent=1) + "\n")


def load_run(folder: Path) -> Run:
    try:
        match data := json.loads((folder / SETTINGS).read_bytes()):
            case {"format": int(version)} if version > FORMAT:
                raise CattctlError(
                    f"{folder} is a newer run (format {version}) than this release reads. Upgrade cattctl."
                )
        return parse_record(Run, data)
    except FileNotFoundError as error:
        raise CattctlError(
            f"{folder} is not a finished run: it has no {SETTINGS}. Run `cattctl train` to its end."
        ) from error
    except ValueError as error:
        raise CattctlError(f"{folder / SETTINGS} is damaged: {error}") from error


def load_head(folder: Path, run: Run, fold: int | None = None) -> Head:
    path = head_path(folder, fold)
    try:
        head = Head(run.head)
        head.load_state_dict(load_file(path))
    except (OSError, SafetensorError, RuntimeError, TypeError) as error:
        raise CattctlError(f"{path} is missing or damaged: {error}") from error
    return head

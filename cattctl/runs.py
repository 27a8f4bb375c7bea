"""The run folder: what training leaves and export reads."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn

from cattctl.engine.files import whole_file, write_text
from cattctl.engine.manifest import Decision, Fingerprint, Tiling, TissueRule
from cattctl.errors import CattctlError
from cattctl.models.extractors import Extractor
from cattctl.models.head import Head, HeadSpec
from cattctl.records import parse_record
from cattctl.version import VERSION

FORMAT = 1
SETTINGS = "run.json"
EXTRACTOR = "extractor.safetensors"


@dataclass(frozen=True)
class RunSlide:
    slide_id: str
    label: str
    fold: int | None = None  # the fold that held it out
    path: str | None = None  # of the slide, if the run had slides
    features: str | None = None  # relative to the run, or absolute
    mpp: float | None = None


@dataclass(frozen=True)
class Run:
    head: HeadSpec
    decision: Decision
    slides: tuple[RunSlide, ...]
    fingerprint: Fingerprint | None = None
    tissue: TissueRule = field(default_factory=TissueRule)
    training: dict[str, Any] = field(default_factory=dict)  # for the record: nothing reads it
    producer: str = f"cattctl {VERSION}"
    format: int = FORMAT


def fingerprint_of(extractor: Extractor, mpp: float) -> Fingerprint:
    return Fingerprint(
        extractor.name,
        extractor.architecture,
        extractor.weights_sha256(),
        extractor.pooling,
        extractor.mean,
        extractor.std,
        extractor.input_size,
        Tiling(extractor.tile_size, mpp),
        extractor.width,
    )


def head_path(folder: Path, fold: int | None = None) -> Path:
    return folder / ("head.safetensors" if fold is None else f"folds/{fold}.safetensors")


def save_weights(path: Path, module: nn.Module) -> None:
    with whole_file(path) as partial:
        save_file({name: tensor.contiguous().clone() for name, tensor in module.state_dict().items()}, partial)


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
    head, path = Head(run.head), head_path(folder, fold)
    try:
        head.load_state_dict(load_file(path))
    except (OSError, SafetensorError, RuntimeError) as error:
        raise CattctlError(f"{path} is missing or damaged: {error}") from error
    return head.eval().requires_grad_(False)

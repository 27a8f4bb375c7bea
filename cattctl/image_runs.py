"""The run folder of a multi-label model."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from safetensors import SafetensorError
from safetensors.torch import load_file

from cattctl.engine.files import write_text
from cattctl.engine.manifest import Decision, ImageRule
from cattctl.errors import CattctlError
from cattctl.models.multilabel.model import ImageModel, restore_model
from cattctl.models.multilabel.spec import ImageSpec
from cattctl.runs import SETTINGS, read_settings, save_weights
from cattctl.version import VERSION

FORMAT = 2  # a release that knows only slides takes it for a newer run
WEIGHTS = "model.safetensors"


@dataclass(frozen=True)
class RunImage:
    path: str
    labels: tuple[str, ...]
    learned: bool  # by the final model


@dataclass(frozen=True)
class ImageRun:
    model: ImageSpec
    image: ImageRule
    decision: Decision
    images: tuple[RunImage, ...]
    licence: str  # the backbone's
    training: dict[str, Any] = field(default_factory=dict)  # for the record: nothing reads it
    kind: Literal["image"] = "image"
    producer: str = f"cattctl {VERSION}"
    format: int = FORMAT


def is_image_run(folder: Path) -> bool:
    try:
        return bool(json.loads((folder / SETTINGS).read_bytes())["kind"] == "image")
    except (OSError, ValueError, KeyError, TypeError):
        return False


def save_image_run(folder: Path, run: ImageRun, model: ImageModel, texts: Mapping[str, str]) -> None:
    """The settings go first and come last, so a run that is cut short never passes for a finished one."""
    (folder / SETTINGS).unlink(missing_ok=True)
    save_weights(folder / WEIGHTS, model)
    for name, text in {**texts, SETTINGS: json.dumps(asdict(run), indent=1) + "\n"}.items():
        write_text(folder / name, text)


def load_image_run(folder: Path) -> tuple[ImageRun, ImageModel]:
    run = read_settings(folder, ImageRun, FORMAT)
    try:
        return run, restore_model(run.model, load_file(folder / WEIGHTS))
    except (OSError, SafetensorError, RuntimeError, KeyError) as error:
        raise CattctlError(f"{folder / WEIGHTS} is missing or damaged: {error!s:.300}") from error

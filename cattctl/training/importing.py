"""`cattctl.import_checkpoint`: from another tool's checkpoint to a run."""

import threading
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from torch import nn

from cattctl import runs
from cattctl.aliases import PathLike, Progress
from cattctl.engine.bundle.manifest import Decision
from cattctl.errors import CattctlError, UsageError, refuse_settings
from cattctl.exporting.encoders import ByColour, choose_encoder, read_norm
from cattctl.files import sha256_of
from cattctl.models.aggregators.nystrom import Keep
from cattctl.models.head import HeadSpec
from cattctl.models.importers import Unstated, import_head
from cattctl.runs import Run
from cattctl.training import overwriting
from cattctl.training.monitor import Monitor
from cattctl.training.options import (
    CHOICES,
    named,
    read_choice,
    read_input_file,
    read_list,
    read_output_folder,
    read_true_or_false,
)

STEP = "Importing the checkpoint"


def import_checkpoint(
    checkpoint: PathLike,
    *,
    classes: str | Sequence[str],
    output: PathLike,
    thresholds: str | float | Sequence[float] | None = None,
    keep: Keep | None = None,
    value_relu: bool = False,
    average: bool = False,
    extractor: PathLike | None = None,
    weights: PathLike | None = None,
    tile_size: int | None = None,
    mpp: float | None = None,
    icc: str | None = None,
    mean: ByColour | None = None,
    std: ByColour | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
    cancel: threading.Event | None = None,
) -> Run:
    """Make a run of a DSMIL, CLAM, MIL-Lab ABMIL or TransMIL checkpoint, ready to export.

    Its results are `review` until `export` has checked it against predictions from the code that trained it.

    Args:
        checkpoint: The file of weights.
        classes: Their names, in the order of the checkpoint's outputs. A single output stands for the last of two.
        output: The run folder.
        thresholds: One for each output, as the training code saved them. Without them, the likeliest class wins.
        keep: For TransMIL: "first" if it was trained with nystrom-attention 0.0.9, and otherwise "last".
        value_relu: For DSMIL with a linear query: whether its code is from September 2022 or later.
        average: For DSMIL: whether it was trained with dsmil-wsi's `--average`. The thresholds are then for the sum
            of two probabilities, from 0 to 2.
        extractor: The name or ONNX file of the encoder that made its features. It needs `tile_size` and `mpp`.
        weights: A file of the encoder's weights, in place of a download.
        tile_size: The side of the training tiles, in pixels.
        mpp: The training tiles' microns per pixel.
        icc: "srgb" if the slides' colour profiles were applied to the tiles, and otherwise "ignore".
        mean: What the encoder subtracts from red, green and blue, on a scale of 0 to 1. An ONNX file needs it.
        std: What it then divides them by.
        overwrite: Whether to replace a finished run that has other settings or weights.
        progress: Called with a step's name, how much of it is done, and its total.
        cancel: Set it from any thread to stop the work.

    Raises:
        CattctlError: An option or the checkpoint cannot be used, or `output` holds another run.
        Cancelled: `cancel` was set.

    Example:
        run = cattctl.import_checkpoint("model.pt", classes=["normal", "tumour"], output="run/")
    """
    path = read_input_file(checkpoint)
    folder = read_output_folder(output)
    names = _read_classes(classes)
    norm = read_norm(mean, std)
    _check_encoder_options(extractor, weights=weights, tile_size=tile_size, mpp=mpp, icc=icc, mean=norm)
    if keep is not None:
        read_choice("keep", keep, CHOICES["keep"])
    overwrite = read_true_or_false("overwrite", overwrite)

    unstated = Unstated(keep, read_true_or_false("value_relu", value_relu), read_true_or_false("average", average))
    monitor = Monitor(progress, cancel)
    monitor(STEP, 0, 1)
    head = import_head(path, unstated)
    expected = max(2, head.spec.outputs)
    if len(names) != expected:
        raise CattctlError(f"{path} tells {expected} classes apart, but {named('classes')} names {len(names)}.")
    stated_thresholds = _read_thresholds(thresholds, head.spec)
    encoder = None
    if extractor:
        encoder = choose_encoder(extractor, tile_size, Path(weights) if weights else None, mpp, icc, norm)
    if encoder and encoder.width != head.spec.width:
        raise CattctlError(f"{path} takes {head.spec.width} features, but {encoder.name} makes {encoder.width}.")

    inputs = {
        "command": "import",
        "the checkpoints": overwriting.digest_of(sha256_of(path)),
        "classes": names,
        "thresholds": stated_thresholds,
        **asdict(unstated),
        **overwriting.encoder_inputs(encoder),
    }
    if not overwrite:
        overwriting.require_same_run(folder, inputs)
    record = runs.SlideRun(
        head.spec,
        _decision(names, stated_thresholds, head.spec),
        slides=(),
        fingerprint=runs.fingerprint_of(encoder) if encoder else None,
        imported=True,
        training={"inputs": inputs},
    )
    modules: dict[str, nn.Module] = {runs.HEAD: head}
    if encoder:
        modules[runs.ENCODER] = encoder.network
    monitor(STEP, 1, 1)
    return runs.save_run(folder, record, modules, {})


def _read_classes(classes: str | Sequence[str]) -> tuple[str, ...]:
    names = read_list(classes)
    distinct = {name.casefold() for name in names}
    if not all(names) or len(distinct) < max(2, len(names)):
        raise UsageError(f"{named('classes')} needs two or more distinct names, such as normal and tumour.")
    return names


def _check_encoder_options(extractor: PathLike | None, **options: object) -> None:
    """Refuse an encoder without its tiles, and its options without an encoder."""
    if not extractor:
        refuse_settings("without --extractor", **options)
    elif options["tile_size"] is None or options["mpp"] is None:
        raise UsageError(
            f"{named('extractor')} needs {named('tile_size')} and {named('mpp')}: "
            "a checkpoint does not say what tiles it saw."
        )


def _read_thresholds(thresholds: str | float | Sequence[float] | None, spec: HeadSpec) -> tuple[float, ...] | None:
    """Return the stated thresholds, as the head's probabilities meet them, or None if none are stated.

    To average, dsmil-wsi adds two probabilities, whereas the head takes their mean.
    """
    stated = read_list(thresholds)
    if not stated:
        return None
    highest = 2 if spec.average else 1
    try:
        values = [float(value) for value in stated]
    except ValueError:
        values = []
    if len(values) != spec.outputs or not all(0 < value < highest for value in values):
        raise UsageError(
            f"{named('thresholds')} needs a number between 0 and {highest} for each output, "
            f"and there are {spec.outputs}."
        )
    return tuple(value / highest for value in values)


def _decision(classes: tuple[str, ...], thresholds: tuple[float, ...] | None, spec: HeadSpec) -> Decision:
    """Return the decision rule, which has a threshold for each class even if the head has a single output."""
    assert spec.link != "identity"  # only classifiers are imported
    if thresholds is None:
        equal = 0.5 if spec.link == "sigmoid" else 1 / spec.outputs
        thresholds = (equal,) * spec.outputs
    if spec.outputs == 1:
        thresholds = (1 - thresholds[0], thresholds[0])
    return Decision(classes, thresholds, spec.link)

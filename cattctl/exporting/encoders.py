"""Loading the encoder that a caller names, or that a run recorded, whether it is a PyTorch model or an ONNX file."""

import math
import os
from collections.abc import Sequence
from pathlib import Path

from cattctl.aliases import PathLike
from cattctl.engine.bundle.manifest import Fingerprint
from cattctl.errors import UsageError, refuse_settings
from cattctl.exporting import own_encoder
from cattctl.models.encoders.catalogue import IMAGENET, Norm
from cattctl.models.encoders.encoder import EncoderModule, check_encoder_settings, load_encoder, load_entry
from cattctl.models.encoders.names import recorded_entry

ByColour = str | float | Sequence[float]  # one number for all colours, or three. Text has commas between them


def choose_encoder(
    extractor: PathLike,
    tile_size: int | None = None,
    weights: Path | None = None,
    mpp: float | None = None,
    icc: str | None = None,
    norm: Norm | None = None,
) -> EncoderModule:
    """Return the encoder of this name or ONNX file. `load_encoder` explains the other arguments."""
    name = os.fspath(extractor)
    if not own_encoder.is_onnx_file(name):
        return load_encoder(name, tile_size, weights, mpp, icc, norm)
    refuse_settings("with an ONNX file, which holds its own", weights=weights)
    check_encoder_settings(tile_size, None, mpp, icc)
    if not Path(name).is_file():
        raise UsageError(f"extractor (--extractor) names {name}, and there is no such file.")
    if not norm:
        mean, std = (",".join(map(str, values)) for values in IMAGENET)
        raise UsageError(
            f"An ONNX file does not say how its pixels are normalised, so {name} needs mean and std. For ImageNet's, "
            f"give --mean {mean} --std {std}. If it takes pixels from 0 to 1, give --mean 0 --std 1."
        )
    return own_encoder.load_onnx_encoder(Path(name), norm, tile_size, mpp, icc)


def recorded_encoder(fingerprint: Fingerprint, weights: Path | None) -> EncoderModule:
    """Return the encoder that a fingerprint describes, with the weights that its run keeps or else by download."""
    tiling = fingerprint.tiling
    if fingerprint.architecture == own_encoder.ARCHITECTURE:
        encoder: EncoderModule = own_encoder.restore_onnx_encoder(fingerprint, weights)
    else:
        name = fingerprint.extractor
        norm = (fingerprint.mean, fingerprint.std)
        entry = recorded_entry(name, fingerprint.architecture, norm, fingerprint.input_size, fingerprint.resize)
        encoder = load_entry(name, entry, tiling.size, weights, tiling.mpp, tiling.icc)
    return encoder.with_normalised_stain(tiling.normalised)


def read_norm(mean: ByColour | None, std: ByColour | None) -> Norm | None:
    """Return the normalisation that the caller stated, or None if they stated none."""
    if mean is None and std is None:
        return None
    if mean is None or std is None:
        raise UsageError("Give both mean and std (--mean, --std), or neither.")
    deviations = _by_colour("std", std)
    if 0 in deviations:
        raise UsageError("std (--std) must be above 0.")
    return _by_colour("mean", mean), deviations


def _by_colour(name: str, given: ByColour) -> tuple[float, ...]:
    parts = given.strip("()[] ").split(",") if isinstance(given, str) else given
    try:
        values = tuple(map(float, parts)) if hasattr(parts, "__iter__") else (float(parts),)
    except (TypeError, ValueError):
        values = (math.nan,)
    if len(values) not in (1, 3) or not all(0 <= value <= 1 for value in values):
        raise UsageError(
            f"{name} (--{name}) must be one number, or one each for red, green and blue, and not {given!r}. "
            "Each is from 0 to 1, so divide any that are for pixels from 0 to 255 by 255."
        )
    return values * 3 if len(values) == 1 else values

"""The sets of features that a comparison tries: several folders of them, or several encoders."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cattctl.errors import UsageError, refuse_settings
from cattctl.exporting.own_encoder import is_onnx_file
from cattctl.training.options import named, one_or_several
from cattctl.training.overwriting import SEED_SUFFIX

Keywords = dict[str, Any]

ONLY_SET = ""  # the name of a set that has no other beside it, which no setting's name need mention


def feature_sets(keywords: Keywords) -> dict[str, Keywords]:
    """Return, by each set's name, the keywords of a comparison that has that set alone."""
    folders = one_or_several(keywords.get("features"))
    encoders = [os.fspath(encoder) for encoder in one_or_several(keywords.get("extractor"))]
    weights = weights_by_encoder(keywords.get("weights"), encoders)
    first_encoder = encoders[0] if encoders else None
    first = keywords | {
        "features": folders[0] if folders else None,
        "extractor": first_encoder,
        "weights": weights.get(first_encoder),
    }
    if len(folders) > 1:
        names = names_of([Path(os.path.abspath(folder)).parts for folder in folders], "features")  # noqa: PTH100
        return {name: first | {"features": folder} for name, folder in zip(names, folders, strict=True)}
    if len(encoders) <= 1:
        return {ONLY_SET: first}

    if not any(map(is_onnx_file, encoders)):
        refuse_settings("with several encoders and no ONNX file", mean=keywords.get("mean"), std=keywords.get("std"))
    sets = {}
    names = names_of([Path(encoder).parts for encoder in encoders], "extractor")
    for name, encoder in zip(names, encoders, strict=True):
        sets[name] = first | {"extractor": encoder, "weights": weights.get(encoder)}
        if not is_onnx_file(encoder):  # a named encoder keeps its own normalisation
            sets[name] |= {"mean": None, "std": None}
        if keywords.get("slides") and not keywords.get("cache"):  # or one encoder's files would replace another's
            sets[name]["cache"] = Path(keywords["output"], "features", name)
    return sets


def weights_by_encoder(given: Any, encoders: Sequence[str]) -> dict[str | None, Any]:
    """Return each encoder's file of weights. With several encoders, each file must say whose it is."""
    if isinstance(given, Mapping):
        pairs = list(given.items())
    else:
        pairs = [_encoder_and_file(each, encoders) for each in one_or_several(given)]
    by_encoder = dict(pairs)
    if len(by_encoder) < len(pairs):
        raise UsageError(f"{named('weights')} gives two files for one encoder.")
    known: Sequence[str | None] = encoders or (None,)
    if unknown := [encoder for encoder in by_encoder if encoder not in known]:
        raise UsageError(f"{named('weights')} names {unknown[0]}, which is not one of the encoders.")
    return by_encoder


def _encoder_and_file(value: Any, encoders: Sequence[str]) -> tuple[str | None, Any]:
    """Read `ENCODER=FILE`, or the file of the only encoder. None stands for the default encoder."""
    encoder, _, file = os.fspath(value).partition("=")
    if encoder in encoders and file:
        return encoder, file
    if len(encoders) > 1:
        raise UsageError(
            f"With several encoders, give {named('weights')} as ENCODER=FILE, such as {encoders[-1]}=weights.pth. "
            f"{value} starts with none of {', '.join(encoders)}."
        )
    return (encoders[0] if encoders else None), value


def names_of(paths: Sequence[tuple[str, ...]], option: str) -> list[str]:
    """Name each path by as few of its last parts as tell them all apart. CLAM calls every such folder `h5_files`."""
    for count in range(1, max(map(len, paths)) + 1):
        names = [_as_folder_name("-".join(parts[-count:])) for parts in paths]
        if all(names) and len({name.casefold() for name in names}) == len(names):
            return names
    raise UsageError(f"{named(option)} has the same value twice, or two that cannot be told apart by name.")


def _as_folder_name(text: str) -> str:
    stem = re.sub(r"\.(npz|onnx)$", "", text)
    plain = re.sub(r"[^\w.]+", "-", stem)
    return plain.replace(SEED_SUFFIX, "-seed-").strip("-.")

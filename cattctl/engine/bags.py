"""A slide's features, and the files that hold them."""

import json
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cattctl.engine.files import whole_file
from cattctl.engine.manifest import Fingerprint, TissueRule
from cattctl.engine.slides import require_file
from cattctl.engine.slides.base import unreadable
from cattctl.engine.tiles import Layout
from cattctl.errors import Rejected
from cattctl.records import parse_record

FORMAT = 1
SUFFIXES = frozenset({".h5", ".npy"})


@dataclass(frozen=True)
class Origin:
    """How the features were made. A file of another tool has none."""

    fingerprint: Fingerprint
    tissue: TissueRule
    precision: str
    # The slide's size and time, the mpp override, and the graph's hash unless it is fp32.
    # Features are made again when this changes.
    stamp: str


@dataclass(frozen=True)
class Bag:
    features: NDArray[np.float32]
    layout: Layout | None = None
    origin: Origin | None = None


def write_bag(path: Path, bag: Bag) -> None:
    import h5py

    assert bag.layout and bag.origin
    with whole_file(path) as partial, h5py.File(partial, "w") as file:
        file["features"], file["coords"] = bag.features, bag.layout.coords
        file["coords"].attrs["patch_size_level0"] = bag.layout.span
        file.attrs.update(
            cattctl_format=FORMAT, origin=json.dumps(asdict(bag.origin)), mpp=bag.layout.mpp, reader=bag.layout.reader
        )


def read_bag(path: Path, key: str | None = None) -> Bag:
    """An `.h5` or `.npy` file, or the array `key` of an `.npz`."""
    require_file(path)
    with reporting_damage():
        if key is not None:
            with np.load(path, allow_pickle=False) as archive:
                return Bag(_checked(archive[key]))
        if path.suffix.lower() == ".npy":
            return Bag(_checked(np.lib.format.open_memmap(path, "r")))
        return _read_h5(path)


def read_current(path: Path, origin: Origin) -> Bag | None:
    """The stored features, if they are whole and were made in just this way."""
    try:
        bag = read_bag(path)
    except Rejected:
        return None
    return bag if bag.origin == origin else None


def slide_stamp(path: Path, slide_mpp: float | None, graph_sha256: str = "") -> str:
    require_file(path)
    stat = path.stat()
    return f"{stat.st_size} {stat.st_mtime_ns} {slide_mpp and float(slide_mpp)} {graph_sha256}".strip()


@contextmanager
def reporting_damage() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise unreadable(f"it is damaged, or not a feature file ({error})") from error


def _read_h5(path: Path) -> Bag:
    import h5py

    with h5py.File(path, "r") as file:
        features, attributes = _checked(file["features"][()]), file.attrs
        if "cattctl_format" not in attributes:
            return Bag(features)
        if attributes["cattctl_format"] > FORMAT:
            raise Rejected("unreadable", "A newer release wrote this feature file. Upgrade cattctl.")
        coords = file["coords"]
        if coords.shape != (len(features), 2):
            raise ValueError("its coords do not match its features")
        layout = Layout(
            coords[()], int(coords.attrs["patch_size_level0"]), float(attributes["mpp"]), attributes["reader"]
        )
        return Bag(features, layout, parse_record(Origin, json.loads(attributes["origin"])))


def _checked(array: NDArray[Any]) -> NDArray[np.float32]:
    if array.size == 0:
        raise Rejected("no_tissue", "The feature file holds no tiles. Check that the slide has tissue.")
    if array.ndim != 2 or array.dtype.kind != "f":
        raise ValueError(f"expected floats with a row a tile, found {array.dtype} of shape {array.shape}")
    with np.errstate(over="ignore"):
        features = array.astype(np.float32, order="C", subok=False, copy=not array.flags.owndata)
    if not np.isfinite(features).all():
        raise Rejected("not_finite", "The features hold NaN or infinity. Make them again.")
    return features

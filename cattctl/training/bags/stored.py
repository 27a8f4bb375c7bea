"""Where a bag's features wait between uses: in memory, or in their file."""

import mmap
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from cattctl.cohort.recognition import sketch_of
from cattctl.engine.features.bag import DAMAGE, Bag
from cattctl.engine.features.hdf5 import open_hdf5
from cattctl.engine.features.origin import Origin
from cattctl.engine.features.other_tools import read_bag
from cattctl.engine.slides import file_version
from cattctl.errors import CattctlError, Rejected
from cattctl.files import NPY_LOCK
from cattctl.results import Request

Features = NDArray[np.float32]  # a row for each tile, in the order that training uses


class Stored(Protocol):
    """A bag's features, which have been checked once."""

    @property
    def is_held(self) -> bool:
        """Whether they are in memory."""

    def read(self) -> Features:
        """Return them. Never write to the array, and drop it soon, since it may be a map of the file."""


@dataclass(frozen=True)
class Held:
    """Features that stay in memory."""

    features: Features
    is_held = True

    def read(self) -> Features:
        return self.features


@dataclass(frozen=True)
class Joined:
    """The features of several bags, one after another."""

    parts: tuple[Stored, ...]

    @property
    def is_held(self) -> bool:
        return all(part.is_held for part in self.parts)

    def read(self) -> Features:
        return np.concatenate([part.read() for part in self.parts])


@dataclass(frozen=True)
class _Block:
    """Where a file has its features as one plain array."""

    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    rows: NDArray[np.intp] | None  # those that put the tiles in order, if they are not stored so

    def map(self, path: Path) -> Features:
        """Return the features. They are not copied if the file has them in order, and as float32."""
        with path.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)  # PyTorch takes no read-only array
        mapped.madvise(mmap.MADV_SEQUENTIAL)
        array = np.frombuffer(mapped, self.dtype, self.shape[0] * self.shape[1], self.offset).reshape(self.shape)
        if self.rows is not None:
            array = array[self.rows]
        # PyTorch widens float16 several times as fast as NumPy does.
        return torch.from_numpy(np.require(array, requirements="A")).float().numpy()


@dataclass(frozen=True)
class _InFile:
    """Features that are mapped from their file at each use, or read from it if they are not one plain array there."""

    source: Request
    version: tuple[int, ...]  # of the file that was checked
    block: _Block | None
    origin: Origin | None
    tiles: int
    sketch: tuple[float, ...]
    is_held = False

    def read(self) -> Features:
        path = Path(self.source.path)
        with suppress(OSError, Rejected):
            if self.block and file_version(path) == self.version:
                return self.block.map(path)
            # A file that was only touched, or copied anew, still has the same features.
            bag = read_in_order(self.source)
            if (bag.origin, len(bag.features), sketch_of(bag.features)) == (self.origin, self.tiles, self.sketch):
                return np.asarray(bag.features)
        raise CattctlError(f"{path} changed during training, or can no longer be read. Train again.")


def read_in_order(source: Request) -> Bag:
    """Read and check a bag, with its tiles in the order that training uses."""
    return read_bag(Path(source.path), source.key).in_order("yx")


def read_and_locate(source: Request) -> tuple[Bag, Stored]:
    """Return a checked bag with its tiles in order, and a way to get its features from the file again.

    Raises:
        Rejected: The file is damaged, or does not hold one slide's features.
    """
    path = Path(source.path)
    version: tuple[int, ...] = ()
    with suppress(OSError):  # reading the bag will say what is wrong
        version = file_version(path)
    as_stored = read_bag(path, source.key)
    block = _find_block(path, as_stored)
    bag = as_stored.in_order("yx")
    return bag, _InFile(source, version, block, bag.origin, len(bag.features), sketch_of(bag.features))


def _find_block(path: Path, as_stored: Bag) -> _Block | None:
    """Return where the file has these features as one plain array, or None if they are compressed or in pieces."""
    offset = None
    with suppress(*DAMAGE):
        if path.suffix.lower() == ".npy":
            with NPY_LOCK:
                array = np.lib.format.open_memmap(path, "r")
            dtype = array.dtype
            offset = array.offset if array.flags.c_contiguous else None
        elif path.suffix.lower() == ".h5":
            with open_hdf5(path) as file:
                dataset = file["feats" if "feats" in file else "features"]
                dtype = dataset.dtype
                offset = dataset.id.get_offset()
    if offset is None or dtype not in (np.float16, np.float32, np.float64):
        return None
    # HDF5 also has floats of other layouts, which it converts as it reads.
    last_tile = as_stored.features[-1]
    before_last = (as_stored.features.size - last_tile.size) * dtype.itemsize
    in_file = np.fromfile(path, dtype, last_tile.size, offset=offset + before_last)
    if not np.array_equal(in_file.astype(np.float32), last_tile):
        return None
    return _Block(offset, dtype, as_stored.features.shape, as_stored.rows_in_order("yx"))

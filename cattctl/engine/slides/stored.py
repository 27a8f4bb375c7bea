"""One image that is stored as a plain grid of compressed tiles, as in TIFF and DICOM."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from cattctl.engine.slides.base import BAND, BLANK, Fill, Pixels, Points, Samples, unreadable
from cattctl.engine.slides.codecs import DECODE_ERRORS, as_rgb
from cattctl.engine.slides.compiled import core
from cattctl.engine.slides.mosaic import Size, blocks_to_keep, mosaic
from cattctl.errors import Rejected

MAX_CORE_SIDE = 2048
MAX_STORED_PIXELS = 16 << 20  # in one tile or strip
MAX_STORED_TILES = 1 << 24  # in one level
MAX_STRIP_WIDTH = 1 << 16
SEARCHED_PIXELS = 16 << 20  # of an uncompressed image, for its tiles with the most detail

Decode = Callable[[int], Samples]  # a stored tile by its number, row by row


@dataclass(frozen=True)
class Jpegs:
    """What the C core needs to read a level itself."""

    file: int
    ycbcr: bool
    tables: bytes
    extents: NDArray[np.uint64]


@dataclass(frozen=True, eq=False)
class StoredLevel:
    size: Size
    tile: Size
    lengths: NDArray[np.int64]  # the bytes of each tile, and 0 for one that was never stored
    decode: Decode
    jpegs: Jpegs | None = None
    recoloured: bool = False  # its colours are not coded as its header says
    bits: int = 16  # that are in use, if its samples have 16

    @cached_property
    def present(self) -> NDArray[np.bool_]:
        """Mark the stored tiles, as (rows, columns)."""
        return self.lengths.reshape(grid_shape(self.size, self.tile)) > 0

    @cached_property
    def detailed_tiles(self) -> list[int]:
        """List some stored tiles, those with the most detail first."""
        stored = np.flatnonzero(self.lengths)
        if np.unique(self.lengths[stored]).size > 2:  # detail takes bytes, unless nothing is compressed
            return list(stored[np.argsort(-self.lengths[stored], kind="stable")[:64]].tolist())
        searched = evenly(stored, max(4, SEARCHED_PIXELS // (self.tile[0] * self.tile[1])))
        detail = {number: _detail(samples) for number, samples in decodable(self.decode, searched)}
        return sorted(detail, key=lambda number: -detail[number])[:64]

    def corner(self, number: int) -> tuple[int, int]:
        """Return the (x, y) at which a tile starts."""
        row, column = divmod(number, self.present.shape[1])
        return column * self.tile[0], row * self.tile[1]

    def load(self, column: int, row: int) -> Pixels:
        """Decode one tile, without its padding. One that was never stored is white."""
        if not self.present[row, column]:
            return np.broadcast_to(np.uint8(BLANK), (*self.tile[::-1], 3))
        try:
            pixels = as_rgb(self.decode(row * self.present.shape[1] + column), self.bits)
        except DECODE_ERRORS as error:
            raise unreadable(f"a tile is damaged ({error})") from error
        return pixels[: self.size[1] - row * self.tile[1], : self.size[0] - column * self.tile[0]]

    def filler(self, span: int, at_once: int = 1) -> Fill:
        """Read squares as they are stored, through the C core if it takes this level."""
        if core and self.jpegs:
            return _core_filler(self.open_in_core(span, at_once), span)
        return mosaic(self.size, self.tile, self.load, span, self.tiles_to_keep(span, at_once))

    def square(self, x: int, y: int, span: int, size: int) -> Pixels:
        """Read one square, resampled to `size`."""
        batch = np.empty((1, size, size, 3), np.uint8)
        self.filler(span)(np.array([[x, y]], np.int64), batch)
        return np.asarray(batch[0])

    def open_in_core(self, span: int, at_once: int = 1) -> object:
        assert self.jpegs
        layout = self.size, self.tile, self.jpegs.ycbcr, self.jpegs.tables, self.jpegs.extents
        try:
            return core.open_level(self.jpegs.file, *layout, self.tiles_to_keep(span, at_once))
        except (ValueError, TypeError, OverflowError) as error:
            raise unreadable(error) from error

    def tiles_to_keep(self, span: int, at_once: int) -> int:
        return blocks_to_keep(self.size[0], self.tile, span, at_once, self.band)

    @property
    def band(self) -> int:
        """A strip is decoded whole, so it is used whole."""
        return max(BAND, self.tile[0])


def grid_shape(size: Size, tile: Size) -> tuple[int, int]:
    """Count the rows and columns of tiles."""
    return -(-size[1] // tile[1]), -(-size[0] // tile[0])


def tile_count(size: Size, tile: Size) -> int:
    """Count a level's tiles, and refuse one that is past the limits."""
    if min(*size, *tile) < 1:
        raise ValueError("a level or its tiles have no size")
    rows, columns = grid_shape(size, tile)
    count = rows * columns
    if tile[0] * tile[1] > MAX_STORED_PIXELS or tile[0] > MAX_STRIP_WIDTH or count > MAX_STORED_TILES:
        found = f"{count:,} pieces of {tile[0]} x {tile[1]} px"
        raise Rejected("too_large", f"A level is stored in {found}. Save the slide in tiles of 256 to 2,048 px.")
    return count


def read_extent(file: int, offset: int, size: int, tile: Size) -> bytes:
    """Read a tile's bytes. They are not mapped: a file that shrinks while it is open must not kill the process."""
    if not 0 <= size <= 32 * tile[0] * tile[1] + (16 << 20):
        raise ValueError("it has an impossible size")
    if len(data := os.pread(file, size, offset)) < size:
        raise ValueError("it lies past the end of the file")
    return data


def evenly(numbers: NDArray[np.intp], count: int) -> list[int]:
    """Pick up to `count` of them, from all over. An even step could pick one column of a grid."""
    if len(numbers) > count:
        golden_steps = np.arange(count) * (5**0.5 - 1) / 2 % 1
        numbers = numbers[np.unique((golden_steps * len(numbers)).astype(int))]
    return list(numbers.tolist())


def decodable(decode: Decode, numbers: list[int]) -> Iterator[tuple[int, Samples]]:
    """Decode sample tiles. Damage is passed over here, and reported when the tile itself is wanted."""
    for number in numbers:
        try:
            yield number, decode(number)
        except DECODE_ERRORS:
            continue


def _detail(samples: Samples) -> float:
    green = samples[::4, ::4, 1].astype(np.float32)
    return float(np.abs(np.diff(green)).sum())


def _core_filler(handle: object, span: int) -> Fill:
    def fill(origins: Points, batch: Pixels) -> None:
        try:
            core.read(handle, np.ascontiguousarray(origins, np.int64), span, batch.shape[1], batch)
        except ValueError as error:
            raise unreadable(error) from error

    return fill

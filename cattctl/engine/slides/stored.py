"""A slide whose levels are plain grids of compressed tiles, as in TIFF and DICOM."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cattctl.engine.slides.base import BAND, BLANK, Box, Fill, Level, Pixels, Points, Slide, unreadable
from cattctl.engine.slides.compiled import core
from cattctl.engine.slides.mosaic import Size, blocks_to_keep, mosaic
from cattctl.errors import Rejected

MAX_CORE_SIDE = 2048
MAX_STORED_PIXELS = 16 << 20  # in one tile or strip
MAX_STORED_TILES = 1 << 24  # in one level
MAX_STRIP_WIDTH = 1 << 16


@dataclass(frozen=True)
class Jpegs:
    """What the C core needs to read a level itself."""

    file: int
    ycbcr: bool
    tables: bytes
    extents: NDArray[np.uint64]


@dataclass(frozen=True)
class StoredLevel:
    size: Size
    tile: Size
    decode: Callable[[int], Pixels | None]  # by number, row by row. None for a tile that was never stored
    jpegs: Jpegs | None = None


class StoredSlide(Slide):
    def __init__(self, parser: str, stored: list[StoredLevel], cleanup: ExitStack) -> None:
        self._stored = stored = sorted(stored, key=lambda level: -level.size[0])
        width, height = stored[0].size
        # OpenSlide's definition of the downsample, so that all readers lay the same grid.
        self.levels = [Level(*x.size, (width / x.size[0] + height / x.size[1]) / 2) for x in stored]
        self.bounds, self.has_jpegs = Box(0, 0, width, height), any(level.jpegs for level in stored)
        self.reader = "native" if core and stored[0].jpegs else parser
        self.band = max(BAND, stored[0].tile[0])  # a strip is decoded whole, so it is used whole
        self._cleanup = cleanup.pop_all()

    def filler(self, level: int, span: int, at_once: int = 1) -> Fill:
        stored = self._stored[level]
        if core and stored.jpegs:
            return _core_filler(self.open_level(level, span, at_once), span)
        columns = -(-stored.size[0] // stored.tile[0])

        def load(column: int, row: int) -> Pixels:
            try:
                pixels = stored.decode(row * columns + column)
            except (ValueError, RuntimeError, IndexError) as error:
                raise unreadable(f"a tile is damaged ({error})") from error
            return np.broadcast_to(np.uint8(BLANK), (*stored.tile[::-1], 3)) if pixels is None else pixels

        return mosaic(stored.size, stored.tile, load, span, self._kept(stored, span, at_once))

    def open_level(self, level: int, span: int, at_once: int = 1) -> object:
        stored = self._stored[level]
        jpegs = stored.jpegs
        assert jpegs
        layout = stored.size, stored.tile, jpegs.ycbcr, jpegs.tables, jpegs.extents
        try:
            return core.open_level(jpegs.file, *layout, self._kept(stored, span, at_once))
        except (ValueError, TypeError, OverflowError) as error:
            raise unreadable(error) from error

    def close(self) -> None:
        self._cleanup.close()

    def _kept(self, stored: StoredLevel, span: int, at_once: int) -> int:
        return blocks_to_keep(stored.size[0], stored.tile, span, at_once, self.band)


def tile_count(size: Size, tile: Size) -> int:
    """It refuses a level that is past the limits."""
    if min(*size, *tile) < 1:
        raise ValueError("a level or its tiles have no size")
    count = -(-size[0] // tile[0]) * -(-size[1] // tile[1])
    if tile[0] * tile[1] > MAX_STORED_PIXELS or tile[0] > MAX_STRIP_WIDTH or count > MAX_STORED_TILES:
        found = f"{count:,} pieces of {tile[0]} x {tile[1]} px"
        raise Rejected("too_large", f"A level is stored in {found}. Save the slide in tiles of 256 to 2,048 px.")
    return count


def read_extent(file: int, offset: int, size: int, tile: Size) -> bytes:
    """Not mapped: a file that shrinks while it is open must not kill the process."""
    if size > 32 * tile[0] * tile[1] + (16 << 20):
        raise ValueError("it has an impossible size")
    if len(data := os.pread(file, size, offset)) < size:
        raise ValueError("it lies past the end of the file")
    return data


def _core_filler(handle: object, span: int) -> Fill:
    def fill(origins: Points, batch: Pixels) -> None:
        try:
            core.read(handle, np.ascontiguousarray(origins, np.int64), span, batch.shape[1], batch)
        except ValueError as error:
            raise unreadable(error) from error

    return fill

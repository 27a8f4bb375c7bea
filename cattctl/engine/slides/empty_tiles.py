"""Tiles that have no bytes. Most are glass that the scanner skipped, but some are data that was lost."""

import enum
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, lru_cache, partial

import numpy as np
from numpy.typing import NDArray

from cattctl.engine.slides.base import BLANK, MAX_SPAN, Box, Fill, Pixels, Points, unreadable
from cattctl.engine.slides.mosaic import mosaic
from cattctl.engine.slides.pyramid import Pyramid
from cattctl.engine.slides.samples import stained_share
from cattctl.errors import Rejected

PIECE = 256  # pixels of a tile that are painted at a time
RIM = 4  # pixels along a neighbour's edge
BLEED = 8  # pixels over which JPEG may spread a colour
SURVEYED_SIDE = 1024  # pixels. A smaller level shows too little
LEAST_STAIN = 0.1  # of the tile's area on a coarser level, or of a neighbour's edge
ENCLOSED = 3  # sides. Where tissue merely ends with the stored tiles, it faces an empty one on fewer
# By the direction in which a neighbour lies: its edge that faces back.
RIMS: dict[tuple[int, int], tuple[slice, slice]] = {
    (-1, 0): np.s_[:, -RIM:],
    (1, 0): np.s_[:, :RIM],
    (0, -1): np.s_[-RIM:, :],
    (0, 1): np.s_[:RIM, :],
}


class Empty(enum.Enum):
    GLASS = enum.auto()
    IN_FINER_LEVEL = enum.auto()
    LOST = enum.auto()


class EmptyTiles:
    """Reads a pyramid's levels. An empty tile is painted from a finer level, or is damage if tissue lay there.

    `is_sparse` says that the format leaves out glass by design, so tissue may end where the stored tiles do.
    """

    def __init__(self, pyramid: Pyramid, is_sparse: bool) -> None:
        self._images, self._levels, self._is_sparse = pyramid.images, pyramid.levels, is_sparse
        self._suspect = self._find_suspects()
        self._verdicts: dict[tuple[int, int, int], Empty] = {}
        self._stained_rims: dict[tuple[int, int, int], set[tuple[int, int]]] = {}
        self._loaded = lru_cache(32)(partial(_load, pyramid))

    def filler(self, level: int, span: int, at_once: int = 1) -> Fill:
        image = self._images[level]
        as_stored = image.filler(span, at_once)
        if not self._suspect[level].any():
            return as_stored
        finer_filler = cache(partial(self.filler, level - 1))

        def load(column: int, row: int) -> Pixels:
            if self._suspect[level][row, column] and self._verdict(level, column, row) is Empty.IN_FINER_LEVEL:
                return self._painted(level, column, row, finer_filler)
            return image.load(column, row)

        with_painting = mosaic(image.size, image.tile, load, span, image.tiles_to_keep(span, at_once))

        def fill(origins: Points, batch: Pixels) -> None:
            found = [set(self._verdicts_in(level, x, y, span)) for x, y in origins.tolist()]
            if any(Empty.LOST in verdicts for verdicts in found):
                raise unreadable("a tile is empty where there is tissue")
            as_stored(origins, batch)
            for at, verdicts in enumerate(found):
                if Empty.IN_FINER_LEVEL in verdicts:
                    with_painting(origins[at : at + 1], batch[at : at + 1])

        return fill

    def tissue_beyond(self, bounds: Box) -> int:
        """Return the area of the tissue that a coarser level shows outside the bounds. Both are in level-0 pixels."""
        coarser = range(1, len(self._images))
        if not coarser:
            return 0
        level = max((x for x in coarser if max(self._images[x].size) >= SURVEYED_SIDE), default=1)
        image, downsample = self._images[level], self._levels[level].downsample
        start = np.array([bounds.x, bounds.y]) // downsample - BLEED
        stop = np.array([bounds.x + bounds.width, bounds.y + bounds.height]) // downsample + BLEED
        area = 0.0
        for row, column in np.argwhere(image.present).tolist():
            corner = np.array([column, row]) * image.tile
            if (start <= corner).all() and (corner + image.tile <= stop).all():
                continue
            with suppress(Rejected):
                tile = image.load(column, row)
                (left, top), (right, bottom) = (np.array([start, stop]) - corner).clip(0).astype(int)
                is_outside = np.ones(tile.shape[:2], bool)
                is_outside[top:bottom, left:right] = False
                area += stained_share(tile[is_outside]) * np.count_nonzero(is_outside)
        return round(area * downsample**2)

    def _find_suspects(self) -> list[NDArray[np.bool_]]:
        """Mark each level's empty tiles. Aperio's software may also garble those that it reduces from them."""
        suspects = [~image.present for image in self._images]
        if self._is_sparse:
            return suspects
        for level in range(2, len(suspects)):
            ratio = self._levels[level - 1].downsample / self._levels[level].downsample
            centres = (np.argwhere(suspects[level - 1]) + 0.5) * self._images[level - 1].tile[::-1] * ratio
            cells = np.minimum(centres // self._images[level].tile[::-1], np.array(suspects[level].shape) - 1)
            suspects[level][tuple(cells.astype(int).T)] = True
        return suspects

    def _verdicts_in(self, level: int, x: int, y: int, span: int) -> Iterator[Empty]:
        image = self._images[level]
        left, top = x // image.tile[0], y // image.tile[1]
        right, bottom = (x + span - 1) // image.tile[0], (y + span - 1) // image.tile[1]
        for row, column in np.argwhere(self._suspect[level][top : bottom + 1, left : right + 1]).tolist():
            yield self._verdict(level, left + column, top + row)

    def _verdict(self, level: int, column: int, row: int) -> Empty:
        key = level, column, row
        if key not in self._verdicts:
            self._verdicts[key] = self._judge(*key)
        return self._verdicts[key]

    def _judge(self, level: int, column: int, row: int) -> Empty:
        in_finer = (self._present_at(finer, self._box(level, column, row, finer)).any() for finer in range(level))
        if self._images[level].present[row, column] or any(in_finer):
            return Empty.IN_FINER_LEVEL
        stain = self._stain_on_coarser_level(level, column, row)
        if stain is not None:
            # A coarser level that was reduced from this one has the same hole, so that is not the last word.
            is_lost = stain > LEAST_STAIN or self._sides_with_tissue(level, column, row, 1) >= ENCLOSED
        elif self._is_sparse:
            is_lost = self._sides_with_tissue(level, column, row, None) >= ENCLOSED
        else:
            is_lost = self._sides_with_tissue(level, column, row, 1) > 0
        return Empty.LOST if is_lost else Empty.GLASS

    def _stain_on_coarser_level(self, level: int, column: int, row: int) -> float | None:
        for coarser in range(level + 1, len(self._images)):
            box = self._box(level, column, row, coarser)
            present = self._present_at(coarser, box)
            if present.size and present.all():
                with suppress(Rejected):
                    return self._stain_in(coarser, box)
        return None

    def _box(self, level: int, column: int, row: int, other: int) -> tuple[int, int, int, int]:
        """Return a tile's left, top, right and bottom on another level, less the edge that rounding blurs."""
        width, height = self._images[level].tile
        ratio = self._levels[level].downsample / self._levels[other].downsample
        margin = max(1.0, 2 * ratio)
        left, top = math.ceil(column * width * ratio + margin), math.ceil(row * height * ratio + margin)
        right = min(int((column + 1) * width * ratio - margin), self._levels[other].width)
        bottom = min(int((row + 1) * height * ratio - margin), self._levels[other].height)
        return left, top, right, bottom

    def _present_at(self, level: int, box: tuple[int, int, int, int]) -> NDArray[np.bool_]:
        left, top, right, bottom = box
        image = self._images[level]
        if right <= left or bottom <= top:
            return image.present[:0]
        width, height = image.tile
        return image.present[top // height : -(-bottom // height), left // width : -(-right // width)]

    def _stain_in(self, level: int, box: tuple[int, int, int, int]) -> float:
        left, top, right, bottom = box
        width, height = self._images[level].tile
        parts = []
        for y in range(top - top % height, bottom, height):
            for x in range(left - left % width, right, width):
                tile = self._loaded(level, x // width, y // height)
                parts.append(tile[max(0, top - y) : bottom - y, max(0, left - x) : right - x].reshape(-1, 3))
        return stained_share(np.concatenate(parts))

    def _sides_with_tissue(self, level: int, column: int, row: int, reach: int | None) -> int:
        """Count the sides on which the nearest stored tile, within `reach` tiles, has tissue along its edge."""
        present = self._images[level].present
        lines = {
            (-1, 0): present[row, :column][::-1],
            (1, 0): present[row, column + 1 :],
            (0, -1): present[:row, column][::-1],
            (0, 1): present[row + 1 :, column],
        }
        distances = {side: int(line.argmax()) + 1 for side, line in lines.items() if line[:reach].any()}
        return sum(
            (across, down) in self._rims_with_stain(level, column + across * distance, row + down * distance)
            for (across, down), distance in distances.items()
        )

    def _rims_with_stain(self, level: int, column: int, row: int) -> set[tuple[int, int]]:
        """Return the directions in which one would meet tissue on reaching this tile."""
        key = level, column, row
        if key not in self._stained_rims:
            sides = set()
            with suppress(Rejected):
                tile = self._loaded(*key)
                sides = {side for side, rim in RIMS.items() if stained_share(tile[rim]) > LEAST_STAIN}
            self._stained_rims[key] = sides
        return self._stained_rims[key]

    def _painted(self, level: int, column: int, row: int, finer_filler: Callable[[int], Fill]) -> Pixels:
        width, height = self._images[level].tile
        ratio = self._levels[level].downsample / self._levels[level - 1].downsample
        piece = max(1, min(PIECE, width, height, int(MAX_SPAN / ratio)))
        fill = finer_filler(min(round(piece * ratio), MAX_SPAN))
        tile = np.full((height + piece, width + piece, 3), BLANK, np.uint8)
        square = np.empty((1, piece, piece, 3), np.uint8)
        for y in range(0, height, piece):
            for x in range(0, width, piece):
                origin = np.rint(np.array([[column * width + x, row * height + y]]) * ratio).astype(np.int64)
                if (origin < self._images[level - 1].size).all():
                    fill(origin, square)
                    tile[y : y + piece, x : x + piece] = square[0]
        return tile[:height, :width]


def _load(pyramid: Pyramid, level: int, column: int, row: int) -> Pixels:
    return pyramid.images[level].load(column, row)

"""A slide as the tiles that a viewer in a browser asks for."""

import io
import math
import threading
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from cattctl.aliases import PathLike
from cattctl.engine.slides.isolation import Decoders
from cattctl.engine.slides.slide import Box, Slide, ceil_divide
from cattctl.errors import DecoderFailed, UsageError

# In pixels.
TILE = 510
OVERLAP = 1  # on each side that has a neighbour
BLOCK = 1024  # about the most that is read at a time, which bounds the decoder's memory

MOST_SHRUNK = 16  # A tile that would shrink its stored level by more takes too long to read.
LEVEL_TOLERANCE = 1.05  # a level 4.002 times smaller serves for 4
QUALITY = 90
TIME_LIMIT = 20.0  # seconds


class DeepZoom:
    """An open slide, as JPEG tiles in the Deep Zoom layout that OpenSeadragon shows.

    The tiles cover the scanned area, and never a label or a macro image. The last level is the slide's level 0, and
    each level before it is half as wide. The slide is decoded in another process. If that crashes, or gives no answer
    for `time_limit` seconds, that tile and every later one raise CattctlError, and `has_failed` is true.
    Threads may share it, and take turns.

    Example:
        with DeepZoom("slide.svs") as slide:
            full_power = slide.describe()["levels"][-1]
            jpeg = slide.tile(full_power, column=0, row=0)
    """

    def __init__(self, path: PathLike, *, time_limit: float = TIME_LIMIT) -> None:
        self._decoders = Decoders(time_limit)
        self._lock = threading.Lock()
        try:
            self._slide = self._decoders.open(Path(path), lambda: None)
        except BaseException:
            self._decoders.close()
            raise
        self._pyramid = ZoomPyramid(self._slide)
        self._is_open = True
        self.has_failed = False

    def describe(self) -> dict[str, Any]:
        """Return the layout, for JSON.

        `x`, `y`, `width` and `height` are the scanned area in level-0 pixels. `levels` lists those that have tiles: a
        slide without a pyramid lacks the coarse ones. `stated_mpp` is the file's, across and down, or None.
        """
        stated = self._slide.stated_mpp
        return self._slide.bounds._asdict() | {
            "tile_size": TILE,
            "overlap": OVERLAP,
            "levels": self._pyramid.levels,
            "stated_mpp": stated if stated and all(map(math.isfinite, stated)) else None,
        }

    def tile(self, level: int, column: int, row: int) -> bytes:
        """Return a tile as a JPEG. Raise UsageError if there is no such tile, and CattctlError if it is damaged."""
        with self._lock:
            if not self._is_open:
                raise UsageError("The slide has been closed.")
            try:
                picture = self._pyramid.tile(level, column, row)
            except DecoderFailed:
                self.has_failed = True
                raise
        content = io.BytesIO()
        picture.save(content, "JPEG", quality=QUALITY, subsampling="4:4:4")
        return content.getvalue()

    def close(self) -> None:
        """Close the slide, and end its process. A second call does nothing."""
        with self._lock:
            if self._is_open:
                self._is_open = False
                self._slide.close()
                self._decoders.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@dataclass(frozen=True)
class _Source:
    """The stored level that a level of the zoom is read from. Its `factor` by `factor` pixels are first averaged."""

    level: int
    downsample: tuple[float, float]  # across and down
    factor: int


class ZoomPyramid:
    """Cuts an open slide into Deep Zoom's tiles. At each level, a pixel spans a power of two of level 0's."""

    def __init__(self, slide: Slide) -> None:
        self._slide = slide
        longest = max(slide.bounds.width, slide.bounds.height)
        self._last = (longest - 1).bit_length()
        first = self._last - (ceil_divide(longest, TILE) - 1).bit_length()  # which has one tile
        sources = {level: self._source(self._scale(level)) for level in range(first, self._last + 1)}
        self._sources = {level: source for level, source in sources.items() if source.factor <= MOST_SHRUNK}
        self.levels = list(self._sources)

    def tile(self, level: int, column: int, row: int) -> Image.Image:
        """Return a tile, resampled so that it lies on level 0 to within a fraction of its own pixel."""
        box = self._box(level, column, row)
        source = self._sources[level]
        scale = self._scale(level)
        # Where the tile starts in the stored level, and how many averaged pixels one of its own spans.
        start = (np.array(self._slide.bounds[:2]) + np.array(box[:2]) * scale) / source.downsample
        step = scale / np.array(source.downsample) / source.factor
        corner = np.floor(start).astype(int)
        left, top = (start - corner) / source.factor
        right, bottom = (left, top) + step * box[2:]
        # Every tile of a level reads a square of one size, so that the decoder keeps its cache.
        side = math.ceil((TILE + 2 * OVERLAP) * step.max()) + 1
        x, y = corner.tolist()
        pixels = self._read(source, x, y, side)
        return pixels.resize((box.width, box.height), Image.Resampling.BICUBIC, (left, top, right, bottom))

    def _scale(self, level: int) -> int:
        return 1 << (self._last - level)

    def _source(self, scale: int) -> _Source:
        level = self._slide.coarsest_level(scale * LEVEL_TOLERANCE)
        downsample = self._slide.exact_downsample(level)
        return _Source(level, downsample, max(1, int(scale / max(downsample))))

    def _box(self, level: int, column: int, row: int) -> Box:
        """Return where a tile lies in its level, with its overlap."""
        if level not in self._sources:
            raise UsageError(f"The slide has no level {level}.")
        width, height = (ceil_divide(side, self._scale(level)) for side in self._slide.bounds[2:])
        if not (0 <= column * TILE < width and 0 <= row * TILE < height):
            raise UsageError(f"Level {level} has no tile in column {column} and row {row}.")
        left = max(0, column * TILE - OVERLAP)
        top = max(0, row * TILE - OVERLAP)
        right = min(width, (column + 1) * TILE + OVERLAP)
        bottom = min(height, (row + 1) * TILE + OVERLAP)
        return Box(left, top, right - left, bottom - top)

    def _read(self, source: _Source, x: int, y: int, side: int) -> Image.Image:
        """Read a square of `side` averaged pixels, from a corner in the stored level's own pixels."""
        stored = self._slide.levels[source.level]
        blocks_across = max(1, round(side * source.factor / BLOCK))
        block = ceil_divide(side, blocks_across)
        read = self._slide.tile_reader(source.level, block * source.factor, block)
        square = Image.new("RGB", (side, side), "white")
        for top, left in product(range(0, side, block), repeat=2):
            origin = (x + left * source.factor, y + top * source.factor)
            if origin[0] < stored.width and origin[1] < stored.height:
                (pixels,) = read(np.array([origin], np.int64))
                square.paste(Image.fromarray(pixels), (left, top))
        return square

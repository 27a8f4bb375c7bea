"""A small picture of the slide's bounds, for the tissue map and the heatmap."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from cattctl.aliases import CheckCancelled, Icc, Points
from cattctl.engine.slides import Box, Slide, reading_order
from cattctl.errors import Rejected
from cattctl.limits import MAX_SPAN

# Pixels of the level that are read at a time.
BLOCK = 1024
PIECE = 128  # within a block that is damaged

MAX_DAMAGED_BLOCKS = 64


@dataclass(frozen=True)
class Thumbnail:
    """A small picture of a slide. It starts at level-0 (`x`, `y`), and each pixel spans `scale` level-0 pixels."""

    image: Image.Image
    x: float
    y: float
    scale: float
    holes: tuple[Box, ...] = ()  # in level-0 pixels: what could not be read, and was left white

    def rescaled(self, scale: float, method: Image.Resampling = Image.Resampling.BOX) -> "Thumbnail":
        """Return the picture at another scale, from the same corner. A last part of a pixel is dropped."""
        ratio = scale / self.scale
        width, height = (max(1, math.floor(side / ratio + 1e-6)) for side in self.image.size)
        box = (0, 0, min(width * ratio, self.image.width), min(height * ratio, self.image.height))
        return Thumbnail(self.image.resize((width, height), method, box), self.x, self.y, scale, self.holes)


def read_thumbnail(slide: Slide, coarsest: float, check_cancelled: CheckCancelled, icc: Icc = "ignore") -> Thumbnail:
    """Read a thumbnail whose pixels span at most `coarsest` level-0 pixels.

    It is read block by block, so a slide without a pyramid takes no more memory than one with.
    """
    canvas = _Canvas(slide, coarsest, check_cancelled, icc)
    block_side = BLOCK // canvas.factor
    piece_side = max(1, PIECE // canvas.factor)
    blocks = _corners((0, 0), canvas.image.size, block_side)
    blocks = blocks[reading_order(blocks * canvas.factor, slide.band)]

    # A damaged block is read again in pieces, and a damaged piece from the next finer level. What is left is a hole.
    holes = []
    for block in canvas.paint(canvas.level, block_side, blocks, MAX_DAMAGED_BLOCKS):
        pieces = _corners(block, np.minimum(block + block_side, canvas.image.size), piece_side)
        lost = canvas.paint(canvas.level, piece_side, pieces)
        if canvas.level > 0:
            lost = canvas.paint(canvas.level - 1, piece_side, lost)
        holes += [canvas.level0_box(corner, piece_side) for corner in lost]
    x, y = canvas.level0_corner.tolist()
    return Thumbnail(canvas.image, x, y, canvas.scale, tuple(holes))


class _Canvas:
    """A thumbnail that is being read. Each of its pixels is the mean of `factor` by `factor` pixels of `level`."""

    def __init__(self, slide: Slide, coarsest: float, check_cancelled: CheckCancelled, icc: Icc) -> None:
        self._slide = slide
        self._icc = icc
        self._check_cancelled = check_cancelled
        self.level = slide.coarsest_level(coarsest)
        level = slide.levels[self.level]
        self.factor = max(1, min(BLOCK, int(coarsest / level.downsample)))
        self.scale = self.factor * level.downsample

        # The slide's bounds, in pixels of the level.
        left = int(slide.bounds.x / level.downsample)
        top = int(slide.bounds.y / level.downsample)
        width = min(math.ceil(slide.bounds.width / level.downsample), level.width - left)
        height = min(math.ceil(slide.bounds.height / level.downsample), level.height - top)
        self._corner = np.array([left, top])
        self.level0_corner = self._corner * level.downsample
        self.image = Image.new("RGB", (math.ceil(width / self.factor), math.ceil(height / self.factor)), "white")

    def paint(self, source: int, side: int, corners: Iterable[Points], most_damaged: float = math.inf) -> list[Points]:
        """Paint the blocks at these corners from the level `source`, and return those that are damaged."""
        ratio = self._slide.levels[self.level].downsample / self._slide.levels[source].downsample
        span = min(round(side * self.factor * ratio), MAX_SPAN)
        read = self._slide.tile_reader(source, span, side, self._icc)
        damaged = []
        for corner in corners:
            self._check_cancelled()
            origin = (self._corner + corner * self.factor) * ratio
            try:
                (pixels,) = read(origin[None].astype(np.int64))
            except Rejected:
                damaged.append(corner)
                if len(damaged) > most_damaged:
                    raise
            else:
                self.image.paste(Image.fromarray(pixels), tuple(corner.tolist()))
        return damaged

    def level0_box(self, corner: Points, side: int) -> Box:
        """Return where a block of the picture lies on level 0."""
        x, y = (self.level0_corner + corner * self.scale).astype(int).tolist()
        level0_side = math.ceil(side * self.scale)
        return Box(x, y, level0_side, level0_side)


def _corners(start: ArrayLike, stop: ArrayLike, step: int) -> Points:
    """List the corners of the blocks that cover a rectangle."""
    left, top = np.asarray(start)
    right, bottom = np.asarray(stop)
    return np.mgrid[left:right:step, top:bottom:step].reshape(2, -1).T

"""Squares of a level, put together from blocks that are each decoded about once. The C core does the same for JPEG."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from cattctl.engine.slides.base import BLANK, Fill, Pixels, Points, unreadable
from cattctl.engine.slides.resample import resample

Size = tuple[int, int]
# The block in a column and a row. At the level's edge it may be smaller than the others.
Load = Callable[[int, int], Pixels]


@dataclass
class _Slot:
    lock: threading.Lock = field(default_factory=threading.Lock)
    pixels: Pixels | None = None


def blocks_to_keep(width: int, block: Size, span: int, at_once: int, band: int) -> int:
    """For the rows of squares that are being read across a band, and what they share with the rows beside them."""
    across = min(band, width) + span
    rows = 1 + at_once * span // across
    return min(across // block[0] + 2, -(-width // block[0])) * (rows * span // block[1] + 3)


def mosaic(size: Size, block: Size, load: Load, span: int, kept: int) -> Fill:
    slot_of, lock, (width, height) = lru_cache(kept)(lambda *_: _Slot()), threading.Lock(), block

    def decoded(column: int, row: int) -> Pixels:
        with lock:
            slot = slot_of(column, row)
        with slot.lock:
            if slot.pixels is None:
                slot.pixels = load(column, row)
            return slot.pixels

    def assemble(x: int, y: int, square: Pixels) -> None:
        right, bottom = min(x + span, size[0]), min(y + span, size[1])
        if min(right - x, bottom - y) < span:
            square[:] = BLANK
        for top in range(y - y % height, bottom, height):
            for left in range(x - x % width, right, width):
                x0, y0, x1, y1 = max(left, x), max(top, y), min(left + width, right), min(top + height, bottom)
                part = decoded(left // width, top // height)[y0 - top : y1 - top, x0 - left : x1 - left]
                if part.shape != (y1 - y0, x1 - x0, 3):
                    raise unreadable("a tile is not of the size that the file states")
                square[y0 - y : y1 - y, x0 - x : x1 - x] = part

    def fill(origins: Points, batch: Pixels) -> None:
        square = np.empty((span, span, 3), np.uint8)
        for (x, y), target in zip(origins.tolist(), batch, strict=True):
            assemble(x, y, square)
            resample(square, target)

    return fill

"""What every slide reader offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from cattctl.errors import Rejected

Pixels = NDArray[np.uint8]
Points = NDArray[np.int64]
# Takes the (x, y) corners of squares, in pixels of one level, and gives an RGB batch. Any thread may call it.
ReadSquares = Callable[[Points], Pixels]

MAX_SPAN = 4096
# Squares are read row by row within upright bands this many pixels wide, so a cache of
# fixed size sees each stored tile about once however wide the slide is.
BAND = 8192


class Box(NamedTuple):
    x: int
    y: int
    width: int
    height: int


@dataclass(frozen=True)
class Level:
    width: int
    height: int
    downsample: float


class Slide(ABC):
    reader: str
    levels: list[Level]  # finest first
    bounds: Box  # the scanned area, in level-0 pixels
    stated_mpp: tuple[float, float] | None  # along x and y, credible or not

    @abstractmethod
    def squares(self, level: int, span: int, size: int) -> ReadSquares:
        """A reader of squares `span` whole pixels wide, area-resampled to `size`."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def coarsest_level(self, downsample: float) -> int:
        """The smallest level that is shrunk by no more than `downsample`; level 0 if none is."""
        return max((i for i, level in enumerate(self.levels) if level.downsample <= downsample), default=0)


def reading_order(origins: Points) -> NDArray[np.intp]:
    x, y = origins.T
    return np.lexsort((x, y, (x - x.min()) // BAND))


def parse_mpp(x: str | None, y: str | None) -> tuple[float, float] | None:
    """Some scanners write a decimal comma."""
    try:
        return (float(x.replace(",", ".")), float(y.replace(",", "."))) if x and y else None
    except ValueError:
        return None


def resolution_mpp(unit: str | None, x: float, y: float) -> tuple[float, float] | None:
    """Microns per pixel from TIFF resolution tags."""
    microns = {"inch": 25400, "centimeter": 10000}.get(unit or "")
    return (microns / x, microns / y) if microns and x > 0 and y > 0 else None


def unreadable(cause: object) -> Rejected:
    return Rejected("unreadable", f"Cannot read it: {str(cause).rstrip('.')}. Check the path, or copy the file again.")

"""What every slide reader offers."""

import errno
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from cattctl.errors import Rejected

Pixels = NDArray[np.uint8]
Samples = NDArray[Any]  # as a codec gives them: 8 or 16 bits, and perhaps with opacity
Points = NDArray[np.int64]
# Fills an RGB batch with the squares at these (x, y) corners, in pixels of one level. Any thread may call it.
Fill = Callable[[Points, Pixels], None]

Icc = Literal["ignore", "srgb"]

MAX_SPAN = 4096
BLANK = 255  # what lies outside the image, and where the scanner stored no tile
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
    lost_area = 0  # of the tissue that only a coarser level shows, beyond the bounds, in level-0 pixels
    stated_mpp: tuple[float, float] | None  # along x and y, credible or not
    magnification: float | None = None  # only where it is nominal, so that 20x means about 0.5 mpp
    icc_profile: bytes | None = None
    band = BAND

    @abstractmethod
    def filler(self, level: int, span: int, at_once: int = 1) -> Fill:
        """Of squares `span` whole pixels wide, area-resampled to the batch's size. Threads read `at_once` of them."""

    def tile_filler(self, level: int, span: int, at_once: int, icc: Icc) -> Fill:
        """As an encoder sees them. A slide with no profile is taken to be in sRGB."""
        fill = self.filler(level, span, at_once)
        if icc == "ignore" or not self.icc_profile:
            return fill
        from cattctl.engine.slides.colour import in_srgb

        return in_srgb(fill, self.icc_profile)

    def squares(self, level: int, span: int, size: int) -> Callable[[Points], Pixels]:
        fill = self.filler(level, span)

        def read(origins: Points) -> Pixels:
            fill(origins, batch := np.empty((len(origins), size, size, 3), np.uint8))
            return batch

        return read

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def coarsest_level(self, downsample: float) -> int:
        """The smallest level that is shrunk by no more than `downsample`; level 0 if none is."""
        return max((i for i, level in enumerate(self.levels) if level.downsample <= downsample), default=0)


def reading_order(origins: Points, band: int = BAND) -> NDArray[np.intp]:
    x, y = origins.T
    return np.lexsort((x, y, (x - x.min()) // band))


def parse_number(text: str | None) -> float | None:
    """Some scanners write a decimal comma."""
    try:
        return float((text or "").replace(",", "."))
    except ValueError:
        return None


def parse_mpp(x: str | None, y: str | None) -> tuple[float, float] | None:
    across, down = parse_number(x), parse_number(y)
    return None if across is None or down is None else (across, down)


def resolution_mpp(unit: str | None, x: float, y: float) -> tuple[float, float] | None:
    """Microns per pixel from TIFF resolution tags."""
    microns = {"inch": 25400, "centimeter": 10000}.get(unit or "")
    return (microns / x, microns / y) if microns and x > 0 and y > 0 else None


def unreadable(cause: object) -> Rejected:
    return Rejected("unreadable", f"Cannot read it: {str(cause).rstrip('.')}. Check the path, or copy the file again.")


def unsupported(kind: str) -> Rejected:
    advice = "Export the slide from the scanner's software as SVS, OME-TIFF or DICOM."
    return Rejected("unsupported_format", f"It is {kind}, which cattctl cannot read. {advice}")


def not_rgb(found: str) -> Rejected:
    return Rejected("not_brightfield", f"The image is not in RGB: it has {found}. Give a brightfield scan in colour.")


@contextmanager
def parsing(kind: str) -> Iterator[None]:
    try:
        yield
    except (Rejected, MemoryError):
        raise
    except Exception as error:  # a damaged header can make a parser raise anything
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        raise unreadable(f"the {kind} is damaged or cut short ({error})") from error

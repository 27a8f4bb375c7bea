"""What every slide reader offers, and the ways in which it refuses a file."""

import errno
import io
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cattctl.aliases import Icc, Pixels, Points
from cattctl.errors import Rejected

Size = tuple[int, int]  # width and height
Mpp = tuple[float, float]  # microns per pixel, along x and y

# Fills an RGB batch with the tiles at these (x, y) corners, in pixels of one level. Any thread may call it.
Fill = Callable[[Points, Pixels], None]

BLANK = 255  # what lies outside the image, and where the scanner stored no tile

# Tiles are read row by row within upright bands this many pixels wide, so a cache of
# fixed size sees each stored tile about once however wide the slide is.
BAND = 8192

MICRONS_IN_UNIT = {"inch": 25400, "centimeter": 10000}


class Box(NamedTuple):
    """A rectangle, by its top left corner and its size."""

    x: int
    y: int
    width: int
    height: int


@dataclass(frozen=True)
class Level:
    """One image of a slide's pyramid. Each of its pixels spans `downsample` pixels of level 0."""

    width: int
    height: int
    downsample: float


class Slide(ABC):
    """An open slide. A reader sets the attributes, and implements `filler` and `close`."""

    reader: str  # the name that results give it
    levels: list[Level]  # finest first
    bounds: Box  # the scanned area, in level-0 pixels
    lost_area = 0  # of the tissue beyond the bounds, which only a coarser level shows, in level-0 pixels
    stated_mpp: Mpp | None  # credible or not
    magnification: float | None = None  # only where it is nominal, so that 20x means about 0.5 mpp
    icc_profile: bytes | None = None
    band = BAND

    @abstractmethod
    def filler(self, level: int, span: int, at_once: int = 1) -> Fill:
        """Return a function that reads tiles `span` whole pixels wide, and resamples them to its batch's size.

        `at_once` is how many tiles all threads together read at a time. The cache of decoded pixels is sized by it.
        """

    @abstractmethod
    def close(self) -> None:
        """Close the slide's files."""

    def tile_filler(self, level: int, span: int, at_once: int, icc: Icc) -> Fill:
        """Return a `filler` whose colours are those that an encoder wants. A slide with no profile counts as sRGB."""
        fill = self.filler(level, span, at_once)
        if icc == "ignore" or not self.icc_profile:
            return fill
        return _in_srgb(fill, self.icc_profile)

    def tile_reader(self, level: int, span: int, size: int, icc: Icc = "ignore") -> Callable[[Points], Pixels]:
        """Return a function from corners to a new batch of tiles, each `span` pixels resampled to `size`."""
        fill = self.tile_filler(level, span, 1, icc)

        def read(origins: Points) -> Pixels:
            batch = np.empty((len(origins), size, size, 3), np.uint8)
            fill(origins, batch)
            return batch

        return read

    def coarsest_level(self, downsample: float) -> int:
        """Return the smallest level that is shrunk by no more than `downsample`, or level 0 if there is none."""
        fine_enough = [number for number, level in enumerate(self.levels) if level.downsample <= downsample]
        return max(fine_enough, default=0)

    def exact_downsample(self, number: int) -> tuple[float, float]:
        """Return how many level-0 pixels one of a level's spans, across and down.

        A level's own `downsample` is mostly the mean of two ratios of sizes, as in OpenSlide. The short side's rounding
        then shifts the far end of a long slide by many pixels.
        """
        base, level = self.levels[0], self.levels[number]
        across = base.width / level.width
        down = base.height / level.height
        if not math.isclose(level.downsample, (across + down) / 2):  # It is not from the sizes, which may be padded.
            return level.downsample, level.downsample
        whole = round(across if base.width > base.height else down)
        if abs(base.width / whole - level.width) < 1 and abs(base.height / whole - level.height) < 1:
            return whole, whole
        return across, down

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _in_srgb(fill: Fill, profile: bytes) -> Fill:
    """Wrap a filler so that it converts the scanner's colours to sRGB, by the slide's ICC profile."""
    from PIL import ImageCms

    srgb = ImageCms.createProfile("sRGB")
    try:
        # Threads share the transform, which its cache of one pixel would not allow.
        transform = ImageCms.buildTransform(io.BytesIO(profile), srgb, "RGB", "RGB", flags=ImageCms.Flags.NOCACHE)
    except ImageCms.PyCMSError as error:
        raise unreadable(f"its colour profile, which this model needs, is damaged ({error})") from error

    def fill_in_srgb(origins: Points, batch: Pixels) -> None:
        fill(origins, batch)
        for tile in batch:
            tile[:] = np.asarray(transform.apply(Image.fromarray(tile)))

    return fill_in_srgb


def reading_order(origins: Points, band: int = BAND) -> NDArray[np.intp]:
    """Return the order that decodes least: band by band, and row by row within each band."""
    x, y = origins.T
    bands = (x - x.min()) // band
    return np.lexsort((x, y, bands))


def ceil_divide(whole: int, part: int) -> int:
    """Return how many parts it takes to cover the whole."""
    return (whole + part - 1) // part


def parse_number(text: str | None) -> float | None:
    """Return the number in a header's text, or None. Some scanners write a decimal comma."""
    if text is None:
        return None
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return None


def parse_mpp(x: str | None, y: str | None) -> Mpp | None:
    """Return the microns per pixel that two texts state, or None unless both are numbers."""
    across = parse_number(x)
    down = parse_number(y)
    if across is None or down is None:
        return None
    return across, down


def resolution_mpp(unit: str | None, x: float, y: float) -> Mpp | None:
    """Convert a TIFF's resolution, in pixels per unit, to microns per pixel."""
    microns = MICRONS_IN_UNIT.get(unit or "")
    if microns and x > 0 and y > 0:
        return microns / x, microns / y
    return None


def unreadable(cause: object) -> Rejected:
    """Return the refusal of a file that is missing or damaged."""
    return Rejected("unreadable", f"Cannot read it: {str(cause).rstrip('.')}. Check the path, or copy the file again.")


def unsupported(kind: str) -> Rejected:
    """Return the refusal of a sound file that no reader can open."""
    advice = "Export the slide from the scanner's software as SVS, OME-TIFF or DICOM."
    return Rejected("unsupported_format", f"It is {kind}, which cattctl cannot read. {advice}")


def not_rgb(found: str) -> Rejected:
    """Return the refusal of an image that is not in colour."""
    return Rejected("not_brightfield", f"The image is not in RGB: it has {found}. Give a brightfield scan in colour.")


def several_scans() -> Rejected:
    """Return the refusal of a file that holds more than one scan."""
    advice = "Save each as a slide of its own, so that none is missed."
    return Rejected("wrong_input", f"It holds several scans or regions. {advice}")


@contextmanager
def parsing(kind: str) -> Iterator[None]:
    """Refuse the file as damaged if its parser fails. A fault of the disk or the memory is raised as it is."""
    try:
        yield
    except (Rejected, MemoryError):
        raise
    except Exception as error:  # a damaged header can make a parser raise anything
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        raise unreadable(f"the {kind} is damaged or cut short ({error})") from error

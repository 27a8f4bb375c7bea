"""Aperio and plain tiled TIFF with JPEG tiles: tifffile parses the file, the C core decodes it."""

import logging
import re
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tifffile import COMPRESSION, FILETYPE, PHOTOMETRIC, PLANARCONFIG, RESUNIT, TiffFile, TiffPage

from cattctl.engine.slides.base import (
    BAND,
    Box,
    Fill,
    Level,
    Pixels,
    Points,
    Slide,
    parse_mpp,
    resolution_mpp,
    unreadable,
)
from cattctl.engine.slides.compiled import core

# tifffile logs what it finds wrong with a file. We report that in the result, and print nothing.
logging.getLogger("tifffile").addHandler(logging.NullHandler())

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
MAX_STORED_SIDE = 2048
PLAIN_FLAGS = {"svs", "shaped", "uniform"}


class NativeSlide(Slide):
    reader = "native"

    def __init__(self, tiff: TiffFile, pages: list[TiffPage]) -> None:
        self._tiff, self._pages = tiff, pages
        width, height = pages[0].imagewidth, pages[0].imagelength
        # OpenSlide's definition of the downsample, so that both readers lay the same grid.
        self.levels = [
            Level(page.imagewidth, page.imagelength, (width / page.imagewidth + height / page.imagelength) / 2)
            for page in pages
        ]
        self.bounds = Box(0, 0, width, height)
        self.stated_mpp = _stated_mpp(pages[0])

    def filler(self, level: int, span: int, at_once: int = 1) -> Fill:
        handle = self.open_level(level, span, at_once)

        def fill(origins: Points, batch: Pixels) -> None:
            try:
                core.read(handle, np.ascontiguousarray(origins, np.int64), span, batch.shape[1], batch)
            except ValueError as error:
                raise unreadable(error) from error

        return fill

    def open_level(self, level: int, span: int, at_once: int = 1) -> object:
        page = self._pages[level]
        # The rows of squares that are being read across a band, and the stored tiles shared with the rows beside them.
        width = min(BAND, page.imagewidth) + span
        rows = 1 + at_once * span // width
        cached = (width // page.tilewidth + 2) * (rows * span // page.tilelength + 3)
        try:
            return core.open_level(
                self._tiff.filehandle.fileno(),
                (page.imagewidth, page.imagelength),
                (page.tilewidth, page.tilelength),
                page.photometric == PHOTOMETRIC.YCBCR,
                page.jpegtables or b"",
                _extents(page),
                cached,
            )
        except (ValueError, TypeError, OverflowError) as error:
            raise unreadable(error) from error

    def close(self) -> None:
        self._tiff.close()


def open_native(path: Path) -> NativeSlide | None:
    """None if the file is of a kind that the C core leaves to OpenSlide."""
    with path.open("rb") as file:
        if file.read(4) not in SIGNATURES:
            return None
    with ExitStack() as cleanup:
        try:
            tiff = cleanup.enter_context(TiffFile(path))
            if _has_vendor_layout(tiff):
                return None
            pages = [page.aspage() for page in tiff.pages]
            _require_whole(tiff, pages)
            pyramid = _pyramid(pages)
            if not pyramid or not all(map(_is_plain_jpeg, pyramid)):
                return None
            slide = NativeSlide(tiff, pyramid)
        except (OSError, MemoryError):
            raise
        except Exception as error:  # a damaged header can make the parser raise anything
            raise unreadable(f"the TIFF is damaged or cut short ({error})") from error
        cleanup.pop_all()
        return slide


def _has_vendor_layout(tiff: TiffFile) -> bool:
    """Overlapping tiles, regions or metadata that only OpenSlide understands."""
    first = tiff.pages.first
    return not first.flags <= PLAIN_FLAGS or first.software.startswith("MedScan") or first.description.startswith("<")


def _require_whole(tiff: TiffFile, pages: list[TiffPage]) -> None:
    file = tiff.filehandle
    file.seek(tiff.pages.next_page_offset or 0)
    if file.read(tiff.tiff.offsetsize) != bytes(tiff.tiff.offsetsize):
        raise ValueError("its list of images breaks off")
    for page in pages:
        offsets, sizes = _extents(page).T
        if ((sizes > 0) & (offsets.astype(float) + sizes > file.size)).any():
            raise ValueError("pixels lie past the end of the file")


def _extents(page: TiffPage) -> NDArray[np.uint64]:
    return np.column_stack([np.array(page.dataoffsets, np.uint64), np.array(page.databytecounts, np.uint64)])


def _pyramid(pages: list[TiffPage]) -> list[TiffPage]:
    base, *others = pages
    if not base.is_tiled:
        return []
    reduced = [page for page in others if page.is_tiled and (base.is_svs or page.subfiletype & FILETYPE.REDUCEDIMAGE)]
    return sorted([base, *reduced], key=lambda page: -page.imagewidth)


def _is_plain_jpeg(page: TiffPage) -> bool:
    return (
        page.compression == COMPRESSION.JPEG
        and page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR)
        and (page.samplesperpixel, page.bitspersample, page.imagedepth) == (3, 8, 1)
        and page.planarconfig == PLANARCONFIG.CONTIG
        and page.tags.valueof("Orientation", 1) == 1
        and 0 < page.tilewidth <= MAX_STORED_SIDE
        and 0 < page.tilelength <= MAX_STORED_SIDE
    )


def _stated_mpp(page: TiffPage) -> tuple[float, float] | None:
    match = re.search(r"\|\s*MPP\s*=([^|]*)", page.description) if page.is_svs else None
    if match and (mpp := parse_mpp(match[1], match[1])):
        return mpp
    x, y = (page.tags.valueof(name, (0, 1)) for name in ("XResolution", "YResolution"))
    unit = {RESUNIT.INCH: "inch", RESUNIT.CENTIMETER: "centimeter"}.get(page.tags.valueof("ResolutionUnit"))
    return resolution_mpp(unit, x[0] / x[1], y[0] / y[1]) if x[1] and y[1] else None

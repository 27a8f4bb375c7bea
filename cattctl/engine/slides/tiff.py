"""Aperio SVS, OME-TIFF and plain TIFF, in tiles or strips. tifffile parses them."""

import logging
import re
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray
from tifffile import COMPRESSION, FILETYPE, PHOTOMETRIC, PLANARCONFIG, RESUNIT, TIFF, TiffFile, TiffPage

from cattctl.engine.slides.base import Pixels, not_rgb, parse_mpp, parse_number, parsing, resolution_mpp, unreadable
from cattctl.engine.slides.codecs import as_rgb, decode_jpeg2000
from cattctl.engine.slides.stored import MAX_CORE_SIDE, Jpegs, StoredLevel, StoredSlide, read_extent, tile_count
from cattctl.errors import Rejected

# tifffile logs what it finds wrong with a file. We report that in the result, and print nothing.
logging.getLogger("tifffile").addHandler(logging.NullHandler())

PLAIN_FLAGS = {"svs", "shaped", "uniform", "ome", "imagej"}
JPEG2000 = {33003, 33004, 33005, 34712}
MAX_PAGES, RAW_ROWS = 1024, 16
MICRONS = {"µm": 1, "μm": 1, "um": 1, "micron": 1, "\\u00B5m": 1, "nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6}

Planes = list[TiffPage]  # of one level: a page with every colour, or a page for each


def open_tiff(path: Path) -> StoredSlide | None:
    """None if the file is of a kind that is left to OpenSlide."""
    with ExitStack() as cleanup, parsing("TIFF"):
        # Or tifffile would take the name's word for NDPI's wide offsets, which only a large file needs.
        tiff = cleanup.enter_context(TiffFile(path, is_ndpi=None if path.stat().st_size >> 32 else False))
        if _has_vendor_layout(tiff.pages.first):
            return None
        pages = [page.aspage() for page in islice(tiff.pages, MAX_PAGES + 1)]
        if len(pages) > MAX_PAGES:
            raise Rejected("too_large", f"The file holds over {MAX_PAGES} images. Save the slide on its own.")
        base = max(pages, key=lambda page: page.imagewidth * page.imagelength) if tiff.is_ome else pages[0]
        pyramid = _pyramid(base, pages)
        _require_whole(tiff, [*pages, *(page for planes in pyramid for page in planes)])
        if any(map(_needs_libtiff, (planes[0] for planes in pyramid))):
            return None
        mpp = _stated_mpp(tiff, base)
        slide = StoredSlide("tifffile", list(map(_level, pyramid)), cleanup)
    slide.stated_mpp, slide.icc_profile = mpp, base.iccprofile
    slide.magnification = parse_number(_aperio_field(base, "AppMag"))
    return slide


def _has_vendor_layout(first: TiffPage) -> bool:
    """Overlapping tiles, regions or metadata that only OpenSlide understands."""
    xml = first.description.startswith("<") and not first.is_ome
    return xml or not first.flags <= PLAIN_FLAGS or first.software.startswith("MedScan")


def _needs_libtiff(page: TiffPage) -> bool:
    coded = page.compression in {COMPRESSION.JPEG, *JPEG2000}
    turned = page.is_tiled and page.tags.valueof("Orientation", 1) != 1
    return turned or (page.photometric == PHOTOMETRIC.YCBCR and not coded)


def _pyramid(base: TiffPage, pages: list[TiffPage]) -> list[Planes]:
    alike = [page for page in pages if page.shape == base.shape]
    planes = alike if base.samplesperpixel == 1 else [base]
    channels = len(planes) * base.samplesperpixel
    in_colour = base.photometric in ((PHOTOMETRIC.MINISBLACK,) * (channels == 3) + (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR))
    if channels not in (3, 4) or not in_colour or base.dtype not in (np.uint8, np.uint16):
        raise not_rgb(f"{channels} of {base.dtype} for each pixel")
    if len(alike) > len(planes) and (base.is_ome or not base.is_tiled):
        raise Rejected("wrong_input", f"The file holds {len(alike)} images of one size. Save each on its own.")
    if base.pages:
        return [planes, *map(list, zip(*([sub.aspage() for sub in page.pages or ()] for page in planes), strict=True))]
    reduced = (page for page in pages if page.is_tiled and (base.is_svs or page.subfiletype & FILETYPE.REDUCEDIMAGE))
    return [planes, *([page] for page in reduced if len(planes) == 1 and _is_smaller_copy(page, base))]


def _is_smaller_copy(page: TiffPage, base: TiffPage) -> bool:
    """A label or a macro photograph has another shape."""
    expected = base.imagelength * page.imagewidth / base.imagewidth
    slack = 2 + base.imagelength / base.imagewidth + 0.02 * expected
    return page.imagewidth < base.imagewidth and abs(page.imagelength - expected) <= slack


def _require_whole(tiff: TiffFile, pages: list[TiffPage]) -> None:
    file = tiff.filehandle
    file.seek(tiff.pages.next_page_offset or 0)
    if file.read(tiff.tiff.offsetsize) != bytes(tiff.tiff.offsetsize):
        raise ValueError("its list of images breaks off")
    for page in {page.offset: page for page in pages}.values():
        offsets, sizes = _extents(page).T
        if ((sizes > 0) & (offsets.astype(float) + sizes > file.size)).any():
            raise ValueError("pixels lie past the end of the file")


def _extents(page: TiffPage) -> NDArray[np.uint64]:
    return np.column_stack([np.array(page.dataoffsets, np.uint64), np.array(page.databytecounts, np.uint64)])


def _level(planes: Planes) -> StoredLevel:
    page = planes[0]
    size, file = (page.imagewidth, page.imagelength), page.parent.filehandle.fileno()
    if page.is_final and not page.is_tiled and page.axes == "YXS" and page.bitspersample == 8:
        return _raw_level(page, file)
    tile = (page.tilewidth, page.tilelength) if page.is_tiled else (size[0], min(page.rowsperstrip, size[1]))
    count, apart = tile_count(size, tile), page.planarconfig == PLANARCONFIG.SEPARATE
    if any(len(each.dataoffsets) != count * (each.samplesperpixel if apart else 1) for each in planes):
        raise ValueError("a level lists too many tiles, or too few")
    if page.compression not in TIFF.DECOMPRESSORS:
        raise unreadable(f"its compression, {page.compression}, is unknown")
    sources = [(each, first, each.decode) for each in planes for first in range(0, len(each.dataoffsets), count)]
    ycbcr = page.compression == 33003 or (page.photometric == PHOTOMETRIC.YCBCR and page.compression != 33005)

    def decode(number: int) -> Pixels | None:
        parts = []
        for each, first, unpack in sources:
            if not (length := each.databytecounts[index := first + number]):
                return None
            data = read_extent(file, each.dataoffsets[index], length, tile)
            if page.compression in JPEG2000 and len(sources) == 1:
                return decode_jpeg2000(data, tile, ycbcr)
            parts.append(np.asarray(unpack(data, index, jpegtables=each.jpegtables)[0])[0])
        return as_rgb(parts[0] if len(parts) == 1 else np.concatenate(parts, 2))

    jpegs = Jpegs(file, ycbcr, page.jpegtables or b"", _extents(page)) if _suits_the_core(page) else None
    return StoredLevel(size, tile, decode, jpegs)


def _raw_level(page: TiffPage, file: int) -> StoredLevel:
    """An uncompressed image is often one strip, of which any rows can be read."""
    (height, width, samples), tile = page.shape, (page.imagewidth, RAW_ROWS)
    tile_count((width, height), tile)

    def decode(number: int) -> Pixels:
        top, row = number * RAW_ROWS, width * samples
        data = read_extent(file, page.dataoffsets[0] + top * row, min(RAW_ROWS, height - top) * row, tile)
        return as_rgb(np.frombuffer(data, np.uint8).reshape(-1, width, samples))

    return StoredLevel((width, height), tile, decode)


def _suits_the_core(page: TiffPage) -> bool:
    return (
        page.compression == COMPRESSION.JPEG
        and page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR)
        and (page.samplesperpixel, page.bitspersample, page.imagedepth) == (3, 8, 1)
        and page.planarconfig == PLANARCONFIG.CONTIG
        and 0 < page.tilewidth <= MAX_CORE_SIDE
        and 0 < page.tilelength <= MAX_CORE_SIDE
    )


def _aperio_field(page: TiffPage, name: str) -> str | None:
    match = re.search(rf"\|\s*{name}\s*=([^|]*)", page.description) if page.is_svs else None
    return match[1] if match else None


def _stated_mpp(tiff: TiffFile, page: TiffPage) -> tuple[float, float] | None:
    stated = _aperio_field(page, "MPP")
    if mpp := _ome_mpp(tiff.pages.first.description, page) if tiff.is_ome else parse_mpp(stated, stated):
        return mpp
    x, y = (page.tags.valueof(name, (0, 1)) for name in ("XResolution", "YResolution"))
    if not all((*x, *y)):
        return None
    if microns := MICRONS.get((tiff.imagej_metadata or {}).get("unit", "")):
        return microns * x[1] / x[0], microns * y[1] / y[0]
    unit = {RESUNIT.INCH: "inch", RESUNIT.CENTIMETER: "centimeter"}.get(page.tags.valueof("ResolutionUnit"))
    return resolution_mpp(unit, x[0] / x[1], y[0] / y[1])


def _ome_mpp(xml: str, page: TiffPage) -> tuple[float, float] | None:
    images = [image.attrib for image in ElementTree.fromstring(xml).iterfind(".//{*}Pixels")]
    own = next((image for image in images if image.get("SizeX") == str(page.imagewidth)), {})
    if not (mpp := parse_mpp(own.get("PhysicalSizeX"), own.get("PhysicalSizeY"))):
        return None
    if (scans := sum(image.get("PhysicalSizeX") == own["PhysicalSizeX"] for image in images)) > 1:
        raise Rejected("wrong_input", f"The file holds {scans} scans. Save each on its own, so that none is missed.")
    x, y = (MICRONS.get(own.get(f"PhysicalSize{axis}Unit", "µm")) for axis in "XY")
    return (mpp[0] * x, mpp[1] * y) if x and y else None

"""Aperio SVS, Philips, QPTIFF, OME-TIFF and plain TIFF, in tiles or strips. tifffile parses them."""

import logging
from collections import defaultdict
from contextlib import ExitStack
from itertools import islice
from pathlib import Path

import numpy as np
from tifffile import COMPRESSION, FILETYPE, PHOTOMETRIC, TiffFile, TiffPage

from cattctl.engine.slides import tiff_metadata as metadata
from cattctl.engine.slides.base import not_rgb, parse_mpp, parse_number, parsing, unsupported
from cattctl.engine.slides.pyramid import Candidate, build_pyramid, several_scans, stated_downsample
from cattctl.engine.slides.stored_slide import StoredSlide
from cattctl.engine.slides.tiff_metadata import Mpp, OmeImage
from cattctl.engine.slides.tiff_pages import JPEG2000, extents_of, stored_image
from cattctl.errors import Rejected

# tifffile logs what it finds wrong with a file. We report that in the result, and print nothing.
logging.getLogger("tifffile").addHandler(logging.NullHandler())

PLAIN_FLAGS = {"svs", "philips", "qpi", "shaped", "uniform", "ome", "imagej", "volumetric"}
VENDOR_FLAGS = {"ndpi", "bif", "scn"}
MAX_PAGES = 1024


def open_tiff(path: Path) -> StoredSlide | None:
    """Open a TIFF, or return None if it is of a kind that is left to OpenSlide."""
    with ExitStack() as cleanup, parsing("TIFF"):
        # Or tifffile would take the name's word for NDPI's wide offsets, which only a large file needs.
        tiff = cleanup.enter_context(TiffFile(path, is_ndpi=None if path.stat().st_size >> 32 else False))
        first = tiff.pages.first
        metadata.mend_description(first)
        if _has_vendor_layout(path, first):
            return _open_vendor_layout(tiff, cleanup)
        pages = _pages(tiff)
        _require_whole(tiff, pages)
        scan = _Scan(first, pages)
        if _needs_libtiff(scan.base):
            return None
        pyramid = build_pyramid(scan.candidates(), scan.stated_bits())
        mpp = scan.mpp()
        slide = StoredSlide("tifffile", pyramid, cleanup, is_sparse=not first.is_svs)
    slide.stated_mpp, slide.icc_profile = mpp, scan.base.iccprofile
    slide.magnification = parse_number(metadata.aperio_field(first, "AppMag"))
    if not (first.is_svs or first.is_philips):  # as OpenSlide has it, and so QuPath
        slide.crop_to_stored_tiles()
    return slide


class _Scan:
    """The pages of a TIFF that may be its scan's, and what the file says of them."""

    def __init__(self, first: TiffPage, pages: list[TiffPage]) -> None:
        self._first, self._ome = first, metadata.ome_images(first)
        self._pages = [page for page in pages if not self._is_photograph(page)] or pages[:1]
        self.base = max(self._pages, key=lambda page: page.imagewidth * page.imagelength)
        self._spacings = {page.offset: self._spacing(page) for page in self._pages}
        self._philips_mpp = None
        if first.is_philips:
            self._philips_mpp, levels = metadata.philips_spacings(first)
            tiled = (page.offset for page in self._pages if page.is_tiled)
            self._spacings.update(zip(tiled, levels, strict=False))

    def mpp(self) -> Mpp | None:
        aperio = metadata.aperio_field(self._first, "MPP")
        return self._philips_mpp or parse_mpp(aperio, aperio) or self._spacing(self.base)

    def stated_bits(self) -> int | None:
        if self.base.bitspersample < 16:
            return self.base.bitspersample
        image = self._ome_image(self.base)
        stated = parse_number(image.pixels.get("SignificantBits")) if image else None
        return int(stated) if stated and stated > 8 else None

    def candidates(self) -> list[Candidate]:
        by_shape = defaultdict(list)
        for page in self._pages:
            if self._may_be_level(page):
                by_shape[page.shape].append(page)
        self._require_one_scan_in_colour(by_shape[self.base.shape])
        stack = self._ome_image(self.base)
        found = []
        for pages in by_shape.values():
            planes = [(colours, z) for colours in self._colour_sets(pages) for z in range(colours[0].imagedepth)]
            for index, (colours, z) in enumerate(planes):
                page = colours[0]
                is_stack = len(planes) > 1 and (page.imagedepth > 1 or (stack and stack.count("Z") == len(planes)))
                depth = index if is_stack else parse_number(metadata.aperio_field(page, "OffsetZ"))
                found.append(
                    Candidate(stored_image(colours, z), self._downsample(page), depth, self._may_be_scan(page))
                )
        return found

    def _ome_image(self, page: TiffPage) -> OmeImage | None:
        fitting = [image for image in self._ome if image.fits(page)]
        return min(fitting, key=lambda image: image.is_photograph, default=None)

    def _is_photograph(self, page: TiffPage) -> bool:
        image = self._ome_image(page)
        return image.is_photograph if image and not page.is_subifd else metadata.is_photograph(page)

    def _spacing(self, page: TiffPage) -> Mpp | None:
        image = self._ome_image(page)
        return (image.mpp if image else None) or metadata.tagged_mpp(page, self._first)

    def _downsample(self, page: TiffPage) -> float | None:
        return stated_downsample(self._spacings[page.offset], self._spacings[self.base.offset], self.base.imagewidth)

    def _is_called_reduced(self, page: TiffPage) -> bool:
        return bool(page.is_subifd or page.subfiletype & FILETYPE.REDUCEDIMAGE or self._first.is_svs)

    def _may_be_level(self, page: TiffPage) -> bool:
        base = self.base
        if page.shape == base.shape:
            return True
        is_alike = (page.samplesperpixel, page.dtype) == (base.samplesperpixel, base.dtype)
        is_thumbnail = base.is_tiled and not (page.is_tiled or page.is_subifd or self._may_be_scan(page))
        return is_alike and not is_thumbnail and not _needs_libtiff(page)

    def _may_be_scan(self, page: TiffPage) -> bool:
        if self._is_called_reduced(page) or self._downsample(page):
            return False
        if image := self._ome_image(page):
            own = self._ome_image(self.base)
            return image.mpp is not None or (own is not None and own.mpp is None)
        has_spacing_too = bool(self._spacings[page.offset]) == bool(self._spacings[self.base.offset])
        return has_spacing_too and page.is_tiled == self.base.is_tiled

    def _require_one_scan_in_colour(self, pages: list[TiffPage]) -> None:
        base, image = self.base, self._ome_image(self.base)
        if base.samplesperpixel > 1:
            channels = base.samplesperpixel
            in_colour = base.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR) or channels == 3
        else:
            channels = image.count("C") if image else len(pages)
            in_colour = channels == 3 and len(pages) >= 3
        in_colour &= base.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR)
        if channels not in (3, 4) or not in_colour or base.dtype not in (np.uint8, np.uint16):
            raise not_rgb(f"{channels} of {base.dtype} for each pixel")
        scans = [other for other in self._ome if other.fits(base) and not other.is_photograph]
        if len(scans) > 1 or (image and image.count("T") > 1):
            raise several_scans()

    def _colour_sets(self, pages: list[TiffPage]) -> list[list[TiffPage]]:
        """Group pages of one size by focal plane: a page with every colour, or a page for each."""
        if pages[0].samplesperpixel > 1:
            return [[page] for page in pages]
        planes, image = len(pages) // 3, self._ome_image(self.base)
        order = image.pixels.get("DimensionOrder", "") if image else ""
        if order.find("Z") < order.find("C"):
            return [pages[z::planes][:3] for z in range(planes)]
        return [pages[3 * z : 3 * z + 3] for z in range(planes)]


def _pages(tiff: TiffFile) -> list[TiffPage]:
    """List the file's pages, each followed by its sub-images."""
    every = (each.aspage() for page in tiff.pages for each in (page, *(page.aspage().pages or ())))
    pages = list(islice(every, MAX_PAGES + 1))
    if len(pages) > MAX_PAGES:
        raise Rejected("too_large", f"The file holds over {MAX_PAGES} images. Save the slide on its own.")
    for page in pages:
        metadata.mend_description(page)
    return pages


def _has_vendor_layout(path: Path, first: TiffPage) -> bool:
    """Tell whether it has overlapping tiles, regions or metadata that only OpenSlide understands."""
    if first.flags & VENDOR_FLAGS or str(first.software).startswith("MedScan"):
        return True
    has_unknown_xml = first.description.startswith("<") and not (first.is_ome or first.is_philips or first.is_qpi)
    if first.flags <= PLAIN_FLAGS and not has_unknown_xml:
        return False
    from openslide import OpenSlide

    return OpenSlide.detect_format(path) not in (None, "generic-tiff")  # libvips and GDAL only add notes of their own


def _open_vendor_layout(tiff: TiffFile, cleanup: ExitStack) -> StoredSlide | None:
    """Leave the file to OpenSlide, unless that would misread it."""
    pages = [page for page in _pages(tiff) if page.is_tiled and not metadata.is_photograph(page)]
    if tiff.pages.first.is_ndpi:
        return _open_ndpi_stack(pages, cleanup)
    largest = max(pages, key=lambda page: page.imagewidth * page.imagelength, default=None)
    if largest and largest.compression == COMPRESSION.JPEG and stored_image([largest]).recoloured:
        raise unsupported("a vendor's TIFF whose header confuses RGB and YCbCr")
    return None


def _open_ndpi_stack(pages: list[TiffPage], cleanup: ExitStack) -> StoredSlide | None:
    """Open an NDPI file whose sharpest focal plane is not at depth 0, which is the only one that OpenSlide reads."""
    depths = [page.tags.valueof(metadata.NDPI_DEPTH, 0) for page in pages]
    if len(set(depths)) < 2:
        return None
    candidates = [Candidate(stored_image([page]), depth=depth) for page, depth in zip(pages, depths, strict=True)]
    pyramid = build_pyramid(candidates, 8)
    base = [page for page in pages if (page.imagewidth, page.imagelength) == pyramid.images[0].size][pyramid.plane]
    if base.tags.valueof(metadata.NDPI_DEPTH, 0) == 0:
        return None
    mpp, magnification = metadata.tagged_mpp(base, base), base.tags.valueof(metadata.NDPI_MAGNIFICATION)
    slide = StoredSlide("tifffile", pyramid, cleanup)
    slide.stated_mpp, slide.magnification, slide.icc_profile = mpp, magnification, base.iccprofile
    return slide


def _needs_libtiff(page: TiffPage) -> bool:
    coded = page.compression in {COMPRESSION.JPEG, *JPEG2000}
    turned = page.is_tiled and page.tags.valueof("Orientation", 1) != 1
    return turned or (page.photometric == PHOTOMETRIC.YCBCR and not coded)


def _require_whole(tiff: TiffFile, pages: list[TiffPage]) -> None:
    file = tiff.filehandle
    file.seek(tiff.pages.next_page_offset or 0)
    ends_cleanly = file.read(tiff.tiff.offsetsize) == bytes(tiff.tiff.offsetsize)
    # Where a copy stopped short of a page, its zeros read as a last page with no tags.
    if not ends_cleanly or not all(page.imagewidth and page.dataoffsets for page in pages):
        raise ValueError("its list of images breaks off")
    for page in pages:
        offsets, sizes = extents_of(page).T
        if ((sizes > 0) & (offsets.astype(float) + sizes > file.size)).any():
            raise ValueError("pixels lie past the end of the file")

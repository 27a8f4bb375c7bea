"""A slide whose levels are plain grids of compressed tiles, as in TIFF and DICOM."""

from contextlib import ExitStack

import numpy as np

from cattctl.engine.slides.base import Box, Fill, Slide
from cattctl.engine.slides.compiled import core
from cattctl.engine.slides.empty_tiles import EmptyTiles
from cattctl.engine.slides.pyramid import Pyramid


class StoredSlide(Slide):
    def __init__(self, parser: str, pyramid: Pyramid, cleanup: ExitStack, is_sparse: bool = True) -> None:
        self._images, self.levels = pyramid.images, pyramid.levels
        self._reader = EmptyTiles(pyramid, is_sparse)
        base = pyramid.images[0]
        self.bounds, self.band = Box(0, 0, *base.size), base.band
        self.reader = "native" if core and base.jpegs else parser
        has_jpegs = any(image.jpegs for image in self._images)
        is_complete = all(image.present.all() for image in self._images)
        # With no C core, only OpenSlide notices every damaged JPEG. But it believes every header.
        self.suits_openslide = has_jpegs and is_complete and pyramid.as_stated
        self._cleanup = cleanup.pop_all()

    def filler(self, level: int, span: int, at_once: int = 1) -> Fill:
        return self._reader.filler(level, span, at_once)

    def open_level(self, level: int, span: int, at_once: int = 1) -> object:
        """Return the C core's handle of a level."""
        return self._images[level].open_in_core(span, at_once)

    def crop_to_stored_tiles(self) -> None:
        """Shrink the bounds to the stored tiles of level 0, and note any tissue that this leaves out."""
        whole, self.bounds = self.bounds, self._stored_area()
        if self.bounds != whole:
            self.lost_area = self._reader.tissue_beyond(self.bounds)

    def _stored_area(self) -> Box:
        """Return the box round the stored tiles of level 0, or the whole image if there are none."""
        base = self._images[0]
        rows, columns = np.flatnonzero(base.present.any(1)), np.flatnonzero(base.present.any(0))
        if not len(rows):
            return Box(0, 0, *base.size)
        left, top = int(columns[0]) * base.tile[0], int(rows[0]) * base.tile[1]
        right = min((int(columns[-1]) + 1) * base.tile[0], base.size[0])
        bottom = min((int(rows[-1]) + 1) * base.tile[1], base.size[1])
        return Box(left, top, right - left, bottom - top)

    def close(self) -> None:
        self._cleanup.close()

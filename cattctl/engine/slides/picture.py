"""A plain PNG, JPEG or BMP as a slide. It has to be decoded whole."""

from pathlib import Path

import numpy as np
from PIL import Image

from cattctl.engine.slides.base import BAND, Box, Fill, Level, Pixels, Slide, not_rgb, parsing
from cattctl.engine.slides.codecs import flattened
from cattctl.engine.slides.mosaic import blocks_to_keep, mosaic
from cattctl.engine.slides.plain_images import loaded
from cattctl.errors import Rejected

MAX_PIXELS, BLOCK = 80_000_000, 256  # Pillow warns a little above that
TOO_LARGE = f"A plain image may have {MAX_PIXELS // 10**6} megapixels. Save this one as a tiled TIFF."


class PictureSlide(Slide):
    reader = "pillow"
    stated_mpp = None  # its dpi is a screen's or a printer's

    def __init__(self, path: Path) -> None:
        with parsing("image"), path.open("rb") as file:
            try:
                image = Image.open(file, formats=("PNG", "JPEG", "BMP"))
            except Image.DecompressionBombError as error:
                raise Rejected("too_large", TOO_LARGE) from error
            if image.width * image.height > MAX_PIXELS:
                raise Rejected("too_large", TOO_LARGE)
            if image.mode not in ("RGB", "RGBA", "P"):
                raise not_rgb(f"the mode {image.mode}")
            self._image = loaded(image, path)
        self.levels, self.bounds = [Level(*image.size, 1)], Box(0, 0, *image.size)
        self.icc_profile = image.info.get("icc_profile")

    def filler(self, level: int, span: int, at_once: int = 1) -> Fill:
        def load(column: int, row: int) -> Pixels:
            left, top, right, bottom = (np.array([column, row, column + 1, row + 1]) * BLOCK).tolist()
            return flattened(self._image.crop((left, top, right, bottom)).convert("RGBA"), "white")

        size, block = self._image.size, (BLOCK, BLOCK)
        return mosaic(size, block, load, span, blocks_to_keep(size[0], block, span, at_once, BAND))

    def close(self) -> None:
        self._image.close()

"""The formats with a vendor's own layout, such as NDPI, MRXS, SCN, Philips, BIF and CZI."""

from collections.abc import Mapping
from pathlib import Path

import openslide

from cattctl.engine.slides.base import (
    BAND,
    Box,
    Fill,
    Level,
    Pixels,
    Points,
    Slide,
    parse_mpp,
    parse_number,
    resolution_mpp,
    unreadable,
)
from cattctl.engine.slides.codecs import flattened
from cattctl.engine.slides.mosaic import blocks_to_keep, mosaic
from cattctl.engine.slides.resample import resample
from cattctl.errors import Rejected

BLOCK = 512  # a row of these across a band fits OpenSlide's own cache of 32 MiB, so it too decodes a tile once
NOMINAL_POWER = ("aperio", "hamamatsu")  # others state the objective, whatever lens follows it


class OpenSlideSlide(Slide):
    reader = "openslide"

    def __init__(self, path: Path) -> None:
        self._path = path
        self._slide = slide = self._open()
        self.levels = [
            Level(*size, downsample)
            for size, downsample in zip(slide.level_dimensions, slide.level_downsamples, strict=True)
        ]
        properties = slide.properties
        whole = Box(0, 0, *slide.dimensions)._asdict()
        self.bounds = Box(*(int(properties.get(f"openslide.bounds-{name}", whole[name])) for name in whole))
        self.stated_mpp = _stated_mpp(properties)
        if properties.get("openslide.vendor") in NOMINAL_POWER:
            self.magnification = parse_number(properties.get("openslide.objective-power"))
        self.icc_profile = slide.read_region((0, 0), 0, (0, 0)).info.get("icc_profile")
        self._background = "#" + properties.get("openslide.background-color", "FFFFFF")

    def filler(self, level: int, span: int, at_once: int = 1) -> Fill:
        size, block = (self.levels[level].width, self.levels[level].height), (BLOCK, BLOCK)
        kept = blocks_to_keep(size[0], block, span, at_once, BAND)
        by_blocks = mosaic(
            size, block, lambda column, row: self._read(level, column * BLOCK, row * BLOCK, BLOCK), span, kept
        )

        def fill(origins: Points, batch: Pixels) -> None:
            try:
                by_blocks(origins, batch)
            except Rejected:  # the damage may lie in a square's block but outside the square
                for (x, y), target in zip(origins.tolist(), batch, strict=True):
                    resample(self._read(level, x, y, span), target)

        return fill

    def close(self) -> None:
        self._slide.close()

    def _open(self) -> openslide.OpenSlide:
        try:
            return openslide.OpenSlide(self._path)
        except openslide.OpenSlideUnsupportedFormatError as error:
            mirax = self._path.suffix.lower() == ".mrxs"
            cause = "its folder of data is not beside it" if mirax else "it is cut short, or in no known slide format"
            raise unreadable(cause) from error
        except openslide.OpenSlideError as error:
            raise unreadable(error) from error

    def _read(self, level: int, left: int, top: int, span: int) -> Pixels:
        # OpenSlide takes whole level-0 pixels, and interpolates if they fall between the level's own.
        x, y = (round(start * self.levels[level].downsample) for start in (left, top))
        request = (x, y), level, (span, span)
        try:
            region = self._slide.read_region(*request)
        except openslide.OpenSlideError:  # any thread's error ends the handle, so only a new one shows whose it was
            try:
                region = (fresh := self._open()).read_region(*request)
            except openslide.OpenSlideError as error:
                raise unreadable(error) from error
            self._slide = fresh
        return flattened(region, self._background)


def _stated_mpp(properties: Mapping[str, str]) -> tuple[float, float] | None:
    return parse_mpp(properties.get("openslide.mpp-x"), properties.get("openslide.mpp-y")) or resolution_mpp(
        properties.get("tiff.ResolutionUnit"),
        float(properties.get("tiff.XResolution", 0)),
        float(properties.get("tiff.YResolution", 0)),
    )

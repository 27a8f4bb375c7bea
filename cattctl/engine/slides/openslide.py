"""Every format that the C core does not read."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import openslide
from PIL import Image

from cattctl.engine.slides.base import (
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
from cattctl.engine.slides.resample import resample


class OpenSlideSlide(Slide):
    reader = "openslide"

    def __init__(self, path: Path) -> None:
        try:
            self._slide = slide = openslide.OpenSlide(path)
        except openslide.OpenSlideUnsupportedFormatError as error:
            raise unreadable("it is cut short, or not in a slide format that OpenSlide knows") from error
        except openslide.OpenSlideError as error:
            raise unreadable(error) from error
        self.levels = [
            Level(*size, downsample)
            for size, downsample in zip(slide.level_dimensions, slide.level_downsamples, strict=True)
        ]
        properties = slide.properties
        whole = Box(0, 0, *slide.dimensions)._asdict()
        self.bounds = Box(*(int(properties.get(f"openslide.bounds-{name}", whole[name])) for name in whole))
        self.stated_mpp = _stated_mpp(properties)
        self._background = "#" + properties.get("openslide.background-color", "FFFFFF")

    def filler(self, level: int, span: int, at_once: int = 1) -> Fill:
        def fill(origins: Points, batch: Pixels) -> None:
            # OpenSlide takes whole level-0 pixels, and interpolates if they fall between the level's own.
            corners = np.rint(origins * self.levels[level].downsample).astype(int).tolist()
            for (x, y), target in zip(corners, batch, strict=True):
                resample(self._region(x, y, level, span), target)

        return fill

    def _region(self, x: int, y: int, level: int, span: int) -> Pixels:
        try:
            region = self._slide.read_region((x, y), level, (span, span))
        except openslide.OpenSlideError as error:
            raise unreadable(error) from error
        # What was never scanned is transparent, and would turn black if alpha were dropped.
        square = Image.new("RGB", region.size, self._background)
        square.paste(region, mask=region)
        return np.asarray(square)

    def close(self) -> None:
        self._slide.close()


def _stated_mpp(properties: Mapping[str, str]) -> tuple[float, float] | None:
    return parse_mpp(properties.get("openslide.mpp-x"), properties.get("openslide.mpp-y")) or resolution_mpp(
        properties.get("tiff.ResolutionUnit"),
        float(properties.get("tiff.XResolution", 0)),
        float(properties.get("tiff.YResolution", 0)),
    )

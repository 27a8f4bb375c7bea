"""The formats with a vendor's own layout, such as NDPI, MRXS, SCN, BIF and CZI."""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import openslide

from cattctl.engine.slides.base import (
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
    unsupported,
)
from cattctl.engine.slides.codecs import flattened
from cattctl.engine.slides.resample import resample
from cattctl.errors import Rejected

BLOCK_PIXELS = 2 << 20
CACHE_BYTES = 64 << 20  # holds the stored tiles that two rows of squares share across a band
NOMINAL_POWER = ("aperio", "hamamatsu")  # others state the objective, whatever lens follows it
# By suffix: the words of OpenSlide's error, and what they mean.
REFUSED_KINDS = {
    ".czi": ("JPEG XR", "a Zeiss CZI compressed with JPEG XR"),
    ".bif": ("Bad direction attribute", "a BIF from a Ventana DP 200"),
}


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
        def fill(origins: Points, batch: Pixels) -> None:
            """OpenSlide spends more on painting a pixel than on decoding it, so a block holds only wanted squares."""
            most, is_next = max(1, BLOCK_PIXELS // span**2), (np.diff(origins, axis=0) == (span, 0)).all(1)
            for row in np.split(np.arange(len(origins)), np.flatnonzero(~is_next) + 1):
                for numbers in np.split(row, range(most, len(row), most)):
                    block = self._read(level, origins[numbers[0]], (len(numbers) * span, span))
                    for number, square in zip(numbers, np.hsplit(block, len(numbers)), strict=True):
                        resample(np.ascontiguousarray(square), batch[number])

        return fill

    def close(self) -> None:
        self._slide.close()

    def _open(self) -> openslide.OpenSlide:
        try:
            (slide := openslide.OpenSlide(self._path)).set_cache(openslide.OpenSlideCache(CACHE_BYTES))
        except openslide.OpenSlideUnsupportedFormatError as error:
            mirax = self._path.suffix.lower() == ".mrxs"
            cause = "its folder of data is not beside it" if mirax else "it is cut short, or in no known slide format"
            raise self._refusal(cause) from error
        except openslide.OpenSlideError as error:
            raise self._refusal(str(error)) from error
        return slide

    def _refusal(self, cause: str) -> Rejected:
        """Tell a kind of file that OpenSlide does not support from one that is damaged."""
        for suffix, (words, kind) in REFUSED_KINDS.items():
            if words in cause:
                return unsupported(f"{kind} (OpenSlide refuses those)")
            if suffix == self._path.suffix.lower():
                cause = f"{cause.rstrip('.')}. OpenSlide also refuses {kind}"
        if re.search(r"unsupported|not supported", cause, re.IGNORECASE) and "compression" in cause:
            return unsupported(f"compressed in a way that OpenSlide refuses ({cause})")
        return unreadable(cause)

    def _read(self, level: int, corner: Points, size: tuple[int, int]) -> Pixels:
        # OpenSlide takes whole level-0 pixels, and interpolates if they fall between the level's own.
        x, y = (round(start * self.levels[level].downsample) for start in corner.tolist())
        request = (x, y), level, size
        try:
            region = self._slide.read_region(*request)
        except openslide.OpenSlideError:  # any thread's error ends the handle, so only a new one shows whose it was
            try:
                region = (fresh := self._open()).read_region(*request)
            except openslide.OpenSlideError as error:
                raise self._refusal(str(error)) from error
            self._slide = fresh
        return flattened(region, self._background)


def _stated_mpp(properties: Mapping[str, str]) -> tuple[float, float] | None:
    return parse_mpp(properties.get("openslide.mpp-x"), properties.get("openslide.mpp-y")) or resolution_mpp(
        properties.get("tiff.ResolutionUnit"),
        float(properties.get("tiff.XResolution", 0)),
        float(properties.get("tiff.YResolution", 0)),
    )

"""Reading the benchmark's slide with Pillow, on a machine that may have neither OpenSlide nor the C core."""

import io
import os
from functools import lru_cache

import numpy as np
import torch
from PIL import Image
from tifffile import TiffFile

from benchmarks.gpu.material import MPP
from cattctl.engine.slides.base import Box, Level, Slide

OPENSLIDE_CACHE = 128  # stored tiles in its 32 MiB


def region_reader(page, mode, cached):
    """Gives a square of a level, pasted together from its stored tiles."""
    side, file = page.tilewidth, page.parent.filehandle.fileno()
    columns, offsets, sizes = -(-page.imagewidth // side), page.dataoffsets, page.databytecounts

    @lru_cache(cached)
    def stored(number):
        return Image.open(io.BytesIO(os.pread(file, sizes[number], offsets[number]))).convert(mode)

    def read(x, y, span):
        region = Image.new(mode, (span, span), "white")
        for top in range(y - y % side, min(y + span, page.imagelength), side):
            for left in range(x - x % side, min(x + span, page.imagewidth), side):
                region.paste(stored(top // side * columns + left // side), (left - x, top - y))
        return region

    return read


class UsualTiles(torch.utils.data.Dataset):
    """What pipelines on OpenSlide do for each tile: an RGBA region, then RGB, a resize and a float tensor."""

    def __init__(self, path, tiles, size, norm):
        self.path, self.corners, self.grid, self.size = path, tiles.origins.tolist(), tiles.grid, size
        self.mean, self.std = torch.tensor(norm)[..., None, None]
        self.read = None

    def __len__(self):
        return len(self.corners)

    def __getitem__(self, index):
        if not self.read:  # in the worker
            self.tiff = TiffFile(self.path)
            self.read = region_reader(self.tiff.pages[self.grid.level], "RGBA", OPENSLIDE_CACHE)
        region = self.read(*self.corners[index], self.grid.span).convert("RGB")
        pixels = torch.from_numpy(np.array(region.resize((self.size, self.size), Image.Resampling.BILINEAR)))
        return (pixels.permute(2, 0, 1) / 255 - self.mean) / self.std


class PillowSlide(Slide):
    """Feeds the engine in place of the C core. It is slower, and its resampling is not exactly the product's."""

    reader = "pillow"

    def __init__(self, path):
        self._tiff = TiffFile(path)
        self._pages = pages = list(self._tiff.pages)
        self.levels = [Level(x.imagewidth, x.imagelength, pages[0].imagewidth / x.imagewidth) for x in pages]
        self.bounds, self.stated_mpp = Box(0, 0, pages[0].imagewidth, pages[0].imagelength), (MPP, MPP)

    def close(self):
        self._tiff.close()

    def filler(self, level, span, at_once=1):
        read = region_reader(self._pages[level], "RGB", OPENSLIDE_CACHE + 4 * at_once)

        def fill(origins, batch):
            for (x, y), target in zip(origins.tolist(), batch, strict=True):
                target[:] = read(x, y, span).resize(target.shape[:2], Image.Resampling.BOX)

        return fill

"""A small picture of the slide's bounds, for the tissue mask and the heatmap."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from PIL import Image

from cattctl.engine.slides.base import Slide, reading_order

BLOCK = 1024  # pixels of the level that are read at a time


@dataclass(frozen=True)
class Overview:
    """Pixel (0, 0) starts at level-0 (`x`, `y`), and each pixel spans `scale` level-0 pixels."""

    image: Image.Image
    x: float
    y: float
    scale: float

    def rescaled(self, scale: float, method: Image.Resampling = Image.Resampling.BOX) -> "Overview":
        """The same corner at another scale. A last part of a pixel is dropped."""
        ratio = scale / self.scale
        width, height = (max(1, math.floor(side / ratio + 1e-6)) for side in self.image.size)
        box = (0, 0, min(width * ratio, self.image.width), min(height * ratio, self.image.height))
        return Overview(self.image.resize((width, height), method, box), self.x, self.y, scale)


def read_overview(slide: Slide, coarsest: float, checkpoint: Callable[[], None]) -> Overview:
    """Read block by block, so that a slide without a pyramid takes no more memory than one with.

    `coarsest` is the most level-0 pixels that one overview pixel may span. `checkpoint` may raise to stop the work.
    """
    index = slide.coarsest_level(coarsest)
    level, bounds = slide.levels[index], slide.bounds
    factor = max(1, min(BLOCK, int(coarsest / level.downsample)))
    size = BLOCK // factor
    left, top = (int(start / level.downsample) for start in (bounds.x, bounds.y))
    width = min(math.ceil(bounds.width / level.downsample), level.width - left)
    height = min(math.ceil(bounds.height / level.downsample), level.height - top)

    image = Image.new("RGB", (math.ceil(width / factor), math.ceil(height / factor)))
    read = slide.squares(index, size * factor, size)
    blocks = np.mgrid[0 : image.width : size, 0 : image.height : size].reshape(2, -1).T
    for x, y in blocks[reading_order(blocks * factor)].tolist():
        checkpoint()
        image.paste(Image.fromarray(read(np.array([[left + x * factor, top + y * factor]]))[0]), (x, y))
    return Overview(image, left * level.downsample, top * level.downsample, factor * level.downsample)

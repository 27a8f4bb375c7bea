"""Giving every slide's tissue the same mean colour, so that a laboratory's stain cannot pass for a diagnosis.

A stain's optical density grows in proportion to its amount. So each of red, green and blue has its density scaled by
one factor for the whole slide. Glass stays white, and a tile that is darker than its neighbours stays darker.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image

from cattctl.aliases import Pixels
from cattctl.engine.tiling.morphology import Mask

# Stored models were trained with these two, so another value would need a setting of its own in `Tiling`.
USUAL_DENSITIES = (0.35, 0.7, 0.35)  # of red, green and blue, in a section with haematoxylin and eosin
LARGEST_FACTOR = 2.5  # either way. What is further off is no mere tint, and must stay as odd as it is

DENSITY_OF_LEVEL = -np.log((np.arange(256) + 1) / 256)


@dataclass(frozen=True)
class StainNormaliser:
    """One slide's new level for each old one: 256 for red, then as many for green and for blue."""

    levels: list[int]

    @classmethod
    def fit(cls, thumbnail: Pixels, tissue: Mask) -> Self:
        """Return the normaliser of the slide that has this thumbnail. It must hold some tissue."""
        densities = np.array([DENSITY_OF_LEVEL[colour].mean() for colour in thumbnail[tissue].T])
        usual = np.array(USUAL_DENSITIES)
        factors = usual / densities.clip(usual / LARGEST_FACTOR, usual * LARGEST_FACTOR)
        levels = 256 * np.exp(-np.outer(factors, DENSITY_OF_LEVEL)) - 1
        return cls(levels.round().clip(0, 255).astype(int).ravel().tolist())

    def apply(self, tiles: Pixels) -> None:
        """Normalise a batch of tiles in place."""
        for tile in tiles:
            tile[:] = Image.fromarray(tile).point(self.levels)

"""Which tiles hold tissue.

Stain absorbs some colours more than others; glass, shadow and dust absorb all alike. So tissue is
whatever has colour once the glass is made white. The threshold is fixed: one fitted to the slide
would split bare glass in two, and lose pale tissue beside dark.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cattctl.engine.manifest import TissueRule
from cattctl.engine.slides.base import Pixels
from cattctl.errors import Rejected

BLACK = 40  # no channel above this: fill or a shadow, whose colour is noise
GLASS_DARKEST, GLASS_MOST_TINT = 190, 16
SAMPLE = 1 << 18  # pixels that judge the glass and the lighting
STRIP = 64  # rows held as floats at a time


class Masks(NamedTuple):
    tissue: NDArray[np.bool_]
    ink: NDArray[np.bool_]


def find_masks(pixels: Pixels, rule: TissueRule) -> Masks:
    """`pixels` are at the rule's mpp."""
    return Masks(tissue := tissue_mask(pixels, rule), np.zeros_like(tissue))


def tissue_mask(pixels: Pixels, rule: TissueRule) -> NDArray[np.bool_]:
    flat = pixels.reshape(-1, 3)
    sample = flat[:: len(flat) // SAMPLE + 1]
    _require_brightfield(sample)
    glass = _glass_colour(sample)
    mask = np.empty(pixels.shape[:2], bool)
    for top in range(0, len(pixels), STRIP):
        planes = np.moveaxis(pixels[top : top + STRIP], 2, 0).astype(np.float32, order="C")
        transmitted = np.minimum(planes / glass[:, None, None], 1)
        chroma = transmitted.max(0) - transmitted.min(0)
        mask[top : top + STRIP] = (chroma >= rule.min_chroma) & (planes.max(0) > BLACK)
    return mask


def _glass_colour(sample: Pixels) -> NDArray[np.float32]:
    """The commonest bright, nearly grey colour. Pure white may be fill, so it yields to any real rival."""
    darkest, brightest = sample.min(1), sample.max(1)
    bright = sample[(darkest >= GLASS_DARKEST) & (darkest < 254) & (brightest - darkest <= GLASS_MOST_TINT)]
    bins = (bright // 2).astype(np.int32) @ (1 << 14, 1 << 7, 1)
    colours, counts = np.unique(bins, return_counts=True)
    if counts.max(initial=0) < 0.02 * len(sample):
        return np.full(3, 255, np.float32)
    glass: NDArray[np.float32] = bright[bins == colours[counts.argmax()]].mean(0).astype(np.float32)
    return glass


def _require_brightfield(sample: Pixels) -> None:
    dark, lit = (sample.min(1) < BLACK).mean(), (sample.min(1) > 150).mean()
    if dark > 0.5 and lit < 0.1 * (1 - dark) + 0.001:
        raise Rejected("not_brightfield", "The image is dark, like a fluorescence scan. Give a brightfield scan.")

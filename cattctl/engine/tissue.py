"""Which pixels of an overview are tissue.

Stain absorbs some colours more than others; glass, shadow and dust absorb all alike. So tissue is
whatever has colour once the glass is made white. The threshold is fixed: one fitted to the slide
would split bare glass in two, and lose pale tissue beside dark.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cattctl.engine.ink import (
    Colours,
    Mask,
    enlarged,
    foreign_ink,
    red_ink,
    sort_colours,
    widened,
    without_gaps,
    without_specks,
)
from cattctl.engine.manifest import TissueRule
from cattctl.engine.slides.base import Pixels
from cattctl.errors import Rejected

Planes = NDArray[np.float32]

BLACK = 40  # no channel above this: fill or a shadow, whose colour is noise
FILL = 8  # no channel above this: darker than stray light in a scanner lets ink be
GLASS_DARKEST, GLASS_MOST_TINT = 190, 16
LEAST_GLASS = 0.02  # of the overview
WHITE = 254
WHITE_GLASS = np.full(3, 255, np.float32)
FLAT = 2  # grey levels
# Saturation is chroma over the most that is absorbed, so a deeper shadow needs more tint to pass for stain.
LEAST_SATURATION = 0.1  # well under that of the greyest mixture of haematoxylin and DAB
EOSIN_SATURATION = 0.3
VIVID = 0.1  # chroma
WALL_CONTRAST = 5  # grey levels by which a fat cell's wall is darker than its inside
CLEAR_TINT = 12  # grey levels between two channels
LEAST_GRAIN = 0.4  # the usual step between neighbours, over the usual distance from the median; noise gives 1.4
FEWEST_STEPS = 1000  # in a smaller picture, shading too changes from pixel to pixel
SAMPLE = 1 << 18  # pixels that judge the glass and the lighting
STRIP = 32  # rows held as floats at a time

# In microns.
FAT_CELL = 112  # a round cell up to 158 wide holds no square of this side
SPECK = 64
NEIGHBOURHOOD = 128


class Masks(NamedTuple):
    tissue: Mask
    ink: Mask


def find_masks(pixels: Pixels, rule: TissueRule) -> Masks:
    """`pixels` are at the rule's mpp. The masks can overlap only with the method `chroma`."""
    flat = pixels.reshape(-1, 3)
    sample = flat[:: len(flat) // SAMPLE + 1]
    if _is_dark(sample) and (rule.method == "chroma" or _glows(sample)):
        raise Rejected("not_brightfield", "The image is dark, like a fluorescence scan. Give a brightfield scan.")
    fill = _black_fill(pixels)
    if rule.method == "chroma":
        glass = _commonest_grey(sample)
        (tissue,) = _where(pixels, glass, lambda light: [_chroma(light) >= rule.min_chroma])
        return Masks(tissue & (_brightest(pixels) > BLACK), _ink(pixels, glass, fill, rule))
    neighbourhoods = np.asarray(Image.fromarray(pixels).reduce(_neighbourhood(rule)))
    if not _looks_like_a_slide(pixels, neighbourhoods):
        raise Rejected("not_brightfield", "The image shows no glass or stain. Give a brightfield scan of a slide.")
    glass = _glass_colour(sample, neighbourhoods)
    (stained, vivid), ink = _stained(pixels, neighbourhoods, glass, rule), _ink(pixels, glass, fill, rule)
    clear = ~(ink | fill)
    tissue = without_specks(without_gaps(stained & clear, FAT_CELL / rule.mpp) & clear, SPECK / rule.mpp)
    return Masks(tissue | (vivid & clear), ink)


def _neighbourhood(rule: TissueRule) -> int:
    return max(1, round(NEIGHBOURHOOD / rule.mpp))


def _stained(pixels: Pixels, neighbourhoods: Pixels, glass: Planes, rule: TissueRule) -> tuple[Mask, Mask]:
    """All stain, and the vivid H&E that is no dust however small."""

    def by_pixel(light: Planes) -> list[Mask]:
        chroma, depth = _chroma(light), 1 - light.min(0)
        stained = (chroma >= rule.min_chroma) & (chroma > LEAST_SATURATION * depth)
        pink = (chroma >= rule.min_chroma / 2) & (chroma > EOSIN_SATURATION * depth) & (1 - light[1] == depth)
        vivid = pink & (chroma >= VIVID) & (light[2] - light[1] >= VIVID / 2)
        return [stained & (pink | (chroma >= 1.5 * rule.min_chroma)), stained | pink, vivid, pink]

    def on_average(light: Planes) -> list[Mask]:
        """Noise has colour pixel by pixel, but none on average."""
        return [_chroma(light) >= rule.min_chroma / 4, by_pixel(light)[-1]]

    stained, faint, vivid, pink = _where(pixels, glass, by_pixel)
    tinted, all_pink = (
        enlarged(mask, _neighbourhood(rule), pink.shape) for mask in _where(neighbourhoods, glass, on_average)
    )
    # A fainter colour may be a smear or a shadow, unless it has the thin lines of fat or is evenly pink like eosin.
    green = np.ascontiguousarray(pixels[..., 1])
    lines = faint & (widened(green, 1) - green >= WALL_CONTRAST)
    return (stained | lines | (pink & all_pink)) & tinted, vivid


def _ink(pixels: Pixels, glass: Planes, fill: Mask, rule: TissueRule) -> Mask:
    masks = _where(pixels, glass, lambda light: sort_colours(-np.log10(light)))
    masks &= ~fill
    colours = Colours(*masks)
    ink = foreign_ink(colours, rule.mpp)
    return ink if rule.method == "chroma" else ink | red_ink(colours, rule.mpp)


def _where(pixels: Pixels, glass: Planes, tests: Callable[[Planes], Sequence[Mask]]) -> Mask:
    """One mask for each test of the share of light that passes, which is given as three planes."""
    strips = []
    for top in range(0, len(pixels), STRIP):
        planes = np.moveaxis(pixels[top : top + STRIP], 2, 0).astype(np.float32, order="C")
        strips.append(np.packbits(tests(np.clip(planes / glass[:, None, None], 1e-3, 1)), axis=2))
    return np.unpackbits(np.concatenate(strips, axis=1), axis=2, count=pixels.shape[1]).view(bool)


def _chroma(light: Planes) -> Planes:
    chroma: Planes = light.max(0) - light.min(0)
    return chroma


def _brightest(pixels: Pixels) -> Pixels:
    """Many times faster than `max` along the last axis."""
    return np.maximum(np.maximum(pixels[..., 0], pixels[..., 1]), pixels[..., 2])


def _darkest(pixels: Pixels) -> Pixels:
    return np.minimum(np.minimum(pixels[..., 0], pixels[..., 1]), pixels[..., 2])


def _black_fill(pixels: Pixels) -> Mask:
    """Pure black that runs straight to an edge."""
    black = _brightest(pixels) <= FILL
    fill = np.zeros_like(black)
    for turns in range(4):
        if (turned := np.rot90(black, turns))[0].any():
            np.rot90(fill, turns)[:] |= np.logical_and.accumulate(turned)
    return fill


def _commonest_grey(sample: Pixels) -> Planes:
    """Among bright, nearly grey colours other than pure white, which may be fill. White if none is common."""
    darkest, brightest = _darkest(sample), _brightest(sample)
    bright = sample[(darkest >= GLASS_DARKEST) & (darkest < WHITE) & (brightest - darkest <= GLASS_MOST_TINT)]
    bins = (bright // 2).astype(np.int32) @ (1 << 14, 1 << 7, 1)
    colours, counts = np.unique(bins, return_counts=True)
    if counts.max(initial=0) < LEAST_GLASS * len(sample):
        return WHITE_GLASS
    grey: Planes = bright[bins == colours[counts.argmax()]].mean(0).astype(np.float32)
    return grey


def _glass_colour(sample: Pixels, neighbourhoods: Pixels) -> Planes:
    grey = _commonest_grey(sample)
    if (_darkest(sample) >= WHITE).mean() < LEAST_GLASS:
        # Noise can spread the glass over so many colours that none is common, but not its averages.
        return _commonest_grey(neighbourhoods.reshape(-1, 3)) if grey is WHITE_GLASS else grey
    # Either glass beside white fill, or pale tissue on white glass. Glass is flat, while tissue has every shade.
    distance = _brightest(np.abs(sample - grey).astype(np.uint8))
    return grey if 2 * (distance < FLAT).sum() > (distance < 5 * FLAT).sum() else WHITE_GLASS


def _is_dark(sample: Pixels) -> bool:
    darkest = _darkest(sample)
    dark, lit = (darkest < BLACK).mean(), (darkest > 150).mean()
    return bool(dark > 0.5 and lit < 0.1 * (1 - dark) + 0.001)


def _glows(sample: Pixels) -> bool:
    """A fluorophore fades into black and leaves a channel empty. A section passes some of every colour."""
    shown = sample[_brightest(sample) > FILL]
    unlit = (_brightest(shown) <= BLACK) | (_darkest(shown) <= 2 * FILL)
    return bool(unlit.sum() >= 0.25 * len(shown))


def _looks_like_a_slide(pixels: Pixels, neighbourhoods: Pixels) -> bool:
    """Part of a slide is glass, or has haematoxylin or eosin, which pass more blue than green, or has DAB or blood."""
    colours = neighbourhoods[_brightest(neighbourhoods) > BLACK].astype(np.int16)
    red, green, blue = colours.T
    known = ((colours.min(1) > 150) & (np.ptp(colours, axis=1) <= 2 * GLASS_MOST_TINT)) | (blue > green + CLEAR_TINT)
    enough = 0.25 * len(colours)
    # Living flesh has the very colours of DAB and blood.
    return bool(known.sum() >= enough or ((known | (red > green + CLEAR_TINT)).sum() >= enough and _is_grainy(pixels)))


def _is_grainy(pixels: Pixels) -> bool:
    """A section is evenly lit and its cells are as small as a pixel. A photograph varies most with its shading."""
    rows = pixels[:: pixels[..., 0].size // SAMPLE + 1]
    shown, red = _brightest(rows) > BLACK, rows[..., 0].astype(np.int16)
    steps = np.abs(np.diff(red))[shown[:, 1:] & shown[:, :-1]]
    if len(steps) < FEWEST_STEPS:
        return False
    return bool(np.median(steps) >= LEAST_GRAIN * np.median(np.abs(red[shown] - np.median(red[shown]))))

"""Whether an endoscopy frame can be judged at all.

The frame is measured as the model sees it, so neither the rules nor their cost depend on the camera's resolution.
Measures are taken in small blocks and summed up by a quantile, which text or an inset picture cannot move far.
docs/researcher/frames.md gives the rules, and benchmarks/frame_quality.py tests them.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cattctl.aliases import Pixels
from cattctl.results import Reason

MESSAGES = {
    "dark": "The frame is too dark to judge. Check the light, and that the scope's view fills the frame.",
    "glare": "Much of the frame is burnt out. Move the scope back from the wall, or turn the light down.",
    "blank": (
        "The frame is nearly all one colour. The lens may be against the wall. "
        "If not, check the light, and the bit depth that the frame was saved in."
    ),
    "blurred": "The frame is blurred. Hold the scope still, wash the lens, and take it again.",
    "bgr": "Red and blue seem to be swapped. Give RGB: for a frame from OpenCV, pass frame[..., ::-1].",
}
CODES = tuple(MESSAGES)

# The limits of the measures, which `Measures` defines.
LEAST_VIEW = 0.15
LEAST_BRIGHTNESS = 55
MOST_BURNT = 0.2
LEAST_CONTRAST = 24
WALL_DETAIL = 0.008
LEAST_DETAIL = 0.012
LEAST_SHARPNESS = 0.28
LEAST_WARMTH = -0.02
RED_SPREAD_WEIGHT = 0.15  # it decides for a nearly grey frame, whose warmth says little
DYE_RED_SPREAD = 0.45  # a blue frame whose `red_spread` is above this is blue with dye

# Levels of a pixel, from 0 to 255.
VIDEO_BLACK = 16  # the lightest that a black border can be
BORDER_NOISE = 5
BURNT = 240  # in green. Red clips in many good frames
FAINTEST_BEND = 0.25  # less than this is noise, so a block with no detail does not count as sharp
FAINTEST_SPREAD = 0.002  # the same, for the logarithm of a colour
SHADOW = 8  # is added before a ratio is taken, so that noise in the dark does not count as colour

SIDE = 112  # in pixels, to which every frame is brought
BLOCK = 8
STRIDE = 2  # between the pixels of a block that are read
MARGIN = 3  # how far the filters reach
MIDDLE = 0.8  # of the way to the view's edge. Beyond it lie the scope's corners, and most text
DIRECTIONS = np.arange(8) * np.pi / 8  # in which sharpness is measured, since motion blurs only one

Planes = NDArray[np.float32]  # their last two axes are the rows and the columns


@dataclass(frozen=True, kw_only=True)
class Measures:
    """What is measured of a frame. All but `view_share` are of the middle of the scope's view."""

    view_share: float  # of the frame
    brightness: float  # the level that a quarter of the blocks exceed, in their brightest colour
    burnt_share: float
    contrast: float  # the span of the levels, in the colour that has the widest
    detail: float  # how far the levels depart from an even slope, as a share of the brightness
    sharpness: float  # fine detail over coarser detail, in the worst direction
    warmth: float  # the logarithm of red over blue
    red_spread: float  # the logarithm of how much more red varies against green than blue does


def find_faults(pixels: Pixels) -> list[Reason]:
    """Return the reasons why a frame cannot be judged. `pixels` is the RGB square that the model sees."""
    measures = measure(pixels)
    # Nothing can be said of the detail or the colour of a frame that is badly exposed.
    if not (codes := _faults_of_exposure(measures)):
        codes = _faults_of_detail(measures) if len(pixels) >= SIDE else []
        if _is_bgr(measures):
            codes.append("bgr")
    return [Reason(code, MESSAGES[code]) for code in codes]


def _faults_of_exposure(measures: Measures) -> list[str]:
    found = {
        "dark": measures.view_share < LEAST_VIEW or measures.brightness < LEAST_BRIGHTNESS,
        "glare": measures.burnt_share > MOST_BURNT,
        "blank": measures.contrast < LEAST_CONTRAST,
    }
    return [code for code, is_found in found.items() if is_found]


def _faults_of_detail(measures: Measures) -> list[str]:
    if measures.detail < WALL_DETAIL:
        return ["blank"]
    if measures.detail < LEAST_DETAIL or measures.sharpness < LEAST_SHARPNESS:
        return ["blurred"]
    return []


def _is_bgr(measures: Measures) -> bool:
    """Tell a swapped frame from a dyed one, although both are blue.

    Blood, blue dyes and narrow-band light all make red vary against green and blue. After a swap, blue does.
    """
    if measures.red_spread > DYE_RED_SPREAD:
        return False
    return measures.warmth + RED_SPREAD_WEIGHT * measures.red_spread < LEAST_WARMTH


def measure(pixels: Pixels) -> Measures:
    """Find the scope's view in the frame, and measure its middle."""
    small = np.asarray(Image.fromarray(pixels).resize((SIDE, SIDE), Image.Resampling.BILINEAR))
    frame = small.transpose(2, 0, 1).astype(np.float32, order="C")
    view = _find_view(frame)
    view_share = view[0].size / frame[0].size
    if view_share < LEAST_VIEW:
        view = frame  # It is `dark`, and too small to lay blocks in.
    _, height, width = view.shape
    grid = _Grid(height, width)
    colours = grid.blocks(view)  # (colours, blocks, pixels of a block)
    means = colours.mean(-1)
    logs = np.log(colours + SHADOW)
    of_red, of_blue = (logs[[0, 2]] - logs[1]).std(-1) + FAINTEST_SPREAD
    grey = _smoothed((view[0] + 2 * view[1] + view[2]) / 4)
    fine = _bends(grey, grid, 1)
    coarse = _bends(grey, grid, 2)
    levels = colours.reshape(3, -1)
    darkest, brightest = _quantile(levels, [0.01, 0.99]).T
    return Measures(
        view_share=view_share,
        brightness=float(_quantile(means.max(0), 0.75)),
        burnt_share=float((colours[1] > BURNT).mean()),
        contrast=float((brightest - darkest).max()),
        detail=float(_quantile(coarse.mean(0) / (means.mean(0) + SHADOW), 0.5)),
        sharpness=float(_quantile(fine / (coarse + FAINTEST_BEND), 0.75).min()),
        warmth=float(_quantile((logs[0] - logs[2]).mean(-1), 0.5)),
        red_spread=float(np.log(_quantile(of_red / of_blue, 0.5))),
    )


def _find_view(frame: Planes) -> Planes:
    """Return the part of the frame that the scope fills, without a black border or the panels that lie in it."""
    brightest = frame.max(0)
    black = min(VIDEO_BLACK, float(_quantile(brightest[::2, ::2].ravel(), 0.02)))
    is_lit = brightest > black + BORDER_NOISE
    columns = _main_stretch(is_lit.sum(0))
    rows = _main_stretch(is_lit[:, columns].sum(1))
    return np.ascontiguousarray(frame[:, rows, columns])


def _main_stretch(lit: NDArray[np.intp]) -> slice:
    """Return the lines of the largest lit area, given how many pixels are lit in each row, or in each column."""
    if not lit.any():
        return slice(0, 0)
    is_inside = np.concatenate([[False], lit > lit.max() / 10, [False]])
    stretches = np.flatnonzero(np.diff(is_inside)).reshape(-1, 2)
    start, stop = max(stretches, key=lambda ends: lit[ends[0] : ends[1]].sum())
    # A panel of text may touch the view, but much less of it is lit.
    full = start + np.flatnonzero(lit[start:stop] >= lit[start:stop].max() / 2)
    return slice(full[0], full[-1] + 1)


class _Grid:
    """The blocks in the middle of a view."""

    def __init__(self, height: int, width: int) -> None:
        rows = self._starts(height)
        columns = self._starts(width)
        down = (2 * rows + BLOCK) / height - 1
        across = (2 * columns + BLOCK) / width - 1
        is_in_middle = np.hypot(down[:, None], across) < MIDDLE
        corners = (rows[:, None] * width + columns)[is_in_middle]
        steps = np.arange(0, BLOCK, STRIDE)
        self._width = width
        self._places = corners[:, None] + (steps[:, None] * width + steps).ravel()

    def blocks(self, planes: Planes, down: int = 0, across: int = 0) -> Planes:
        """Return each plane's pixels as (blocks, pixels of a block), or the pixels that lie so far from those."""
        flat = planes.reshape(*planes.shape[:-2], -1)
        return flat.take(self._places + (down * self._width + across), -1)

    @staticmethod
    def _starts(length: int) -> NDArray[np.intp]:
        count = (length - 2 * MARGIN) // BLOCK
        return (length - count * BLOCK) // 2 + BLOCK * np.arange(count)


def _smoothed(grey: Planes) -> Planes:
    """Return the plane with less of its noise, which would pass for detail."""
    smooth = grey.copy()
    smooth[1:-1] = (smooth[:-2] + 2 * smooth[1:-1] + smooth[2:]) / 4
    smooth[:, 1:-1] = (smooth[:, :-2] + 2 * smooth[:, 1:-1] + smooth[:, 2:]) / 4
    return smooth


def _bends(grey: Planes, grid: _Grid, step: int) -> Planes:
    """Return the mean size of the second difference over so many pixels, as (directions, blocks)."""
    at = partial(grid.blocks, grey)
    centre = 2 * at(0, 0)
    across = at(0, step) + at(0, -step) - centre
    down = at(step, 0) + at(-step, 0) - centre
    twist = (at(step, step) + at(-step, -step) - at(step, -step) - at(-step, step)) / 2
    cosines = np.cos(DIRECTIONS, dtype=np.float32)[:, None, None]
    sines = np.sin(DIRECTIONS, dtype=np.float32)[:, None, None]
    bends: Planes = np.abs(cosines**2 * across + cosines * sines * twist + sines**2 * down).mean(-1)
    return bends


def _quantile(values: Planes, share: float | list[float]) -> Planes:
    """Return a quantile along the last axis, in a tenth of the time that NumPy's own takes on so few values."""
    places = np.multiply(share, values.shape[-1] - 1).astype(np.intp)
    return np.sort(values)[..., places]

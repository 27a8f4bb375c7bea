"""Which pixels lie under pen ink.

Colours are optical densities, which add where dyes overlap. Haematoxylin, eosin and DAB span a cone of them. A patch as
wide as a stroke whose colour is outside the cone is ink, and so is what joins it and could be thinner ink.
Red ink has the colour of blood, so only its shape gives it away.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]

HAEMATOXYLIN_RED_TO_BLUE = 0.65 / 0.29
OPAQUE = 0.75  # a section is less dense than this in some colour

# In microns.
NARROWEST_STROKE, WIDEST_STROKE = 64, 2000
WIDEST_VESSEL = 250  # of those commonly cut lengthwise; a felt tip is wider
SKIP = 320  # a gap that a dry pen leaves
THINNING = 1000  # how far along a stroke its ink may be thin
BLOTTING = 3000  # how far from a red stroke a red blot is more likely ink than blood
FADING = 128  # how far to the side it may be faint
FRINGE = 48  # the pen is above the plane of focus, so its edge is soft


class Colours(NamedTuple):
    foreign: Mask  # to every mixture of the stains
    dense: Mask  # thinner blue, green or black ink, or the darkest tissue
    faint: Mask  # their faintest, or a blue counterstain, or a shadow
    red: Mask  # red ink, or blood
    thick_red: Mask  # red ink alone: blood in a thin section passes more blue
    reddish: Mask  # thinner red ink, or eosin


def sort_colours(densities: NDArray[np.float32]) -> Colours:
    """`densities` are the red, green and blue planes of -log10(pixel / glass)."""
    red, green, blue = densities
    least, most = densities.min(0), densities.max(0)
    cyan, greenish = red > 1.5 * green + 0.05, np.minimum(red, blue) > green + 0.04
    bluish = red > 0.9 * green
    bluer_than_haematoxylin = bluish & ((red > HAEMATOXYLIN_RED_TO_BLUE * blue + 0.2) | (red > blue + 0.55))
    # Grey is the least density over the most: the darker a patch, the less grey it need be.
    black = (least > OPAQUE) | ((least > 0.4) & (least > 0.7 * most))
    dark_grey = ((least > 0.3) & (least > 0.55 * most)) | ((least > 0.2) & (least > 0.65 * most))
    foreign = cyan | greenish | bluer_than_haematoxylin | black
    dense = foreign | dark_grey | (bluish & (red > blue + 0.3))
    faint = dense | ((most > 0.05) & (bluish | (least > 0.6 * most)))
    # Eosin absorbs green alone; red ink absorbs blue too.
    scarlet = (green > 0.3) & (red < 0.25 * green) & (blue > 0.6 * green + 0.5 * red)
    reddish = (green > 0.08) & (red < 0.4 * green) & (blue > 0.5 * (green + red))
    return Colours(foreign, dense, faint, scarlet, scarlet & (blue > OPAQUE), reddish)


def foreign_ink(colours: Colours, mpp: float) -> Mask:
    """Blue, green and black. This needs only NumPy."""
    ink = without_specks(colours.foreign, NARROWEST_STROKE / mpp)
    if not ink.any():
        return ink
    ink = _spread(ink, without_specks(colours.dense, NARROWEST_STROKE / mpp), THINNING / mpp)
    return _with_fringe(_spread(ink, colours.faint, FADING / mpp), mpp)


def red_ink(colours: Colours, mpp: float) -> Mask:
    """One plain stroke shows that a red pen was used. Only then do paler strokes count, and near or thick blots."""
    red = without_specks(colours.red, NARROWEST_STROKE / mpp)
    plain = _strokes(red, mpp, shortest=2000, narrowest=WIDEST_VESSEL, elongation=5)
    if not plain.any():
        return plain
    reddish = without_specks(colours.reddish, 0.75 * NARROWEST_STROKE / mpp)
    strokes = plain | _strokes(reddish, mpp, shortest=500, narrowest=0, elongation=3)
    suspect = widened(strokes, round(BLOTTING / mpp)) | without_specks(colours.thick_red, NARROWEST_STROKE / mpp)
    blots = _spread(red & suspect, red, WIDEST_STROKE / mpp)
    return _with_fringe(_spread(strokes | blots, colours.reddish, FADING / mpp), mpp)


def _strokes(mask: Mask, mpp: float, shortest: float, narrowest: float, elongation: float) -> Mask:
    """The parts of `mask` that are long and narrow, as measured on a coarser grid."""
    if np.count_nonzero(mask) * mpp**2 <= shortest * narrowest / 4:
        return np.zeros_like(mask)
    from scipy import ndimage  # slow to import, and most slides have too little red to need it

    cell = max(1, round(NARROWEST_STROKE / 2 / mpp))
    labels, count = ndimage.label(without_gaps(mask[::cell, ::cell], SKIP / mpp / cell), np.ones((3, 3)))
    is_stroke = np.zeros(count + 1, bool)
    for label, box in enumerate(ndimage.find_objects(labels), 1):
        part = labels[box] == label
        if (length := np.hypot(*part.shape) * cell * mpp) >= shortest:
            width = 2 * ndimage.distance_transform_cdt(np.pad(part, 1), "taxicab").max() * cell * mpp
            is_stroke[label] = narrowest <= width <= min(WIDEST_STROKE, length / elongation)
    strokes: Mask = mask & enlarged(is_stroke[labels], cell, mask.shape)
    return strokes


def _spread(ink: Mask, within: Mask, distance: float) -> Mask:
    for _ in range(round(distance / 3)):
        reached = widened(ink, 3) & within & ~ink
        if not reached.any():
            break
        ink = ink | reached
    return ink


def _with_fringe(ink: Mask, mpp: float) -> Mask:
    return widened(without_gaps(ink, FADING / mpp), round(FRINGE / mpp))


def enlarged(cells: Mask, side: int, shape: tuple[int, ...]) -> Mask:
    return cells.repeat(side, 1).repeat(side, 0)[: shape[0], : shape[1]]


def widened(image: NDArray[Any], radius: int) -> NDArray[Any]:
    return _over_squares(np.maximum, np.pad(image, radius), 2 * radius + 1)


def without_gaps(mask: Mask, width: float) -> Mask:
    """Fill wherever an empty square of `width` pixels does not fit."""
    side = max(1, round(width))
    return _over_squares(np.minimum, _over_squares(np.maximum, np.pad(mask, side - 1), side), side)


def without_specks(mask: Mask, width: float) -> Mask:
    return ~without_gaps(~mask, width)


def _over_squares(join: Callable[..., NDArray[Any]], image: NDArray[Any], side: int) -> NDArray[Any]:
    """Join the pixels of every square that fits, doubling its side at each step."""
    done = 1
    while done < side:
        step = min(done, side - done)
        image = join(image[step:], image[:-step])
        image = join(image[:, step:], image[:, :-step])
        done += step
    return image

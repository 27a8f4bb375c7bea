"""Comparing the images of one file by their pixels: which show the same scene, and which is the sharpest."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from cattctl.engine.slides.base import MAX_SPAN
from cattctl.engine.slides.samples import stained_share
from cattctl.engine.slides.stored import StoredLevel
from cattctl.errors import Rejected

COMPARED_SIDE = 16  # few enough pixels that blur and a shift of one pixel do not matter
LEAST_SPAN, USUAL_SPAN = 64, 256
LEAST_CONTRAST = 1.5  # grey levels. A flatter square shows nothing
FOCUS_PLACES = 16


def likeness(finer: StoredLevel, other: StoredLevel, ratio: float, places: int) -> float | None:
    """Correlate an image with a copy that would be `ratio` times smaller. None if nothing could be compared."""
    span = int(min(max(USUAL_SPAN / ratio, LEAST_SPAN), MAX_SPAN / ratio, min(finer.size) / ratio, *other.size))
    if span < COMPARED_SIDE // 2:
        return None
    size, scores = min(span, COMPARED_SIDE), []
    last_corner = np.minimum(other.size, np.array(finer.size) // ratio) - span
    for place in islice(_detailed_places(finer), 2 * places):
        x, y = np.minimum(np.array(place) // ratio, last_corner).clip(0).astype(int).tolist()
        with suppress(Rejected):
            expected = _green(finer, round(x * ratio), round(y * ratio), round(span * ratio), size)
            if expected.std() >= LEAST_CONTRAST:
                found = _green(other, x, y, span, size)
                scores.append((expected * found).mean() / (expected.std() * max(found.std(), LEAST_CONTRAST)))
        if len(scores) == places:
            break
    return float(np.median(scores)) if scores else None


def sharpest(planes: list[StoredLevel]) -> int:
    """Return the index of the focal plane with the most fine detail, judged at the same places in each."""
    if len(planes) == 1:
        return 0
    # Each plane proposes its own best places, or a tilted section would favour the first.
    each = -(-FOCUS_PLACES // len(planes))
    places = {place for plane in planes for place in islice(_detailed_places(plane), each)}
    span = min(USUAL_SPAN, *planes[0].size)
    detail = np.zeros(len(planes))
    for place in sorted(places):
        x, y = np.minimum(place, np.array(planes[0].size) - span).tolist()
        for index, plane in enumerate(planes):
            with suppress(Rejected):  # a damaged plane loses
                green = _green(plane, x, y, span, max(1, span // 2))  # halved, which takes out most of the noise
                detail[index] += np.abs(np.diff(green, 2, 0)).sum() + np.abs(np.diff(green, 2, 1)).sum()
    return int(detail.argmax())


def shows_stain(image: StoredLevel) -> bool:
    """Tell whether an image may hold tissue. A label is mostly black on white."""
    for number in image.detailed_tiles[:4]:
        row, column = divmod(number, image.present.shape[1])
        try:
            if stained_share(image.load(column, row)) > 0.02:
                return True
        except Rejected:
            return True
    return False


def _detailed_places(image: StoredLevel) -> Iterator[tuple[int, int]]:
    """Yield corners of squares that are likely to hold tissue."""
    for number in image.detailed_tiles:
        x, y = image.corner(number)
        if image.tile[0] > 4 * USUAL_SPAN:  # a strip, in which the tissue may be anywhere
            with suppress(Rejected):
                green = image.load(x // image.tile[0], y // image.tile[1])[::4, :, 1].astype(np.float32)
                steps = np.abs(np.diff(green, append=green[:, -1:])).sum(0)
                x += USUAL_SPAN * int(np.add.reduceat(steps, range(0, len(steps), USUAL_SPAN)).argmax())
        yield x, y


def _green(image: StoredLevel, x: int, y: int, span: int, size: int) -> NDArray[np.float32]:
    """Read the colour that every usual stain absorbs, less its mean. Empty tiles show nothing to compare."""
    (left, top), (right, bottom) = np.array([[x, y], [x + span - 1, y + span - 1]]) // image.tile
    if not image.present[top : bottom + 1, left : right + 1].all():
        raise Rejected("unreadable", "A tile is empty.")
    green = image.square(x, y, span, size)[..., 1].astype(np.float32)
    return np.asarray(green - green.mean())

"""The one resampler that every reader's pixels pass through."""

import numpy as np
from numpy.typing import NDArray

from cattctl.engine.slides.base import Pixels
from cattctl.engine.slides.compiled import core


def resample(square: Pixels, target: Pixels) -> None:
    if core:
        core.resample(np.ascontiguousarray(square), len(square), len(target), target)
    else:
        target[:] = area_mean(square, len(target))


def area_mean(square: Pixels, size: int) -> Pixels:
    """Each target pixel is the mean of the area under it, rounded half up. The C core gives the same bytes."""
    if len(square) == size:
        return square
    area = len(square) ** 2
    sums = _sum_down(_sum_down(square, size).swapaxes(0, 1), size).swapaxes(0, 1)
    return ((sums + area // 2) // area).astype(np.uint8)


def _sum_down(rows: NDArray[np.uint8] | NDArray[np.uint32], size: int) -> NDArray[np.uint32]:
    """In units where a source row is `size` high and a target row is `span` high, every overlap is whole."""
    span = len(rows)
    starts = np.arange(size) * span
    sums = np.zeros((size, *rows.shape[1:]), np.uint32)
    for tap in range(-(-span // size) + 1):
        source = starts // size + tap
        overlap = np.minimum(starts + span, (source + 1) * size) - np.maximum(starts, source * size)
        sums += rows[source.clip(max=span - 1)] * overlap.clip(min=0).astype(np.uint32)[:, None, None]
    return sums

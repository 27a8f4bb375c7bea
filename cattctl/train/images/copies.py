"""Telling which images are one picture, even if it was resized or saved again."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.spatial import KDTree

from cattctl.engine.slides.base import Pixels

THUMBNAIL = 16
# Limits on how two thumbnails differ. A frame shrunk to a quarter, or saved at JPEG quality 15, stays within them.
MOST_OVERALL = 5.0  # the root mean square, in levels of 255
MOST_OF_CONTRAST = 0.2  # the same, as a share of the picture's own deviation: dull pictures are all close
MOST_ANYWHERE = 30  # a lesion makes another picture

FLAT = 2  # from a thumbnail's darkest level to its lightest
INDEXED = 4  # thumbnails are looked up by a smaller one, with this side


def thumbnail_of(image: Image.Image) -> Pixels:
    """Return a small grey picture. JPEG keeps brightness far better than colour."""
    return np.asarray(image.convert("L").resize((THUMBNAIL, THUMBNAIL), Image.Resampling.BILINEAR))


def first_copies(thumbnails: Pixels) -> list[int]:
    """Return, for each image, the number of the first image of the same picture. That is its own if it has no copy.

    A flat frame is a copy of nothing. Most recordings have a black one, which would join all patients into one group.
    """
    # Averaging never raises the root mean square of a difference, so the tree misses no copy.
    block = THUMBNAIL // INDEXED
    points = thumbnails.reshape(-1, INDEXED, block, INDEXED, block).mean((2, 4)).reshape(len(thumbnails), -1)
    tree = KDTree(points)
    flat = np.ptp(thumbnails, axis=(1, 2)) <= FLAT
    firsts = np.where(flat, np.arange(len(thumbnails)), -1)
    for first in range(len(thumbnails)):
        if firsts[first] >= 0:
            continue
        firsts[first] = first
        found = {thumbnails[first].tobytes(): first}  # of equal thumbnails, one is enough to look up
        while found:
            _, number = found.popitem()
            near = np.array(tree.query_ball_point(points[number], MOST_OVERALL * INDEXED))
            near = near[firsts[near] < 0]
            copies = near[_same_picture(thumbnails[number], thumbnails[near])]
            firsts[copies] = first
            found.update((thumbnails[copy].tobytes(), copy) for copy in copies)
    return [int(first) for first in firsts]


def _same_picture(one: Pixels, others: Pixels) -> NDArray[np.bool_]:
    differences = others.astype(np.float32) - one
    overall = np.sqrt(np.mean(differences**2, (1, 2)))
    limit = min(MOST_OVERALL, MOST_OF_CONTRAST * float(one.std()))
    same: NDArray[np.bool_] = (overall <= limit) & (abs(differences).max((1, 2)) <= MOST_ANYWHERE)
    return same

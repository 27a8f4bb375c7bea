"""Knowing one slide under two ids: by its bytes, or by features that are the same or nearly so."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from scipy.cluster.hierarchy import DisjointSet
from scipy.spatial import KDTree

from cattctl.train.labels import Case

Outline = tuple[float, ...]  # a bag's lowest and highest tile along each direction, and then its tolerance
Pair = tuple[int, int]

DIRECTIONS = 32
# The tolerance is a share of the gap to the second tile, within bounds that are shares of the spread and of the size.
OF_GAP, OF_SPREAD, OF_SIZE = 0.75, 0.1, 1e-3
# A bag within LOOSE tolerances is a copy too, if the last of the NEIGHBOURS is ISOLATED times as far.
NEIGHBOURS, LOOSE, ISOLATED = 12, 3, 4


def outline_of(features: NDArray[np.floating]) -> Outline:
    """Return 65 numbers by which a bag is known again, in any order, after rounding, or with a few tiles missing.

    Means would not do, since those of large bags converge. The outermost tiles of two different slides stay at least as
    far apart as each is from the next tile of its own slide, however many tiles there are.
    """
    projected = np.sort(features @ _directions(features.shape[1]), axis=0).astype(float)
    extremes = np.concatenate([projected[0], projected[-1]])
    tolerance = OF_SIZE * np.abs(extremes).mean()  # which covers float16
    if len(projected) > 1:
        gaps = np.concatenate([projected[1] - projected[0], projected[-1] - projected[-2]])
        gap = np.quantile(gaps, 0.25)  # an odd tile that all slides have, such as glass, widens half of the gaps
        tolerance = max(tolerance, min(OF_GAP * gap, OF_SPREAD * np.median(projected.std(0))))
    return tuple(float(f"{number:.6g}") for number in (*extremes, tolerance))


def find_among(outlines: Sequence[Outline], known: Sequence[Outline]) -> list[int | None]:
    """Return, for each outline, the index of a known one that it is a copy of, or None."""
    found: list[int | None] = [None] * len(outlines)
    for index, match in reversed(_matches(outlines, known)):
        found[index] = match
    return found


def copies_among(outlines: Sequence[Outline]) -> list[Pair]:
    """Return pairs of indices that link each bag to its copies."""
    first: dict[Outline, int] = {}
    pairs = [(first.setdefault(outline, index), index) for index, outline in enumerate(outlines)]
    distinct = list(first)
    pairs += [(first[distinct[a]], first[distinct[b]]) for a, b in _matches(distinct, distinct)]
    return [(a, b) for a, b in pairs if a != b]


def with_copies(cases: Sequence[Case], pairs: Iterable[Pair]) -> list[Case]:
    """Return the cases, with the id of the first as the `content` of all that the pairs link."""
    sets, marked = DisjointSet(range(len(cases))), list(cases)
    for a, b in pairs:
        sets.merge(a, b)
    for copies in sets.subsets():
        if len(copies) > 1:
            content = cases[min(copies)].slide_id
            for index in copies:
                marked[index] = replace(cases[index], content=content)
    return marked


def _matches(outlines: Sequence[Outline], known: Sequence[Outline]) -> list[Pair]:
    """Return the index of an outline with that of each known copy, the nearest first."""
    if not (outlines and known):
        return []
    asked, stored = np.array(outlines), np.array(known)
    ranks = list(range(1, min(NEIGHBOURS, len(known)) + 1))
    # A copy is several times nearer than any other slide, so a search that is only right within a factor finds it.
    sums, nearest = KDTree(stored[:, :-1]).query(asked[:, :-1], ranks, eps=2, p=1)
    distances = sums / (2 * DIRECTIONS)
    tolerances = np.minimum(asked[:, -1:], stored[nearest, -1])
    stands_out = (distances <= LOOSE * tolerances) & (ISOLATED * distances <= distances[:, -1:])
    return [(int(row), int(nearest[row, rank])) for row, rank in np.argwhere((distances <= tolerances) | stands_out)]


@lru_cache(1)
def _directions(width: int) -> NDArray[np.float32]:
    """Outlines are stored, so the directions come from the generator whose numbers NumPy never changes."""
    directions = np.random.RandomState(0).standard_normal((width, DIRECTIONS)) / np.sqrt(width)
    return directions.astype(np.float32)

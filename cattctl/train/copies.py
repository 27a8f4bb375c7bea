"""Knowing one slide under two ids: by its bytes, or by features that are the same or nearly so."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from scipy.cluster.hierarchy import DisjointSet
from scipy.spatial import KDTree

from cattctl.errors import listed
from cattctl.train.labels import Case
from cattctl.train.splits import Split, patients_of
from cattctl.train.tables import MAX_LISTED

log = logging.getLogger(__name__)

Outline = tuple[float, ...]  # a bag's lowest and highest tile along each direction, and then its tolerance
Pair = tuple[int, int]

DIRECTIONS = 32
# The tolerance is a share of the gap to the second tile, within bounds that are shares of the spread and of the size.
OF_GAP, OF_SPREAD, OF_SIZE = 0.75, 0.1, 1e-3
# A bag within LOOSE tolerances is a copy too, if the nearest NEIGHBOURS are mostly ISOLATED times as far.
NEIGHBOURS, LOOSE, ISOLATED = 16, 3, 4
SEARCH_STEP = 8
TRAINING, VALIDATION, TEST = range(3)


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
    return (*extremes.tolist(), float(tolerance))


def copies_among(outlines: Sequence[Outline]) -> list[Pair]:
    """Return pairs of indices that link each bag to its copies."""
    first: dict[Outline, int] = {}
    pairs = [(first.setdefault(outline, index), index) for index, outline in enumerate(outlines)]
    distinct = list(first)
    pairs += [(first[distinct[a]], first[distinct[b]]) for a, b in _near_pairs(distinct)]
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


def keep_copies_together(splits: Sequence[Split], cases: Sequence[Case]) -> tuple[Split, ...]:
    """Return the splits with all copies of a slide, and the other slides of their patients, on one side of each.

    They follow one of them that is tested, so nothing that a fixed test set holds is ever learned from.
    """
    groups = defaultdict[int, list[Case]](list)
    for case, patient in zip(cases, patients_of(cases).tolist(), strict=True):
        groups[patient].append(case)
    sides = [_sides_of(split) for split in splits]
    moved: set[str] = set()
    gained = Counter[int]()  # groups, by the split that tests them
    for group in groups.values():
        ids = [case.slide_id for case in group]
        if not any(case.content for case in group):
            continue
        tested = [(number, name) for number, side in enumerate(sides) for name in ids if side.get(name) == TEST]
        number, leader = min(tested, key=lambda pair: gained[pair[0]], default=(-1, ""))  # or one fold would get all
        gained[number] += 1
        for side in sides:
            placed = {name: side[name] for name in ids if name in side}
            chosen = placed.get(leader, max(placed.values(), default=TRAINING))
            moved.update(name for name, part in placed.items() if part != chosen)
            side.update(dict.fromkeys(placed, chosen))
    if moved:
        log.warning("The given split parts copies, so these join theirs: %s.", listed(sorted(moved), most=MAX_LISTED))
    return tuple(_split_of(split.source, side) for split, side in zip(splits, sides, strict=True))


def sets_of_copies(cases: Sequence[Case]) -> list[list[Case]]:
    """Return the cases that share their content, set by set."""
    sets = defaultdict[str, list[Case]](list)
    for case in cases:
        if case.content:
            sets[case.content].append(case)
    return list(sets.values())


def announce_copies(cases: Sequence[Case]) -> None:
    """Name the copies, and those among them whose labels differ."""

    def names(sets: list[list[Case]]) -> str:
        return listed([listed([case.slide_id for case in copies], " = ") for copies in sets], "; ", MAX_LISTED)

    if sets := sets_of_copies(cases):
        log.warning("These ids are copies of one slide, and stay in one fold: %s.", names(sets))
    if at_odds := [copies for copies in sets if len({case.label for case in copies}) > 1]:
        log.warning("These copies have different labels, so check their rows: %s.", names(at_odds))


def _sides_of(split: Split) -> dict[str, int]:
    parts = {TRAINING: split.training, VALIDATION: split.validation, TEST: split.test}
    return {name: side for side, part in parts.items() for name in part}


def _split_of(source: str, sides: dict[str, int]) -> Split:
    parts = (frozenset(name for name in sides if sides[name] == side) for side in (TRAINING, VALIDATION, TEST))
    return Split(source, *parts)


def _near_pairs(outlines: Sequence[Outline]) -> list[Pair]:
    if not outlines:
        return []
    table = np.array(outlines)
    extremes, tolerances = table[:, :-1], table[:, -1]
    # A tree over all the numbers would take the square of the cohort's size, so each of two small sets has one.
    candidates = np.hstack([_nearest(extremes[:, start::SEARCH_STEP]) for start in (0, SEARCH_STEP // 2)])
    distances = np.stack([np.abs(extremes - extremes[column]).mean(1) for column in candidates.T], axis=1)
    allowed = np.minimum(tolerances[:, None], tolerances[candidates])
    usual = np.median(distances, axis=1, keepdims=True)
    stands_out = (distances <= LOOSE * allowed) & (ISOLATED * distances <= usual)
    return [(int(row), int(candidates[row, rank])) for row, rank in np.argwhere((distances <= allowed) | stands_out)]


def _nearest(points: NDArray[np.float64]) -> NDArray[np.int64]:
    ranks = list(range(1, min(NEIGHBOURS, len(points)) + 1))
    return np.asarray(KDTree(points).query(points, ranks, eps=1)[1])


@lru_cache(1)
def _directions(width: int) -> NDArray[np.float32]:
    """Draw them from the generator whose numbers NumPy never changes, so that folds stay the same."""
    directions = np.random.RandomState(0).standard_normal((width, DIRECTIONS)) / np.sqrt(width)
    return directions.astype(np.float32)

"""Marking the copies within a cohort, so that folds can keep them together.

bag_copies.py and image_copies.py find them, with both cases in hand. recognition.py does another job: it knows a case
again from a bundle's one-way marks, when the original is no longer there to compare with.
"""

import logging
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace

from scipy.cluster.hierarchy import DisjointSet

from cattctl.cohort.cases import Case
from cattctl.cohort.tables import MAX_LISTED
from cattctl.errors import listed

log = logging.getLogger(__name__)

Pair = tuple[int, int]  # the numbers of a case and of its copy


def link_equals(keys: Mapping[int, Hashable]) -> tuple[list[Pair], list[int]]:
    """Return pairs that link the cases with equal keys, and the number of the first case with each key."""
    pairs = []
    first_with: dict[Hashable, int] = {}
    for number, key in keys.items():
        if key in first_with:
            pairs.append((first_with[key], number))
        else:
            first_with[key] = number
    return pairs, list(first_with.values())


def mark_copies(cases: Sequence[Case], pairs: Iterable[Pair]) -> list[Case]:
    """Return the cases, with the id of the first as the `content` of all that the pairs link. Give notice of them."""
    sets = DisjointSet(range(len(cases)))
    for one, other in pairs:
        sets.merge(one, other)
    marked = list(cases)
    for copies in sets.subsets():
        if len(copies) > 1:
            content = cases[min(copies)].slide_id
            for number in copies:
                marked[number] = replace(cases[number], content=content)
    _announce(_sets_of_copies(marked))
    return marked


def ids_of_copies(cases: Sequence[Case]) -> list[list[str]]:
    """Return the ids of each slide or image that is there more than once."""
    return [[case.slide_id for case in copies] for copies in _sets_of_copies(cases)]


def _sets_of_copies(cases: Sequence[Case]) -> list[list[Case]]:
    by_content = defaultdict[str, list[Case]](list)
    for case in cases:
        if case.content:
            by_content[case.content].append(case)
    return list(by_content.values())


def _announce(sets: Sequence[list[Case]]) -> None:
    """Name the copies, and those among them whose labels differ."""
    if sets:
        log.warning("These ids are copies of one another, and stay in one fold: %s.", _names(sets))
    at_odds = [copies for copies in sets if len({case.target for case in copies}) > 1]
    if at_odds:
        log.warning("These copies have different labels, so check their rows: %s.", _names(at_odds))


def _names(sets: Sequence[list[Case]]) -> str:
    equations = [listed([case.slide_id for case in copies], " = ") for copies in sets]
    return listed(equations, "; ", MAX_LISTED)

"""Folds that never part a patient's slides or images, or the copies of one."""

import logging
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from sklearn.model_selection import StratifiedGroupKFold

from cattctl.aliases import Labels
from cattctl.cohort.cases import Case
from cattctl.cohort.patients import barcode_in
from cattctl.cohort.tables import MAX_LISTED
from cattctl.cohort.targets import answers_of
from cattctl.errors import CattctlError, listed

log = logging.getLogger(__name__)

VALIDATION_PARTS = 8  # of a fold's training images, one of which is set aside

# The sides of a split. The higher the number, the less a model learns from that side.
TRAINING = 0
VALIDATION = 1
TEST = 2
Sides = dict[str, int]  # by id


def _no_cases() -> Labels:
    return np.zeros(0, int)


@dataclass(frozen=True)
class Fold:
    """The numbers of the cases on each side. Slides have a `validation` side only if a given split has one."""

    training: Labels
    test: Labels = field(default_factory=_no_cases)
    validation: Labels = field(default_factory=_no_cases)


@dataclass(frozen=True)
class Split:
    """A fold as the user gives it, by id."""

    source: str  # the name of its file
    training: frozenset[str]
    validation: frozenset[str]
    test: frozenset[str]

    @classmethod
    def of_sides(cls, source: str, sides: Sides) -> Self:
        """Return the split that puts each id on the given side."""

        def ids_on(side: int) -> frozenset[str]:
            return frozenset(name for name in sides if sides[name] == side)

        return cls(source, ids_on(TRAINING), ids_on(VALIDATION), ids_on(TEST))

    def sides(self) -> Sides:
        """Return the side of each id."""
        sides = dict.fromkeys(self.training, TRAINING)
        sides |= dict.fromkeys(self.validation, VALIDATION)
        sides |= dict.fromkeys(self.test, TEST)
        return sides

    def numbered(self, cases: Sequence[Case]) -> Fold:
        """Return the fold that it makes of these cases. Refuse one with nothing to train or to test on."""

        def numbers_of(ids: frozenset[str]) -> Labels:
            return np.flatnonzero([case.slide_id in ids for case in cases])

        fold = Fold(numbers_of(self.training), numbers_of(self.test), numbers_of(self.validation))
        if not len(fold.training):
            raise self._leaves_no("case to train on")
        if not len(fold.test):
            raise self._leaves_no("case to test on")
        return fold

    def fold(self, cases: Sequence[Case], labels: Labels, classes: Sequence[str]) -> Fold:
        """Return the fold that it makes of these slides. Refuse one that does not train on every class."""
        fold = self.numbered(cases)
        for number, name in enumerate(classes):
            if number not in labels[fold.training]:
                raise self._leaves_no(f"{name} slide to train on")
        return fold

    def _leaves_no(self, what: str) -> CattctlError:
        return CattctlError(f"{self.source} leaves no {what}. Check its ids against the table.")


def groups_of(cases: Sequence[Case]) -> Labels:
    """Give each case a number, which it shares with those of the same patient, content or group."""
    sets = DisjointSet(range(len(cases)))
    first_with: dict[tuple[str, str], int] = {}
    for index, case in enumerate(cases):
        links = [
            ("patient", case.patient),
            ("group", case.group),
            ("content", case.content),
            ("barcode", barcode_in(case.slide_id)),
            ("barcode", barcode_in(case.patient or "")),
        ]
        for kind, value in links:
            if value is not None:
                first = first_with.setdefault((kind, value), index)
                sets.merge(first, index)
    return np.array([sets[index] for index in range(len(cases))])


def patients_of(cases: Sequence[Case]) -> Labels:
    """Give each case a number, which it shares with those of the same patient or content."""
    return groups_of([replace(case, group=None) for case in cases])


def stratified_folds(strata: Labels, groups: Labels, count: int, seed: int | None) -> list[Fold]:
    """Return `count` folds that keep each group whole and share out each stratum evenly. No seed means no shuffling.

    A fold may test nothing, if there are few groups.
    """
    splitter = StratifiedGroupKFold(count, shuffle=seed is not None, random_state=seed)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of a rare stratum, which callers check for
        return [Fold(training, test) for training, test in splitter.split(strata, strata, groups)]


def _most_folds(strata: Labels, groups: Labels) -> int:
    """Return the most folds that `stratified_folds` can be asked for."""
    _, sizes = np.unique(strata, return_counts=True)
    return min(len(set(groups)), int(sizes.max(initial=0)))


def _too_few(what: str, groups: Labels, count: int) -> CattctlError:
    return CattctlError(
        f"{len(groups)} {what} in {len(set(groups))} groups are too few for {count} folds. Lower folds (--folds)."
    )


def final_fold(folds: Sequence[Fold], cases: int) -> Fold:
    """Return the fold of the final model. It has every case that some fold learns from, so a test set stays unseen."""
    if not folds:
        return Fold(np.arange(cases))
    learned = [side for fold in folds for side in (fold.training, fold.validation)]
    return Fold(np.unique(np.concatenate(learned)))


def cross_validation(labels: Labels, groups: Labels, classes: Sequence[str], folds: int, seed: int) -> list[Fold]:
    """Return folds of slides. Each slide is tested once, and each fold trains on every class."""
    fold_of = assign_folds(labels, groups, classes, folds, seed)
    return [Fold(np.flatnonzero(fold_of != fold), np.flatnonzero(fold_of == fold)) for fold in range(folds)]


def assign_folds(labels: Labels, groups: Labels, classes: Sequence[str], folds: int, seed: int) -> Labels:
    """Return the number of the fold that tests each slide. Refuse folds that would not train on every class."""
    if not 2 <= folds <= _most_folds(labels, groups):
        raise _too_few("slides", groups, folds)
    fold_of = np.full(len(labels), -1)
    for number, fold in enumerate(stratified_folds(labels, groups, folds, seed)):
        if not len(fold.test):
            raise _too_few("slides", groups, folds)
        fold_of[fold.test] = number
    for number, name in enumerate(classes):
        if len(set(fold_of[labels == number])) < 2:
            raise CattctlError(
                f"All slides of class {name} fall in one fold. Add patients of it, or set folds to 0 (--folds 0)."
            )
    return fold_of


def make_image_folds(cases: Sequence[Case], count: int, splits: Sequence[Split], seed: int) -> tuple[list[Fold], Fold]:
    """Return the folds that test, and the fold of the final model. Given `splits` take the place of `count` folds.

    Each fold sets some of its training patients aside, to choose the epoch and the thresholds.
    """
    splitter = _ImageSplitter(cases, seed)
    if splits:
        drawn = [split.numbered(cases) for split in keep_copies_together(splits, cases)]
    elif count:
        drawn = splitter.folds(np.arange(len(cases)), count)
    else:
        drawn = []
    folds = [splitter.with_validation(fold) for fold in drawn]
    if len(folds) == 1:  # the final model is then the one that was tested
        return folds, replace(folds[0], test=_no_cases())
    return folds, splitter.with_validation(final_fold(folds, len(cases)))


def image_folds_within(cases: Sequence[Case], images: Labels, count: int, seed: int) -> list[Fold]:
    """Return folds of the images that have these numbers, or none if their patients are too few."""
    splitter = _ImageSplitter(cases, seed)
    try:
        return [splitter.with_validation(fold) for fold in splitter.folds(images, count)]
    except CattctlError:
        return []


class _ImageSplitter:
    """Parts images evenly by label. An image counts for its rarest label."""

    def __init__(self, cases: Sequence[Case], seed: int) -> None:
        self._targets = answers_of(cases)
        self._groups = groups_of(cases)
        self._seed = seed
        images_with_label = np.where(self._targets, self._targets.sum(0), np.inf)
        has_a_label = self._targets.any(1)
        self._strata = np.where(has_a_label, images_with_label.argmin(1), -1)

    def folds(self, images: Labels, count: int) -> list[Fold]:
        """Return up to `count` folds of the images that have these numbers."""
        strata = self._strata[images]
        groups = self._groups[images]
        if count > _most_folds(strata, groups):
            raise _too_few("images", groups, count)
        folds = stratified_folds(strata, groups, count, self._seed)
        return [
            Fold(images[fold.training], images[fold.test]) for fold in folds if len(fold.training) and len(fold.test)
        ]

    def with_validation(self, fold: Fold) -> Fold:
        """Set some of the training images aside, unless the fold has validation images already."""
        if len(fold.validation):
            return fold
        most = _most_folds(self._strata[fold.training], self._groups[fold.training])
        if most < 2:
            raise CattctlError("There are too few images or patients to set some aside for validation.")
        candidates = self.folds(fold.training, min(VALIDATION_PARTS, most))
        best = max(candidates, key=self._count_labels)
        return replace(fold, training=best.training, validation=best.test)

    def _count_labels(self, fold: Fold) -> list[int]:
        """Count the labels on each side. Training comes first, so that is where a rare label goes."""
        return [int(self._targets[side].any(0).sum()) for side in (fold.training, fold.test)]


def keep_copies_together(splits: Sequence[Split], cases: Sequence[Case]) -> tuple[Split, ...]:
    """Return the splits with all copies of a case, and the other cases of their patients, on one side of each.

    They follow one of them that is tested, so nothing that a fixed test set holds is ever learned from.
    """
    all_sides = [split.sides() for split in splits]
    moved: set[str] = set()
    gained = Counter[int]()  # patients with copies, by the number of the split that tests them
    for ids in _patients_with_copies(cases):
        tested = [(number, name) for number, sides in enumerate(all_sides) for name in ids if sides.get(name) == TEST]
        leader = None
        if tested:
            number, leader = min(tested, key=lambda pair: gained[pair[0]])  # or one fold would get them all
            gained[number] += 1
        for sides in all_sides:
            moved.update(_move_to_one_side(sides, ids, leader))
    if moved:
        log.warning("The given split parts copies, so these join theirs: %s.", listed(sorted(moved), most=MAX_LISTED))
    return tuple(Split.of_sides(split.source, sides) for split, sides in zip(splits, all_sides, strict=True))


def _patients_with_copies(cases: Sequence[Case]) -> list[list[str]]:
    """Return the ids of each patient who has a copy. Patients who share one count as the same."""
    by_patient = defaultdict[int, list[Case]](list)
    for case, patient in zip(cases, patients_of(cases).tolist(), strict=True):
        by_patient[patient].append(case)
    with_copies = [own for own in by_patient.values() if any(case.content for case in own)]
    return [[case.slide_id for case in own] for own in with_copies]


def _move_to_one_side(sides: Sides, ids: Sequence[str], leader: str | None) -> list[str]:
    """Move the ids to their leader's side, or else to the side furthest from training. Return those that moved."""
    placed = [name for name in ids if name in sides]
    if leader is not None and leader in sides:
        chosen = sides[leader]
    else:
        chosen = max((sides[name] for name in placed), default=TRAINING)
    moved = [name for name in placed if sides[name] != chosen]
    sides.update(dict.fromkeys(moved, chosen))
    return moved

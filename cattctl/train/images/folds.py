"""Folds of images. Each sets some of its training patients aside, to choose the epoch and the thresholds."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from sklearn.model_selection import StratifiedGroupKFold

from cattctl.errors import CattctlError, listed
from cattctl.metrics import Labels
from cattctl.train.images.dataset import ImageSet
from cattctl.train.splits import Fold, Split, final_fold, groups_of

VALIDATION_PARTS = 8  # one of which is set aside


def make_folds(data: ImageSet, count: int, splits: Sequence[Split], seed: int) -> tuple[list[Fold], Fold]:
    """Those that test, and that of the final model."""
    everything, groups = np.arange(len(data.cases)), groups_of(data.cases)
    rarity = np.where(data.targets, data.targets.sum(0), np.inf)
    strata = np.where(data.targets.any(1), rarity.argmin(1), -1)  # an image counts for its rarest label

    def parts(numbers: Labels, count: int) -> list[Fold]:
        found = len(set(groups[numbers]))
        if found < count or np.unique(strata[numbers], return_counts=True)[1].max() < count:
            raise CattctlError(f"{len(numbers)} images in {found} groups are too few for {count} parts. Lower --folds.")
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # a rare label is reported later
            splitter = StratifiedGroupKFold(count, shuffle=True, random_state=seed)
            pairs = list(splitter.split(numbers, strata[numbers], groups[numbers]))
        return [Fold(numbers[rest], numbers[part]) for rest, part in pairs if len(part) and len(rest)]

    def validated(fold: Fold) -> Fold:
        if len(fold.validation):
            return fold
        most = min(len(set(groups[fold.training])), np.unique(strata[fold.training], return_counts=True)[1].max())
        if most < 2:
            raise CattctlError("There are too few images or patients to set some aside for validation.")
        inner = max(  # a rare label goes to training first
            parts(fold.training, min(VALIDATION_PARTS, most)),
            key=lambda part: [data.targets[side].any(0).sum() for side in (part.training, part.test)],
        )
        return replace(fold, training=inner.training, validation=inner.test)

    given = [_of_split(split, data) for split in splits]
    folds = list(map(validated, given or (parts(everything, count) if count else [])))
    return folds, replace(folds[0], test=everything[:0]) if len(folds) == 1 else validated(
        final_fold(folds, len(groups))
    )


def leaks(data: ImageSet, folds: Sequence[Fold]) -> list[str]:
    """Warnings of what crosses a split."""

    def sides(fold: Fold) -> Labels:
        side = np.full(len(data.cases), -1)
        side[fold.training], side[fold.validation], side[fold.test] = 0, 1, 2
        return side

    def crossing(pairs: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
        return [(a, b) for a, b in pairs if any(-1 != side[a] != side[b] != -1 for side in by_fold)]

    by_fold, cases, found = list(map(sides, folds)), data.cases, []
    if pairs := crossing(data.duplicates()):
        names = listed([f"{cases[a].slide_id} and {cases[b].slide_id}" for a, b in pairs], "; ")
        found.append(f"Duplicate images cross a split, which flatters the model: {names}. Keep one of each.")
    if not any(case.patient or case.group for case in cases):
        found.append("The table has no patient_id. If any patient has several images, these figures are too high.")
    return found


def _of_split(split: Split, data: ImageSet) -> Fold:
    parts = (split.training, split.test, split.validation)
    fold = Fold(*(np.flatnonzero([case.slide_id in part for case in data.cases]) for part in parts))
    if not (len(fold.training) and len(fold.test)):
        raise CattctlError(f"{split.source} leaves no image to train or to test on. Check it against the table.")
    return fold

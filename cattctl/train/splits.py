"""Folds that never part a patient's slides."""

import warnings
from collections.abc import Sequence

import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from sklearn.model_selection import StratifiedGroupKFold

from cattctl.errors import CattctlError
from cattctl.metrics import Labels
from cattctl.train.labels import Case


def groups_of(cases: Sequence[Case]) -> Labels:
    """Cases that share a patient, or a value of the grouping column, share a number."""
    sets = DisjointSet(range(len(cases)))
    first: dict[tuple[str, str], int] = {}
    for index, case in enumerate(cases):
        for kind, value in (("patient", case.patient), ("group", case.group)):
            if value is not None:
                sets.merge(first.setdefault((kind, value), index), index)
    return np.array([sets[index] for index in range(len(cases))])


def assign_folds(labels: Labels, groups: Labels, classes: Sequence[str], folds: int, seed: int) -> Labels:
    """The fold that holds out each case. What is left of any fold still has every class."""
    fold_of = np.full(len(labels), -1)
    if len(set(groups)) >= folds and np.bincount(labels).max() >= folds:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # a rare class is checked below
            splits = StratifiedGroupKFold(folds, shuffle=True, random_state=seed).split(labels, labels, groups)
            for fold, (_, held_out) in enumerate(splits):
                fold_of[held_out] = fold
    if len(set(fold_of)) < folds:
        raise CattctlError(
            f"{len(labels)} slides in {len(set(groups))} groups are too few for {folds} folds. Lower --folds."
        )
    for number, name in enumerate(classes):
        if len(set(fold_of[labels == number])) < 2:
            raise CattctlError(f"All slides of class {name} fall in one fold. Add patients of it, or give --folds 0.")
    return fold_of

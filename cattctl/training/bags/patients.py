"""Pooling each patient's slides into one bag, as the engine does for a case."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cattctl.aliases import Unit
from cattctl.cohort.cases import Case
from cattctl.cohort.units import patients_among, split_of_patients
from cattctl.engine.features.pooling import PoolKey, pool_key
from cattctl.limits import require_bag_fits
from cattctl.training.bags.dataset import Dataset, TrainingBag
from cattctl.training.bags.stored import Joined


def in_unit(data: Dataset, unit: Unit) -> Dataset:
    """Return a dataset of slides as it is, or with a bag for each patient. No features are read or copied."""
    if unit == "slide":
        return data
    bag_of = {bag.case: bag for bag in data.bags}
    patients = patients_among(data.cases)
    bags = [_pooled(patient.case, [bag_of[slide] for slide in patient.slides]) for patient in patients]
    splits = tuple(split_of_patients(split, patients) for split in data.splits)
    return replace(data, bags=bags, splits=splits, unit=unit)


def _pooled(case: Case, slides: Sequence[TrainingBag]) -> TrainingBag:
    """Return one bag of all the slides' tiles. What only one slide can have, such as its file, is the first's."""
    parts = tuple(sorted(slides, key=_key))
    first = parts[0]
    if len(parts) == 1:
        return replace(first, case=case, parts=parts)
    tiles = [part.tiles for part in parts]
    require_bag_fits(sum(tiles), sum(tiles) * len(first.mean))
    mean = np.average([part.mean for part in parts], 0, tiles)
    variance = np.average([part.variance + (part.mean - mean) ** 2 for part in parts], 0, tiles)
    return replace(
        first,
        case=case,
        parts=parts,
        stored=Joined(tuple(part.stored for part in parts)),
        tiles=sum(tiles),
        mean=mean,
        variance=variance,
    )


def _key(bag: TrainingBag) -> PoolKey:
    return pool_key(bag.tiles, bag.origin.content_id if bag.origin else "", bag.mean)

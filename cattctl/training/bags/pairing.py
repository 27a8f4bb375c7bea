"""Making several sets of features hold the same cases, so that every setting of a comparison draws the same folds."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

from cattctl.cohort.cases import Case, Cohort
from cattctl.cohort.copies import link_equals, mark_copies
from cattctl.cohort.folds import Split, keep_copies_together
from cattctl.errors import CattctlError, listed
from cattctl.results import Reason
from cattctl.training.bags.dataset import Dataset

log = logging.getLogger(__name__)


def keep_shared_files(cohorts: Mapping[str, Cohort]) -> list[str]:
    """Leave a case out of every cohort if one of them has no file for it. Return the ids of those cases."""
    ids = {name: [case.slide_id for case in cohort.sources] for name, cohort in cohorts.items()}
    lacking = _lacking(ids, {name: cohort.left_out for name, cohort in cohorts.items()})
    for cohort in cohorts.values():
        for case in [case for case in cohort.sources if case.slide_id in lacking]:
            cohort.leave_out(case, lacking[case.slide_id], notice=False)
    return sorted(lacking)


def pair_datasets(datasets: Mapping[str, Dataset], splits: Sequence[Split]) -> dict[str, Dataset]:
    """Return the datasets with only the cases that all could read. Copies that one of them shows are copies in all."""
    if len(datasets) == 1:
        return dict(datasets)
    ids = {name: [case.slide_id for case in data.cases] for name, data in datasets.items()}
    lacking = _lacking(ids, {name: data.left_out for name, data in datasets.items()})
    kept = {name: [bag for bag in data.bags if bag.case.slide_id not in lacking] for name, data in datasets.items()}
    cases = _with_all_copies([[bag.case for bag in bags] for bags in kept.values()])
    shared_splits = keep_copies_together(splits, cases)
    paired = {}
    for name, data in datasets.items():
        bags = [replace(bag, case=case) for bag, case in zip(kept[name], cases, strict=True)]
        paired[name] = replace(data, bags=bags, splits=shared_splits, left_out=lacking | data.left_out)
    return paired


def _lacking(ids: Mapping[str, Sequence[str]], left_out: Mapping[str, Mapping[str, Reason]]) -> dict[str, Reason]:
    """Return the ids that some of the sets have and others lack, each with the reason of a set that lacks it."""
    in_any = set().union(*ids.values())
    lacking = {}
    for name, own in ids.items():
        for slide_id in sorted(in_any.difference(own)):
            reason = left_out[name].get(slide_id, Reason("unreadable", "It has no features."))
            lacking[slide_id] = Reason(reason.code, f"For {name}: {reason.message}")
    if lacking and len(lacking) == len(in_any):
        raise CattctlError(f"No case has features in all of {listed(list(ids))}.")
    if lacking:
        log.warning("Every setting leaves out the cases that some set of features lacks: %s.", listed(sorted(lacking)))
    return lacking


def _with_all_copies(by_set: Sequence[list[Case]]) -> list[Case]:
    """Return the cases, marked with the copies that any of the sets found. Each set has the same ids in order."""
    if all(cases == by_set[0] for cases in by_set):
        return by_set[0]
    pairs = []
    for cases in by_set:
        linked, _ = link_equals({number: case.content for number, case in enumerate(cases) if case.content})
        pairs += linked
    return mark_copies([replace(case, content=None) for case in by_set[0]], pairs)

"""Reading a cohort: a table's cases, each with its slide, features or image."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path

from cattctl.aliases import TaskName
from cattctl.cohort import matching
from cattctl.cohort.cases import NO_LABEL, Case, Cohort
from cattctl.cohort.rows import USUAL_LAYOUT, FaultyRows, Layout
from cattctl.cohort.tables import MAX_LISTED
from cattctl.cohort.targets import TABLE_READERS
from cattctl.errors import CattctlError, UsageError, listed, refuse_settings

log = logging.getLogger(__name__)


def read_cohort(
    table: Path,
    layout: Layout = USUAL_LAYOUT,
    *,
    slides: Path | None = None,
    features: Path | None = None,
    images: Path | None = None,
    slide_mpp: float | None = None,
    group_by: str | None = None,
    classes: Sequence[str] = (),
    task: TaskName = "classification",
) -> Cohort:
    """Read a label table, find each row's file, and give notice of the rows and files that are not used.

    Give one of `slides`, `features` and `images`. `slide_mpp` is for the rows that state no mpp of their own.
    """
    place, list_files = _choose_input(slides, features, images)
    if slide_mpp is not None:
        slide_mpp = _read_slide_mpp(slide_mpp)
    if images:
        refuse_settings(
            "with images",
            label_column=layout.label_column,
            site_column=layout.site_column,
            slide_table=layout.slide_table,
            slide_mpp=slide_mpp,
        )
    _refuse_other_tasks_columns(layout, task)

    read_table = TABLE_READERS["multilabel" if images else task]
    try:
        content = read_table(table, layout, group_by, classes)
    except FaultyRows as faults:
        # One message tells of the rows and of their files, so that the user can mend both at once.
        raise CattctlError(f"{faults} {_faults_of_files(faults.ids, place, list_files)}".strip()) from None

    rows = [replace(case, mpp=case.mpp or slide_mpp) for case in content.cases]
    cohort = matching.match_cases(rows, place, list_files(place))
    cohort.labels = content.labels
    _announce_unused(cohort)
    return cohort


def _refuse_other_tasks_columns(layout: Layout, task: TaskName) -> None:
    if task == "survival":
        refuse_settings("for survival, which reads a time and an event", label_column=layout.label_column)
        return
    refuse_settings(
        "unless the task (--task) is survival",
        time_column=layout.time_column,
        event_column=layout.event_column,
        event_value=layout.event_value,
        clinical=layout.clinical,
    )


def _read_slide_mpp(value: object) -> float:
    """Return it as a plain float. A run records it, and must record the same for 1, 1.0 and a NumPy number."""
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise UsageError(f"slide_mpp (--slide-mpp) must be a number of microns above 0, not {value!r}.")
    return float(value)


def _choose_input(slides: Path | None, features: Path | None, images: Path | None) -> tuple[Path, matching.FileLister]:
    """Return the one place that was given, and the function that lists its files."""
    kinds = [(slides, matching.list_slides), (features, matching.list_features), (images, matching.list_images)]
    given = [(place, list_files) for place, list_files in kinds if place is not None]
    if len(given) != 1:
        raise UsageError("Give one kind of input: slides, features or images (--slides, --features or --images).")
    place, list_files = given[0]
    if not place.exists():
        raise UsageError(f"{place} does not exist.")
    if not features and not place.is_dir():
        raise UsageError(f"{place} is not a folder.")
    return place, list_files


def _faults_of_files(ids: Sequence[str], place: Path, list_files: matching.FileLister) -> str:
    """Return what is wrong with the files of these ids, if anything."""
    if not ids:
        return ""
    cases = [Case(slide_id, "any label") for slide_id in ids]
    try:
        cohort = matching.match_cases(cases, place, list_files(place))
    except CattctlError as error:
        return str(error)
    return matching.without_file(list(cohort.left_out), place)


def _announce_unused(cohort: Cohort) -> None:
    unlabelled = [slide_id for slide_id, reason in cohort.left_out.items() if reason == NO_LABEL]
    if unlabelled:
        log.warning("Leaving out the rows with no label: %s.", listed(unlabelled, most=MAX_LISTED))
    for slide_id, reason in cohort.left_out.items():
        if reason != NO_LABEL:
            log.warning("Leaving out %s: %s", slide_id, reason.message)
    if cohort.unnamed:
        log.warning("Passing over the files that no row names: %s.", listed(cohort.unnamed, most=MAX_LISTED))

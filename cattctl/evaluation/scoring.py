"""Scoring a cohort for `evaluate`, by slide or by patient, with one bundle or two."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from cattctl.aliases import Progress, Unit
from cattctl.cohort.cases import IN_TRAINING, Case, Cohort
from cattctl.cohort.units import in_one_cell, patients_among
from cattctl.engine.engine import Engine
from cattctl.engine.inputs import source_of
from cattctl.errors import CattctlError
from cattctl.evaluation.recalibrate import Observations
from cattctl.results import CaseRequest, Reason, Request, Result


@dataclass(frozen=True)
class Entry:
    """One case to score: a slide, an image, or a patient's slides."""

    name: str
    case: Case
    slides: Sequence[Case]  # those that have a file
    missing: Sequence[str] = ()  # the ids of the patient's other slides


Scored = dict[str, Result]  # by the entry's name


def entries_of(cohort: Cohort, unit: Unit) -> list[Entry]:
    """Return the cases to score. Raises CattctlError if a patient's slides cannot be pooled."""
    if unit == "slide":
        return [Entry(case.slide_id, case, [case]) for case in cohort.sources]
    entries = []
    wanted = [case for case in cohort.rows if case.has_target and cohort.left_out.get(case.slide_id) != IN_TRAINING]
    for patient in patients_among(wanted):
        slides = [slide for slide in patient.slides if slide in cohort.sources]
        missing = [slide.slide_id for slide in patient.slides if slide not in cohort.sources]
        case = replace(patient.case, group=in_one_cell([slide.group for slide in patient.slides]))
        if slides:
            entries.append(Entry(patient.name, case, slides, missing))
    return entries


def with_their_patients_slides(found: Sequence[Case], cohort: Cohort) -> list[Case]:
    """Return the found slides, with all others of the same patients. A patient is learned from, or not, as a whole."""
    slides = set(found)
    patients = {case.patient for case in found} - {None}
    return [case for case in cohort.sources if case in slides or case.patient in patients]


def score_entries(
    engines: Sequence[Engine],
    entries: Sequence[Entry],
    cohort: Cohort,
    unit: Unit,
    observations: Observations | None,
    progress: Progress | None,
    cancel: threading.Event | None,
) -> list[Scored]:
    """Return each engine's results for the entries that all could score, and leave the others out of the cohort.

    `observations`, if given, are added to. They are for one engine alone.
    """
    sources = dict(cohort.sources)
    by_engine: list[Scored] = []
    for engine in engines:
        results = _infer(engine, entries, sources, unit, observations is not None, progress, cancel)
        scored = {}
        for entry, result in zip(entries, results, strict=True):
            for slide, reason in _failures(entry, result, sources):
                if slide in cohort.sources:
                    cohort.leave_out(slide, reason)
            if not result.succeeded:
                continue
            if observations and result.arrays:
                observations.add(result.arrays.raw_probabilities, result.arrays.features)
            scored[entry.name] = replace(result, arrays=None)  # or memory would grow with the cohort
        by_engine.append(scored)
        entries = [entry for entry in entries if entry.name in scored]
        if not entries:
            which = f" by {engine.model.name}" if len(engines) > 1 else ""
            raise CattctlError(f"Nothing could be scored{which}, so there is nothing to measure.")
    return [{entry.name: scored[entry.name] for entry in entries} for scored in by_engine]


def _infer(
    engine: Engine,
    entries: Sequence[Entry],
    sources: dict[Case, Request],
    unit: Unit,
    arrays: bool,
    progress: Progress | None,
    cancel: threading.Event | None,
) -> Iterator[Result]:
    if unit == "slide":
        requests = [sources[entry.case] for entry in entries]
        return engine.infer_many(requests, arrays=arrays, progress=progress, cancel=cancel)
    cases = [
        CaseRequest(entry.name, [sources[slide] for slide in entry.slides], missing=entry.missing) for entry in entries
    ]
    return engine.infer_cases(cases, arrays=arrays, progress=progress, cancel=cancel)


def _failures(entry: Entry, result: Result, sources: dict[Case, Request]) -> Iterator[tuple[Case, Reason]]:
    """Yield each of the entry's slides that is not part of a score, and why."""
    unscored = {slide.source_id: slide.reasons for slide in result.slides or () if not slide.tiles}
    for slide in entry.slides:
        own_reasons = []
        if unscored:
            own_reasons = unscored.get(source_of(sources[slide]).identify(read_content=False).source_id, [])
        if own_reasons or not result.succeeded:
            yield slide, (own_reasons or result.reasons)[0]

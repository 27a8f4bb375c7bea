"""What counts as one case in training and evaluation: a slide, or a patient with all of their slides."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from cattctl.aliases import Labels, Unit
from cattctl.cohort.cases import Case
from cattctl.cohort.folds import Split, groups_of, patients_of
from cattctl.cohort.tables import MAX_LISTED
from cattctl.errors import CattctlError, listed
from cattctl.files import Names

WHOSE = ("patient_id", "site")  # the last columns of predictions.csv
BETWEEN_IDS = ";"  # in the `slide_id` of a patient with several slides


@dataclass(frozen=True)
class Patient:
    """A patient's slides, and the one case that they make."""

    name: str  # no other patient has it
    case: Case
    slides: Sequence[Case]


def whose(case: Case) -> list[str | None]:
    """Return the case's cells in the columns `WHOSE`."""
    return [case.patient_name or case.patient, case.site]


def choose_unit(named: Unit | None, usual: Unit, cases: Sequence[Case]) -> Unit:
    """Return the unit that the caller named, or else the `usual` one. Pooling needs a table that knows the patients."""
    if any(case.patient for case in cases):
        return named or usual
    if named == "patient":
        raise CattctlError(
            "The table names no patients, so their slides cannot be pooled. "
            "Name their column with patient_column (--patient-column), or leave out unit (--unit)."
        )
    return "slide"


def patients_among(cases: Sequence[Case]) -> list[Patient]:
    """Return each patient, in the order of their first slides. A slide of no known patient stands alone.

    Raises CattctlError if the slides of one have different targets.
    """
    rows_of = defaultdict[str | int, list[int]](list)
    for row, case in enumerate(cases):
        rows_of[case.patient or row].append(row)
    _require_one_target([[cases[row] for row in rows] for rows in rows_of.values()])

    # Folds keep copies and groups together. A patient's slides may have several, so each is given as their union.
    contents = _shared_names(patients_of(cases), rows_of.values())
    groups = groups_of(cases)
    names = Names()
    patients = []
    for rows in rows_of.values():
        slides = [cases[row] for row in rows]
        first = slides[0]
        case = replace(
            first,
            slide_id=BETWEEN_IDS.join(slide.slide_id for slide in slides),
            site=in_one_cell([slide.site for slide in slides]),
            content=contents[rows[0]],
            group=str(groups[rows[0]]) if any(slide.group for slide in slides) else None,
            mpp=None,
            clinical=_clinical_cells(slides),
        )
        name = names.claim_first(first.patient_name or first.patient or first.slide_id, is_free=lambda _: True)
        patients.append(Patient(name, case, slides))
    return patients


def in_one_cell(values: Sequence[str | None]) -> str | None:
    """Return the value that a patient's slides have, or all of them if they differ, as in "Leeds + York"."""
    return " + ".join(sorted(set(filter(None, values)))) or None


def pooled_share(slide_counts: Collection[int]) -> float:
    """Return the share of the patients who have more than one slide."""
    return sum(count > 1 for count in slide_counts) / len(slide_counts)


def split_of_patients(split: Split, patients: Sequence[Patient]) -> Split:
    """Return a split of slides as one of patients. Each goes to the side of theirs that is furthest from training."""
    sides = split.sides()
    placed = {}
    for patient in patients:
        if own := [sides[slide.slide_id] for slide in patient.slides if slide.slide_id in sides]:
            placed[patient.case.slide_id] = max(own)
    return Split.of_sides(split.source, placed)


def _require_one_target(slides_by_patient: Sequence[Sequence[Case]]) -> None:
    at_odds = [slides for slides in slides_by_patient if len({slide.target for slide in slides}) > 1]
    if not at_odds:
        return
    described = [
        f"{slides[0].patient_name or slides[0].patient} ({listed([_describe(slide) for slide in slides], most=4)})"
        for slides in at_odds
    ]
    raise CattctlError(
        f"A patient's slides are pooled, so they need one true answer, and these have several: "
        f"{listed(described, '; ', MAX_LISTED)}. Correct their rows, or set unit to slide (--unit slide)."
    )


def _clinical_cells(slides: Sequence[Case]) -> tuple[float | str | None, ...]:
    """Return the patient's cell in each clinical column. It may be filled in on only some of their rows."""
    cells = []
    for column in zip(*(slide.clinical for slide in slides), strict=True):
        given = list(dict.fromkeys(cell for cell in column if cell is not None))
        if len(given) > 1:
            raise CattctlError(
                f"The rows of the patient {slides[0].patient_name or slides[0].patient} differ in a clinical column: "
                f"{listed([str(cell) for cell in given])}. Give each patient one value."
            )
        cells.append(given[0] if given else None)
    return tuple(cells)


def _describe(slide: Case) -> str:
    if slide.time is not None:
        return f"{slide.slide_id} is {'an event' if slide.event else 'censored'} at {slide.time:g}"
    return f"{slide.slide_id} is {slide.target}"


def _shared_names(sets: Labels, rows_by_patient: Collection[Sequence[int]]) -> list[str | None]:
    """Return a name for each row's set, or None if no other patient is in it."""
    patients_in = Counter(sets[rows[0]] for rows in rows_by_patient)
    return [str(number) if patients_in[number] > 1 else None for number in sets]

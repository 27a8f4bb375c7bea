"""Whose slide or image a row is. A table says so under one of the usual headings, or in a barcode."""

import re
from collections.abc import Sequence

from cattctl.cohort.cells import is_nameless, plain

PATIENT = "patient_id"
MRN = "mrn"  # the medical record number

_ENDINGS = ("id", "no", "nr", "num", "number", "code", "barcode", "identifier", "uuid", "mrn", "")


def _with_endings(*words: str) -> list[str]:
    return [f"{word}_{ending}" for word in words for ending in _ENDINGS]


PEOPLE = (
    *_with_endings("patient"),
    *_with_endings(MRN, "medical_record", "med_rec", "nhs"),
    *_with_endings("subject", "participant", "person", "donor"),
    *("bcr_patient_barcode", "case_submitter_id", "cases_submitter_id", "usubjid", "subjid", "pid", "pt_id", "pat_id"),
    *("hospital_number", "hospital_no", "patient_name"),
)
CASES = (*_with_endings("case"), "submitter_id", "accession", "accession_number", "accession_no")
# The first that a table has counts. A patient may have several cases, so those come last.
HEADINGS = dict.fromkeys((*PEOPLE, *CASES), PATIENT)
JOIN_HEADINGS = {"case_id": PATIENT} | HEADINGS  # a table of slides may know only their cases

# The patient's part of a name from TCGA, CPTAC, GTEx or CAMELYON17. R turns the hyphens into dots.
BARCODE = re.compile(
    r"(?<![a-z0-9])(tcga[-._]\w\w[-._][a-z0-9]{4}|c3[ln]-\d{5}|gtex-[a-z0-9]{4,5}|patient_\d{3}(?=_node_))(?![a-z0-9])"
)
NOT_PATIENTS = frozenset({"", "0", "1", "yes", "no", "true", "false", "case", "control"})


def barcode_in(name: str) -> str | None:
    """Return the patient's barcode that the name holds, in lower case."""
    found = BARCODE.search(name.casefold())
    if not found:
        return None
    return re.sub(r"[._]", "-", found[1])


def barcode_as_written(name: str) -> str | None:
    """Return the patient's barcode that the name holds, in capitals if the name has it so."""
    barcode = barcode_in(name)
    if barcode and barcode[:3].upper() in name:
        return barcode.upper()
    return barcode


def patient_of(cell: str | None, file_id: str) -> str | None:
    """Return the patient in the cell, or else in the id. `cell` is None if the table has no such column.

    An empty cell raises a ValueError: it may be part of a merged one, and so stand for the patient above it.
    """
    if cell is None:
        return barcode_in(file_id)
    if not is_nameless(cell):
        return plain(cell).casefold()
    barcode = barcode_in(file_id)
    if not barcode and not plain(cell):
        raise ValueError(f"no {PATIENT} (fill it in, or write unknown)")
    return barcode


def are_yes_or_no(cells: Sequence[str]) -> bool:
    """Tell whether a column such as `case` says yes or no, and so does not name patients."""
    values = {cell.casefold() for cell in cells}
    return len(cells) > 2 and any(cells) and values <= NOT_PATIENTS

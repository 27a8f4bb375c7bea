"""The label table: one case a row, or one patient a row beside a table of their slides."""

import logging
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cattctl.errors import CattctlError, listed
from cattctl.train.faults import FaultyRows, distinct_entries
from cattctl.train.tables import Columns, Row, scan_table

log = logging.getLogger(__name__)

ID, PATIENT = "slide_id", "patient_id"
ALIASES = {"case_id": PATIENT, "patient": PATIENT, "0": ID, "filename": ID}  # CLAM's, STAMP's and DSMIL's
ADVICE = "Name other columns with --id-column, --label-column, --patient-column or --site-column."
MISSING = {"", "na", "n/a", "#n/a", "nan", "null"}  # how spreadsheets, R and pandas write an empty cell


@dataclass(frozen=True)
class Case:
    slide_id: str
    label: str
    patient: str | None = None
    group: str | None = None
    mpp: float | None = None
    site: str | None = None
    content: str | None = None  # copies of one slide or image share it


@dataclass(frozen=True)
class Layout:
    """Where a user's table differs from ours."""

    id_column: str | None = None
    label_column: str | None = None
    patient_column: str | None = None
    site_column: str | None = None
    slide_table: Path | None = None

    def named(self, id_name: str = ID) -> dict[str, str]:
        theirs = self.id_column, self.label_column, self.patient_column, self.site_column
        return {ours: name for ours, name in zip((id_name, "label", PATIENT, "site"), theirs, strict=True) if name}


USUAL_LAYOUT = Layout()
Fields = dict[str, Any]  # some of a Case's


def read_labels(path: Path, group_by: str | None = None, layout: Layout = USUAL_LAYOUT) -> list[Case]:
    """Every faulty row is reported at once."""
    named = layout.named()
    asked = [*named, *filter(None, [group_by])]
    if layout.slide_table:
        entries = _joined(path, layout.slide_table, named, asked, group_by)
    else:
        advice = f"{ADVICE} If it has a row a patient, give their slides with --slide-table."
        rows = scan_table(path, Columns([ID, "label", *asked], [PATIENT, "mpp", "site"], ALIASES, named, advice=advice))
        entries, faults = distinct_entries(path, rows, _slide, lambda row: _fields(row, group_by))
        if faults:
            raise FaultyRows(faults, rows, ID)
    found = [Case(**fields) for fields in entries.values()]
    labels, sites = _usual_spellings(c.label for c in found), _usual_spellings(c.site for c in found if c.site)
    return [replace(c, label=labels[category(c.label)], site=sites.get(category(c.site or ""))) for c in found]


def class_numbers(cases: Sequence[Case], classes: Sequence[str]) -> list[int]:
    number = {category(name): index for index, name in enumerate(classes)}
    if unknown := sorted({case.label for case in cases if category(case.label) not in number}):
        raise CattctlError(
            f"The table has labels that are not among the classes ({listed(classes)}): {listed(unknown)}."
        )
    return [number[category(case.label)] for case in cases]


def warn_of_lone_labels(cases: Sequence[Case]) -> None:
    """A slip of the hand would otherwise become a class."""
    counts = Counter(case.label for case in cases)
    if lone := [f"{case.label!r} ({case.slide_id})" for case in cases if counts[case.label] == 1]:
        log.warning("These labels have only one slide, so check their spelling: %s.", listed(lone))


def _joined(
    path: Path, slide_table: Path, named: dict[str, str], asked: list[str], group_by: str | None
) -> dict[str, Fields]:
    """Each slide with its patient's label. Other columns may be in either table, and the slide's cell comes first."""
    either = ["mpp", "site", *filter(None, [group_by])]
    patient_rows = scan_table(path, Columns([PATIENT, "label"], either, ALIASES, named, advice=ADVICE))
    slide_rows = scan_table(slide_table, Columns([PATIENT, ID], either, ALIASES, named, advice=ADVICE))
    patients, faults = distinct_entries(path, patient_rows, _patient, lambda row: _fields(row, group_by))
    slides, more = distinct_entries(slide_table, slide_rows, _slide, lambda row: _fields(row, group_by))
    if absent := [named.get(name, name) for name in asked if name not in patient_rows[0].cells | slide_rows[0].cells]:
        raise CattctlError(f"Neither {path} nor {slide_table} has the column {absent[0]}.")
    labelled, scanned = (dict.fromkeys(map(_patient, rows)) for rows in (patient_rows, slide_rows))
    if labelled.keys().isdisjoint(scanned):
        here, there = (listed(list(names), most=3) for names in (labelled, scanned))
        raise CattctlError(f"No patient of {path} ({here}) is in {slide_table} ({there}).")
    for table, names, others in ((slide_table, patients, scanned), (path, scanned, labelled)):
        if alone := [name for name in names if name and name not in others]:
            log.warning("Leaving out %d patients who are not in %s: %s.", len(alone), table, listed(alone))
    if faults or more:
        raise FaultyRows(faults + more, [row for row in slide_rows if _patient(row) in labelled], ID)
    return {name: patients[slide["patient"]] | slide for name, slide in slides.items() if slide["patient"] in patients}


def _slide(row: Row) -> str:
    return row.cells[ID]


def _patient(row: Row) -> str:
    return "" if row.fault([PATIENT]) else plain(row.cells[PATIENT]).casefold()


def _fields(row: Row, group_by: str | None) -> Fields:
    if fault := row.fault(row.cells):
        raise ValueError(fault)
    cells = {name: cell if name == ID else plain(cell) for name, cell in row.cells.items()}
    if empty := [
        name for name, cell in cells.items() if not cell and (name == group_by or name not in ("mpp", "site"))
    ]:
        raise ValueError(f"no {empty[0]}")
    if "label" in cells and cells["label"].casefold() in MISSING:
        raise ValueError(f"the label {cells['label']!r} reads as missing; remove the row, or rename the class")
    fields = {
        "slide_id": cells.get(ID),
        "label": cells.get("label"),
        "patient": cells.get(PATIENT, "").casefold(),
        "group": category(cells[group_by]) if group_by in cells else None,
        "mpp": _mpp(cells.get("mpp", "")),
        "site": None if cells.get("site", "").casefold() in MISSING else cells["site"],
    }
    return {name: value for name, value in fields.items() if value}


def plain(cell: str) -> str:
    """Without what cannot be seen: two cells that look the same are the same class, patient or site."""
    spaced = " ".join(unicodedata.normalize("NFKC", cell).split())
    return "".join(letter for letter in spaced if unicodedata.category(letter) not in ("Cc", "Cf")).strip()


def category(cell: str) -> str:
    """What tells classes, sites and folds apart: neither letter case, nor the ".0" that pandas adds to a number."""
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", plain(cell).casefold())


def _mpp(cell: str) -> float | None:
    if cell.casefold() in MISSING:
        return None
    try:
        mpp = float(cell.replace(",", "."))  # no mpp is in the thousands, so a comma is a decimal one
    except ValueError:
        mpp = math.nan
    if not 0 < mpp < math.inf:
        raise ValueError(f"the mpp {cell!r} is not a positive number")
    return mpp


def _usual_spellings(labels: Iterable[str]) -> dict[str, str]:
    return {category(label): label for label, _ in reversed(Counter(labels).most_common())}

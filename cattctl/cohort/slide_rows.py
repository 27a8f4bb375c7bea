"""A table of slides, whatever their targets: a row for each slide, or for each patient beside a table of slides."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from cattctl.cohort import patients, split_column
from cattctl.cohort.cells import category, is_missing, is_nameless, plain, without_stop
from cattctl.cohort.patients import MRN, PATIENT
from cattctl.cohort.rows import (
    FaultyRows,
    Fields,
    Layout,
    announce_patients,
    distinct_entries,
    require_readable,
    shared_fields,
    without_false_patients,
)
from cattctl.cohort.tables import Columns, Row, scan_table
from cattctl.errors import CattctlError, listed

log = logging.getLogger(__name__)

ID = "slide_id"
ID_HEADINGS = {"0": ID, "filename": ID}  # DSMIL's and STAMP's
ALIASES = ID_HEADINGS | split_column.HEADINGS
ADVICE = (
    "Name other columns with id_column, {0}, patient_column or site_column "
    "(--id-column, {1}, --patient-column or --site-column)."
)

# It returns the fields of a row's target, or None if the row marks that as missing. It refuses a row with a ValueError.
TargetReader = Callable[[Row], Fields | None]


@dataclass(frozen=True)
class TargetColumns:
    """Where a task's targets are, and how they are read."""

    required: Sequence[str]
    reader_for: Callable[[Path, Sequence[Row]], TargetReader]  # it sees a whole table, which may lack the columns
    extra: Mapping[str, str] = field(default_factory=dict)  # our names to the user's, for columns in either table

    @property
    def advice(self) -> str:
        """What to do if the table lacks a column."""
        keywords = ", ".join(f"{column}_column" for column in self.required)
        flags = ", ".join(f"--{column}-column" for column in self.required)
        return ADVICE.format(keywords, flags)


def read_slide_rows(path: Path, layout: Layout, group_by: str | None, target: TargetColumns) -> list[Fields]:
    """Return the fields of each slide, with or without a target. Every faulty row is reported at once."""
    if layout.slide_table:
        slides = _read_two_tables(path, layout.slide_table, layout, group_by, target)
    else:
        slides = _read_one_table(path, layout, group_by, target)
    sites = usual_spellings(slide["site"] for slide in slides if "site" in slide)
    return [slide | {"site": sites.get(category(slide.get("site", "")))} for slide in slides]


class _RowReader:
    """Turns the rows of one table into the fields of their cases."""

    def __init__(
        self, path: Path, rows: Sequence[Row], layout: Layout, group_by: str | None, target: TargetColumns
    ) -> None:
        self._group_by = group_by
        self._split = split_column.choose_column(rows, layout.split_column)
        self._required = target.required
        self._read_target = target.reader_for(path, rows)

    def fields(self, row: Row) -> Fields:
        """Return the fields that the row fills in, or raise a ValueError that says what is wrong with it."""
        require_readable(row, [ID, *self._required])
        cells = row.cells
        target = self._read_target(row)
        if target is None:
            return {"slide_id": cells[ID]} if ID in cells else {}  # it is left out, whatever else it holds
        require_readable(row, [PATIENT, MRN, "mpp", "site", self._group_by, self._split])
        fields = shared_fields(row, ID, self._group_by, self._split)
        site = cells.get("site", "")
        fields["mpp"] = mpp_in(plain(cells.get("mpp", "")))
        fields["site"] = None if is_nameless(site) else without_stop(site)
        return {name: value for name, value in fields.items() if value} | target


def _read_one_table(path: Path, layout: Layout, group_by: str | None, target: TargetColumns) -> list[Fields]:
    named = layout.named_columns(ID)
    required = [ID, *target.required, *named]
    if group_by:
        required.append(group_by)
    optional = [PATIENT, "mpp", "site", *target.extra, *split_column.columns_for(layout.split_column)]
    advice = f"{target.advice} If it has a row for each patient, give their slides with slide_table (--slide-table)."
    columns = Columns(required, optional, ALIASES | patients.HEADINGS, named, target.extra, advice=advice)
    rows = scan_table(path, columns)
    rows = [row for row in rows if not _is_note(row, target)]
    rows = without_false_patients(rows, layout, group_by)

    reader = _RowReader(path, rows, layout, group_by, target)
    by_slide, faults = distinct_entries(path, rows, _slide, reader.fields)
    if faults:
        raise FaultyRows(faults, rows, ID)
    for column, heading in target.extra.items():
        if column not in rows[0].cells:
            raise CattctlError(f"{path} has no column {heading}.")
    with_target = {name: fields for name, fields in by_slide.items() if fields.keys() != {"slide_id"}}
    without_patient = [name for name, fields in with_target.items() if "patient" not in fields]
    announce_patients(rows, layout, without_patient)
    return _with_patient_names(by_slide.values(), rows)


def _read_two_tables(
    path: Path, slide_table: Path, layout: Layout, group_by: str | None, target: TargetColumns
) -> list[Fields]:
    """Give each slide its patient's target. Other columns may be in either table, and the slide's cell comes first."""
    named = layout.named_columns(ID)
    in_either = ["mpp", "site", *target.extra, *split_column.columns_for(layout.split_column)]
    if group_by:
        in_either.append(group_by)
    if not layout.patient_column:
        in_either.append(MRN)
    aliases = ALIASES | patients.JOIN_HEADINGS
    of_slides = Columns([PATIENT, ID], in_either, aliases, named, target.extra, advice=target.advice)
    patient_rows = scan_table(path, replace(of_slides, required=[PATIENT, *target.required]))
    slide_rows = scan_table(slide_table, of_slides)

    patient_reader = _RowReader(path, patient_rows, layout, group_by, target)
    slide_reader = _RowReader(slide_table, slide_rows, layout, group_by, target)
    by_patient, patient_faults = distinct_entries(path, patient_rows, _patient, patient_reader.fields)
    by_slide, slide_faults = distinct_entries(slide_table, slide_rows, _slide, slide_reader.fields)

    present = patient_rows[0].cells | slide_rows[0].cells
    headings = {**named, **target.extra}
    for column in filter(None, (*headings, group_by)):
        if column not in present:
            raise CattctlError(f"Neither {path} nor {slide_table} has the column {headings.get(column, column)}.")
    shared = _patients_in_both(path, patient_rows, slide_table, slide_rows)
    if patient_faults or slide_faults:
        wanted_rows = [row for row in slide_rows if _patient(row) in shared]
        raise FaultyRows(patient_faults + slide_faults, wanted_rows, ID)

    record_numbers = _record_numbers([*patient_rows, *slide_rows])
    joined = []
    for slide in by_slide.values():
        key = slide.get("patient")
        if key is None:
            joined.append(slide)
        elif key in shared:
            joined.append(by_patient.get(key, {}) | slide | {"patient": record_numbers.get(key, key)})
    return _with_patient_names(joined, [*patient_rows, *slide_rows])


def _with_patient_names(slides: Iterable[Fields], rows: Sequence[Row]) -> list[Fields]:
    """Give each slide its patient's name as the table first spells it, so that what we write can be joined to it."""
    written = [plain(row.cells.get(column, "")) for row in rows for column in (PATIENT, MRN)]
    names = {name.casefold(): name for name in reversed(written)}
    named = []
    for slide in slides:
        name = None
        if patient := slide.get("patient"):
            name = names.get(patient) or patients.barcode_as_written(slide[ID])
        named.append(slide | {"patient_name": name})
    return named


def _patients_in_both(path: Path, patient_rows: list[Row], slide_table: Path, slide_rows: list[Row]) -> set[str]:
    """Return the patients that both tables have, and name the others."""
    labelled = _patients_in(patient_rows)
    scanned = _patients_in(slide_rows)
    shared = set(labelled) & set(scanned)
    if not shared:
        raise CattctlError(
            f"No patient of {path} ({listed(labelled, most=3)}) is in {slide_table} ({listed(scanned, most=3)})."
        )
    for names, other_table in ((labelled, slide_table), (scanned, path)):
        alone = [name for name in names if name not in shared]
        if alone:
            log.warning("Leaving out %d patients who are not in %s: %s.", len(alone), other_table, listed(alone))
    return shared


def _patients_in(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(filter(None, map(_patient, rows))))


def _record_numbers(rows: Sequence[Row]) -> dict[str, str]:
    """Return whose each case is. Two tables may be joined by case, and give the patient in a column of its own."""
    return {_patient(row): _name_in(row, MRN) for row in rows if _name_in(row, MRN)}


def _is_note(row: Row, target: TargetColumns) -> bool:
    """Tell whether the row has neither an id nor a target, like a row of units."""
    return not row.cells[ID] and all(is_missing(row.cells[column]) for column in target.required)


def _slide(row: Row) -> str:
    return row.cells[ID]


def _patient(row: Row) -> str:
    return _name_in(row, PATIENT)


def _name_in(row: Row, column: str) -> str:
    cell = row.cells.get(column, "")
    if row.fault([column]) or is_nameless(cell):
        return ""
    return plain(cell).casefold()


def mpp_in(cell: str) -> float | None:
    """Return the cell's microns per pixel, if it gives any. Raise a ValueError if it holds anything else."""
    if is_nameless(cell):
        return None
    try:
        mpp = float(cell.replace(",", "."))  # no mpp is in the thousands, so a comma is a decimal one
    except ValueError:
        mpp = math.nan
    if not 0 < mpp < math.inf:
        raise ValueError(f"the mpp {cell!r} is not a positive number")
    return mpp


def usual_spellings(names: Iterable[str]) -> dict[str, str]:
    """Return, for the `category` of each name, the spelling that is used most."""
    spellings: dict[str, str] = {}
    for name, _ in Counter(names).most_common():
        spellings.setdefault(category(name), name)
    return spellings

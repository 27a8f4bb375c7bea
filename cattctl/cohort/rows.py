"""What the tables of slides and of images share: their layout, their patients, and how their faults are told."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from cattctl.cohort import patients, split_column
from cattctl.cohort.cells import category, is_missing, plain, without_stop
from cattctl.cohort.patients import PATIENT
from cattctl.cohort.split_column import NO_COLUMN, SPLIT
from cattctl.cohort.tables import MAX_LISTED, Row, column_key
from cattctl.errors import CattctlError, listed

log = logging.getLogger(__name__)

Fields = dict[str, Any]  # some of a Case's
Entry = TypeVar("Entry")


@dataclass(frozen=True)
class Layout:
    """Where a user's table differs from ours."""

    id_column: str | None = None
    label_column: str | None = None
    patient_column: str | None = None
    site_column: str | None = None
    slide_table: Path | None = None
    split_column: str | None = None
    time_column: str | None = None
    event_column: str | None = None
    event_value: tuple[str, ...] = ()  # what the event column holds for an event, where that is not plain
    clinical: tuple[str, ...] = ()  # the columns that a survival model is measured against

    def named_columns(self, our_id_column: str) -> dict[str, str]:
        """Return the user's heading for each of our columns that they named."""
        headings = {
            our_id_column: self.id_column,
            "label": self.label_column,
            "time": self.time_column,
            "event": self.event_column,
            PATIENT: self.patient_column,
            "site": self.site_column,
            SPLIT: None if self.split_column == NO_COLUMN else self.split_column,
        }
        return {ours: theirs for ours, theirs in headings.items() if theirs}


USUAL_LAYOUT = Layout()


class FaultyRows(CattctlError):
    """Some rows cannot be used. `ids` are all that the table names, so that their files can be checked as well."""

    def __init__(self, faults: Sequence[str], rows: Iterable[Row], id_column: str) -> None:
        super().__init__(" ".join(faults))
        ids = [row.cells[id_column] for row in rows if not row.fault([id_column])]
        self.ids = list(dict.fromkeys(filter(None, ids)))


def require_rows(path: Path, rows: Sequence[Row]) -> None:
    """Refuse a table that has only a header."""
    if not rows:
        raise CattctlError(f"{path}: there are no rows under the header.")


def require_readable(row: Row, columns: Iterable[str | None]) -> None:
    """Raise a ValueError if the row's cell in one of these columns cannot be read."""
    if fault := row.fault(columns):
        raise ValueError(fault)


def shared_fields(row: Row, id_column: str, group_by: str | None, split: str | None) -> Fields:
    """Return the id, patient, group and split of a row, or raise a ValueError that says what is wrong with them."""
    cells = row.cells
    for column in filter(None, (id_column, group_by)):
        if column in cells and not plain(cells[column]):
            raise ValueError(f"no {column}")
    group = cells.get(group_by, "") if group_by else ""
    return {
        "slide_id": cells.get(id_column),
        "patient": patients.patient_of(cells.get(PATIENT), cells.get(id_column, "")),
        "group": None if is_missing(group) else category(without_stop(group)),
        "split": split_column.value_in(row, split),
    }


def distinct_entries(
    path: Path, rows: Sequence[Row], key: Callable[[Row], str], parse: Callable[[Row], Entry]
) -> tuple[dict[str, Entry], list[str]]:
    """Return an entry for each key, and a sentence for each kind of fault. `parse` refuses a row with a ValueError."""
    require_rows(path, rows)
    entries: dict[str, Entry] = {}
    places: dict[str, str] = {}
    faulty = []
    conflicting = []
    repeated = []
    for row in rows:
        try:
            entry = parse(row)
        except ValueError as error:
            faulty.append(f"{row.place}: {error}")
            continue
        name = key(row)
        if name not in entries:
            entries[name] = entry
            places[name] = row.place
        elif entries[name] == entry:
            repeated.append(f"{name} on {row.place}")
        else:
            conflicting.append(f"{row.place}: {name} is also on {places[name]}, with other values")
    if repeated:
        log.warning("%s repeats rows, which count once: %s.", path, listed(repeated))
    faults = []
    if faulty:
        faults.append(f"{path} has faulty rows: {listed(faulty, '; ', MAX_LISTED)}.")
    if conflicting:
        faults.append(f"{path} has conflicting rows: {listed(conflicting, '; ', MAX_LISTED)}.")
    return entries, faults


def without_false_patients(rows: list[Row], layout: Layout, group_by: str | None) -> list[Row]:
    """Drop a column that has a patient's heading, such as `case`, but only says yes or no."""
    was_asked_for = layout.patient_column or group_by == PATIENT
    if was_asked_for or not patients.are_yes_or_no([row.cells.get(PATIENT, "") for row in rows]):
        return rows
    return [replace(row, cells={name: cell for name, cell in row.cells.items() if name != PATIENT}) for row in rows]


def announce_patients(rows: Sequence[Row], layout: Layout, without_patient: Sequence[str]) -> None:
    """Name the column that was taken for the patient's, and the ids whose patient it marks as missing."""
    if PATIENT not in rows[0].cells:
        return
    heading = rows[0].headings[PATIENT]
    if not layout.patient_column and column_key(heading) != column_key(PATIENT):
        log.warning(
            "Taking the column %s for the patient. Name another with patient_column (--patient-column).", heading
        )
    if without_patient:
        log.warning(
            "These ids have no known patient, so each counts as a patient of its own: %s.", listed(without_patient)
        )

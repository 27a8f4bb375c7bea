"""The tables of outcomes: a value for each slide, or a time and an event with the clinical columns beside them."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from cattctl.cohort.cases import Case, Table
from cattctl.cohort.cells import category, is_missing
from cattctl.cohort.events import EVENT, EventColumn
from cattctl.cohort.number_column import NumberColumn, describe_cell, is_number
from cattctl.cohort.rows import USUAL_LAYOUT, Fields, Layout, require_readable
from cattctl.cohort.slide_rows import TargetColumns, TargetReader, read_slide_rows
from cattctl.cohort.tables import Row, column_key
from cattctl.errors import CattctlError, UsageError, listed

log = logging.getLogger(__name__)

TIME = "time"
MOST_CATEGORIES = 20  # in a clinical column


def read_value_table(
    path: Path, layout: Layout = USUAL_LAYOUT, group_by: str | None = None, _classes: Sequence[str] = ()
) -> Table:
    """Return a case for each slide, with the number in its label column if it has one."""
    slides = read_slide_rows(path, layout, group_by, TargetColumns(["label"], _value_reader))
    cases = [Case(label="", **slide) for slide in slides]
    if not any(case.has_target for case in cases):
        raise CattctlError(f"{path}: no row has a value in the column {layout.label_column or 'label'}.")
    return Table(cases)


def read_survival_table(
    path: Path, layout: Layout = USUAL_LAYOUT, group_by: str | None = None, _classes: Sequence[str] = ()
) -> Table:
    """Return a case for each slide. One that lacks its time or its event has no target."""
    time_heading = layout.time_column or TIME
    event_heading = layout.event_column or EVENT
    keys = [column_key(heading) for heading in (time_heading, event_heading, *layout.clinical)]
    if len(set(keys)) < len(keys):
        raise UsageError("The time, the event and each clinical column must all be different columns.")

    clinical = {f"clinical column {number}": heading for number, heading in enumerate(layout.clinical)}
    target = TargetColumns(
        [TIME, EVENT], lambda table, rows: _SurvivalReader(table, rows, layout, [*clinical]), clinical
    )
    cases = []
    for slide in read_slide_rows(path, layout, group_by, target):
        cells = tuple(slide.pop(column, None) for column in clinical)
        cases.append(Case(label="", clinical=cells, **slide))
    if not any(case.has_target for case in cases):
        raise CattctlError(f"{path}: no row has both a time in {time_heading} and an event in {event_heading}.")
    return Table(cases)


def _value_reader(_path: Path, rows: Sequence[Row]) -> TargetReader:
    if not _has_column(rows, "label"):
        return lambda _: {}
    values = NumberColumn(rows, "label")

    def read_value(row: Row) -> Fields | None:
        value = values.number_in(row)
        return None if value is None else {"value": value}

    return read_value


class _SurvivalReader:
    """Reads those of the time, the event and the clinical columns that one table has."""

    def __init__(self, path: Path, rows: Sequence[Row], layout: Layout, clinical: Sequence[str]) -> None:
        self._clinical = {
            column: _clinical_reader(path, rows, column) for column in clinical if _has_column(rows, column)
        }
        self._outcome = None
        if _has_column(rows, TIME):
            self._outcome = NumberColumn(rows, TIME), EventColumn(path, rows, layout.event_value)

    def __call__(self, row: Row) -> Fields | None:
        fields: Fields = {}
        if self._outcome:
            times, events = self._outcome
            time = times.number_in(row)
            if time is not None and time < 0:
                raise ValueError(f"{describe_cell(row, TIME)} is a negative time (correct it, or clear the cell)")
            event = events.event_in(row)
            if time is None or event is None:
                return None
            fields = {"time": time, "event": event}
        require_readable(row, self._clinical)
        return fields | {
            column: read(row) for column, read in self._clinical.items() if not is_missing(row.cells[column])
        }


def _clinical_reader(path: Path, rows: Sequence[Row], column: str) -> Callable[[Row], float | str | None]:
    """Return what reads a column as numbers or, if it has a few values that are not all numbers, as categories."""
    cells = [row.cells[column] for row in rows if not row.fault([column]) and not is_missing(row.cells[column])]
    heading = rows[0].headings[column]
    if not cells:
        raise CattctlError(f"{path}: no row has a value in the clinical column {heading}.")
    numbers = sum(map(is_number, cells))
    values = Counter(map(category, cells))
    has_few_values = len(values) <= MOST_CATEGORIES
    # Stages such as 1, 2, 3a and 3b are categories. In a column of ages, or alone among grades, a text is a slip.
    is_slip = 2 * numbers > len(cells) and (not has_few_values or not all(value[:1].isdigit() for value in values))
    if numbers == len(cells) or is_slip:
        return NumberColumn(rows, column).number_in
    if not has_few_values:
        raise CattctlError(
            f"{path}: the clinical column {heading} has {len(values)} different texts. "
            f"It must hold numbers, or at most {MOST_CATEGORIES} categories."
        )
    if lone := [repr(value) for value, count in values.items() if count == 1]:
        log.warning("These values of %s have only one row, so check their spelling: %s.", heading, listed(lone))
    return lambda row: category(row.cells[column])


def _has_column(rows: Sequence[Row], column: str) -> bool:
    return bool(rows) and column in rows[0].cells

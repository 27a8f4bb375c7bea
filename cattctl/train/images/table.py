"""The multi-label table: a row an image, and a 0/1 column a label."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cattctl.errors import CattctlError, listed
from cattctl.metrics import Targets
from cattctl.train.faults import FaultyRows, distinct_entries
from cattctl.train.labels import PATIENT, USUAL_LAYOUT, Case, Layout, plain
from cattctl.train.tables import Columns, Row, column_key, scan_table

log = logging.getLogger(__name__)

FILE = "file"
ALIASES = dict.fromkeys(("filename", "image", "image_id", "path"), FILE) | dict.fromkeys(
    ("case_id", "patient"), PATIENT
)
ADVICE = "Name other columns with --id-column or --patient-column."
NEVER_LABELS = ("fold", "split")
MAX_LABELS = 256
ANSWERS = dict.fromkeys((1, "true", "yes", "y"), True) | dict.fromkeys((0, "false", "no", "n"), False)


@dataclass(frozen=True)
class ImageTable:
    labels: tuple[str, ...]
    rows: dict[Case, tuple[bool, ...]]  # a case's id is its file
    states_split: bool

    def targets(self, cases: Sequence[Case]) -> Targets:
        return np.array([self.rows[case] for case in cases], bool).reshape(-1, len(self.labels))


def read_image_table(
    path: Path, labels: Sequence[str] = (), group_by: str | None = None, layout: Layout = USUAL_LAYOUT
) -> ImageTable:
    """Unless named, the labels are the columns that mostly hold 0 or 1. Every faulty row is reported at once."""
    named = layout.named(FILE)
    required = [FILE, *labels, *named, *filter(None, [group_by])]
    rows = scan_table(path, Columns(required, [PATIENT, *NEVER_LABELS], ALIASES, named, not labels, ADVICE))
    if not rows:
        raise CattctlError(f"{path}: there are no rows under the header.")
    columns = labels or _label_columns(path, rows, {FILE, PATIENT, *NEVER_LABELS, group_by})
    if not len(set(map(column_key, columns))) == len(columns) <= MAX_LABELS:
        raise CattctlError(f"{path}: the labels must differ, and be at most {MAX_LABELS}: {listed(columns)}.")
    found, faults = distinct_entries(
        path, rows, lambda row: row.cells[FILE], lambda row: _entry(row, columns, group_by)
    )
    if faults:
        raise FaultyRows(faults, rows, FILE)
    answers = dict(found.values())
    return ImageTable(tuple(map(plain, columns)), answers, any(name in rows[0].cells for name in NEVER_LABELS))


def _label_columns(path: Path, rows: list[Row], reserved: set[str | None]) -> list[str]:
    def is_label(name: str) -> bool:
        answers = [_answer(row.cells[name]) is not None for row in rows if row.cells[name] and not row.fault([name])]
        return 2 * sum(answers) > len(answers)

    others = [name for name in rows[0].cells if name not in reserved]
    if not (labels := list(filter(is_label, others))):
        raise CattctlError(f"{path} has no column of 0 and 1. With --images, each label is such a column.")
    if ignored := [name for name in others if name not in labels]:
        log.warning("These columns do not hold 0 and 1, so they are not labels: %s.", listed(ignored))
    return labels


def _entry(row: Row, labels: Sequence[str], group_by: str | None) -> tuple[Case, tuple[bool, ...]]:
    if fault := row.fault([FILE, PATIENT, *labels, *filter(None, [group_by])]):
        raise ValueError(fault)
    cells = row.cells
    if empty := [name for name in (FILE, PATIENT, group_by) if name in cells and not plain(cells[name])]:
        raise ValueError(f"no {empty[0]}")
    answers = {name: _answer(cells[name]) for name in labels}
    if unclear := [f"{name} is {cells[name]!r:.20}" for name, answer in answers.items() if answer is None]:
        raise ValueError(f"{listed(unclear, most=3)}, not 0 or 1")
    patient, group = (plain(cells[name]).casefold() if name in cells else None for name in (PATIENT, group_by))
    return Case(cells[FILE], "", patient, group), tuple(map(bool, answers.values()))


def _answer(cell: str) -> bool | None:
    try:
        return ANSWERS.get(float(plain(cell).replace(",", ".")))
    except ValueError:
        return ANSWERS.get(plain(cell).casefold())

"""The table of slides and their classes."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from cattctl.cohort.cases import Case, Table
from cattctl.cohort.cells import category, is_missing, plain
from cattctl.cohort.rows import USUAL_LAYOUT, Fields, Layout
from cattctl.cohort.slide_rows import TargetColumns, TargetReader, read_slide_rows, usual_spellings
from cattctl.cohort.tables import Row
from cattctl.errors import CattctlError, listed

log = logging.getLogger(__name__)

MINUS_SIGNS = {"-", "\u2013", "\u2212"}


def read_class_table(
    path: Path, layout: Layout = USUAL_LAYOUT, group_by: str | None = None, classes: Sequence[str] = ()
) -> Table:
    """Return a case for each slide, with or without a label. Every faulty row is reported at once.

    A label among `classes` is a class, even if it looks like a mark for a missing value.
    """
    target = TargetColumns(["label"], lambda _, rows: _label_reader(rows, classes))
    slides = read_slide_rows(path, layout, group_by, target)
    labels = [slide.pop("label", "") for slide in slides]
    if not any(labels):
        raise CattctlError(f"{path}: no row has a label in the column {layout.label_column or 'label'}.")
    spellings = usual_spellings(labels)
    return Table([Case(label=spellings[category(label)], **slide) for slide, label in zip(slides, labels, strict=True)])


def _label_reader(rows: Sequence[Row], classes: Sequence[str]) -> TargetReader:
    missing_marks = _missing_marks(rows, classes)

    def read_label(row: Row) -> Fields | None:
        if "label" not in row.cells:
            return {}
        label = row.cells["label"]
        return None if category(label) in missing_marks else {"label": plain(label)}

    return read_label


def _missing_marks(rows: Sequence[Row], classes: Sequence[str]) -> set[str]:
    """Return the labels that stand for a missing value, and say which they are."""
    counts = Counter(category(row.cells.get("label", "")) for row in rows)
    real = {category(name) for name in classes}
    if any(set(label) == {"+"} for label in counts):  # a stain's score: -, +, ++
        real |= MINUS_SIGNS
    marks = {label for label in counts if is_missing(label) and label not in real}
    written = [f"{mark!r} ({counts[mark]})" for mark in sorted(marks) if mark]
    if written:
        log.warning(
            "These labels mark a missing value: %s. If one is a class, list it in classes (--classes).", listed(written)
        )
    return marks | {""}

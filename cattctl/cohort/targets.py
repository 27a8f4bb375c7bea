"""The true answers in a table: which columns hold them for each task, and what they are as numbers."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from cattctl.aliases import Targets, TaskName
from cattctl.cohort.cases import Case, Table
from cattctl.cohort.cells import category, number_in
from cattctl.cohort.class_table import read_class_table
from cattctl.cohort.multilabel_table import read_multilabel_table
from cattctl.cohort.outcome_table import read_survival_table, read_value_table
from cattctl.cohort.rows import Layout
from cattctl.errors import CattctlError, listed

log = logging.getLogger(__name__)

# It takes the table's path, its layout, a column to group by, and the classes if they are known.
TableReader = Callable[[Path, Layout, str | None, Sequence[str]], Table]

TABLE_READERS: dict[TaskName | Literal["multilabel"], TableReader] = {
    "classification": read_class_table,
    "regression": read_value_table,
    "survival": read_survival_table,
    "multilabel": read_multilabel_table,
}

LOWEST_GRADE = -1
HIGHEST_GRADE = 10  # Gleason's


def class_numbers(cases: Sequence[Case], classes: Sequence[str]) -> list[int]:
    """Return the number of each slide's class. Refuse a label that is not among the classes."""
    numbers = {category(name): number for number, name in enumerate(classes)}
    unknown = sorted({case.label for case in cases if category(case.label) not in numbers})
    if unknown:
        raise CattctlError(
            f"The table has labels that are not among the classes ({listed(classes)}): {listed(unknown)}."
        )
    return [numbers[category(case.label)] for case in cases]


def answers_of(cases: Sequence[Case]) -> Targets:
    """Return whether each image has each label, with a row for each image."""
    return np.array([case.answers for case in cases], bool)


def require_classes(cases: Sequence[Case], column: str) -> None:
    """Refuse labels that measure something. Two values of any kind are classes, and so are small whole grades."""
    readings = [number_in(case.label) for case in cases]
    numbers = [number for number in readings if number is not None]
    values = sorted(set(numbers))
    are_mostly_numbers = 2 * len(numbers) > len(cases)
    are_grades = all(value.is_integer() and LOWEST_GRADE <= value <= HIGHEST_GRADE for value in values)
    if are_mostly_numbers and len(values) > 2 and not are_grades:
        raise CattctlError(
            f"The column {column} holds a number, not classes: {len(values)} values from {values[0]:g} to "
            f"{values[-1]:g}. To predict it, set task to regression (--task regression). "
            "If the numbers are codes for classes, list them in classes (--classes)."
        )


def warn_of_lone_labels(cases: Sequence[Case]) -> None:
    """Name the labels that only one slide has. A typing slip would otherwise become a class."""
    counts = Counter(case.label for case in cases)
    lone = [f"{case.label!r} ({case.slide_id})" for case in cases if counts[case.label] == 1]
    if lone:
        log.warning("These labels have only one slide, so check their spelling: %s.", listed(lone))

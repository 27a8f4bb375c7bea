"""The label table: one case a row."""

import math
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from cattctl.errors import CattctlError, listed
from cattctl.train.tables import Row, read_table

PATIENT = "patient_id"
ALIASES = {"case_id": PATIENT, "patient": PATIENT, "0": "slide_id"}  # CLAM's, STAMP's and DSMIL's
MISSING = {"", "na", "n/a", "#n/a", "nan", "null"}  # how spreadsheets, R and pandas write an empty cell


@dataclass(frozen=True)
class Case:
    slide_id: str
    label: str
    patient: str | None = None
    group: str | None = None
    mpp: float | None = None
    site: str | None = None


def read_labels(path: Path, group_by: str | None = None) -> list[Case]:
    """Every faulty row is reported at once."""
    rows = read_table(path, ["slide_id", "label", *filter(None, [group_by])], [PATIENT, "mpp", "site"], ALIASES)
    cases: dict[str, tuple[int, Case]] = {}
    problems = []
    for row in rows:
        try:
            case = _case(row, group_by)
        except ValueError as error:
            problems.append(f"line {row.line}: {error}")
            continue
        line, first = cases.setdefault(case.slide_id, (row.line, case))
        if first != case:
            problems.append(f"line {row.line}: {case.slide_id} is also on line {line}, with other values")
    if problems or not cases:
        raise CattctlError(f"{path}: {listed(problems, '; ') or 'there are no rows under the header'}.")
    found = [case for _, case in cases.values()]
    labels, sites = _usual_spellings(c.label for c in found), _usual_spellings(c.site for c in found if c.site)
    return [replace(c, label=labels[c.label.casefold()], site=sites.get((c.site or "").casefold())) for c in found]


def class_numbers(cases: Sequence[Case], classes: Sequence[str]) -> list[int]:
    """Letter case does not tell classes apart."""
    number = {plain(name).casefold(): index for index, name in enumerate(classes)}
    if unknown := sorted({case.label for case in cases if case.label.casefold() not in number}):
        raise CattctlError(
            f"The table has labels that are not among the classes ({listed(classes)}): {listed(unknown)}."
        )
    return [number[case.label.casefold()] for case in cases]


def _case(row: Row, group_by: str | None) -> Case:
    cells = {name: cell if name == "slide_id" else plain(cell) for name, cell in row.cells.items()}
    if empty := [
        name for name, cell in cells.items() if not cell and (name == group_by or name not in ("mpp", "site"))
    ]:
        raise ValueError(f"no {empty[0]}")
    if cells["label"].casefold() in MISSING:
        raise ValueError(f"the label {cells['label']!r} reads as missing; remove the row, or rename the class")
    patient, group = (cells[name].casefold() if name in cells else None for name in (PATIENT, group_by))
    site = None if cells.get("site", "").casefold() in MISSING else cells["site"]
    return Case(cells["slide_id"], cells["label"], patient, group, _mpp(cells.get("mpp", "")), site)


def plain(cell: str) -> str:
    """Without what cannot be seen: two cells that look the same are the same class, patient or site."""
    spaced = " ".join(unicodedata.normalize("NFKC", cell).split())
    return "".join(letter for letter in spaced if unicodedata.category(letter) not in ("Cc", "Cf")).strip()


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
    return {label.casefold(): label for label, _ in reversed(Counter(labels).most_common())}

"""A column of numbers, as spreadsheets write them in any country. The whole column says what a comma means."""

import logging
import math
import re
from collections.abc import Sequence

from cattctl.cohort.cells import is_missing, plain
from cattctl.cohort.tables import Row

log = logging.getLogger(__name__)

LARGEST = 1e15  # beyond it, a float loses whole numbers
MINUS = re.compile("[\u2010-\u2013\u2212]")
# What a spreadsheet puts around a number to keep it as text: a leading apostrophe, or ="12".
KEPT_AS_TEXT = re.compile(r"""'(.+)|="(.+)\"""")
# Thousands may be parted by spaces or apostrophes under either decimal mark.
GROUPS = {".": "[, '\u2019]", ",": "[. '\u2019]"}
NUMBERS = {
    mark: re.compile(
        rf"[-+]?(?=[.,]?\d)(\d*|[1-9]\d{{0,2}}({separator}\d{{3}})+)(\{mark}\d*)?(e[-+]?\d+)?", re.ASCII | re.IGNORECASE
    )
    for mark, separator in GROUPS.items()
}
HUNDREDS = re.compile(r"[-+]?\d{3}")
MISSING_CODE = re.compile(r"(-9+|9{3,})([.,]00?)?")  # pandas and SPSS add the zeros


class NumberColumn:
    """Reads the cells of one column."""

    def __init__(self, rows: Sequence[Row], column: str) -> None:
        self._column = column
        texts = [_text_of(row.cells[column]) for row in rows if not row.fault([column])]
        self._mark = _decimal_mark(texts, rows[0].headings[column])
        numbers = {_read(text, self._mark or ".") for text in texts}
        self._numbers = sorted(number for number in numbers if number is not None)

    def number_in(self, row: Row) -> float | None:
        """Return the row's number, or None if it is missing. Raise a ValueError that names any other cell."""
        cell = row.cells[self._column]
        if is_missing(cell):
            return None
        named = describe_cell(row, self._column)
        text = _text_of(cell)
        readings = {mark: _read(text, mark) for mark in NUMBERS}
        possible = set(readings.values()) - {None}
        if not possible:
            raise ValueError(f"{named} is not a number (give the number alone, or clear the cell)")
        if len(possible) > 1 and not self._mark:
            raise ValueError(
                f"{named} may mean {readings['.']:g} or {readings[',']:g} "
                "(write decimals with a point, and thousands with no separator)"
            )
        number = readings[self._mark] if len(possible) > 1 and self._mark else possible.pop()
        assert number is not None
        if abs(number) >= LARGEST:
            raise ValueError(f"{named} is too large")
        if MISSING_CODE.fullmatch(text) and self._stands_apart(number):
            raise ValueError(
                f"{named} looks like a code for a missing value (clear it, or write {number:.0f}e0 if it is real)"
            )
        return number

    def _stands_apart(self, number: float) -> bool:
        """Tell whether the number lies further beyond all the others than three times their range."""
        others = [other for other in self._numbers if other != number]
        if len(others) < 10:
            return False
        gap = max(others[0] - number, number - others[-1])
        is_only_negative = number < 0 <= others[0]
        return is_only_negative or gap > 3 * (others[-1] - others[0])


def describe_cell(row: Row, column: str) -> str:
    """Return a cell as a message names it, after the place of its row."""
    return f"{row.cells[column]!r:.40} in the column {row.headings[column]}"


def is_number(cell: str) -> bool:
    """Tell whether the cell holds a number and nothing else, under either decimal mark."""
    return any(pattern.fullmatch(_text_of(cell)) for pattern in NUMBERS.values())


def _text_of(cell: str) -> str:
    text = MINUS.sub("-", plain(cell))
    if wrapped := KEPT_AS_TEXT.fullmatch(text):
        return wrapped[1] or wrapped[2]
    return text


def _read(text: str, mark: str) -> float | None:
    """Return the number under this decimal mark, or None if it is not one."""
    if not NUMBERS[mark].fullmatch(text):
        return None
    number = float(re.sub(GROUPS[mark], "", text).replace(mark, "."))
    return math.copysign(min(abs(number), LARGEST), number)


def _decimal_mark(texts: Sequence[str], heading: str) -> str | None:
    """Return the mark that settles a cell such as 1,234 or 1.234, or None if the column leaves it open."""
    shown = set()
    open_marks = set()
    for text in texts:
        readings = {mark: _read(text, mark) for mark in NUMBERS}
        marks = [mark for mark, number in readings.items() if number is not None]
        if len(marks) == 1:
            shown.add(marks[0])
        elif len(set(readings.values())) > 1:
            open_marks.add("," if "," in text else ".")
    if shown:
        return shown.pop() if len(shown) == 1 else None
    # Values that were all rounded to three places are common. Beside 987, though, 1.234 may well be in the thousands.
    if open_marks == {"."} and not any(HUNDREDS.fullmatch(text) for text in texts):
        log.warning("In the column %s, every point has three digits after it, and is read as a decimal point.", heading)
        return "."
    return None

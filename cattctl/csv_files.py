"""Writing CSV in which no text can become a spreadsheet's formula."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

# A spreadsheet may also start a cell after a semicolon or a tab, and may skip what is blank before a formula.
CELL_START, BLANK = r"(?:^|(?<=[;\t\r\n]))", r'[\s\x00-\x1f\u200b-\u200f\u2060\ufeff"]*'
FORMULA = re.compile(rf"^(?=[\t\r])|{CELL_START}(?={BLANK}(?:[=@\uff1d\uff20\uff0b\uff0d]|[+-](?!\d*\Z)))")


def inert(text: str) -> str:
    """What a spreadsheet would run as a formula gets an apostrophe before it."""
    return FORMULA.sub("'", text)


def csv_text(rows: Iterable[Sequence[object]]) -> str:
    cells = ([inert(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(cells)
    return text.getvalue()

"""Reading and writing delimited text as spreadsheets do. Every cell stays text."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from cattctl.errors import CattctlError

SEPARATORS = ",;\t|"
MAX_BYTES = 64 << 20
MAX_TITLE_ROWS = 50


class NoHeader(CattctlError):
    """No row has the required columns."""


@dataclass(frozen=True)
class Row:
    line: int
    cells: dict[str, str]


def column_key(header: str) -> str:
    """ "Slide ID", "slide-id" and "slide_id" are one column. "p_HER2+" and "p_HER2-" are two."""
    return re.sub(r"(?![+-]$)[\W_]", "", unicodedata.normalize("NFKC", header).casefold())


def read_table(
    path: Path,
    required: Sequence[str],
    optional: Sequence[str] = (),
    aliases: Mapping[str, str] | None = None,
    others: bool = False,
) -> list[Row]:
    """The named columns of the rows under the header, which is the first row that has all of `required`.

    `aliases` maps other tools' names for a column to ours. They count if the header lacks ours.
    With `others`, every other column that has a header comes too, under that header.
    """
    try:
        if path.stat().st_size > MAX_BYTES:
            raise CattctlError(f"{path} is over {MAX_BYTES >> 20} MiB, too large for a label table.")
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise CattctlError(f"{path} is not UTF-8 text. In a spreadsheet, save it as 'CSV UTF-8'.") from error
    wanted = set(map(column_key, required))
    for separator in SEPARATORS:
        rows = _filled_rows(path, text, separator)
        for _, header in islice(rows, MAX_TITLE_ROWS):
            keys = [column_key(cell) for cell in header]
            for theirs, ours in (map(column_key, pair) for pair in (aliases or {}).items()):
                if ours not in keys and theirs in keys and theirs not in wanted:
                    keys[keys.index(theirs)] = ours
            if wanted <= set(keys):
                names = [*required, *optional]
                named = {"", *map(column_key, names)}
                names += [cell for cell, key in zip(header, keys, strict=True) if others and key not in named]
                return list(_records(path, keys, rows, names))
    first = text.strip().partition("\n")[0]
    raise NoHeader(f"{path} has no header with the columns {', '.join(required)}. It starts with {first!r:.100}.")


def _filled_rows(path: Path, text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader, line = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True), 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise CattctlError(f"{path}, line {line}: {error}. Is a quote left open?") from error


def _records(path: Path, keys: list[str], rows: Iterable[tuple[int, list[str]]], names: list[str]) -> Iterator[Row]:
    if repeated := [name for name in names if keys.count(column_key(name)) > 1]:
        raise CattctlError(f"{path} has two columns named {repeated[0]}. Keep one.")
    columns = {name: keys.index(column_key(name)) for name in names if column_key(name) in keys}
    for line, cells in rows:
        if any(cells[len(keys) :]):
            raise CattctlError(f"{path}, line {line}: more cells than the header. Quote any that holds the separator.")
        cells += [""] * (len(keys) - len(cells))
        record = {name: cells[index] for name, index in columns.items()}
        if any("\n" in cell for cell in record.values()):
            raise CattctlError(f"{path}, line {line}: a cell runs over several lines. Is a quote left open?")
        if any(column_key(cell) != column_key(name) for name, cell in record.items()):  # else the header again
            yield Row(line, record)


def csv_text(rows: Iterable[Sequence[object]]) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def inert(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and re.match(r"[=@\t\r]|[+-](?!\d*$)", cell) else cell

    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(map(inert, row) for row in rows)
    return text.getvalue()

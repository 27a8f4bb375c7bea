"""Reading tables as spreadsheets save them. Every cell stays text."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from pathlib import Path

from cattctl.cohort.workbooks import MAX_ROWS, Line, Unclear, is_workbook, read_sheets
from cattctl.errors import CattctlError, listed

SEPARATORS = ",;\t|"
MAX_BYTES = 64 << 20
MAX_LINE = 1 << 20
MAX_TITLE_ROWS = 50
MAX_LISTED = 20  # faults of one kind in a message
TOO_LONG_A_LINE = re.compile(rb"(?<![^\r\n])[^\r\n]{%d}" % (MAX_LINE + 1))

# #N/A is not among them, since it stands for an empty cell.
SPREADSHEET_ERRORS = {"#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#SPILL!", "#VALUE!"}


class NoHeader(CattctlError):
    """No row has the required columns."""


@dataclass(frozen=True)
class Row:
    """A row under the header, with its cells under our names for their columns."""

    place: str  # "line 3" of a text, or "row 3" of a sheet
    cells: dict[str, str]
    headings: Mapping[str, str]  # what the table calls each of these columns

    def fault(self, columns: Iterable[str | None]) -> str | None:
        """Return why the cell in one of these columns cannot be read. Columns that the row lacks are passed over."""
        for column in filter(None, columns):
            cell = self.cells.get(column)
            if isinstance(cell, Unclear):
                return cell
        return None


@dataclass(frozen=True)
class Columns:
    """What to look for in a header."""

    required: Sequence[str]  # the first holds the ids
    optional: Sequence[str] = ()
    aliases: Mapping[str, str] = field(default_factory=dict)  # other tools' names to ours, if the header lacks ours
    named: Mapping[str, str] = field(default_factory=dict)  # our names to the user's, which are the only ones to count
    shared: Mapping[str, str] = field(default_factory=dict)  # as `named`, for columns that may have another job too
    others: bool = False  # every other column that has a heading comes too, under that heading
    advice: str = ""  # for when there is no such header

    def find(self, header: Sequence[str]) -> dict[str, str]:
        """Return, for each of our columns that the header has, the `column_key` of its heading."""
        keys = {column_key(heading) for heading in header}
        wanted = (*self.required, *self.optional)
        found = {}
        for name in wanted:
            present = [key for key in self._keys_for(name) if key in keys]
            if present:
                found[name] = present[0]
        if self.others:
            used = {"", *found.values(), *map(column_key, wanted)}
            found |= {heading: column_key(heading) for heading in header if column_key(heading) not in used}
        return found

    def count_missing(self, header: Sequence[str]) -> int:
        """Count the required columns that the header lacks."""
        return len(set(self.required) - self.find(header).keys())

    def _keys_for(self, name: str) -> list[str]:
        """Return the keys under which one of our columns may appear, the best first."""
        if name in self.shared:
            return [column_key(self.shared[name])]
        if name in self.named:
            return [column_key(self.named[name])]
        required = {column_key(column) for column in self.required}
        aliases = [column_key(theirs) for theirs, ours in self.aliases.items() if ours == name]
        keys = [column_key(name), *(alias for alias in aliases if alias not in required)]
        if name in self.required:
            return keys
        # A column that the user named has no second job, unless it holds the ids.
        spoken_for = {column_key(theirs) for ours, theirs in self.named.items() if ours != self.required[0]}
        return [key for key in keys if key not in spoken_for]


@lru_cache(1024)
def column_key(heading: str) -> str:
    """Return the text by which headings are compared.

    "Slide ID", "slide-id" and "slide_id" are one column. "p_HER2+" and "p_HER2-" are two.
    """
    return re.sub(r"(?![+-]$)[\W_]", "", unicodedata.normalize("NFKC", heading).casefold())


def read_table(
    path: Path, required: Sequence[str], optional: Sequence[str] = (), aliases: Mapping[str, str] | None = None
) -> list[Row]:
    """Return the rows under the header. Raise an error unless every one of them can be read."""
    rows = scan_table(path, Columns(required, optional, aliases or {}))
    faults = [f"{row.place}: {row.fault(row.cells)}" for row in rows if row.fault(row.cells)]
    if faults:
        raise CattctlError(f"{path}: {listed(faults, '; ', MAX_LISTED)}.")
    return rows


def scan_table(path: Path, columns: Columns) -> list[Row]:
    """Return the rows under the header, which is the first row that has the required columns.

    Some cells may be unreadable, so ask each row for its `fault`.
    """
    content = table_bytes(path)
    if is_workbook(content):
        return _scan_workbook(path, content, columns)
    return _scan_text(path, content, columns)


def table_bytes(path: Path) -> bytes:
    """Return the file's content, unless it is too large for a table."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise CattctlError(f"{path} is too large: a table may have {MAX_BYTES >> 20} MiB.")
        return path.read_bytes()
    except OSError as error:
        raise CattctlError(f"{path} cannot be read: {error.strerror}.") from error


def _scan_text(path: Path, content: bytes, columns: Columns) -> list[Row]:
    if max(content.count(b"\n"), content.count(b"\r")) > MAX_ROWS:
        raise CattctlError(f"{path} is too large: a table may have {MAX_ROWS:,} lines.")
    if TOO_LONG_A_LINE.search(content):
        raise CattctlError(f"{path} is too large: a line of a table may have {MAX_LINE >> 20} MiB.")
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise CattctlError(f"{path} is not UTF-8 text. In a spreadsheet, save it as 'CSV UTF-8' or .xlsx.") from error
    passed_over: list[list[str]] = []
    for separator in SEPARATORS:
        lines = _filled_lines(path, text, separator)
        try:
            header = _take_header(lines, columns, passed_over)
        except CattctlError:  # quotes need not pair up under the wrong separator
            continue
        if header:
            return list(_rows(path, "line", header, lines, columns))
    raise _no_header(path, columns, passed_over)


def _scan_workbook(path: Path, content: bytes, columns: Columns) -> list[Row]:
    passed_over: list[list[str]] = []
    tables = {}
    for title, sheet in read_sheets(path, content).items():
        lines = iter(sheet)
        if header := _take_header(lines, columns, passed_over):
            tables[title] = (header, lines)
    if not tables:
        raise _no_header(path, columns, passed_over)
    if len(tables) > 1:
        raise CattctlError(f"{path} has such a table on several sheets: {listed(list(tables))}. Hide all but one.")
    header, lines = next(iter(tables.values()))
    width = max(index for index, cell in enumerate(header, 1) if cell)  # what lies beside the table is a note
    trimmed = ((number, cells[:width]) for number, cells in lines if any(cells[:width]))
    return list(_rows(path, "row", header, trimmed, columns))


def _filled_lines(path: Path, text: str, separator: str) -> Iterator[Line]:
    # With the added line breaks the last row is an empty one, unless an open quote has swallowed it.
    reader = csv.reader(io.StringIO(text + "\n\n\n", newline=None), delimiter=separator, skipinitialspace=True)
    number = 1
    next_number = 1  # a row may take several lines
    row: list[str] = []
    try:
        for row in reader:
            number = next_number
            next_number = reader.line_num + 1
            cells = [cell.strip() for cell in row]
            if any(cells):
                yield number, cells
    except csv.Error as error:
        raise CattctlError(f"{path}, line {next_number}: {error}. Is a quote left open?") from error
    if row:
        raise CattctlError(f"{path}, line {number}: a quote is left open.")


def _take_header(lines: Iterator[Line], columns: Columns, passed_over: list[list[str]]) -> list[str] | None:
    """Take lines up to the header, and return it. The lines before it are added to `passed_over`."""
    for _, cells in islice(lines, MAX_TITLE_ROWS):
        if not columns.count_missing(cells):
            return cells
        passed_over.append(cells)
    return None


def _no_header(path: Path, columns: Columns, passed_over: list[list[str]]) -> NoHeader:
    """Return an error that shows the row most like the wanted header."""

    def unlikeness(cells: list[str]) -> tuple[int, int]:
        filled = sum(1 for cell in cells if cell)
        return columns.count_missing(cells), -filled

    wanted = ", ".join(dict.fromkeys(columns.named.get(name, name) for name in columns.required))
    nearest = min(passed_over, key=unlikeness, default=[])
    shown = listed([f"{cell!r:.40}" for cell in nearest if cell], most=MAX_LISTED)
    found = f"The nearest row has {shown}." if shown else "It is empty."
    return NoHeader(f"{path} has no header with the columns {wanted}. {found} {columns.advice}".strip())


def _rows(path: Path, unit: str, header: list[str], lines: Iterable[Line], columns: Columns) -> Iterator[Row]:
    """Yield a row for each line. `unit` is what a message calls a line of this file."""
    keys = [column_key(heading) for heading in header]
    found = columns.find(header)
    for key in found.values():
        if key and keys.count(key) > 1:
            raise CattctlError(f"{path} has two columns named {header[keys.index(key)]}. Keep one.")
    indices = {name: keys.index(key) for name, key in found.items()}
    headings = {name: header[index] for name, index in indices.items()}
    for number, line in lines:
        cells = {name: _cell_at(line, index) for name, index in indices.items()}
        repeats_header = all(column_key(cell) == found[name] for name, cell in cells.items())
        if repeats_header:
            continue
        if any(line[len(header) :]):
            cells = dict.fromkeys(cells, Unclear("more cells than the header (quote any that holds the separator)"))
        yield Row(f"{unit} {number}", cells, headings)


def _cell_at(line: list[str], index: int) -> str:
    if index >= len(line):
        return ""
    cell = line[index]
    if cell in SPREADSHEET_ERRORS:
        return Unclear(f"a cell holds the error {cell} (correct or clear it)")
    if "\n" in cell:
        return Unclear("a cell runs over several lines (join them, or close its quote)")
    return cell

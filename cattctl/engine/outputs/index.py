"""The table and the page that list all the results in an output folder."""

import csv
import hashlib
import json
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from cattctl import tree
from cattctl.aliases import PathLike
from cattctl.csv_files import csv_text
from cattctl.engine.outputs.contents import HEATMAP, REPORT, RESULT, text
from cattctl.engine.outputs.html import STATUS_WORDS, is_our_page, render
from cattctl.engine.outputs.wording import few_points, time_text
from cattctl.errors import CattctlError
from cattctl.files import INDEXES, TABLES, whole_file, write_text
from cattctl.results import Result

log = logging.getLogger(__name__)

UNSAVED = ".unsaved"  # a folder for the errors that could not be saved in their own

FIRST_COLUMNS = ("slide", "status", "prediction")
# These follow them, only if some result has a value, or a risk.
VALUE_COLUMNS = ("value", "interval_low", "interval_high", "interval_coverage")
RISK_COLUMNS = ("risk",)
CLASS_PREFIXES = ("p_", "threshold_")  # Each is followed by a class's name.
UNCERTAINTY_PREFIX = "uncertainty_"  # It is followed by the name of an image's label.
CURVE_PREFIX = "p_no_event_by_"  # It is followed by a time.
QUALITY_COLUMNS = ("tissue_mm2", "ink_share", "blurred_share", "damaged_tiles", "unscored_share")
LAST_COLUMNS = (
    *("reasons", "message", "tiles", "tiles_scored"),
    *QUALITY_COLUMNS,
    *("novelty", "model", "model_sha256", "external_id"),
)
# As release 0.1.0 wrote them.
RELEASED_LAST_COLUMNS = tuple(name for name in LAST_COLUMNS if name not in ("tiles_scored", "unscored_share"))


class _Version(NamedTuple):
    """What changes when a file is written again."""

    written: int  # in nanoseconds
    inode: int


class _Row(NamedTuple):
    result: Result
    link: str | None  # None for an error that has no folder
    written: int


def write_index(folder: PathLike, unsaved: Iterable[Result] = ()) -> Path:
    """Write `results.csv` and `index.html` for an output folder, and return the page's path.

    Args:
        folder: The output folder. Results in its subfolders are listed too.
        unsaved: Results that may be missing from it, such as errors of a full disk. See `Index.update`.

    Raises:
        CattctlError: Both names for the table, or both for the page, belong to files that cattctl did not write.

    Example:
        results = list(engine.infer_many(slides, output="out/"))
        write_index("out/", results)
    """
    return Index(folder).update(unsaved)


class Index:
    """The table and the page of an output folder and its subfolders. It reads each result only once."""

    def __init__(self, folder: PathLike) -> None:
        self._folder = Path(folder)
        self._rows: dict[tuple[Path, _Version], _Row | None] = {}
        self._listed: dict[Path, _Version] | None = None

    def update(self, unsaved: Iterable[Result] = ()) -> Path:
        """Write both files, and return the page's path. A user's own files of those names are left alone.

        An `unsaved` result overrules its folder's, in later updates too, until its input has a newer one.
        """
        for result in unsaved:
            self._keep_unless_saved(result)
        table = self._own_file(TABLES, _is_our_table)
        page = self._own_file(INDEXES, is_our_page)
        versions = self._versions()
        while versions != self._listed or not (table.exists() and page.exists()):
            self._write(self._current_rows(versions), table, page)
            self._listed = versions
            versions = self._versions()  # Another shard may have ended meanwhile.
        return page

    def _keep_unless_saved(self, result: Result) -> None:
        content = json.dumps(result.to_dict())
        with suppress(OSError, ValueError):
            saved = json.loads((self._folder / result.slide / RESULT).read_bytes())
            if saved == json.loads(content):
                return
        identity = json.dumps([result.slide, result.source_id, result.model.sha256])
        name = hashlib.sha256(identity.encode()).hexdigest()[:32]
        write_text(self._folder / UNSAVED / f"{name}.json", content)

    def _own_file(self, names: tuple[str, ...], is_ours: Callable[[Path], bool]) -> Path:
        """Return the first of these files that is ours, or else the first that does not exist."""
        paths = [self._folder / name for name in names]
        ours = [path for path in paths if is_ours(path)]
        absent = [path for path in paths if not os.path.lexists(path)]
        if not ours and not absent:
            raise CattctlError(f"{' and '.join(names)} in {self._folder} are not cattctl's. Rename one of them.")
        return (ours or absent)[0]

    def _versions(self) -> dict[Path, _Version]:
        """Return the version of every result's file, saved or not."""
        paths = sorted((self._folder / UNSAVED).glob("*.json"))
        for listing in tree.walk(self._folder, notify=tree.ignore):
            if listing.folder != self._folder:
                paths += [path for path in listing.files if path.name == RESULT]
        versions = {}
        for path in paths:
            with suppress(FileNotFoundError):
                stat = path.stat()
                versions[path] = _Version(stat.st_mtime_ns, stat.st_ino)
        return versions

    def _current_rows(self, versions: dict[Path, _Version]) -> list[_Row]:
        """Return the rows to show, the most urgent first, and delete the unsaved errors that are out of date."""
        saved = {}
        unsaved = {}
        for path, row in self._read_rows(versions).items():
            if path.name == RESULT:
                saved[row.result.slide] = row
            else:
                unsaved[path] = row
        oldest_first = sorted(saved.values(), key=lambda row: row.written)
        last_saved = {_input_of(row.result): row.written for row in oldest_first}

        errors = []
        for path, row in unsaved.items():
            if last_saved.get(_input_of(row.result), 0) > row.written:
                path.unlink(missing_ok=True)
                continue
            errors.append(row)
            namesake = saved.get(row.result.slide)
            if namesake and namesake.written <= row.written:
                del saved[row.result.slide]
        return sorted([*saved.values(), *errors], key=_urgency)

    def _read_rows(self, versions: dict[Path, _Version]) -> dict[Path, _Row]:
        """Return the row of each file that holds a result. Only those that have changed are read."""
        known = self._rows
        self._rows = {}
        for file in versions.items():
            self._rows[file] = known[file] if file in known else self._read_row(*file)
        return {path: row for (path, _), row in self._rows.items() if row}

    def _read_row(self, path: Path, version: _Version) -> _Row | None:
        try:
            result = Result.from_dict(json.loads(path.read_bytes()))
        except (OSError, ValueError, AttributeError) as error:
            log.warning("The index leaves out %s: %s.", path, error)
            return None
        if path.name != RESULT:
            return _Row(result, None, version.written)
        # The folder gives the name, since someone may have renamed it.
        name = path.parent.relative_to(self._folder).as_posix()
        shown = next((file for file in (REPORT, HEATMAP) if (path.parent / file).is_file()), RESULT)
        return _Row(replace(result, slide=name, top_tiles=[]), _link_to(name) + shown, version.written)

    def _write(self, rows: list[_Row], table: Path, page: Path) -> None:
        results = [row.result for row in rows]
        counts = Counter(result.status for result in results)
        html = render("index.html", rows=rows, counts=counts, table=table.name)
        for path, write_file in ((table, text(_table(results))), (page, text(html))):
            with whole_file(path) as temporary:
                write_file(temporary)


def index_in(output: Path) -> Path | None:
    """Return the index page that cattctl wrote in the folder, if there is one."""
    return next((output / name for name in INDEXES if is_our_page(output / name)), None)


def remove_indexes_of(folder: Path) -> None:
    """Remove each index above a result's folder that would go on giving its old prediction, and that index's table."""
    folder = folder.absolute()
    for output in folder.parents:
        page = index_in(output)
        if not page:
            continue
        link = _link_to(folder.relative_to(output).as_posix())
        with suppress(FileNotFoundError):  # Another process has removed it.
            if output != folder.parent and link.encode() not in page.read_bytes():
                continue
            for name in TABLES:
                if _is_our_table(output / name):
                    (output / name).unlink(missing_ok=True)
            page.unlink(missing_ok=True)


def _is_our_table(path: Path) -> bool:
    """Tell by its header whether cattctl wrote the table. One that a user has given another column is theirs."""
    with suppress(OSError, csv.Error), path.open(encoding="utf-8", errors="replace", newline="") as file:
        header = next(csv.reader(file), [])
        fixed = tuple(name for name in header if not name.startswith((*CLASS_PREFIXES, UNCERTAINTY_PREFIX)))
        of_numbers = ((), VALUE_COLUMNS, RISK_COLUMNS, VALUE_COLUMNS + RISK_COLUMNS)
        ours = [FIRST_COLUMNS + columns + LAST_COLUMNS for columns in of_numbers]
        return fixed in (*ours, FIRST_COLUMNS + RELEASED_LAST_COLUMNS)
    return False


def _link_to(folder: str) -> str:
    """Return the address of a result's folder. It starts with ./ so that no name can make it another kind."""
    return f"./{quote(os.fsencode(folder))}/"


def _input_of(result: Result) -> tuple[str, str]:
    return result.source_id or result.slide, result.model.sha256


def _urgency(row: _Row) -> tuple[int, str, str]:
    result = row.result
    return list(STATUS_WORDS).index(result.status), result.slide.casefold(), result.slide


def _table(results: list[Result]) -> str:
    classes = list(dict.fromkeys(name for result in results for name in result.probabilities or ()))
    class_columns = [prefix + name for prefix in CLASS_PREFIXES for name in classes]
    number_columns = _number_columns(results)
    labels = list(dict.fromkeys(name for result in results for name in result.uncertainty or ()))
    label_columns = [UNCERTAINTY_PREFIX + name for name in labels]
    header = [*FIRST_COLUMNS, *number_columns, *class_columns, *label_columns, *LAST_COLUMNS]
    return csv_text([header, *(_cells(result, number_columns, classes, labels) for result in results)])


def _number_columns(results: list[Result]) -> list[str]:
    """Return the columns that the results of regression and survival models need, if there are any."""
    columns: list[str] = []
    if any(result.value is not None for result in results):
        columns += VALUE_COLUMNS
    if any(result.risk is not None for result in results):
        columns += RISK_COLUMNS
    times = {time for result in results if result.survival for time, _ in few_points(result.survival)}
    return columns + [CURVE_PREFIX + time_text(time) for time in sorted(times)]


def _numbers(result: Result) -> dict[str, float | None]:
    """Return the result's cells in those columns."""
    cells = {"value": result.value, "risk": result.risk}
    if result.interval:
        cells |= {f"interval_{name}": number for name, number in asdict(result.interval).items()}
    if result.survival:
        points = zip(result.survival.times, result.survival.probabilities, strict=True)
        cells |= {CURVE_PREFIX + time_text(time): probability for time, probability in points}
    return cells


def _cells(result: Result, number_columns: list[str], classes: list[str], labels: list[str]) -> list[object]:
    prediction = ";".join(result.prediction) if isinstance(result.prediction, list) else result.prediction
    probabilities = result.probabilities or {}
    thresholds = result.thresholds or {}
    uncertainty = result.uncertainty or {}
    numbers = _numbers(result)
    return [
        result.slide,
        result.status,
        prediction,
        *(numbers.get(column) for column in number_columns),
        *(probabilities.get(name) for name in classes),
        *(thresholds.get(name) for name in classes),
        *(uncertainty.get(name) for name in labels),
        ";".join(reason.code for reason in result.reasons),
        " ".join(reason.message for reason in result.reasons),
        result.tiles,
        result.tiles_scored,
        *(getattr(result.quality, name, None) for name in QUALITY_COLUMNS),
        result.novelty,
        result.model.name,
        result.model.sha256,
        result.external_id,
    ]

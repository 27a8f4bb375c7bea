"""The table that says which slides make up each case, for scoring them together. It needs no labels."""

import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from cattctl.aliases import PathLike
from cattctl.cohort import patients
from cattctl.cohort.cases import Case
from cattctl.cohort.cells import is_nameless, plain
from cattctl.cohort.matching import Entry, match_cases
from cattctl.cohort.patients import PATIENT
from cattctl.cohort.rows import distinct_entries, require_readable, require_rows
from cattctl.cohort.slide_rows import ID, ID_HEADINGS, mpp_in
from cattctl.cohort.tables import MAX_LISTED, Columns, Row, scan_table
from cattctl.engine.search import names_a_folder, requests_for
from cattctl.engine.stores.address import is_url
from cattctl.engine.stores.stores import Stores
from cattctl.errors import CattctlError, UsageError, listed
from cattctl.results import CaseRequest, Request

log = logging.getLogger(__name__)

CASE = "case_id"
ADVICE = "Name other columns with id_column and case_column (--id-column and --case-column)."


@dataclass(frozen=True)
class _Slide:
    """What a row says of its slide."""

    case: str | None  # without capitals. None if the row marks it as unknown
    mpp: float | None


def read_cases(
    table: PathLike, *inputs: PathLike, id_column: str | None = None, case_column: str | None = None
) -> list[CaseRequest]:
    """Read a table with a row for each slide, and return each case with its files, for `Engine.infer_cases`.

    A slide that has no file is among its case's `missing`, so that the case cannot pass for a whole one.

    Args:
        table: A CSV or .xlsx with the columns `slide_id` and `case_id` or `patient_id`, and perhaps `mpp`.
        inputs: Where the slides or feature files are: folders, files, an .npz, or URLs in a store. The default is
            the table's folder.
        id_column: The table's column of file names, if it is not `slide_id`.
        case_column: Its column of cases, if it has none of the usual headings, or has several.

    Raises:
        CattctlError: The table cannot be read, or could be read in two ways, or none of its slides has a file.

    Example:
        >>> for result in engine.infer_cases(cattctl.read_cases("cases.csv", "slides/")):
        ...     print(result.slide, result.prediction)
    """
    path = Path(table)
    cases = _read_table(path, id_column, case_column)
    urls = [str(place) for place in inputs if is_url(place)]
    if urls and len(urls) < len(inputs):
        raise UsageError("The slides of a table of cases must all be on the disk, or all in stores.")
    if urls:
        found = _find_in_stores(cases, urls)
    else:
        found = _find_files(cases, [Path(place) for place in inputs] or [path.parent])

    slides_of = defaultdict[str, list[Case]](list)
    for case in cases:
        slides_of[case.patient_name or ""].append(case)
    return [
        CaseRequest(
            name,
            [found[slide] for slide in slides if slide in found],
            missing=[slide.slide_id for slide in slides if slide not in found],
        )
        for name, slides in slides_of.items()
    ]


def _read_table(path: Path, id_column: str | None, case_column: str | None) -> list[Case]:
    """Return each slide, with its case in the place of its patient."""
    named = {ours: theirs for ours, theirs in ((ID, id_column), (CASE, case_column)) if theirs}
    aliases = ID_HEADINGS | dict.fromkeys(patients.PEOPLE, PATIENT) | dict.fromkeys(patients.CASES, CASE)
    optional = ["mpp"] if case_column else ["mpp", CASE, PATIENT]
    rows = scan_table(path, Columns([ID, *named], optional, aliases, named, advice=ADVICE))
    rows = [row for row in rows if any((row.cells | {"mpp": ""}).values())]  # others hold only a note, or the units
    require_rows(path, rows)
    column = CASE if case_column else _choose_column(path, rows)

    def read_row(row: Row) -> _Slide:
        require_readable(row, [ID, column, "mpp"])
        if not plain(row.cells[ID]):
            raise ValueError(f"no {row.headings[ID]}")
        name = _case_in(row, column)
        return _Slide(name.casefold() if name else None, mpp_in(plain(row.cells.get("mpp", ""))))

    slides, faults = distinct_entries(path, rows, lambda row: row.cells[ID], read_row)
    if faults:
        raise CattctlError(" ".join(faults))
    if unknown := [slide_id for slide_id, slide in slides.items() if not slide.case]:
        raise CattctlError(
            f"{path} gives no case for {listed(unknown, most=MAX_LISTED)}, so some case may lack a slide. "
            "Fill in each one's case, or remove its row."
        )
    names = [_case_in(row, column) or "" for row in rows]
    spellings = {name.casefold(): name for name in reversed(names)}
    return [
        Case(slide_id, "any label", patient=slide.case, patient_name=spellings[slide.case or ""], mpp=slide.mpp)
        for slide_id, slide in slides.items()
    ]


def _choose_column(path: Path, rows: Sequence[Row]) -> str | None:
    """Return the column that names the cases, or None if only the ids' barcodes can. Refuse two that disagree."""
    present = [column for column in (CASE, PATIENT) if column in rows[0].cells]
    columns = [column for column in present if not patients.are_yes_or_no([row.cells[column] for row in rows])]
    if len(columns) == 2:
        pairs = {(plain(row.cells[CASE]).casefold(), plain(row.cells[PATIENT]).casefold()) for row in rows}
        cases, people = map(set, zip(*pairs, strict=True))
        if not len(pairs) == len(cases) == len(people):
            headings = rows[0].headings
            raise CattctlError(
                f"In {path}, the columns {headings[CASE]} and {headings[PATIENT]} group the slides differently. "
                "Name the one to pool by with case_column (--case-column)."
            )
    if not columns and not any(patients.barcode_in(row.cells[ID]) for row in rows):
        raise CattctlError(f"{path} has no column {CASE} or {PATIENT}. {ADVICE}")
    return columns[0] if columns else None


def _case_in(row: Row, column: str | None) -> str | None:
    """Return the name of the row's case, as it is written. An empty cell is never taken for the one above it."""
    if column is None:
        return patients.barcode_as_written(row.cells[ID])
    return None if is_nameless(row.cells[column]) else plain(row.cells[column])


def _find_files(cases: Sequence[Case], inputs: Sequence[Path]) -> dict[Case, Request]:
    """Return the file of each slide that has one, among all that `infer` would score if it were given the inputs."""
    for place in inputs:
        if not place.exists():
            raise UsageError(f"{place} does not exist.")
    folders = [os.path.abspath(place if place.is_dir() else place.parent) for place in inputs]  # noqa: PTH100
    root = Path(os.path.commonpath(folders))
    entries = [_entry_of(request, root) for request in requests_for(inputs, features=True)]
    return _match(cases, inputs[0] if len(inputs) == 1 else root, entries)


def _find_in_stores(cases: Sequence[Case], urls: Sequence[str]) -> dict[Case, Request]:
    """Return the URL of each slide that has one. A store that gives no list raises, or its slides would be missing."""
    stores = Stores()
    below_by_url: dict[str, str] = {}
    for url in urls:
        if names_a_folder(url):
            below_by_url |= {slide.url: slide.below for slide in stores.slides_in(url)}
        else:
            below_by_url[stores.slide(url).url] = Path(url).name
    # Ids are matched to paths, so each URL stands in as one.
    url_by_path = {Path(url): url for url in below_by_url}
    entries = [Entry(Path(url), below) for url, below in below_by_url.items()]
    found = _match(cases, Path("the store"), entries)
    return {case: replace(request, path=url_by_path[Path(request.path)]) for case, request in found.items()}


def _match(cases: Sequence[Case], place: Path, entries: Sequence[Entry]) -> dict[Case, Request]:
    cohort = match_cases(cases, place, list(dict.fromkeys(entries)))
    if cohort.unnamed:
        log.warning("Passing over the files that no row names: %s.", listed(cohort.unnamed, most=MAX_LISTED))
    return cohort.sources


def _entry_of(request: Request, root: Path) -> Entry:
    path = Path(request.path)
    if request.key is not None:
        return Entry(path, f"{request.key}.npy", request.key)
    return replace(Entry.of_file(Path(os.path.abspath(path)), root), path=path)  # noqa: PTH100  # a link keeps its name

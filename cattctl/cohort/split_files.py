"""Splits that the user gives: in the label table, or in CLAM's CSVs, STAMP's JSON or a table of ids and folds."""

import json
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from cattctl.cohort.cases import Case
from cattctl.cohort.cells import category, is_nameless, plain
from cattctl.cohort.folds import Split, patients_of
from cattctl.cohort.matching import ids_meant
from cattctl.cohort.patients import barcode_in
from cattctl.cohort.split_column import PARTS, part_named
from cattctl.cohort.tables import MAX_LISTED, NoHeader, read_table, table_bytes
from cattctl.cohort.units import BETWEEN_IDS
from cattctl.csv_files import inert
from cattctl.errors import CattctlError, listed

log = logging.getLogger(__name__)

ALIASES = {"split": "fold"} | dict.fromkeys(("file", "filename", "image", "image_id", "path"), "slide_id")
FIRST_COLUMN = ""  # pandas gives its index no name
FLAGS = {"true": True, "1": True, "false": False, "0": False, "": False}
IGNORE_COLUMN = 'set split_column to "none" (--split-column none)'
IGNORE_FILES = "leave out splits (--splits)"


def own_splits(table: Path, cases: Sequence[Case], folds: int | None, group_by: str | None) -> tuple[Split, ...]:
    """Return the splits that the table's own column gives, if it has one. Refuse settings that contradict them."""
    stated = {case.split for case in cases if case.split}
    are_folds = not any(part_named(value) for value in stated)
    if not stated or (are_folds and folds == 0):
        return ()
    if are_folds and folds not in (None, len(stated)):
        raise CattctlError(
            f"{table} has {len(stated)} folds of its own. Leave out folds (--folds), or {IGNORE_COLUMN}."
        )
    if _parts_a_group(cases):
        raise CattctlError(
            f"{table} has a split of its own, which parts the groups of {group_by}. "
            f"Leave out group_by (--group-by), or {IGNORE_COLUMN}."
        )
    try:
        splits = _from_column(table, [(case.slide_id, case.split or "") for case in cases])
    except CattctlError as error:
        raise CattctlError(f"{error} To pass over the table's own split, {IGNORE_COLUMN}.") from error
    for split in splits:
        _require_apart(table, split, cases, IGNORE_COLUMN)
    log.warning("Using the table's own %s.", f"{len(splits)} folds" if are_folds else "split")
    return tuple(splits)


def read_splits(paths: Sequence[Path], cases: Sequence[Case], id_column: str | None = None) -> tuple[Split, ...]:
    """Return the splits in these files. A folder stands for its `splits_<k>.csv`.

    `cases` are all of the table's, with or without a file.
    """
    splits = []
    for path in _split_files(paths):
        as_written = _read_json(path, cases) if path.suffix.lower() == ".json" else _read_csv(path, id_column)
        found = [_with_ids_of_table(path, split, cases) for split in as_written]
        for split in found:
            _require_apart(path, split, cases, IGNORE_FILES)
        _warn_of_unmatched(path, found, cases)
        splits += found
    if paths and not splits:
        raise CattctlError(f"{paths[0]} holds no splits.")
    return tuple(splits)


def _split(path: Path, training: Iterable[str], validation: Iterable[str], test: Iterable[str]) -> Split:
    return Split(path.name, frozenset(training), frozenset(validation), frozenset(test))


def _parts_a_group(cases: Sequence[Case]) -> bool:
    sides = defaultdict(set)
    for case in cases:
        if case.group:
            sides[case.group].add(case.split)
    return any(len(found) > 1 for found in sides.values())


def _require_apart(path: Path, split: Split, cases: Sequence[Case], alternative: str) -> None:
    """Refuse a split that puts a slide or a patient on two sides. `alternative` says how to do without the split."""
    faults = []
    counts = Counter([*split.training, *split.validation, *split.test])
    twice = sorted(name for name, count in counts.items() if count > 1)
    if twice:
        faults.append(
            f"{path} puts slides in two parts of one split: {listed(twice, most=MAX_LISTED)}. Keep each in one."
        )
    if parted := _parted_patients(split, cases):
        faults.append(
            f"{path} puts patients on two sides of one split, which would flatter the model: "
            f"{listed(parted, most=MAX_LISTED)}. Move all rows of each to one side, or {alternative} to get folds by "
            "patient."
        )
    if faults:
        raise CattctlError(" ".join(faults))


def _parted_patients(split: Split, cases: Sequence[Case]) -> list[str]:
    """Return the names of the patients who lie on two sides of the split."""
    names = {}
    sides_of = defaultdict[int, set[int]](set)
    for case, patient in zip(cases, patients_of(cases).tolist(), strict=True):
        if not case.patient:
            continue
        names[patient] = barcode_in(case.slide_id) or case.patient
        for side, ids in enumerate((split.training, split.validation, split.test)):
            if case.slide_id in ids:
                sides_of[patient].add(side)
    return sorted(names[patient] for patient, sides in sides_of.items() if len(sides) > 1)


def _warn_of_unmatched(path: Path, splits: Sequence[Split], cases: Sequence[Case]) -> None:
    named = {name for split in splits for name in split.sides()}
    known = {case.slide_id for case in cases}
    if unknown := sorted(named - known):
        log.warning("%s names %d ids that are not in the table: %s.", path, len(unknown), listed(unknown, most=3))
    if unused := sorted(known - named):
        log.warning("%s leaves out %d of the table's ids: %s.", path, len(unused), listed(unused, most=3))


def _split_files(paths: Sequence[Path]) -> list[Path]:
    files = []
    for path in paths:
        files += _numbered_files(path) if path.is_dir() else [path]
    return files


def _numbered_files(folder: Path) -> list[Path]:
    """Return the folder's `splits_<k>.csv`, in the order of their numbers."""
    files = {}
    for path in folder.iterdir():
        if found := re.fullmatch(r"splits_(\d+)\.csv", path.name):
            files[int(found[1])] = path
    if not files:
        raise CattctlError(f"{folder} holds no splits_<k>.csv.")
    return [files[number] for number in sorted(files)]


def _read_csv(path: Path, id_column: str | None) -> list[Split]:
    aliases = {id_column: "slide_id"} if id_column else {}
    aliases |= ALIASES
    try:
        rows = read_table(path, ["slide_id", "fold"], aliases=aliases)
    except NoHeader:
        return [_read_clam(path, aliases)]
    placed = [(row.cells["slide_id"], category(row.cells["fold"])) for row in rows if row.cells["slide_id"]]
    if not placed:
        raise _names_no_slides(path)
    return _from_column(path, placed)


def _from_column(path: Path, placed: Sequence[tuple[str, str]]) -> list[Split]:
    """Return the splits that a column gives. `placed` holds each id with its part or fold."""
    unplaced = [name for name, value in placed if is_nameless(value)]
    if unplaced:
        raise CattctlError(f"{path} gives no fold for {listed(unplaced)}. Fill in those cells, or remove the rows.")
    values = sorted({value for _, value in placed}, key=lambda value: (len(value), value))  # so 10 follows 9
    folds = [value for value in values if not part_named(value)]
    if not folds:
        return [_from_parts(path, placed)]
    if len(folds) < len(values):
        raise CattctlError(f"{path} mixes train, val or test with other folds: {listed(folds)}.")
    splits = []
    for fold in folds:
        training = [name for name, value in placed if value != fold]
        test = [name for name, value in placed if value == fold]
        splits.append(_split(path, training, [], test))
    return splits


def _from_parts(path: Path, placed: Sequence[tuple[str, str]]) -> Split:
    """Return the split of a column of train, val and test. Without a test set, the validation set is tested."""
    ids = {part: [name for name, value in placed if part_named(value) == part] for part in PARTS}
    if not ids["test"]:
        return _split(path, ids["train"], [], ids["val"])
    return _split(path, ids["train"], ids["val"], ids["test"])


def _read_clam(path: Path, id_aliases: dict[str, str]) -> Split:
    """Read a file whose columns train, val and test hold either ids, or true and false beside a column of ids."""
    if path.stem.endswith("_descriptor"):
        raise CattctlError(f"{path} only counts a split's classes. Give the splits_<k>.csv beside it.")
    aliases = id_aliases | {"valid": "val", "validation": "val", FIRST_COLUMN: "slide_id"}
    try:
        rows = [row.cells for row in read_table(path, ["train", "test"], ["val", "slide_id"], aliases)]
    except NoHeader as error:
        raise CattctlError(f"{error} A split file has those columns, or slide_id and fold.") from error
    holds_flags = all(category(row.get(part, "")) in FLAGS for row in rows for part in PARTS)
    if holds_flags and not any(row.get("slide_id") for row in rows):
        raise _names_no_slides(path)

    def ids_under(part: str) -> list[str]:
        if holds_flags:
            return [row["slide_id"] for row in rows if FLAGS[category(row.get(part, ""))]]
        return [row[part] for row in rows if row.get(part)]

    return _split(path, ids_under("train"), ids_under("val"), ids_under("test"))


def _names_no_slides(path: Path) -> CattctlError:
    return CattctlError(f"{path} names no slides. Give each row a slide_id.")


def _read_json(path: Path, cases: Sequence[Case]) -> list[Split]:
    """Read STAMP's file, which names patients."""
    by_patient = defaultdict(list)
    for case in cases:
        by_patient[case.patient or case.slide_id.casefold()].append(case.slide_id)

    def slides_of(patients: Iterable[object]) -> list[str]:
        slides = []
        for name in map(str, patients):
            slides += by_patient.get(plain(name).casefold(), [name])
        return slides

    try:
        splits = json.loads(table_bytes(path))["splits"]
        return [
            _split(path, slides_of(split["train_patients"]), [], slides_of(split["test_patients"])) for split in splits
        ]
    except json.JSONDecodeError as error:
        raise CattctlError(f"{path} is not JSON: {error}.") from error
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise CattctlError(f"{path} is not a list of splits, each with train_patients and test_patients.") from error


def _with_ids_of_table(path: Path, split: Split, cases: Sequence[Case]) -> Split:
    """Return the split with each id spelled as the label table spells it."""
    known = {case.slide_id for case in cases}
    # The predictions of a run on patients have all of a patient's ids in one cell.
    spelled_out = known | set(map(inert, known))
    parts = {name: [name] if name in spelled_out else name.split(BETWEEN_IDS) for name in split.sides()}
    meant = ids_meant(path, {part for own in parts.values() for part in own}, known)

    def respelled(ids: frozenset[str]) -> list[str]:
        return [meant[part] for name in ids for part in parts[name]]

    return _split(path, respelled(split.training), respelled(split.validation), respelled(split.test))

"""Which file an id stands for. Slides, feature files and images are all matched by these rules."""

import os
import re
import zipfile
from collections import defaultdict
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Literal, Self

from cattctl.cohort.cases import NO_LABEL, Case, Cohort
from cattctl.cohort.cells import plain
from cattctl.cohort.tables import MAX_LISTED
from cattctl.csv_files import inert
from cattctl.engine import images, slides
from cattctl.engine.features import other_tools
from cattctl.engine.search import slides_in
from cattctl.errors import CattctlError, listed
from cattctl.results import Reason, Request
from cattctl.tree import files_in

# CLAM's and TRIDENT's folders for a kind of file, which say nothing of whose it is.
TOOL_FOLDER = re.compile(r"h5_files|pt_files|features_\w+|[\d.]+x_\d+px_\d+px_overlap")
DICOM_UID = re.compile(r"[012](\.\d+){3,}")

Folders = tuple[str, ...]  # their names, from the file outwards
# An id may be a file's whole name (with or without its extension), its start up to a dot, or only look like it.
Fit = Literal["whole", "start", "alike"]


@dataclass(frozen=True)
class Entry:
    """A file, or an array of an .npz."""

    path: Path
    below: str  # its path below the place that is searched
    key: str | None = None  # the array's name

    @classmethod
    def of_file(cls, path: Path, place: Path) -> Self:
        """Return the entry of a file that was found in `place`. A DICOM slide may be that folder itself."""
        if path == place:
            return cls(path, place.resolve().name)
        return cls(path, path.relative_to(place).as_posix())

    @property
    def name(self) -> str:
        return self.below.rpartition("/")[2]

    @property
    def folders(self) -> Folders:
        return _outwards(self.below.split("/")[:-1])

    def __str__(self) -> str:
        return self.key or self.below


FileLister = Callable[[Path], list[Entry]]


def list_slides(folder: Path) -> list[Entry]:
    """Return the slides in a folder and its subfolders."""
    return _entries(slides_in(folder, recursive=True), folder)


def list_images(folder: Path) -> list[Entry]:
    """Return the images in a folder and its subfolders."""
    return _entries(files_in(folder, images.SUFFIXES, recursive=True), folder)


def list_features(path: Path) -> list[Entry]:
    """Return the feature files in a folder and its subfolders, or the arrays of an .npz."""
    if path.is_dir():
        return _entries(other_tools.bags_in(path, recursive=True), path)
    try:
        with zipfile.ZipFile(path) as archive:
            return [Entry(path, name, name.removesuffix(".npy")) for name in archive.namelist()]
    except zipfile.BadZipFile as error:
        raise CattctlError(f"{path} is neither a folder of feature files nor a whole .npz.") from error


def _entries(files: Sequence[Path], place: Path) -> list[Entry]:
    return [Entry.of_file(file, place) for file in files]


def match_cases(rows: Sequence[Case], place: Path, entries: Sequence[Entry]) -> Cohort:
    """Return the cohort of the rows that have a target and a file among `entries`, which were found in `place`."""
    cases = [case for case in rows if case.has_target]
    ids = [case.slide_id for case in cases]
    unlabelled = [case.slide_id for case in rows if not case.has_target]
    catalogue = _Catalogue(place, entries, ids + unlabelled)
    # A row with no label keeps its file from the other rows, but it stops nothing by matching several.
    unused = {slide_id: catalogue.matches(slide_id) for slide_id in unlabelled}
    found = catalogue.pair(ids + [slide_id for slide_id, matches in unused.items() if len(matches) == 1])
    if found.keys().isdisjoint(ids):
        raise _nothing_matches(ids, place, entries)

    named = set(found.values()).union(*unused.values())
    cohort = Cohort(unnamed=[str(entry) for entry in entries if entry not in named], rows=list(rows))
    no_file = Reason("no_file", f"Nothing in {place} has this name. Check the id, or add the file.")
    for case in cases:
        if entry := found.get(case.slide_id):
            cohort.sources[case] = Request(entry.path, slide_mpp=case.mpp, key=entry.key)
        else:
            cohort.left_out[case.slide_id] = no_file
    cohort.left_out |= dict.fromkeys(unlabelled, NO_LABEL)
    return cohort


def locate(ids: Sequence[str], place: Path, files: Sequence[Path]) -> dict[str, Path]:
    """Return the file of each id that has one among `files`, which were found in `place`."""
    found = _Catalogue(place, _entries(files, place), ids).pair(ids)
    return {slide_id: entry.path for slide_id, entry in found.items()}


def without_file(ids: Sequence[str], place: Path) -> str:
    """Return a sentence that names the ids with no file, if there are any."""
    if not ids:
        return ""
    return f"These ids have no file in {place}, and would be left out: {listed(ids, most=MAX_LISTED)}."


def _nothing_matches(ids: Sequence[str], place: Path, entries: Sequence[Entry]) -> CattctlError:
    held = listed([str(entry) for entry in entries], most=3) or "no such files"
    message = f"No id ({listed(ids, most=3)}) matches a file in {place}: it holds {held}."
    if any("/" in slide_id or "\\" in slide_id for slide_id in ids):
        message += " Any folders in an id must be the file's."
    return CattctlError(message)


class _Catalogue:
    """The files in one place, by the names that an id may give them."""

    def __init__(self, place: Path, entries: Sequence[Entry], ids: Sequence[str]) -> None:
        self._place = place
        id_folders = [_folders_in(slide_id) for slide_id in ids]
        self._folders_in_ids = {folder for folders in id_folders for folder in folders}
        # If some ids' paths start at this place, so do the others' that are relative, and the place was not renamed.
        outermost = {folders[-1] for folders in id_folders if folders}
        self._ids_start_here = any(entry.folders[-1] in outermost for entry in entries if entry.folders)
        # Features are kept beside the slides that an id's path names, so a folder of that name is no rival of theirs.
        self._holds_features = all(entry.path.suffix.lower() in other_tools.SUFFIXES for entry in entries)
        # A folder is listed under one name, and an id may reach it by another, through a link.
        listed_as = {entry.path.parent: entry.folders for entry in entries if entry.key is None}
        self._listed_as = {os.path.realpath(folder): names for folder, names in listed_as.items()}
        # Frames of many videos share their names, so namesakes are kept by their nearest folder.
        self._index: dict[tuple[Fit, str], dict[str, list[Entry]]] = {}
        for entry in entries:
            nearest_folder = entry.folders[0] if entry.folders else ""
            for key in _names_of(entry):
                self._index.setdefault(key, {}).setdefault(nearest_folder, []).append(entry)

    def pair(self, ids: Sequence[str]) -> dict[str, Entry]:
        """Return the file of each id that has one. Refuse ids that share a file, or that have several."""
        claims = defaultdict[Entry, list[str]](list)
        absent = []
        clashes = []
        for slide_id in ids:
            matches = self.matches(slide_id)
            if not matches:
                absent.append(slide_id)
            elif len(matches) == 1:
                claims[matches[0]].append(slide_id)
            else:
                clashes.append(f"{slide_id} matches {listed([str(entry) for entry in matches], ' and ', 3)}")
        paired = {}
        for entry, claimants in claims.items():
            # Of `A1` and `2023/A1`, the file A1.svs is the first one's.
            exact = [slide_id for slide_id in claimants if self._lies_in(entry, _folders_in(slide_id))]
            owner, *others = exact or claimants
            paired[owner] = entry
            clashes += [f"{owner} and {other} both match {entry.name}" for other in others]
        if clashes:
            message = f"Each id needs one file of its own in {self._place}: {listed(clashes, '; ', MAX_LISTED)}."
            raise CattctlError(f"{message} {without_file(absent, self._place)}".strip())
        return {slide_id: paired[slide_id] for slide_id in ids if slide_id in paired}

    def matches(self, slide_id: str) -> list[Entry]:
        """Return the files that fit the id best.

        An id is a file's name, with or without its extension, or else that name's start, up to a dot. Any folders in
        it must agree with the file's.
        """
        if literal := self._namesakes(("whole", slide_id), ()):  # a name may hold what Windows would take for a folder
            return literal
        path = PureWindowsPath(slide_id)
        folders = self._folders_as_listed(slide_id)
        starts_here = self._ids_start_here and not path.anchor
        keys: list[tuple[Fit, str]] = [
            ("whole", path.name),
            ("whole", _without_extension(path.name)),
            ("start", path.name),
            ("alike", _bare(path.name)),
        ]
        for key in keys:
            found = [entry for entry in self._namesakes(key, folders) if self._agrees(entry, folders, starts_here)]
            if found:
                deepest = max(_shared_depth(entry, folders) for entry in found)
                return [entry for entry in found if _shared_depth(entry, folders) == deepest]
        return []

    def _folders_as_listed(self, slide_id: str) -> Folders:
        """Return the id's folders, or the names under which the search found the folder that they lead to."""
        folders = _folders_in(slide_id)
        if not folders or "\0" in slide_id:
            return folders
        folder = self._place / PureWindowsPath(slide_id).parent.as_posix()
        return self._listed_as.get(os.path.realpath(folder)) or folders

    def _namesakes(self, key: tuple[Fit, str], folders: Folders) -> list[Entry]:
        """Return the files of this name that lie in the nearest of the folders or in none. With no folders, all."""
        by_folder = self._index.get(key, {})
        nearest_folders = [folders[0], ""] if folders else list(by_folder)
        return [entry for folder in nearest_folders for entry in by_folder.get(folder, ())]

    def _lies_in(self, entry: Entry, folders: Folders) -> bool:
        all_folders = (*entry.folders, *_outwards(self._place.absolute().parts))
        return all_folders[: len(folders)] == folders

    def _agrees(self, entry: Entry, folders: Folders, starts_here: bool) -> bool:
        """Compare the folders below the searched one. Those above it may differ: cohorts are moved and renamed."""
        depth = _shared_depth(entry, folders)
        if entry.folders[:depth] != folders[:depth]:
            return False
        place = Path(os.path.abspath(self._place))  # noqa: PTH100  # a link keeps the name that it was given
        above = [folder for folder in (place, *place.parents) if not TOOL_FOLDER.fullmatch(folder.name)]
        for named, actual in zip(folders[depth:], above, strict=False):
            if named not in (plain(actual.name), plain(actual.resolve().name)):
                return not starts_here and not self._is_another(named, actual)
        return True

    def _is_another(self, named: str, actual: Path) -> bool:
        """Tell whether the id names a different folder than `actual`, and not its former name."""
        name = plain(actual.name).removesuffix(".npz")
        if name == named:
            return False
        is_of_a_series = re.sub(r"\d+", "0", name) == re.sub(r"\d+", "0", named)  # such as 2023 and 2024
        is_inside = os.path.isdir(actual / named)  # noqa: PTH112  # Path.is_dir can raise
        is_beside = os.path.isdir(actual.parent / named) and not self._holds_features  # noqa: PTH112
        return is_of_a_series or is_inside or is_beside or name in self._folders_in_ids


def ids_meant(path: Path, written: Set[str], known: Set[str]) -> dict[str, str]:
    """Return, for each id that the file at `path` has `written`, the known one that it stands for, or else itself.

    An id may have gained or lost its extension. pandas writes one of digits as a number: 007 comes back as 7.0.
    """
    meant = {inert(name): name for name in known}  # as our own CSVs write them
    meant |= {name: name for name in known}
    spelled_out = {meant[name] for name in written if name in meant}  # these have no other spelling in the file
    by_stem = defaultdict(list)
    by_number = defaultdict(list)
    for name in known - spelled_out:
        by_stem[_bare(name)].append(name)
        if name.isdigit():
            by_number[name.lstrip("0") or "0"].append(name)
    for name in sorted(written - meant.keys()):
        matches = by_stem[_bare(name)] or by_number[name.removesuffix(".0")] or [name]
        if len(matches) > 1:
            raise CattctlError(
                f"{path}: {name} may be {listed(sorted(matches), ' or ')}. Write the id as the table does."
            )
        meant[name] = matches[0]
    return {name: meant[name] for name in written}


def _names_of(entry: Entry) -> list[tuple[Fit, str]]:
    """Return each name by which an id may ask for the file."""
    names: list[tuple[Fit, str]] = [("alike", _bare(entry.name))]
    if DICOM_UID.fullmatch(uid := _without_extension(entry.name)):  # whose start is often the UID of another slide
        return [*names, *(("whole", name) for name in {uid, entry.name})]
    parts = entry.name.split(".")
    for count in range(1, len(parts) + 1):
        fit: Fit = "whole" if count >= len(parts) - 1 else "start"
        names.append((fit, ".".join(parts[:count])))
    return names


def _without_extension(name: str) -> str:
    stem, _, suffix = name.rpartition(".")
    known_suffixes = slides.slide_suffixes() | other_tools.SUFFIXES | images.SUFFIXES
    if stem and f".{suffix.lower()}" in known_suffixes:
        return stem
    return name


def _bare(name: str) -> str:
    """Return the name as it looks. macOS stores an accent apart from its letter, and pasted text has odd spaces."""
    return _without_extension(plain(name))


def _folders_in(slide_id: str) -> Folders:
    path = PureWindowsPath(slide_id)  # which knows both kinds of slash
    return _outwards([part for part in path.parent.parts if part != path.anchor])


def _outwards(parts: Sequence[str]) -> Folders:
    return tuple(plain(part) for part in reversed(parts) if part != ".." and not TOOL_FOLDER.fullmatch(part))


def _shared_depth(entry: Entry, folders: Folders) -> int:
    """Count the folders that can be compared between a file and an id."""
    return min(len(entry.folders), len(folders))

"""Finding each case's slide or features."""

import logging
import os
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Self

from cattctl.csv_files import inert
from cattctl.engine import feature_files, slides
from cattctl.engine.files import files_in
from cattctl.engine.images import reading
from cattctl.engine.result import Reason, Request
from cattctl.engine.slides.search import slides_in
from cattctl.errors import CattctlError, listed
from cattctl.train.faults import FaultyRows
from cattctl.train.labels import Case, plain
from cattctl.train.tables import MAX_LISTED

log = logging.getLogger(__name__)

Entry = tuple[str, Path, str | None]  # a file name, the file, and the key if the name is inside it


@dataclass
class Cohort:
    """The cases that can be used, with where each is, and why each of the others cannot."""

    sources: dict[Case, Request] = field(default_factory=dict)
    left_out: dict[str, Reason] = field(default_factory=dict)
    dropped: list[Case] = field(default_factory=list)  # those of `left_out` that have a file

    def leave_out(self, case: Case, reason: Reason) -> None:
        log.warning("Leaving out %s: %s", case.slide_id, reason.message)
        self.sources.pop(case, None)
        self.dropped.append(case)
        self.left_out[case.slide_id] = reason

    def announced(self) -> Self:
        """Tells of the cases that have no file, once it is known that the work goes on without them."""
        for slide_id, reason in self.left_out.items():
            log.warning("Leaving out %s: %s", slide_id, reason.message)
        return self


@contextmanager
def files_checked_too(find: Callable[[Sequence[Case], Path], Cohort], where: Path) -> Iterator[None]:
    """Around the reading of a table: to the faults of its rows it adds those of their files."""
    try:
        yield
    except FaultyRows as faults:
        if not (cases := [Case(slide_id, "") for slide_id in faults.ids if slide_id]):
            raise
        try:
            more = _without_file(list(find(cases, where).left_out), where)
        except CattctlError as error:
            more = str(error)
        raise CattctlError(f"{faults} {more}".strip()) from None


def find_slides(cases: Sequence[Case], folder: Path) -> Cohort:
    return _match(cases, folder, [(path.name, path, None) for path in slides_in(folder, recursive=True)])


def find_images(cases: Sequence[Case], folder: Path) -> Cohort:
    """Cameras give every patient the same file names, so an image in another folder is another image."""
    entries: list[Entry] = [(path.name, path, None) for path in files_in(folder, reading.SUFFIXES, recursive=True)]
    return _match(cases, folder, entries, folders_count=True)


def find_features(cases: Sequence[Case], path: Path) -> Cohort:
    if path.is_dir():
        return _match(cases, path, [(file.name, file, None) for file in feature_files.bags_in(path, recursive=True)])
    try:
        with zipfile.ZipFile(path) as archive:
            return _match(cases, path, [(name, path, name.removesuffix(".npy")) for name in archive.namelist()])
    except zipfile.BadZipFile as error:
        raise CattctlError(f"{path} is neither a folder of feature files nor a whole .npz.") from error


def locate(ids: Sequence[str], where: Path, files: Sequence[Path]) -> dict[str, Path]:
    """The file of each id that has one."""
    return {name: path for name, (_, path, _) in _pair(ids, where, [(file.name, file, None) for file in files]).items()}


def _match(cases: Sequence[Case], where: Path, entries: list[Entry], folders_count: bool = False) -> Cohort:
    ids, cohort = [case.slide_id for case in cases], Cohort()
    if not (found := _pair(ids, where, entries, folders_count)):
        there = f"it holds {listed([name for name, *_ in entries], most=3) or 'no such files'}"
        raise CattctlError(f"No id ({listed(ids, most=3)}) matches a file in {where}: {there}.")
    for case in cases:
        if entry := found.get(case.slide_id):
            cohort.sources[case] = Request(entry[1], slide_mpp=case.mpp, key=entry[2])
        else:
            advice = f"Nothing in {where} has this name. Check the id, or add the file."
            cohort.left_out[case.slide_id] = Reason("no_file", advice)
    return cohort


def _pair(ids: Sequence[str], where: Path, entries: list[Entry], folders_count: bool = False) -> dict[str, Entry]:
    """An id is a file's name, with or without its extension and folders, or else that name's start, up to a dot."""
    exact, starts, alike = (defaultdict[str, list[Entry]](list) for _ in range(3))
    for entry in entries:
        alike[bare(entry[0])].append(entry)
        parts = entry[0].split(".")
        for count in range(1, len(parts) + 1):
            (exact if count >= len(parts) - 1 else starts)[".".join(parts[:count])].append(entry)

    paired, clashes, absent = {}, [], []
    owners: dict[Entry, str] = {}
    for slide_id in ids:
        named = PureWindowsPath(slide_id)  # which knows both kinds of slash
        found = exact[slide_id] or exact[without_extension(named.name)] or starts[slide_id] or alike[bare(named.name)]
        shared = {entry: _shared_folders(named, entry[1]) for entry in found}
        if folders_count:
            depths = {entry: min(len(named.parts), len(entry[1].relative_to(where).parts)) - 1 for entry in found}
            found = [entry for entry in found if shared[entry] >= depths[entry]]
        most = max(map(shared.__getitem__, found), default=0)
        match [entry for entry in found if shared[entry] == most]:
            case [entry]:
                if (owner := owners.setdefault(entry, slide_id)) != slide_id:
                    clashes.append(f"{owner} and {slide_id} both match {entry[0]}")
                paired[slide_id] = entry
            case [_, *_] as several:
                names = [key or str(path.relative_to(where)) for _, path, key in several]
                clashes.append(f"{slide_id} matches {listed(names, ' and ', 3)}")
            case _:
                absent.append(slide_id)
    if clashes:
        clash = f"Each id needs one file of its own in {where}: {listed(clashes, '; ', MAX_LISTED)}."
        raise CattctlError(f"{clash} {_without_file(absent, where)}".strip())
    return paired


def ids_meant(path: Path, written: Set[str], known: Set[str]) -> dict[str, str]:
    """For each id that the file at `path` has `written`, the known one that it stands for, or else itself.

    An id may have gained or lost its extension. pandas writes one of digits as a number: 007 comes back as 7.0.
    """
    meant = {inert(name): name for name in known} | {name: name for name in known}  # the first, from our own CSVs
    stems, numbers = defaultdict(list), defaultdict(list)
    for name in known - {meant.get(name) for name in written}:  # one that is spelled out has no other spelling
        stems[bare(name)].append(name)
        if name.isdigit():
            numbers[name.lstrip("0") or "0"].append(name)
    for name in sorted(written - meant.keys()):
        matches = stems[bare(name)] or numbers[name.removesuffix(".0")] or [name]
        if len(matches) > 1:
            raise CattctlError(
                f"{path}: {name} may be {listed(sorted(matches), ' or ')}. Write the id as the table does."
            )
        meant[name] = matches[0]
    return {name: meant[name] for name in written}


def without_extension(name: str) -> str:
    stem, _, suffix = name.rpartition(".")
    return (
        stem if stem and f".{suffix.lower()}" in slides.SUFFIXES | feature_files.SUFFIXES | reading.SUFFIXES else name
    )


def bare(name: str) -> str:
    """Names that look the same are: macOS stores an accent apart from its letter, and pasted text has odd spaces."""
    return without_extension(plain(name))


def _without_file(ids: Sequence[str], where: Path) -> str:
    return f"These ids have no file in {where}, and would be left out: {listed(ids, most=MAX_LISTED)}." if ids else ""


def _shared_folders(named: PureWindowsPath, path: Path) -> int:
    """Counted outwards from the file."""
    return len(os.path.commonprefix([named.parent.parts[::-1], path.parent.parts[::-1]]))  # noqa: RUF071

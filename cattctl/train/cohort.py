"""Finding each case's slide or features."""

import logging
import zipfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cattctl.engine import bags, slides
from cattctl.engine.files import files_in
from cattctl.engine.result import Reason, Request
from cattctl.errors import CattctlError
from cattctl.train.labels import Case, listed

log = logging.getLogger(__name__)

Entry = tuple[str, Path, str | None]  # a file name, the file, and the key if the name is inside it


@dataclass
class Cohort:
    """The cases that can be used, with where each is, and why each of the others cannot."""

    sources: dict[Case, Request] = field(default_factory=dict)
    left_out: dict[str, Reason] = field(default_factory=dict)

    def leave_out(self, case: Case, reason: Reason) -> None:
        log.warning("Leaving out %s: %s", case.slide_id, reason.message)
        self.sources.pop(case, None)
        self.left_out[case.slide_id] = reason


def find_slides(cases: Sequence[Case], folder: Path) -> Cohort:
    return _match(cases, folder, [(path.name, path, None) for path in files_in(folder, slides.SUFFIXES, "**/*")])


def find_features(cases: Sequence[Case], path: Path) -> Cohort:
    if path.is_dir():
        return _match(cases, path, [(file.name, file, None) for file in files_in(path, bags.SUFFIXES, "**/*")])
    try:
        with zipfile.ZipFile(path) as archive:
            return _match(cases, path, [(name, path, name.removesuffix(".npy")) for name in archive.namelist()])
    except zipfile.BadZipFile as error:
        raise CattctlError(f"{path} is neither a folder of feature files nor a whole .npz.") from error


def _match(cases: Sequence[Case], where: Path, entries: list[Entry]) -> Cohort:
    """An id is a file's name, with or without its extension, or else that name's start, up to a dot."""
    exact, starts = (defaultdict[str, list[Entry]](list) for _ in range(2))
    for entry in entries:
        parts = entry[0].split(".")
        for count in range(1, len(parts) + 1):
            (exact if count >= len(parts) - 1 else starts)[".".join(parts[:count])].append(entry)

    sources, missing, clashes = {}, [], []
    owners: dict[tuple[Path, str | None], str] = {}
    for case in cases:
        stem = Path(case.slide_id).stem if Path(case.slide_id).suffix.lower() in slides.SUFFIXES else case.slide_id
        match exact[case.slide_id] or exact[stem] or starts[case.slide_id]:
            case []:
                missing.append(case)
            case [(name, path, key)]:
                if (owner := owners.setdefault((path, key), case.slide_id)) != case.slide_id:
                    clashes.append(f"{owner} and {case.slide_id} both match {name}")
                sources[case] = Request(path, slide_mpp=case.mpp, key=key)
            case several:
                names = [key or str(path.relative_to(where)) for _, path, key in several]
                clashes.append(f"{case.slide_id} matches {listed(names, ' and ', 3)}")
    if clashes:
        raise CattctlError(f"Each id needs one file of its own in {where}: {listed(clashes, '; ')}.")
    if not sources:
        there = f"it holds {listed([name for name, *_ in entries], most=3) or 'no such files'}"
        raise CattctlError(
            f"No id ({listed([case.slide_id for case in cases], most=3)}) matches a file in {where}: {there}."
        )
    cohort = Cohort(sources)
    for case in missing:
        cohort.leave_out(case, Reason("no_file", f"Nothing in {where} has this name. Check the id, or add the file."))
    return cohort

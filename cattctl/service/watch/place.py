"""What the watcher needs of the place that it watches. `folder` and `remote` are the two kinds."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import Protocol

Notify = Callable[[str], None]  # is given a sentence on whatever may be a slide, but cannot be taken


@dataclass(frozen=True, kw_only=True)
class Sighting:
    """A slide as one look found it. Two are equal if nothing was written to it between them."""

    path: Path  # below the watched place
    url: str | None = None  # if it is in a store
    name: str  # for its result's folder
    label: str  # what a rule's pattern must match
    stamp: str
    digest: str  # of its place and its stamp: the same whichever of a series' files stands for it
    day: date | None  # on which it was written
    touched: int = 0  # a copy may hold a file's size and mtime still while it writes, but not its ctime
    # Only in a folder. Some shares number their files anew, which must not keep a slide waiting.
    version: str | None = field(default=None, compare=False)


class Place(Protocol):
    """A folder, a bucket or an archive."""

    def sightings(self, notify: Notify) -> Iterable[Sighting]:
        """Return all its slides. If it cannot be reached, raise: it must never pass for an empty place."""

    def accession(self, slide: Sighting) -> str | None:
        """Return the slide's accession number, if it is DICOM and states one."""

    def version(self, slide: Sighting) -> str | None:
        """Return what must not change between now and the slide's score."""

    def earlier_paths(self, slide: Sighting, has_job: Callable[[Path], bool]) -> set[Path]:
        """Return the paths under which this DICOM series was given a job, while its files were arriving."""

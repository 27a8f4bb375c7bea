"""Which slides a scanner has finished writing.

It polls, since a network share sends no events, and it uses its own clock, since a share's may be wrong.
"""

import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from cattctl import files_of, slides_in
from cattctl.service.slides import digest_of, stamp_of


@dataclass(frozen=True)
class Sighting:
    path: Path  # below the watched folder
    stamp: str
    digest: str  # of its place and its stamp: the same whichever of a series' files stands for it
    touched: int  # a copy may hold a file's size and mtime still while it writes, but not its ctime
    since: float = field(default_factory=lambda: time.monotonic(), compare=False)


class Settling:
    def __init__(self, root: Path, seconds: float, ignored: Path) -> None:
        self._root, self._seconds, self._ignored = root, seconds, ignored
        self._seen: dict[Path, Sighting] = {}

    def settled(self) -> list[Sighting]:
        """Those that every look for `seconds` has found the same, oldest first."""
        self._root.stat()  # or a folder that has gone would pass for an empty one
        seen, settled = {}, []
        for slide in filter(self._is_wanted, slides_in(self._root, recursive=True)):
            with suppress(OSError, IndexError):  # it is being moved
                now, before = self._sight(slide), self._seen.get(slide)
                seen[slide] = before if before and before == now else now
                if before and before == now and now.since - before.since >= self._seconds:
                    settled.append(now)
        self._seen = seen
        return sorted(settled, key=lambda sighting: sighting.touched)

    def _is_wanted(self, slide: Path) -> bool:
        is_hidden = any(part.startswith(".") for part in slide.relative_to(self._root).parts)
        return not is_hidden and not slide.is_relative_to(self._ignored)

    def _sight(self, slide: Path) -> Sighting:
        files = files_of(slide)
        path, place = (files[0] if slide == self._root else slide), files[0].parent.relative_to(self._root)
        stamp, touched = stamp_of(files), max(file.stat().st_ctime_ns for file in files)
        return Sighting(path.relative_to(self._root), stamp, digest_of(place, stamp), touched)

"""Downloaded slides on this machine's disk: private, within a budget, and gone once nobody holds them.

Nobody waits for room while holding any. A download whose size is not known beforehand takes room as it grows. If there
is none, it gives back what it has, and starts again once there is twice as much. A download that is only kept for
later makes way for any other.
"""

import fcntl
import os
import shutil
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from cattctl.aliases import CheckCancelled
from cattctl.engine.stores.contents import Contents
from cattctl.errors import StoreError
from cattctl.files import locked

PREFIX = "cattctl-download-"
IN_USE = "in-use"  # a file that the download's process keeps locked
PRIVATE = 0o700
WAKE_INTERVAL = 0.1  # seconds
LONGEST_WAIT = 3600  # seconds. A caller may have stopped looping over the results that hold the room

Count = Callable[[int], None]  # is given the size of each block before that is written
Write = Callable[[Path, Count], None]  # fills a folder with a slide's files


class _OutOfRoom(Exception):
    """A download has outgrown the room that others leave."""


@dataclass(eq=False)
class _Download:
    contents: Contents
    room: int  # the bytes of the budget that it has taken
    written: int = 0
    holders: int = 1
    folder: Path | None = None  # only while it is whole
    cleanup: ExitStack = field(default_factory=ExitStack)


class Downloads:
    """One folder of downloads, with its budget in bytes. Threads share it, and the downloads that they both want."""

    def __init__(self, folder: Path, budget: int) -> None:
        self._folder = folder
        self._budget = budget
        self._changed = threading.Condition()
        self._by_url: dict[str, _Download] = {}
        self._kept = Counter[str]()  # by URL
        self._waiting = 0  # threads that wait for room

    @property
    def is_short_of_room(self) -> bool:
        return self._waiting > 0

    def held(self, url: str) -> Contents | None:
        """Return the contents of the slide's download, if it has a whole one."""
        download = self._by_url.get(url)
        return download.contents if download and download.folder else None

    @contextmanager
    def holding(
        self, url: str, contents: Contents, write: Write, check_cancelled: CheckCancelled, *, wait: bool
    ) -> Iterator[Path]:
        """Give the folder of the slide's files, which `write` fills unless another thread holds them already."""
        room = contents.size
        while True:
            download = self._join_or_start(url, contents, room, check_cancelled, LONGEST_WAIT if wait else 0)
            try:
                if download.folder or self._fill(download, write):
                    assert download.folder
                    yield download.folder
                    return
            finally:
                self._leave(url, download)
            room = min(2 * download.written, self._budget)

    @contextmanager
    def keeping(self, url: str) -> Iterator[None]:
        """Leave the slide's download on the disk while nobody holds it, unless its room is needed."""
        with self._changed:
            self._kept += Counter([url])
        try:
            yield
        finally:
            with self._changed:
                self._kept -= Counter([url])
                self._remove_if_unwanted(url)

    def sweep(self) -> None:
        """Remove the downloads that a killed process left. Those of a process that still runs are locked."""
        if not self._folder.is_dir():
            return
        with locked(self._folder):
            for folder in self._folder.glob(f"{PREFIX}*"):
                with suppress(OSError), (folder / IN_USE).open("ab") as mark:
                    fcntl.flock(mark, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)

    def _join_or_start(
        self, url: str, contents: Contents, room: int, check_cancelled: CheckCancelled, patience: float
    ) -> _Download:
        """Return the slide's whole download, or else an empty one that has its room."""
        self._require_fits(room)
        deadline = time.monotonic() + patience
        with self._changed:
            while True:
                check_cancelled()
                download = self._by_url.get(url)
                if download and not download.holders and download.contents != contents:
                    self._remove(url)
                    continue
                if download is None and self._make_room(room):
                    self._by_url[url] = _Download(contents, room)
                    return self._by_url[url]
                if download is None or download.contents != contents:
                    self._wait_for_room(deadline)
                elif download.folder:
                    download.holders += 1
                    return download
                else:
                    self._changed.wait(WAKE_INTERVAL)

    def _wait_for_room(self, deadline: float) -> None:
        if time.monotonic() >= deadline:
            raise StoreError("no_room", "Other slides fill the disk budget for downloads. Try again later.")
        self._waiting += 1
        try:
            self._changed.wait(WAKE_INTERVAL)
        finally:
            self._waiting -= 1

    def _fill(self, download: _Download, write: Write) -> bool:
        """Write the slide's files, and return whether there was room for them."""

        def count(size: int) -> None:
            download.written += size
            self._require_fits(download.written)
            with self._changed:
                if not self._make_room(download.written - download.room):
                    raise _OutOfRoom
                download.room = max(download.room, download.written)

        try:
            folder = self._new_folder(download.cleanup)
            write(folder, count)
        except _OutOfRoom:
            return False
        except OSError as error:  # whose own message has the slide's name
            advice = "Check the folder for downloads (folder, or --download-dir), then try again."
            raise StoreError("no_room", f"The download cannot be written: {error.strerror}. {advice}") from None
        with self._changed:
            download.room = download.written
            download.folder = folder
            self._changed.notify_all()
        return True

    def _new_folder(self, cleanup: ExitStack) -> Path:
        self._folder.mkdir(PRIVATE, parents=True, exist_ok=True)
        self.sweep()
        with locked(self._folder):  # or a sweep could come before the lock
            own = Path(os.path.realpath(tempfile.mkdtemp(prefix=PREFIX, dir=self._folder)))
            cleanup.callback(shutil.rmtree, own, ignore_errors=True)
            mark = cleanup.enter_context((own / IN_USE).open("ab"))
            fcntl.flock(mark, fcntl.LOCK_EX)
        return own / "files"

    def _leave(self, url: str, download: _Download) -> None:
        with self._changed:
            download.holders -= 1
            self._remove_if_unwanted(url)

    def _remove_if_unwanted(self, url: str) -> None:
        download = self._by_url.get(url)
        if download and not download.holders and not (download.folder and url in self._kept):
            self._remove(url)

    def _remove(self, url: str) -> None:
        self._changed.notify_all()
        self._by_url.pop(url).cleanup.close()

    def _make_room(self, size: int) -> bool:
        """Remove the downloads that nobody holds until this many bytes are free, and return whether they are."""
        for url, download in list(self._by_url.items()):
            if size > self._free() and not download.holders:
                self._remove(url)
        return size <= self._free()

    def _free(self) -> int:
        return self._budget - sum(download.room for download in self._by_url.values())

    def _require_fits(self, size: int) -> None:
        if size > self._budget:
            budget = f"{self._budget / 1e9:g} GB"
            advice = "Raise it (budget_gb, or --download-gb)."
            raise StoreError("too_large", f"The slide is larger than the disk budget for downloads, {budget}. {advice}")

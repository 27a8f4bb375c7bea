"""The slides that are open for viewing: few at a time, and never at much cost to scoring."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

from cattctl import CattctlError, DeepZoom
from cattctl.service.http.originals import CHANGED, NO_ROOM, UNREADABLE, CannotZoom, Original, Originals
from cattctl.service.job import Job
from cattctl.service.loop import Loop

log = logging.getLogger(__name__)

MOST_READING = 2  # tiles at once, of all slides together
MOST_WAITING = 32  # tiles of one slide

# In seconds since a slide was last asked for.
IN_USE = 10  # Until then, it does not give up its place to another.
IDLE = 300  # It is then closed.

DECODER_FAILED = "its decoder crashed or hung on this slide. Load the page again to try once more."
TOO_MANY = "The server has too many slides open. The cells will be shown as soon as there is room."
TOO_BUSY = "The server is busy with this slide. The cells will be shown in a moment."
CLOSED = "The slide is being opened again."


class TryAgain(CattctlError):
    """A slide cannot be shown at this moment, but soon may be."""


class View:
    """One job's slide. It is opened, read and closed on a thread of its own, so a slow one holds up no request.

    Attributes:
        opened: Gives `DeepZoom.describe()`, or raises `CannotZoom`.
        refusal: Why it gives no more tiles, although it opened.
        is_stale: Whether the slide's files have been touched since it opened, so that they must be checked anew.
    """

    def __init__(self, job: Job, originals: Originals, reading: threading.Semaphore) -> None:
        self.job = job
        self.last_used = time.monotonic()
        self.refusal: str | None = None
        self.is_stale = False
        self._reading = reading
        self._waiting = threading.Semaphore(MOST_WAITING)
        self._closing = threading.Event()
        self._held = ExitStack()
        self._thread = ThreadPoolExecutor(1, "cattctl-view")
        self.opened = self._thread.submit(self._open, originals)

    @property
    def has_failed(self) -> bool:
        """Tell whether it could not be opened, or gives no more tiles."""
        return bool(self.refusal or (self.opened.done() and self.opened.exception()))

    def tile(self, level: int, column: int, row: int) -> Future[bytes]:
        """Ask for a tile. The future raises `CannotZoom` or `TryAgain`, or another `CattctlError` for a bad tile."""
        if not self._waiting.acquire(blocking=False):
            raise TryAgain(TOO_BUSY)
        try:
            future = self._thread.submit(self._read, level, column, row)
        except RuntimeError:  # it has just been closed
            raise TryAgain(CLOSED) from None
        future.add_done_callback(lambda _: self._waiting.release())
        return future

    def check(self) -> None:
        """Note if the files of the open slide have been touched."""
        if self.opened.done() and not self.has_failed and not self._original.is_unchanged():
            self.is_stale = True

    def give_up(self, refusal: str) -> None:
        """Let go of the slide, but stay to tell its page why."""
        self.refusal = refusal
        self._closing.set()
        self._thread.submit(self._held.close)

    def close(self, *, wait: bool = False) -> None:
        """Stop what it is doing, and then close the slide."""
        self._closing.set()
        self._thread.submit(self._held.close)
        self._thread.shutdown(wait)

    def _open(self, originals: Originals) -> dict[str, Any]:
        try:
            with ExitStack() as held:
                self._original: Original = held.enter_context(originals.holding(self.job, self._closing))
                self._slide = held.enter_context(DeepZoom(self._original.path))
                if not self._original.is_unchanged():
                    raise CannotZoom(CHANGED)
                self._held.push(held.pop_all())
        except CannotZoom:
            raise
        except Exception as error:  # whose message may hold a path
            if self._closing.is_set():
                raise TryAgain(CLOSED) from None
            log.warning("Job %s: its slide could not be opened for viewing (%s).", self.job.id, type(error).__name__)
            raise CannotZoom(UNREADABLE) from None
        return self._slide.describe()

    def _read(self, level: int, column: int, row: int) -> bytes:
        self.opened.result()
        if self.refusal:
            raise CannotZoom(self.refusal)
        if self._closing.is_set():
            raise TryAgain(CLOSED)
        try:
            with self._reading:
                return self._slide.tile(level, column, row)
        finally:
            self._require_sound()  # afterwards, since a file may change while it is read

    def _require_sound(self) -> None:
        if not self._original.is_unchanged():
            self.is_stale = True
            raise TryAgain(CLOSED)
        if self._slide.has_failed:
            log.warning("Job %s: the decoder crashed or hung while its slide was viewed.", self.job.id)
            self.refusal = DECODER_FAILED
            self._held.close()
            raise CannotZoom(self.refusal)


class Views:
    """The open slides, by their jobs. `most` may be open at once, and `exists` tells whether a job is still kept."""

    def __init__(self, originals: Originals, exists: Callable[[str], bool], most: int) -> None:
        self._originals = originals
        self._exists = exists
        self._most = most
        self._reading = threading.Semaphore(MOST_READING)
        self._lock = threading.Lock()
        self._views: dict[str, View] = {}

    @contextmanager
    def working(self) -> Iterator[None]:
        """Close the slides that are no longer wanted while the block lasts, and all of them at its end."""
        try:
            with Loop("Closing viewed slides", self._close_unwanted):
                yield
        finally:
            with self._lock:
                views = list(self._views.values())
                self._views.clear()
            for view in views:
                view.close(wait=True)

    def of(self, job: Job) -> View:
        """Return the job's view, which may still be opening. Raise `TryAgain` if there is no room for it."""
        with self._lock:
            if job.id in self._views and self._views[job.id].is_stale:
                self._views.pop(job.id).close()
            if job.id not in self._views:
                self._make_room()
                self._views[job.id] = View(job, self._originals, self._reading)
            view = self._views[job.id]
            view.last_used = time.monotonic()
            return view

    def close(self, view: View) -> None:
        """Close a view, so that the next request for its slide starts afresh."""
        with self._lock:
            if self._views.get(view.job.id) is view:
                self._views.pop(view.job.id).close()

    def _make_room(self) -> None:
        if len(self._views) < self._most:
            return
        spare = min(self._views.values(), key=lambda view: (not view.has_failed, view.last_used))
        if not spare.has_failed and time.monotonic() - spare.last_used < IN_USE:
            raise TryAgain(TOO_MANY)
        self._views.pop(spare.job.id).close()

    def _close_unwanted(self) -> None:
        with self._lock:
            views = sorted(self._views.values(), key=lambda view: view.last_used)
            downloads = [view for view in views if view.job.url and not view.has_failed]
            if downloads and self._originals.stores.is_short_of_room:  # Scoring comes first.
                downloads[0].give_up(NO_ROOM)
        for view in views:
            if time.monotonic() - view.last_used > IDLE or not self._exists(view.job.id):
                self.close(view)

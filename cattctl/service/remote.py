"""Downloading a job's slide from its store, and waiting for a store that is down."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from cattctl import RemoteSlide, StoreError, Stores
from cattctl.service.job import Job, Postponed

log = logging.getLogger(__name__)

# In seconds.
LONGEST_PAUSE = 60
PATIENCE_WITH_A_STORE = 7 * 24 * 3600
PATIENCE_WITH_A_SLIDE = 3600  # one that keeps changing, or lacks an instance
PAUSE_DURING_A_TRY = 2

REST_PER_SECOND_LOST = 2


class RemoteSlides:
    """Holds the slides of jobs that have a URL. Threads share it.

    A store that hangs costs a scoring thread a time limit at each try. So once a store is down, one job at a time tries
    it, with a rest after each try, and the others wait without asking.
    """

    def __init__(self, stores: Stores) -> None:
        self.stores = stores
        self._lock = threading.Lock()
        self._resting: dict[str, float] = {}  # by each store that is down, when it is tried next
        self._being_tried: set[str] = set()

    @contextmanager
    def holding(self, job: Job, cancel: threading.Event) -> Iterator[Path]:
        """Give the path of the job's download. Raise `Postponed` to try again later, or `StoreError` to end the job."""
        assert job.url
        with ExitStack() as held:
            started = time.time()
            try:
                slide = self.stores.slide(job.url)
                self._ask(slide)
                if job.version not in (None, slide.version()):
                    raise StoreError("slide_changed", "The slide changed after it was queued.")
                path = held.enter_context(slide.fetch(cancel))
            except StoreError as error:
                if not _is_worth_waiting(job, error):
                    raise
                # Its pause outlasts the store's rest, so that a job which fails by itself lets the others try.
                lost = time.time() - started
                pause = min(max(2 ** min(job.waits, 10), 2 * REST_PER_SECOND_LOST * lost), LONGEST_PAUSE)
                log.warning("Job %s waits for %d s (%s). %s", job.id, pause, error.code, error.message)
                raise Postponed(time.time() + pause) from None
            yield path

    def _ask(self, slide: RemoteSlide) -> None:
        """Ask the store for the slide's version, unless it is down and this is not the time to try."""
        store = slide.url.split("/")[2]
        started = time.time()
        with self._lock:
            if store in self._being_tried or started < self._resting.get(store, 0):
                raise Postponed(max(self._resting.get(store, 0), started + PAUSE_DURING_A_TRY))
            if self._resting.pop(store, None):
                self._being_tried.add(store)
        rest = None
        try:
            slide.version()
        except StoreError as error:
            if error.code == "store_down":
                rest = min(REST_PER_SECOND_LOST * (time.time() - started), LONGEST_PAUSE / 2)
            raise
        finally:
            with self._lock:
                self._being_tried.discard(store)
                if rest is not None:
                    self._resting[store] = time.time() + rest


def _is_worth_waiting(job: Job, error: StoreError) -> bool:
    if job.version and error.code == "slide_changed":  # The watcher queues it again, once it has settled.
        return False
    patience = PATIENCE_WITH_A_STORE if error.code in StoreError.UNASKED else PATIENCE_WITH_A_SLIDE
    return error.may_pass and time.time() - job.created < patience

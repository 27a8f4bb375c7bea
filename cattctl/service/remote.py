"""Downloading a job's slide from its store, and waiting for a store that is down."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from cattctl import RemoteSlide, StoreError, Stores
from cattctl.service.job import DAY, Job, Postponed

log = logging.getLogger(__name__)

# In seconds.
LONGEST_PAUSE = 30
PATIENCE_WITH_A_STORE = 7 * DAY
PATIENCE_WITH_A_SLIDE = 3600  # one that keeps changing, or lacks an instance
REST_AFTER_A_PROBE = 2
WAIT_FOR_A_PROBE = 0.5

WAITS_PER_WARNING = 20


def store_of(url: str) -> str:
    """Return the start that the URLs of one bucket or host share."""
    return "/".join(url.split("/")[:3]) + "/"


class RemoteSlides:
    """Holds the slides of jobs that have a URL. Threads share it."""

    def __init__(self, stores: Stores) -> None:
        self._stores = stores
        self._outages: dict[str, _Outage] = {}  # by `store_of`

    @contextmanager
    def holding(self, job: Job, cancel: threading.Event) -> Iterator[Path]:
        """Give the path of the job's download. Raise `Postponed` to try again later, or `StoreError` to end the job."""
        assert job.url
        with ExitStack() as held:
            try:
                slide = self._stores.slide(job.url)
                version = self._version_of(slide)
                if job.version not in (None, version):
                    raise StoreError("slide_changed", "The slide changed after it was queued.")
                path = held.enter_context(slide.fetch(cancel))
            except StoreError as error:
                if not _is_worth_waiting(job, error):
                    raise
                level = logging.DEBUG if job.waits % WAITS_PER_WARNING else logging.WARNING
                log.log(level, "Job %s waits for its slide (%s). %s", job.id, error.code, error.message)
                raise Postponed(time.time() + min(2**job.waits, LONGEST_PAUSE)) from None
            yield path

    def _version_of(self, slide: RemoteSlide) -> str:
        """Ask the slide's store, unless that is known to be down."""
        store = store_of(slide.url)
        if outage := self._outages.get(store):
            outage.require_over(slide)
            self._outages.pop(store, None)
        try:
            return slide.version()
        except StoreError as error:
            if error.code == "store_down":
                self._outages[store] = _Outage(error)
            raise


class _Outage:
    """A store that is down. It is probed on another thread, since a job that hangs would hold up the queue."""

    def __init__(self, error: StoreError) -> None:
        self._message = error.message
        self._is_over = threading.Event()
        self._probing = threading.Lock()

    def require_over(self, slide: RemoteSlide) -> None:
        """Raise `StoreError` unless the store has answered again, or does so at once."""
        if self._probing.acquire(blocking=False):
            answered = threading.Event()
            threading.Thread(target=self._probe, args=(slide, answered), name="cattctl-probe", daemon=True).start()
            answered.wait(WAIT_FOR_A_PROBE)
        if not self._is_over.is_set():
            raise StoreError("store_down", self._message)

    def _probe(self, slide: RemoteSlide, answered: threading.Event) -> None:
        try:
            if _is_answering(slide):
                self._is_over.set()
            answered.set()
            time.sleep(REST_AFTER_A_PROBE)
        finally:
            self._probing.release()


def _is_answering(slide: RemoteSlide) -> bool:
    try:
        slide.version()
    except StoreError as error:
        return error.code != "store_down"
    return True


def _is_worth_waiting(job: Job, error: StoreError) -> bool:
    if job.version and error.code == "slide_changed":  # The watcher queues it again, once it has settled.
        return False
    patience = PATIENCE_WITH_A_STORE if error.code in StoreError.UNASKED else PATIENCE_WITH_A_SLIDE
    return error.may_pass and time.time() - job.created < patience

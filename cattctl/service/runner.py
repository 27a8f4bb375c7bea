"""Working through the stored jobs, one slide at a time, and delivering their results."""

import logging
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Self

from cattctl import Cancelled
from cattctl.service.delivery.dispatch import Dispatch
from cattctl.service.job import Job
from cattctl.service.loop import Loop
from cattctl.service.scorer import Scorer
from cattctl.service.store import Store

log = logging.getLogger(__name__)

GRACE = 20  # seconds that a stop gives the running job
CANCEL_GRACE = 10  # seconds that it then has to let go of its files


class Runner:
    """Scores the queue's jobs while it is entered, and has `dispatch` deliver their results.

    `on_end` hears of each job once, when nothing uses its files any more.
    """

    def __init__(
        self,
        store: Store,
        scorer: Scorer,
        dispatch: Dispatch,
        on_end: Callable[[Job], None],
    ) -> None:
        self._store = store
        self._scorer = scorer
        self._dispatch = dispatch
        self._on_end = on_end
        self._lock = threading.Lock()
        self._running: list[str] = []  # the ids of one slide's jobs
        self._cancel_running = threading.Event()
        self._scoring = Loop("Scoring", self._score_next)

    @property
    def is_working(self) -> bool:
        """Tell whether jobs are being scored, or would be if there were any."""
        if not self._scoring.is_alive():
            return False
        # A fault is over once a job has started, although the loop learns that only when the job ends.
        return bool(self._running) or not self._scoring.fault

    def add(self, *jobs: Job) -> None:
        """Put a slide's jobs at the end of the queue."""
        self._store.add(*jobs)
        self._scoring.wake()

    def cancel(self, job: Job) -> None:
        """End a job that is queued or running. One that has ended is left as it is."""
        with self._lock:
            cancelled = self._finish(replace(job, state="cancelled"))
            if cancelled is None:
                return
            if job.id in self._running:
                if len(self._ended(self._running)) == len(self._running):  # or the others still need the slide
                    self._cancel_running.set()
                return  # `_score_next` reports its end, once the engine has let go of its files
        self._on_end(cancelled)

    def __enter__(self) -> Self:
        self._scoring.start()
        self._dispatch.start()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            if self._running:
                log.info("Stopping. The running job has %d s to finish, or else it waits for the next start.", GRACE)
            self._scoring.stop(GRACE)
        finally:  # also on a second Ctrl-C
            self._cancel_running.set()
            self._scoring.stop(CANCEL_GRACE)
            self._dispatch.stop()

    def _score_next(self) -> bool:
        """Score the oldest unfinished job with the rest of its panel, and return whether there was one."""
        with self._lock:
            jobs = self._store.start_next()
            if not jobs:
                return False
            self._running = [job.id for job in jobs]
            self._cancel_running.clear()
        try:
            earlier = {job.id: self._store.last_result(job) for job in jobs}
            for done in self._scorer.score(jobs, self._cancel_running, earlier):
                self._finish(done)
        except Cancelled:
            for job in jobs:
                self._store.put_back(job)
        finally:
            with self._lock:
                self._running = []
                ended = self._ended([job.id for job in jobs])
            for job in ended:
                self._on_end(job)
        return True

    def _ended(self, ids: list[str]) -> list[Job]:
        jobs = [self._store.latest(id=job_id) for job_id in ids]
        return [job for job in jobs if job and job.finished]

    def _finish(self, job: Job) -> Job | None:
        finished = self._store.finish(job, self._dispatch.destinations_for(job))
        self._dispatch.wake()
        return finished

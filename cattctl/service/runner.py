"""Working through the stored jobs, one slide at a time, and delivering their callbacks."""

import logging
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

from cattctl import Cancelled
from cattctl.service.callback import TIMEOUT, Callback
from cattctl.service.database import CALLBACK
from cattctl.service.job import Job
from cattctl.service.loop import Loop
from cattctl.service.scorer import Scorer
from cattctl.service.store import Store

log = logging.getLogger(__name__)

GRACE = 20  # seconds that a stop gives the running job


class Runner:
    """Two threads, which work while it is entered: one scores the queue's jobs, and one posts their results.

    `describe` makes a callback's body. `on_end` hears of each job once, when nothing uses its files any more.
    """

    def __init__(
        self,
        store: Store,
        scorer: Scorer,
        callback: Callback | None,
        describe: Callable[[Job], dict[str, Any]],
        on_end: Callable[[Job], None],
    ) -> None:
        self._store = store
        self._scorer = scorer
        self._callback = callback
        self._describe = describe
        self._on_end = on_end
        self._lock = threading.Lock()
        self._running: list[str] = []  # the ids of one slide's jobs
        self._cancel_running = threading.Event()
        self._scoring = Loop("Scoring", self._score_next)
        self._calling = Loop("Calling back", self._call_next)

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
            cancelled = self._store.finish(replace(job, state="cancelled"))
            if cancelled is None:
                return
            if job.id in self._running:
                if len(self._ended(self._running)) == len(self._running):  # or the others still need the slide
                    self._cancel_running.set()
                return  # `_score_next` reports its end, once the engine has let go of its files
        self._on_end(cancelled)

    def __enter__(self) -> Self:
        self._scoring.start()
        self._calling.start()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            if self._running:
                log.info("Stopping. The running job has %d s to finish, or else it waits for the next start.", GRACE)
            self._scoring.stop(GRACE)
        finally:  # also on a second Ctrl-C
            self._cancel_running.set()
            self._scoring.stop(TIMEOUT)
            self._calling.stop(TIMEOUT)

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
                self._store.finish(done, [CALLBACK] if self._callback else [])
            self._calling.wake()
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

    def _call_next(self) -> bool:
        return self._callback is not None and self._callback.deliver_next(self._store, self._describe)

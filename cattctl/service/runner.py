"""Works through the stored jobs, one at a time, and delivers their callbacks."""

import logging
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

from cattctl import Cancelled
from cattctl.service.callback import TIMEOUT, Callback
from cattctl.service.job import Job
from cattctl.service.loop import Loop
from cattctl.service.scorer import Scorer
from cattctl.service.store import Store

log = logging.getLogger(__name__)

GRACE = 20  # seconds that a stop gives the slide in hand


class Runner:
    """`describe` makes a callback's body. `ended` hears of each job once, when nothing uses its files any more."""

    def __init__(
        self,
        store: Store,
        scorer: Scorer,
        callback: Callback | None,
        describe: Callable[[Job], dict[str, Any]],
        ended: Callable[[Job], None],
    ) -> None:
        self._store, self._scorer, self._callback, self._ended = store, scorer, callback, ended
        self._lock, self._cancel = threading.Lock(), threading.Event()
        self._current: str | None = None
        self._scoring = Loop("Scoring", self._score_next)
        self._calling = Loop("Calling back", lambda: bool(callback and callback.deliver_next(store, describe)))

    @property
    def is_working(self) -> bool:
        """A fault is over once a job has started, although the loop learns that only when the job ends."""
        return self._scoring.is_alive() and (self._current is not None or not self._scoring.fault)

    def add(self, job: Job) -> None:
        self._store.add(job)
        self._scoring.wake()

    def cancel(self, job: Job) -> None:
        with self._lock:
            if not (cancelled := self._store.finish(replace(job, state="cancelled"))):
                return
            if self._current == job.id:
                return self._cancel.set()
        self._ended(cancelled)

    def __enter__(self) -> Self:
        self._scoring.start()
        self._calling.start()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            if self._current:
                log.info("Stopping. The slide in hand has %d s to finish, or waits for the next start.", GRACE)
            self._scoring.stop(GRACE)
        finally:  # also on a second Ctrl-C
            self._cancel.set()
            self._scoring.stop(TIMEOUT)
            self._calling.stop(TIMEOUT)

    def _score_next(self) -> bool:
        with self._lock:
            if not (job := self._store.start_next()):
                return False
            self._current = job.id
            self._cancel.clear()
        try:
            done = self._scorer.score(job, self._cancel, self._store.last_result(job))
            self._store.finish(done, call_back=bool(self._callback))
            self._calling.wake()
        except Cancelled:
            self._store.put_back(job)
        finally:
            with self._lock:
                self._current = None
                now = self._store.latest(id=job.id)
        if now and now.finished:
            self._ended(now)
        return True

"""Working through the stored jobs, with a thread for each slide that is under way, and delivering their results."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Self

from cattctl import Cancelled, DeviceQueue, Ticket
from cattctl.service import lineup
from cattctl.service.delivery.dispatch import Dispatch
from cattctl.service.job import Encoded, Job, Postponed, Priority
from cattctl.service.lineup import Underway
from cattctl.service.loop import Loop
from cattctl.service.scorer import Controls, Scorer
from cattctl.service.store import Store

log = logging.getLogger(__name__)

GRACE = 20  # seconds that a stop gives the running jobs
CANCEL_GRACE = 10  # seconds that they then have to let go of their files


class Runner:
    """Scores the queue's jobs while it is entered, and has `dispatch` deliver their results.

    `on_end` hears of each job once, when nothing uses its files any more. It is called on any thread.
    """

    def __init__(self, store: Store, scorer: Scorer, dispatch: Dispatch, on_end: Callable[[Job], None]) -> None:
        self._store = store
        self._scorer = scorer
        self._dispatch = dispatch
        self._on_end = on_end
        self._devices = DeviceQueue(scorer.devices)
        self._working = scorer.devices  # as last logged
        self._lock = threading.Condition()  # which is notified when a slide is cancelled, or its thread ends
        self._underway: list[Underway] = []  # oldest first
        self._threads = 0
        self._failures = deque[Exception]()  # of the slides' threads
        self._is_stopping = False
        self._has_postponed = False  # since the last start
        self._starting = Loop("Scoring", self._start_next)

    @property
    def is_working(self) -> bool:
        """Tell whether jobs are being scored, or would be if there were any."""
        if not self._starting.is_alive():
            return False
        return bool(self._underway) or not self._starting.fault

    def add(self, *jobs: Job) -> None:
        """Put jobs in the queue, behind all that are at least as urgent."""
        self._store.add(*jobs)
        self._starting.wake()

    def prioritise(self, job: Job, priority: Priority) -> None:
        """Give another priority to the unfinished jobs of a job's submission."""
        with self._lock:
            self._store.prioritise(job.submission, priority)
            for slide in self._underway:
                if slide.jobs[0].submission == job.submission:
                    slide.jobs = [replace(each, priority=priority) for each in slide.jobs]
        self._starting.wake()

    def cancel(self, job: Job) -> None:
        """End a job that is queued or running. One that has ended is left as it is."""
        with self._lock:
            cancelled = self._finish(replace(job, state="cancelled"))
            if cancelled is None:
                return
            if slide := self._slide_of(job.id):
                slide.ended.append(cancelled)
                if len(slide.ended) == len(slide.jobs):  # or the others still need the slide
                    self._cancel([slide])
                return  # its thread reports its end, once the engine has let go of its files
        self._report(cancelled)

    def progress(self, job: Job) -> Encoded | None:
        """Return how far a running job's encoding has come, if it has begun."""
        slide = self._slide_of(job.id)
        return slide.progress if slide and job.state == "running" else None

    def is_using(self, job_id: str) -> bool:
        """Tell whether the engine may still read or write a job's files, as it may after the job is cancelled."""
        return self._slide_of(job_id) is not None

    def __enter__(self) -> Self:
        self._starting.start()
        self._dispatch.start()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            with self._lock:
                self._is_stopping = True
                self._cancel(lineup.read_ahead(self._underway, self._working))
                if self._underway:
                    log.info("Stopping. A running job has %d s to finish, or else it waits for the next start.", GRACE)
                self._lock.wait_for(lambda: not self._threads, GRACE)
        finally:  # also on a second Ctrl-C
            with self._lock:
                self._cancel(self._underway)
                self._lock.wait_for(lambda: not self._threads, CANCEL_GRACE)
            self._starting.stop(CANCEL_GRACE)
            self._dispatch.stop()

    def _start_next(self) -> bool:
        """Start the job that is next, with the rest of its panel, and return whether there was one that could start."""
        if self._failures:
            raise self._failures.popleft()  # so that the loop logs it, and rests before the job is tried again
        with self._lock:
            if self._is_stopping:
                return False
            job = self._choose_next()
            self._cancel(lineup.to_step_back(job, self._underway))
            if job is None or not lineup.may_start(job, self._underway, self._working):
                return False
            slide = Underway(self._store.start(job))
            self._has_postponed = False
            # A daemon, since a stop does not wait for ever.
            threading.Thread(target=self._work, args=(slide, self._devices.ticket()), daemon=True).start()
            self._underway = [*self._underway, slide]  # a new list, since `_slide_of` reads it without the lock
            self._threads += 1
        return True

    def _choose_next(self) -> Job | None:
        """Return the job whose turn it is, passing those whose stores are busy with slides that are as urgent."""
        next_in_line = partial(self._store.next_in_line, [job.id for slide in self._underway for job in slide.jobs])
        first = next_in_line()
        self._cancel(lineup.to_step_back(first, [slide for slide in self._underway if slide.is_slow]))
        busy = lineup.busy_stores(self._underway, self._working, is_short_of_room=self._scorer.stores.is_short_of_room)
        # With enough jobs that wait for a store, one of them is always due. So they take turns with the others.
        if self._has_postponed and (untried := next_in_line(stores=busy, untried=True)):
            return untried
        return next_in_line(stores=busy) if busy else first

    def _work(self, slide: Underway, ticket: Ticket) -> None:
        """Be a slide's thread."""
        try:
            try:
                self._score(slide, ticket)
            finally:
                self._let_go(slide)
        except Exception as error:
            self._failures.append(error)
        finally:
            with self._lock:
                self._threads -= 1
                self._lock.notify_all()
            self._starting.wake()

    def _score(self, slide: Underway, ticket: Ticket) -> None:
        jobs = slide.jobs
        earlier = {job.id: self._store.last_result(job) for job in jobs}
        controls = Controls(slide.cancel, ticket, partial(self._note_progress, slide))
        try:
            self._end(slide, self._scorer.score(jobs, controls, earlier, slide.downloaded))
        except Cancelled:
            for job in jobs:
                self._store.put_back(job)
        except Postponed as postponed:
            self._has_postponed = True
            for job in jobs:
                self._store.postpone(job, postponed.until)

    def _end(self, slide: Underway, done: list[Job]) -> None:
        with self._lock:
            self._lock.wait_for(lambda: lineup.may_end(slide, self._underway, self._working))
            for job in done:
                if finished := self._finish(job):
                    slide.ended.append(finished)

    def _note_progress(self, slide: Underway, _name: str, done: int, total: int) -> None:
        has_begun = slide.progress is None
        slide.progress = Encoded(done, total)
        if has_begun:
            self._starting.wake()  # to read the next slide ahead

    def _let_go(self, slide: Underway) -> None:
        with self._lock:
            self._underway = [each for each in self._underway if each is not slide]
            if self._devices.working < self._working:
                self._working = self._devices.working
                log.error("A GPU has failed, and gets no more slides until a restart. GPUs left: %d.", self._working)
        for job in slide.ended:
            self._report(job)

    def _slide_of(self, job_id: str) -> Underway | None:
        return next((slide for slide in self._underway if any(job.id == job_id for job in slide.jobs)), None)

    def _cancel(self, slides: list[Underway]) -> None:
        """Stop the work on the slides. Their unfinished jobs go back to the queue."""
        for slide in slides:
            slide.cancel.set()
            self._lock.notify_all()

    def _finish(self, job: Job) -> Job | None:
        finished = self._store.finish(job, self._dispatch.destinations_for(job))
        self._dispatch.wake()
        return finished

    def _report(self, job: Job) -> None:
        """Log a job's end, with no text that a user or a scanner chose, and pass it on."""
        assert job.finished
        started = job.started or job.finished
        outcome = ", ".join([job.outcome, *job.codes])
        message = "Job %s: %s. Model %s, %.1f s, after %.1f s in the queue."
        log.info(message, job.id, outcome, job.model, job.finished - started, started - job.created)
        self._on_end(job)

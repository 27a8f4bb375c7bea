"""The service behind its routes: it answers for its jobs, changes them, and keeps their files for a time."""

import logging
import sqlite3
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fastapi import HTTPException

from cattctl import Engine, Stores
from cattctl.service import state
from cattctl.service.delivery.destination import Destination
from cattctl.service.delivery.dispatch import Dispatch
from cattctl.service.http.admissions import Admissions
from cattctl.service.http.drafts import Drafts
from cattctl.service.http.job_files import JobFiles
from cattctl.service.http.metrics import Metrics
from cattctl.service.http.originals import Originals
from cattctl.service.http.views import Views
from cattctl.service.job import DAY, Encoded, Job, Priority
from cattctl.service.listing import Filter, Order, Page, place_of
from cattctl.service.loop import Loop
from cattctl.service.runner import Runner
from cattctl.service.scorer import Scorer
from cattctl.service.store import Store

log = logging.getLogger(__name__)

SCRUB_EVERY = DAY
BY_FORCE = "add ?force=true to delete it all the same"


@dataclass(frozen=True)
class Settings:
    """What the service keeps, and where. Its paths are absolute, with no links in them."""

    state: Path
    roots: Sequence[Path]  # the folders in which a client may name a slide
    max_queue: int
    keep_days: float
    destinations: Sequence[Destination] = ()  # of the results
    keep_uploads: bool = False  # for as long as their jobs, so that their reports can zoom
    open_slides: int = 8  # the most that reports may zoom into at once
    stores: Stores = field(default_factory=lambda: Stores([]))  # in which a client may name a slide


class Service:
    """What the routes call. A request that cannot be met raises the `HTTPException` to answer with."""

    def __init__(self, store: Store, engines: Mapping[str, Engine], settings: Settings) -> None:
        self.engines = engines
        self.dispatch = Dispatch(store, settings.destinations, settings.state, self.describe)
        self.metrics = Metrics(store, self.dispatch)
        self._store = store
        self.settings = settings
        self._state = settings.state
        scorer = Scorer(engines, inputs=self._state, outputs=self._state, roots=settings.roots, stores=settings.stores)
        self._runner = Runner(store, scorer, self.dispatch, self._on_end)
        originals = Originals(self._state, settings.roots, settings.stores)
        self.views = Views(originals, lambda job_id: store.latest(id=job_id) is not None, settings.open_slides)
        self._files = JobFiles(store, settings.state, settings.keep_uploads, self._runner.is_using)
        self.drafts = Drafts(engines, settings.roots, settings.stores)
        self.admissions = Admissions(store, self._runner, self.drafts, self._files, self._state, settings.max_queue)
        self._storage_fault: str | None = None

    @contextmanager
    def working(self) -> Iterator[None]:
        """Score jobs and remove old ones, for as long as the block lasts."""
        self._files.tidy_all()
        self.settings.stores.sweep()
        with (
            self._runner,
            self.views.working(),
            Loop("Removing old jobs", self._expire_next, rest=60),
            Loop("Clearing deleted text from the database", self._store.database.scrub, rest=SCRUB_EVERY),
        ):
            yield

    def require_ready(self) -> None:
        """Refuse unless a job that was sent now could be stored and scored."""
        self._require_storage()
        if not self._runner.is_working:
            raise HTTPException(503, "Scoring is held up. See the server's log.")
        self.admissions.require_room(status=503)

    def find(self, job_id: str) -> Job:
        """Return the job with this id."""
        job = self._store.latest(id=job_id)
        if job is None:
            raise HTTPException(404, "There is no such job. It may have expired, or been deleted.")
        return job

    def list_jobs(self, wanted: Filter, order: Order = "newest", cursor: str | None = None, limit: int = 50) -> Page:
        """Return a page of the jobs that pass the filter. `cursor` is the `next` of the page before."""
        try:
            after = None if cursor is None else place_of(cursor)
        except ValueError:
            raise HTTPException(422, "That is not a cursor. Give the `next` of the page before.") from None
        return self._store.page(wanted, order, after, limit, time.time())

    def count_starting_with(self, prefix: str, most: int) -> int:
        """Count, up to `most`, the jobs whose external id or accession number starts so."""
        return self._store.count_starting_with(prefix, most)

    def cancel(self, job_id: str) -> Job:
        """Cancel a job, and return it."""
        self._runner.cancel(self.find(job_id))
        job = self.find(job_id)
        if job.state != "cancelled":
            raise HTTPException(409, "The job is already done.")
        return job

    def prioritise(self, job_id: str, priority: Priority) -> Job:
        """Give another priority to a job that has not ended, and to the rest of its panel. Return the job."""
        job = self.find(job_id)
        if job.finished:
            raise HTTPException(409, "The job has already ended.")
        self._runner.prioritise(job, priority)
        return self.find(job_id)

    def delete(self, job_id: str, force: bool, on_deleted: Callable[[], None]) -> bool:
        """Cancel a job if need be, and delete it. Return whether its files are gone too, or are still to follow.

        Without `force`, a job that someone still expects to hear of is refused. `on_deleted` is called before the
        files are removed, which may take a while.
        """
        job = self.find(job_id)
        if job.order and not job.finished and not force:
            raise HTTPException(409, f"The job's order is not yet answered. Cancel the job first, or {BY_FORCE}.")
        self._runner.cancel(job)
        owed = [each.destination for each in self.dispatch.ledger.of_job(job.id) if each.state == "owed"]
        if owed and not force:
            raise HTTPException(409, f"The job's result is still owed to: {', '.join(owed)}. Wait, or {BY_FORCE}.")
        if self._store.delete(job):
            on_deleted()
        return self._files.tidy(job.submission)

    def files(self, job: Job) -> dict[str, Path]:
        """Return the files of a job's result that are not hidden, by their paths within its folder."""
        return self._files.of(job)

    def progress(self, job: Job) -> Encoded | None:
        """Return how far a running job's encoding has come, if it has begun."""
        return self._runner.progress(job)

    def summarise(self, job: Job) -> dict[str, Any]:
        """Return what a list says of a job. It reads no file."""
        progress = self.progress(job)
        return job.describe() | {"progress": progress._asdict() if progress else None, "model": job.model}

    def describe(self, job: Job) -> dict[str, Any]:
        """Return what a client or the callback is told of a job."""
        described = self.summarise(job) | {"files": list(self.files(job))}
        if job.panel:
            described["jobs"] = {each.model: each.id for each in self._store.of_submission(job.panel)}
        else:
            del described["model"]
        return described

    def _require_storage(self) -> None:
        """Try a write, since an idle server would not notice a fault. One that lasts is logged once."""
        try:
            state.require_writable(self._state)
            self._store.database.require_writable()
        except (OSError, sqlite3.Error) as error:
            fault = getattr(error, "strerror", None) or str(error)
            if fault != self._storage_fault:
                log.error("The state folder cannot be written: %s.", fault)
            self._storage_fault = fault
            raise HTTPException(503, "The state folder cannot be written.", {"Retry-After": "30"}) from error
        self._storage_fault = None

    def _on_end(self, job: Job) -> None:
        self.metrics.count(job)
        self._files.tidy(job.submission)

    def _expire_next(self) -> bool:
        """Remove one old job with its files, and return whether there was one."""
        before = time.time() - self.settings.keep_days * DAY
        job = self._store.next_expired(before, self.dispatch.names)
        if job is None:
            return False
        self._store.delete(job)
        self._files.tidy(job.submission)
        return True

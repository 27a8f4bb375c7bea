"""The service behind its routes: it admits jobs, answers for them, and keeps their files for a time."""

import asyncio
import logging
import sqlite3
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from fastapi import HTTPException

from cattctl import Engine, Panel, Stores, UsageError, accession_of, check_region, is_url
from cattctl.service import state
from cattctl.service.delivery.destination import Destination
from cattctl.service.delivery.dispatch import Dispatch
from cattctl.service.http import uploads
from cattctl.service.http.job_files import JobFiles
from cattctl.service.http.metrics import Metrics
from cattctl.service.http.originals import Originals
from cattctl.service.http.roots import locate, locate_in_store
from cattctl.service.http.schemas import ByPath, ByUpload, Submission
from cattctl.service.http.views import Views
from cattctl.service.job import Encoded, Job, Priority, for_each_model, new_id
from cattctl.service.listing import Filter, Order, Page, place_of
from cattctl.service.loop import Loop
from cattctl.service.runner import Runner
from cattctl.service.scorer import Scorer
from cattctl.service.slides import digest_of, name_of
from cattctl.service.state import RESULTS, UPLOADS
from cattctl.service.store import Store

log = logging.getLogger(__name__)

DAY = 24 * 3600  # seconds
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


class Admission(NamedTuple):
    """The job that a submission stands for. Of several, it is the first."""

    job: Job
    is_new: bool  # False if its Idempotency-Key made the job before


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
        self._storage_fault: str | None = None
        self._admitting = threading.Lock()
        self._arriving: set[str] = set()  # the ids of uploads that hold a place in the queue

    @contextmanager
    def working(self) -> Iterator[None]:
        """Score jobs and remove old ones, for as long as the block lasts."""
        self._files.tidy_all()
        self.settings.stores.sweep()
        with self._runner, self.views.working(), Loop("Removing old jobs", self._expire_next, rest=60):
            yield

    def require_ready(self) -> None:
        """Refuse unless a job that was sent now could be stored and scored."""
        self._require_storage()
        if not self._runner.is_working:
            raise HTTPException(503, "Scoring is held up. See the server's log.")
        self._require_room(503)

    def submit(self, asked: ByPath, key: str | None, submitter: str | None = None) -> Admission:
        """Queue a slide that lies under a root, or in a store. `submitter` is the name of the token that asked."""
        digest = digest_of(asked.model_dump(exclude_none=True))
        earlier = self._earlier(key, digest)  # first, since its slide may have gone by now
        if earlier:
            return Admission(earlier, is_new=False)
        job = replace(self.draft(asked), key=key, submitter=submitter, digest=digest)
        return self._admit(job, asked.models)

    def draft(self, asked: ByPath) -> Job:
        """Check a request and find its slide. Return its job, which has no digest and is not stored."""
        if is_url(asked.path):
            slide = locate_in_store(asked.path, self.settings.stores)
            return replace(self.bare_job(asked, name_of(Path(slide.name), is_folder=True)), url=slide.url)
        path, stamp, version = locate(asked.path, self.settings.roots)
        job = self.bare_job(asked, name_of(Path(asked.path), path.is_dir()))
        return replace(job, path=path, stamp=stamp, version=version, accession=job.accession or accession_of(path))

    def admit(self, jobs: Sequence[Job]) -> None:
        """Queue the jobs of any number of slides: all of them, or none."""
        with self._admitting:
            self._require_room(429, places=len({job.submission for job in jobs}))
            self._runner.add(*jobs)

    async def upload(
        self, asked: ByUpload, key: str | None, body: AsyncIterator[bytes], submitter: str | None = None
    ) -> Admission:
        """Store the slide that is a request's body, and queue it."""
        job = replace(self.bare_job(asked, name_of(Path(asked.name))), key=key, submitter=submitter)
        path = UPLOADS / job.id / uploads.stored_name(asked.name)
        try:
            await asyncio.to_thread(self._hold_place, job)
            sha256 = await uploads.receive(body, self._state / path)
            digest = digest_of(asked.model_dump(exclude_none=True), sha256)
            job = replace(job, path=path, sha256=sha256, digest=digest)
            return await asyncio.to_thread(self._admit, job, asked.models)
        finally:
            await asyncio.to_thread(self._release_place, job)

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

    def bare_job(self, asked: ByPath | ByUpload, name: str) -> Job:
        """Make a job for the slide of this name. It still lacks its path and its digest."""
        model = self._first_model(asked)
        if asked.roi is not None:
            self._require_region(asked.region, asked.models or [model])
        job_id = new_id()
        return Job(
            id=job_id,
            model=model,
            path=Path(),
            folder=RESULTS / job_id / name,
            digest="",
            slide_mpp=asked.slide_mpp,
            roi=asked.region,
            external_id=asked.external_id,
            accession=asked.accession,
            priority=asked.priority or "routine",
        )

    def _first_model(self, asked: Submission) -> str:
        """Return the submission's model, or the first of them. Refuse a choice that cannot be met."""
        if asked.models:
            self._require_panel(asked.models, asked.model)
            return asked.models[0]
        model = asked.model
        if model is None and len(self.engines) == 1:
            (model,) = self.engines
        if model is None or model not in self.engines:
            raise HTTPException(422, f"Set model to one of: {', '.join(self.engines)}.")
        return model

    def _require_panel(self, models: list[str], model: str | None) -> None:
        if model is not None:
            raise HTTPException(422, "Set model or models, not both.")
        if len(set(models)) < len(models) or not set(models) <= self.engines.keys():
            raise HTTPException(422, f"Set models to some of these, each once: {', '.join(self.engines)}.")
        try:
            Panel({name: self.engines[name] for name in models}).close()
        except UsageError as error:
            raise HTTPException(422, str(error)) from None

    def _require_region(self, roi: object, models: list[str]) -> None:
        if any(self.engines[model].kind != "slide" for model in models):
            raise HTTPException(422, "A region applies to slides, and this bundle scores images or features.")
        try:
            check_region(roi)
        except UsageError as error:
            raise HTTPException(422, str(error)) from None

    def _hold_place(self, job: Job) -> None:
        """Hold a place in the queue while an upload is read. A repeated one needs none, and is read only to compare."""
        with self._admitting:
            if not self._store.latest(key=job.key):
                self._require_room(429)
                self._arriving.add(job.id)

    def _release_place(self, job: Job) -> None:
        with self._admitting:  # a stop may have cut the request short while it was being admitted
            self._arriving.discard(job.id)
        self._files.tidy(job.id)

    def _admit(self, job: Job, models: list[str] | None) -> Admission:
        jobs = for_each_model(job, {name: name for name in models}) if models else [job]
        with self._admitting:
            earlier = self._earlier(job.key, job.digest)
            if earlier:
                return Admission(earlier, is_new=False)
            if job.id not in self._arriving:
                self._require_room(429)
            self._runner.add(*jobs)
            self._arriving.discard(job.id)
        return Admission(jobs[0], is_new=True)

    def _earlier(self, key: str | None, digest: str) -> Job | None:
        """Return the job that this key made before, which must have been for the same request."""
        job = self._store.latest(key=key)
        if job and job.digest != digest:
            raise HTTPException(409, "That Idempotency-Key was used for another request.")
        return job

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

    def _require_room(self, status: int, places: int = 1) -> None:
        limit = self.settings.max_queue
        if self._store.places_taken() + len(self._arriving) + places > limit:
            raise HTTPException(status, f"The queue is full, with {limit} unfinished jobs.", {"Retry-After": "5"})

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

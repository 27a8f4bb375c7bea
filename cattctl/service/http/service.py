"""The service behind its routes: it admits jobs, answers for them, and keeps their files for a time."""

import asyncio
import logging
import re
import shutil
import sqlite3
import threading
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from fastapi import HTTPException

from cattctl import Engine, Panel, Stores, UsageError, accession_of, is_url
from cattctl.service import state
from cattctl.service.delivery.destination import Destination
from cattctl.service.delivery.dispatch import Dispatch
from cattctl.service.http import uploads
from cattctl.service.http.metrics import Metrics
from cattctl.service.http.originals import Originals
from cattctl.service.http.roots import locate, locate_in_store
from cattctl.service.http.schemas import ByPath, ByUpload, Submission
from cattctl.service.http.views import Views
from cattctl.service.job import ID_PATTERN, Job, for_each_model, new_id
from cattctl.service.listing import Filter, Order, Page, place_of
from cattctl.service.loop import Loop
from cattctl.service.runner import Runner
from cattctl.service.scorer import Scorer
from cattctl.service.slides import digest_of, name_of
from cattctl.service.state import RESULTS, UPLOADS
from cattctl.service.store import Store

log = logging.getLogger(__name__)

DAY = 24 * 3600  # seconds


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
        self._storage_fault: str | None = None
        self._admitting = threading.Lock()
        self._arriving: set[str] = set()  # the ids of uploads that hold a place in the queue

    @contextmanager
    def working(self) -> Iterator[None]:
        """Score jobs and remove old ones, for as long as the block lasts."""
        (self._state / RESULTS).mkdir(state.PRIVATE_FOLDER, exist_ok=True)
        for folder in [*(self._state / UPLOADS).glob("*"), *(self._state / RESULTS).glob("*")]:
            self._tidy(folder.name)  # a kill may have left it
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
            raise HTTPException(404, "There is no such job. It may have expired.")
        return job

    def list_jobs(self, wanted: Filter, order: Order = "newest", cursor: str | None = None, limit: int = 50) -> Page:
        """Return a page of the jobs that pass the filter. `cursor` is the `next` of the page before."""
        try:
            after = None if cursor is None else place_of(cursor)
        except ValueError:
            raise HTTPException(422, "That is not a cursor. Give the `next` of the page before.") from None
        return self._store.page(wanted, order, after, limit)

    def cancel(self, job_id: str) -> Job:
        """Cancel a job, and return it."""
        self._runner.cancel(self.find(job_id))
        job = self.find(job_id)
        if job.state != "cancelled":
            raise HTTPException(409, "The job is already done.")
        return job

    def files(self, job: Job) -> dict[str, Path]:
        """Return the files of a job's result that are not hidden, by their paths within its folder."""
        if not job.result:
            return {}
        folder = self._state / job.folder
        files = {}
        for path in folder.rglob("*"):
            relative = path.relative_to(folder)
            is_hidden = any(part.startswith(".") for part in relative.parts)
            if not is_hidden and path.is_file():
                files[relative.as_posix()] = path
        return dict(sorted(files.items()))

    def describe(self, job: Job) -> dict[str, Any]:
        """Return what a client or the callback is told of a job."""
        described = job.describe() | {"files": list(self.files(job))}
        if job.panel:
            described["model"] = job.model
            described["jobs"] = {each.model: each.id for each in self._store.of_submission(job.panel)}
        return described

    def bare_job(self, asked: Submission, name: str) -> Job:
        """Make a job for the slide of this name. It still lacks its path and its digest."""
        model = self._first_model(asked)
        job_id = new_id()
        return Job(
            id=job_id,
            model=model,
            path=Path(),
            folder=RESULTS / job_id / name,
            digest="",
            slide_mpp=asked.slide_mpp,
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

    def _hold_place(self, job: Job) -> None:
        """Hold a place in the queue while an upload is read. A repeated one needs none, and is read only to compare."""
        with self._admitting:
            if not self._store.latest(key=job.key):
                self._require_room(429)
                self._arriving.add(job.id)

    def _release_place(self, job: Job) -> None:
        with self._admitting:  # a stop may have cut the request short while it was being admitted
            self._arriving.discard(job.id)
        self._tidy(job.id)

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
        log.info("Job %s: %s.", job.id, ", ".join([job.outcome, *job.codes]))
        self.metrics.count(job)
        self._tidy(job.submission)

    def _tidy(self, submission: str) -> None:
        """Remove an upload whose jobs have ended or were never admitted, and the results of cancelled jobs."""
        if not re.fullmatch(ID_PATTERN, submission):  # never a folder that is not ours
            return
        jobs = self._store.of_submission(submission)
        is_kept = self.settings.keep_uploads and any(job.result for job in jobs)
        if all(job.finished for job in jobs) and not is_kept:
            shutil.rmtree(self._state / UPLOADS / submission, ignore_errors=True)
        cancelled = [job for job in jobs if job.state == "cancelled"]
        for job in cancelled:
            folder = RESULTS / submission if cancelled == jobs else job.folder
            shutil.rmtree(self._state / folder, ignore_errors=True)

    def _expire_next(self) -> bool:
        """Remove one old job with its files, and return whether there was one."""
        before = time.time() - self.settings.keep_days * DAY
        job = self._store.next_expired(before, self.dispatch.names)
        if job is None:
            return False
        is_last = len(self._store.of_submission(job.submission)) == 1
        with suppress(FileNotFoundError):
            shutil.rmtree(self._state / (RESULTS / job.submission if is_last else job.folder))
        self._store.forget(job)
        self._tidy(job.submission)
        return True

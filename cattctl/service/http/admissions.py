"""Letting jobs into the queue: once for each Idempotency-Key, and only while there is room."""

import asyncio
import threading
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fastapi import HTTPException

from cattctl.service.http import uploads
from cattctl.service.http.drafts import Drafts
from cattctl.service.http.job_files import JobFiles
from cattctl.service.http.schemas import ByPath, ByUpload
from cattctl.service.job import Job, for_each_model
from cattctl.service.runner import Runner
from cattctl.service.slides import digest_of, name_of
from cattctl.service.state import UPLOADS
from cattctl.service.store import Store

STAT_PLACES = 10  # beyond `max_queue`, so that a frozen section gets in behind a batch of routine orders


class Admission(NamedTuple):
    """The job that a submission stands for. Of several, it is the first."""

    job: Job
    is_new: bool  # False if its Idempotency-Key made the job before


class Admissions:
    """The ways into the queue. A submission that is refused raises `HTTPException`. Threads share it."""

    def __init__(
        self, store: Store, runner: Runner, drafts: Drafts, files: JobFiles, state: Path, max_queue: int
    ) -> None:
        self._store = store
        self._runner = runner
        self._drafts = drafts
        self._files = files
        self._state = state
        self._max_queue = max_queue
        self._lock = threading.Lock()
        self._arriving: set[str] = set()  # the ids of uploads that hold a place in the queue

    def submit(self, asked: ByPath, key: str | None, submitter: str | None = None) -> Admission:
        """Queue a slide that lies under a root, or in a store. `submitter` is the name of the token that asked."""
        digest = digest_of(asked.model_dump(exclude_none=True))
        earlier = self._earlier(key, digest)  # first, since its slide may have gone by now
        if earlier:
            return Admission(earlier, is_new=False)
        job = replace(self._drafts.job_for(asked), key=key, submitter=submitter, digest=digest)
        return self._admit(job, asked.models)

    def admit(self, jobs: Sequence[Job]) -> None:
        """Queue the jobs of any number of slides: all of them, or none."""
        with self._lock:
            self.require_room(jobs)
            self._runner.add(*jobs)

    async def upload(
        self, asked: ByUpload, key: str | None, body: AsyncIterator[bytes], submitter: str | None = None
    ) -> Admission:
        """Store the slide that is a request's body, and queue it."""
        job = replace(self._drafts.bare_job(asked, name_of(Path(asked.name))), key=key, submitter=submitter)
        path = UPLOADS / job.id / uploads.stored_name(asked.name)
        try:
            await asyncio.to_thread(self._hold_place, job)
            sha256 = await uploads.receive(body, self._state / path)
            digest = digest_of(asked.model_dump(exclude_none=True), sha256)
            job = replace(job, path=path, sha256=sha256, digest=digest)
            return await asyncio.to_thread(self._admit, job, asked.models)
        finally:
            await asyncio.to_thread(self._release_place, job)

    def require_room(self, jobs: Sequence[Job] = (), status: int = 429) -> None:
        """Refuse unless the queue has a place for each of the jobs' slides, or with no jobs, for a routine one."""
        limit = self._max_queue
        if any(job.priority == "stat" for job in jobs):
            limit += STAT_PLACES
        wanted = len({job.submission for job in jobs}) or 1
        taken = self._store.places_taken() + len(self._arriving)
        if taken + wanted > limit:
            cause = f"The queue is full: it has {taken} unfinished jobs, and {wanted} more would pass {limit}."
            raise HTTPException(status, cause, {"Retry-After": "5"})

    def _hold_place(self, job: Job) -> None:
        """Hold a place in the queue while an upload is read. A repeated one needs none, and is read only to compare."""
        with self._lock:
            if not self._store.latest(key=job.key):
                self.require_room([job])
                self._arriving.add(job.id)

    def _release_place(self, job: Job) -> None:
        with self._lock:  # a stop may have cut the request short while it was being admitted
            self._arriving.discard(job.id)
        self._files.tidy(job.id)

    def _admit(self, job: Job, models: list[str] | None) -> Admission:
        jobs = for_each_model(job, {name: name for name in models}) if models else [job]
        with self._lock:
            earlier = self._earlier(job.key, job.digest)
            if earlier:
                return Admission(earlier, is_new=False)
            if job.id not in self._arriving:
                self.require_room([job])
            self._runner.add(*jobs)
            self._arriving.discard(job.id)
        return Admission(jobs[0], is_new=True)

    def _earlier(self, key: str | None, digest: str) -> Job | None:
        """Return the job that this key made before, which must have been for the same request."""
        job = self._store.latest(key=key)
        if job and job.digest != digest:
            raise HTTPException(409, "That Idempotency-Key was used for another request.")
        return job

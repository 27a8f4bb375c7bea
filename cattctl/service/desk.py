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
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fastapi import HTTPException

from cattctl import Engine
from cattctl.service import state, uploads
from cattctl.service.callback import Callback
from cattctl.service.job import Job, new_id
from cattctl.service.loop import Loop
from cattctl.service.metrics import Metrics
from cattctl.service.roots import locate
from cattctl.service.runner import Runner
from cattctl.service.schemas import ByPath, ByUpload, Submission
from cattctl.service.scorer import Scorer
from cattctl.service.slides import digest_of, name_of
from cattctl.service.state import RESULTS, UPLOADS
from cattctl.service.store import Store

log = logging.getLogger(__name__)

DATABASE = "jobs.sqlite"


@dataclass(frozen=True)
class Settings:
    state: Path
    roots: Sequence[Path]  # with no links in them
    max_queue: int
    keep_days: float
    callback: Callback | None = None


class Desk:
    """A submission gives its job, and whether that is new."""

    def __init__(self, store: Store, engines: Mapping[str, Engine], settings: Settings) -> None:
        self.engines, self.metrics = engines, Metrics(store)
        self._store, self._settings, self._state = store, settings, settings.state
        scorer = Scorer(engines, self._state, self._state, settings.roots)
        self._runner = Runner(store, scorer, settings.callback, self.view, self._end)
        self._storage_fault: str | None = None
        self._admitting, self._arriving = threading.Lock(), set[str]()

    @contextmanager
    def working(self) -> Iterator[None]:
        (self._state / RESULTS).mkdir(state.PRIVATE_FOLDER, exist_ok=True)
        for folder in [*(self._state / UPLOADS).glob("*"), *(self._state / RESULTS).glob("*")]:
            self._tidy(folder.name)  # after a kill
        with self._runner, Loop("Removing old jobs", self._expire_next, rest=60):
            yield

    def require_ready(self) -> None:
        self._require_storage()
        if not self._runner.is_working:
            raise HTTPException(503, "Scoring is held up. See the server's log.")
        self._require_room(503)

    def submit(self, asked: ByPath, key: str | None) -> tuple[Job, bool]:
        digest = digest_of(asked.model_dump(exclude_none=True))
        if earlier := self._earlier(key, digest):  # first, since its slide may have gone by now
            return earlier, False
        path, stamp, version = locate(asked.path, self._settings.roots)
        job = self._draft(asked, key, name_of(Path(asked.path), path.is_dir()))
        return self._admit(replace(job, path=path, stamp=stamp, version=version, digest=digest))

    async def upload(self, asked: ByUpload, key: str | None, body: AsyncIterator[bytes]) -> tuple[Job, bool]:
        job = self._draft(asked, key, name_of(Path(asked.name)))
        path = UPLOADS / job.id / uploads.stored_name(asked.name)
        try:
            await asyncio.to_thread(self._hold_a_place, job)
            sha256 = await uploads.receive(body, self._state / path)
            digest = digest_of(asked.model_dump(exclude_none=True), sha256)
            return await asyncio.to_thread(self._admit, replace(job, path=path, sha256=sha256, digest=digest))
        finally:
            await asyncio.to_thread(self._release, job)

    def find(self, job_id: str) -> Job:
        if not (job := self._store.latest(id=job_id)):
            raise HTTPException(404, "There is no such job. It may have expired.")
        return job

    def cancel(self, job_id: str) -> Job:
        self._runner.cancel(self.find(job_id))
        if (job := self.find(job_id)).state != "cancelled":
            raise HTTPException(409, "The job is already done.")
        return job

    def files(self, job: Job) -> dict[str, Path]:
        folder = self._state / job.folder
        found = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*")} if job.result else {}
        return {name: path for name, path in sorted(found.items()) if "/." not in f"/{name}" and path.is_file()}

    def view(self, job: Job) -> dict[str, Any]:
        return job.view() | {"files": list(self.files(job))}

    def _draft(self, asked: Submission, key: str | None, name: str) -> Job:
        model = next(iter(self.engines)) if asked.model is None and len(self.engines) == 1 else asked.model
        if model is None or model not in self.engines:
            raise HTTPException(422, f"Set model to one of: {', '.join(self.engines)}.")
        job_id, given = new_id(), asked.model_dump(include={"slide_mpp", "external_id"})
        return Job(id=job_id, model=model, key=key, path=Path(), folder=RESULTS / job_id / name, digest="", **given)

    def _hold_a_place(self, job: Job) -> None:
        """Before an upload is read. A repeated one needs none, but is read to see that it is the same."""
        with self._admitting:
            if not self._store.latest(key=job.key):
                self._require_room(429)
                self._arriving.add(job.id)

    def _release(self, job: Job) -> None:
        with self._admitting:  # a stop may have cut the request short while it was being admitted
            self._arriving.discard(job.id)
        self._tidy(job.id)

    def _admit(self, job: Job) -> tuple[Job, bool]:
        with self._admitting:
            if earlier := self._earlier(job.key, job.digest):
                return earlier, False
            if job.id not in self._arriving:
                self._require_room(429)
            self._runner.add(job)
            self._arriving.discard(job.id)
        return job, True

    def _earlier(self, key: str | None, digest: str) -> Job | None:
        if (job := self._store.latest(key=key)) and job.digest != digest:
            raise HTTPException(409, "That Idempotency-Key was used for another request.")
        return job

    def _require_storage(self) -> None:
        """Try a write, since an idle server would not notice. A lasting fault is logged once."""
        try:
            state.require_writable(self._state)
            self._store.require_writable()
        except (OSError, sqlite3.Error) as error:
            fault = getattr(error, "strerror", None) or str(error)
            if fault != self._storage_fault:
                log.error("The state folder cannot be written: %s.", fault)
            self._storage_fault = fault
            raise HTTPException(503, "The state folder cannot be written.", {"Retry-After": "30"}) from error
        self._storage_fault = None

    def _require_room(self, status: int) -> None:
        if self._store.unfinished() + len(self._arriving) >= self._settings.max_queue:
            raise HTTPException(status, f"The queue is full, at {self._settings.max_queue}.", {"Retry-After": "5"})

    def _end(self, job: Job) -> None:
        log.info("Job %s: %s.", job.id, ", ".join([job.outcome, *job.codes]))
        self.metrics.count(job)
        self._tidy(job.id)

    def _tidy(self, job_id: str) -> None:
        """An upload is kept only until its job ends, and a result only if it counted."""
        job = self._store.latest(id=job_id)
        if job.finished if job else re.fullmatch("[0-9a-f]{32}", job_id):  # never a folder that is not ours
            shutil.rmtree(self._state / UPLOADS / job_id, ignore_errors=True)
        if job and job.state == "cancelled":
            shutil.rmtree(self._state / RESULTS / job_id, ignore_errors=True)

    def _expire_next(self) -> bool:
        before = time.time() - self._settings.keep_days * 24 * 3600
        if job := self._store.next_expired(before, spare_calls=bool(self._settings.callback)):
            with suppress(FileNotFoundError):
                shutil.rmtree(self._state / RESULTS / job.id)
            self._store.forget(job)
        return bool(job)

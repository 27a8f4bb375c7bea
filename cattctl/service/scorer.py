"""From a job to its result, whatever goes wrong."""

import json
import logging
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from cattctl import (
    Cancelled,
    CattctlError,
    Engine,
    Model,
    Panel,
    Progress,
    Reason,
    Request,
    Result,
    StoreError,
    Stores,
    Ticket,
    abandon,
    accession_of,
    files_of,
)
from cattctl.service.identity import contradiction
from cattctl.service.job import MOST_STARTS, NO_SLIDE, Job
from cattctl.service.remote import RemoteSlides
from cattctl.service.slides import sha256_of, stamp_of, stays_inside, version_of

log = logging.getLogger(__name__)

REGION_FILE = "region.geojson"

# Why a job may end in `error` with no result from its engine, by reason code.
MESSAGES = {
    "crashed": f"The process died {MOST_STARTS} times on this slide. Check the memory, and try `cattctl infer`.",
    "no_model": "The job's bundle is no longer loaded. Submit the slide again.",
    "no_slide": "There was no slide at the order's path. Send the order again once the slide is there.",
    "slide_changed": "The slide changed or went away after it was queued. Submit it again once it is whole.",
    "regrouped": "Its folder's DICOM files have changed, so it is scored under another name.",
    "internal": "The engine failed. Run with --debug, and report it if it recurs.",
}


Earlier = Mapping[str, Result | None]  # by a job's id, the last result of its slide and model


class Controls(NamedTuple):
    """How the runner steers the engine's work on one slide. They are keywords of `infer_many`."""

    cancel: threading.Event
    ticket: Ticket
    progress: Progress


@contextmanager
def load_engines(bundles: Mapping[str, Path], **settings: Any) -> Iterator[dict[str, Engine]]:
    """Load an engine for each bundle, by name. Each decodes in other processes, so a bad slide costs one job."""
    with ExitStack() as cleanup:
        engines: dict[str, Engine] = {}
        for name, path in bundles.items():
            engines[name] = cleanup.enter_context(Engine(path, isolate=True, share_with=engines.values(), **settings))
            if engines[name].kind == "encoder":
                raise CattctlError(f"{path} only makes features. Export a trained run.")
        yield engines


@dataclass(frozen=True)
class Scorer:
    """Scores a slide, for one job or for a panel of them. Threads share it.

    A job's paths count from `inputs` and `outputs`. With `roots`, a slide given by path must stay under them.
    A job's URL must lead to one of `stores`, which the engines must share.
    """

    engines: Mapping[str, Engine]
    inputs: Path
    outputs: Path
    roots: Sequence[Path] | None = None
    stores: Stores = field(default_factory=lambda: Stores([]))

    @cached_property
    def _remote(self) -> RemoteSlides:
        return RemoteSlides(self.stores)

    @property
    def devices(self) -> int:
        """Return how many slides can be encoded at once."""
        return max((len(engine.devices) for engine in self.engines.values()), default=1)

    def score(
        self, jobs: Sequence[Job], controls: Controls, earlier: Earlier, downloaded: threading.Event
    ) -> list[Job]:
        """Return one slide's jobs as they are when done. Raises only `Cancelled` or `Postponed`.

        `downloaded` is set once a slide in a store has arrived.
        """
        withdrawn = []
        to_score = []
        for job in jobs:
            if code := self._obstacle(job):
                withdrawn.append(self.withdraw(job, code, earlier[job.id]))
            else:
                to_score.append(job)
        return withdrawn + self._score(to_score, controls, earlier, downloaded) if to_score else withdrawn

    def withdraw(self, job: Job, code: str, earlier: Result | None) -> Job:
        """Return the job with an `error`, which takes the place of the `earlier` result in its folder."""
        return self._end_unscored(job, Reason(code, MESSAGES[code]), earlier)

    def _end_unscored(self, job: Job, reason: Reason, earlier: Result | None, *, rejected: bool = False) -> Job:
        model = self.engines[job.model].model if job.model in self.engines else Model(job.model, "")
        # A result holds a digest of its file, and not even that may be given for a file outside the roots.
        path = self._source(job) if self._is_allowed(job) else os.devnull
        request = Request(path, external_id=job.external_id, name=job.slide_folder.name, replaces=earlier)
        output = self.outputs / job.slide_folder.parent
        model_folder = job.folder.name if job.panel else None
        return _done(job, abandon(request, reason, model, output, model_folder=model_folder, rejected=rejected))

    def _obstacle(self, job: Job) -> str | None:
        """Return the code of the reason why a job cannot be scored, if there is one."""
        if job.stamp == NO_SLIDE:
            return "no_slide"
        if job.starts > MOST_STARTS:
            return "crashed"
        if job.model not in self.engines:
            return "no_model"
        return "slide_changed" if self._has_changed(job) else None

    def _score(
        self, jobs: Sequence[Job], controls: Controls, earlier: Earlier, downloaded: threading.Event
    ) -> list[Job]:
        if jobs[0].url is None:
            return self._score_at(self.inputs / jobs[0].path, jobs, controls, earlier)
        try:
            with self._remote.holding(jobs[0], controls.cancel) as path:
                downloaded.set()
                accession = accession_of(path)
                jobs = [replace(job, accession=job.accession or accession) for job in jobs]
                return self._score_at(path, jobs, controls, earlier)
        except StoreError as error:
            reason = Reason(error.code, error.message)
            return [self._end_unscored(job, reason, earlier[job.id], rejected=not error.may_pass) for job in jobs]

    def _score_at(self, path: Path, jobs: Sequence[Job], controls: Controls, earlier: Earlier) -> list[Job]:
        """Score the jobs' slide, which lies at this path or has been downloaded to it."""
        if reason := contradiction(jobs[0], path):
            return [self._end_unscored(job, reason, earlier[job.id], rejected=True) for job in jobs]
        with ThreadPoolExecutor(1, "cattctl-hash") as beside:
            hashing = beside.submit(self._sha256, jobs[0], path, controls.cancel)
            results = self._infer(jobs, controls, earlier)
            sha256 = hashing.result()
        if controls.cancel.is_set():
            raise Cancelled
        has_changed = self._has_changed(jobs[0])
        done = []
        for job in jobs:
            result = results.get(job.id)
            if has_changed:
                done.append(self.withdraw(replace(job, sha256=None), "slide_changed", result or earlier[job.id]))
            elif result is None:
                done.append(self.withdraw(replace(job, sha256=sha256), "internal", earlier[job.id]))
            else:
                # An upload's headers are read here only once a decoder's process has survived them.
                accession = job.accession or (accession_of(path) if result.succeeded else None)
                done.append(_done(replace(job, sha256=sha256, accession=accession), result))
        return done

    def _source(self, job: Job) -> str | Path:
        return job.url or self.inputs / job.path

    def _sha256(self, job: Job, path: Path, cancel: threading.Event) -> str | None:
        return job.sha256 or sha256_of(path, cancel)

    def _infer(self, jobs: Sequence[Job], controls: Controls, earlier: Earlier) -> dict[str, Result]:
        """Return each job's result by its id, or none if the engine raised."""
        first = jobs[0]
        request = Request(
            self._source(first),
            slide_mpp=first.slide_mpp,
            roi=self._save_region(first),
            external_id=first.external_id,
            name=first.slide_folder.name,
            replaces=self._replaceable(jobs, earlier),  # which may record the slide under another mount point
        )
        output = self.outputs / first.slide_folder.parent
        # With `resume`, a kill between the files and the database does not make a second result.
        settings: dict[str, Any] = {"output": output, "resume": True, **controls._asdict()}
        try:
            if not first.panel:
                (result,) = self.engines[first.model].infer_many([request], **settings)
                return {first.id: result}
            with Panel({job.folder.name: self.engines[job.model] for job in jobs}) as panel:
                (results,) = panel.infer_many([request], **settings)
            return {job.id: results[job.folder.name] for job in jobs}
        except Exception:
            log.debug("Job %s was not scored.", first.id, exc_info=True)
            return {}

    def _save_region(self, job: Job) -> Path | None:
        """Write the job's region where the engine can read it. It stays with the result, as a record."""
        if job.roi is None:
            return None
        path = self.outputs / job.slide_folder / REGION_FILE
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(job.roi))
        return path

    def _replaceable(self, jobs: Sequence[Job], earlier: Earlier) -> list[Result]:
        """Return the earlier results that the jobs may replace. Another bundle's score is kept."""
        replaceable = []
        for job in jobs:
            result = earlier[job.id]
            if result and (not result.succeeded or result.model.sha256 == self.engines[job.model].model.sha256):
                replaceable.append(result)
        return replaceable

    def _is_allowed(self, job: Job) -> bool:
        """Tell whether the job's files still lie under the roots."""
        if self.roots is None or job.stamp is None or job.url:  # a watched slide, an upload, or a download
            return True
        try:
            return stays_inside(self.inputs / job.path, self.roots)
        except OSError:
            return False

    def _has_changed(self, job: Job) -> bool:
        """Tell whether the job's files are no longer those that were queued."""
        if job.stamp is None or job.url:  # an upload, or a download
            return False
        if not self._is_allowed(job):
            return True
        try:
            files = files_of(self.inputs / job.path)
            return job.stamp != stamp_of(files) or job.version not in (None, version_of(files))
        except OSError:
            return True


def _done(job: Job, result: Result) -> Job:
    """Return the job with its result, which has another name if the job's folder held someone else's."""
    return replace(job, state="done", result=result.to_dict(), folder=job.slide_folder.parent / result.slide)

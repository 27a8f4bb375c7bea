"""From a job to its result, whatever goes wrong."""

import logging
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cattctl import Cancelled, CattctlError, Engine, Model, Reason, Request, Result, abandon, files_of
from cattctl.service.job import Job
from cattctl.service.slides import sha256_of, stamp_of, stays_inside, version_of

log = logging.getLogger(__name__)

MOST_STARTS = 3
MESSAGES = {
    "crashed": f"The process died {MOST_STARTS} times on this slide. Check the memory, and try `cattctl infer`.",
    "no_model": "The job's bundle is no longer loaded. Submit the slide again.",
    "slide_changed": "The slide changed or went away after it was queued. Submit it again once it is whole.",
    "regrouped": "Its folder's DICOM files have changed, so it is scored under another name.",
    "internal": "The engine failed. Run with --debug, and report it if it recurs.",
}


@contextmanager
def loaded(bundles: Mapping[str, Path], **settings: Any) -> Iterator[dict[str, Engine]]:
    with ExitStack() as cleanup:
        engines = {name: cleanup.enter_context(Engine(x, isolate=True, **settings)) for name, x in bundles.items()}
        for name, engine in engines.items():
            if not engine.classes:
                raise CattctlError(f"{bundles[name]} only makes features. Export a trained run.")
        yield engines


@dataclass(frozen=True)
class Scorer:
    """A job's paths count from `inputs` and `outputs`. With `roots`, a slide given by path must stay under them."""

    engines: Mapping[str, Engine]
    inputs: Path
    outputs: Path
    roots: Sequence[Path] | None = None

    def score(self, job: Job, cancel: threading.Event) -> Job:
        """The job as it is when done. Raises only `Cancelled`."""
        if job.starts > MOST_STARTS:
            return self._failed(job, "crashed")
        if job.model not in self.engines:
            return self._failed(job, "no_model")
        if self._has_changed(job):
            return self._failed(job, "slide_changed")
        with ThreadPoolExecutor(1, "cattctl-hash") as beside:
            hashing = beside.submit(lambda: job.sha256 or sha256_of(self.inputs / job.path, cancel))
            result = self._infer(job, cancel)
            job = replace(job, sha256=hashing.result())
        if cancel.is_set():
            raise Cancelled
        if self._has_changed(job):
            return self._failed(replace(job, sha256=None), "slide_changed")
        return replace(job, state="done", result=result.to_dict()) if result else self._failed(job, "internal")

    def _infer(self, job: Job, cancel: threading.Event) -> Result | None:
        path, folder, engine = self.inputs / job.path, self.outputs / job.folder, self.engines[job.model]
        request = Request(path, slide_mpp=job.slide_mpp, external_id=job.external_id, name=folder.name)
        try:
            # With `resume`, a kill between the files and the database does not make a second result.
            (result,) = engine.infer_many([request], output=folder.parent, resume=True, cancel=cancel)
        except Exception:
            log.debug("Job %s was not scored.", job.id, exc_info=True)
            return None
        return result

    def _has_changed(self, job: Job) -> bool:
        if job.stamp is None:  # an upload
            return False
        path = self.inputs / job.path
        try:
            if self.roots is not None and not stays_inside(path, self.roots):
                return True
            files = files_of(path)
            return job.stamp != stamp_of(files) or job.version not in (None, version_of(files))
        except OSError:
            return True

    def _failed(self, job: Job, code: str) -> Job:
        return replace(job, state="done", result=self.withdraw(job, code).to_dict())

    def withdraw(self, job: Job, code: str) -> Result:
        """Its folder gets an `error`, in place of any score."""
        model = self.engines[job.model].model if job.model in self.engines else Model(job.model, "")
        request = Request(job.path, external_id=job.external_id, name=job.folder.name)
        return abandon(request, Reason(code, MESSAGES[code]), model, self.outputs / job.folder.parent)

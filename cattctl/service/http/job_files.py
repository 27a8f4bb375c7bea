"""The jobs' files in the state folder: which a client may have, and when they are removed."""

import logging
import re
import shutil
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from cattctl.service import state
from cattctl.service.job import ID_PATTERN, Job
from cattctl.service.state import RESULTS, UPLOADS
from cattctl.service.store import Store

log = logging.getLogger(__name__)

REPORT = "report.html"


class JobFiles:
    """A submission's jobs share an upload and a folder, so each of those goes with the last job that needs it.

    `is_in_use` tells by a job's id whether the engine may still read or write its files.
    """

    def __init__(self, store: Store, folder: Path, keep_uploads: bool, is_in_use: Callable[[str], bool]) -> None:
        self._store = store
        self._state = folder
        self._keep_uploads = keep_uploads
        self._is_in_use = is_in_use
        self._lock = threading.Lock()

    def of(self, job: Job) -> dict[str, Path]:
        """Return the files of a job's result that are not hidden, by their paths within its folder."""
        if not job.result:
            return {}
        folder = self._state / job.folder
        files = {}
        with suppress(FileNotFoundError):  # the job is being deleted
            for path in folder.rglob("*"):
                relative = path.relative_to(folder)
                is_hidden = any(part.startswith(".") for part in relative.parts)
                if not is_hidden and path.is_file():
                    files[relative.as_posix()] = path
        return dict(sorted(files.items()))

    def tidy_all(self) -> None:
        """Remove whatever a kill has left behind. No upload may be arriving."""
        (self._state / RESULTS).mkdir(state.PRIVATE_FOLDER, exist_ok=True)
        uploads = {folder.name for folder in (self._state / UPLOADS).glob("*")}
        for submission in uploads | self._store.cut_short():
            self.tidy(submission)

    def tidy(self, submission: str) -> bool:
        """Remove what a submission's jobs no longer need. Return whether nothing is left of its deleted jobs.

        That is its upload, once all its jobs have ended or if none was admitted, and the results of the jobs that
        were cancelled or deleted.
        """
        if not re.fullmatch(ID_PATTERN, submission):  # never a folder that is not ours
            return True
        with self._lock:
            jobs, deleted = self._store.remains_of(submission)
            in_use = set(filter(self._is_in_use, [*deleted, *(job.id for job in jobs)]))
            unwanted = deleted | {job.id: job.folder for job in jobs if job.state == "cancelled"}
            folders = [folder for job_id, folder in unwanted.items() if job_id not in in_use]
            if not in_use:
                if all(job.finished and not (job.result and self._keep_uploads) for job in jobs):
                    folders.append(UPLOADS / submission)
                if unwanted and all(job.id in unwanted for job in jobs):
                    folders.append(RESULTS / submission)
            left = [folder for folder in folders if not self._remove(folder)]
            if deleted and not left and not in_use:
                self._store.forget_deleted(deleted)
            return not left and not in_use.intersection(deleted)

    def _remove(self, folder: Path) -> bool:
        """Remove a folder, and return whether it is gone."""
        try:
            with suppress(FileNotFoundError, NotADirectoryError):
                shutil.rmtree(self._state / folder)
        except OSError as error:  # whose text may name a patient
            log.error("A job's files cannot be removed (%s). The next start will try again.", error.strerror)
        return not (self._state / folder).exists()

"""The watcher's `results.csv` and `index.html`."""

import json
import logging
import threading
import time
from dataclasses import replace
from pathlib import Path

from cattctl import CattctlError, Index, Result
from cattctl.service.job import Job

log = logging.getLogger(__name__)

SEARCH_EVERY = 3600  # seconds, for the results that others have added or removed


class LiveIndex:
    """An index that threads may share. A failure to write it is logged once, and never holds up a job.

    An update searches all the results ever made. So it is left out while the watcher has changed none.
    """

    def __init__(self, output: Path) -> None:
        self._output = output
        self._index = Index(output)
        self._lock = threading.Lock()
        self._unsaved: list[Result] = []
        self._fault: str | None = None
        self._is_current = False
        self._updated = time.monotonic()

    def add(self, job: Job) -> None:
        """List the result of a job that has ended, even if it could not be saved in its folder."""
        if job.result and not self._is_saved(job):
            result = replace(Result.from_dict(job.result), slide=job.folder.as_posix())
            with self._lock:
                self._unsaved.append(result)
        self.note_change()
        self._update()

    def note_change(self) -> None:
        """Note that a result in the output folder has changed."""
        self._is_current = False

    def update_if_due(self) -> None:
        """Update the index if it is behind, or has not been compared with the output folder for a long time."""
        if time.monotonic() - self._updated >= SEARCH_EVERY:
            self.note_change()
        if not self._is_current:
            self._update()

    def _update(self) -> None:
        with self._lock:
            if self._is_current:  # One update serves all the jobs that ended while the last was under way.
                return
            self._is_current = True  # first, so that a change during the search is not forgotten
            self._updated = time.monotonic()
            try:
                self._index.update(self._unsaved)
            except (OSError, CattctlError) as error:
                fault = getattr(error, "strerror", None) or str(error)
                if fault != self._fault:
                    log.error("The index of %s cannot be written, and will be tried again: %s", self._output, fault)
                self._fault = fault
                self.note_change()
            else:
                self._unsaved.clear()
                self._fault = None

    def _is_saved(self, job: Job) -> bool:
        try:
            saved = json.loads((self._output / job.folder / "result.json").read_bytes())
        except (OSError, ValueError):
            return False
        return bool(saved == job.result)

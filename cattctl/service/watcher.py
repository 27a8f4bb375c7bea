"""Turns the settled slides of a folder into jobs."""

import itertools
import logging
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from cattctl import files_of
from cattctl.service.callback import Callback
from cattctl.service.index import LiveIndex
from cattctl.service.job import Job
from cattctl.service.rules import Rule, bundle_for
from cattctl.service.runner import Runner
from cattctl.service.scorer import Scorer
from cattctl.service.settling import Settling, Sighting
from cattctl.service.slides import name_of, sha256_of
from cattctl.service.store import Store

log = logging.getLogger(__name__)

DATABASE = "watch.sqlite"
MOST_TRIES, RETRY_AFTER = 3, 600  # of a slide whose result is `error`; seconds


class Watcher:
    """Call `look` now and then, inside `with watcher.runner`."""

    def __init__(
        self,
        store: Store,
        scorer: Scorer,
        rules: Sequence[Rule],
        settle: float,
        report: Callable[[dict[str, Any]], None],
        callback: Callback | None = None,
        slide_mpp: float | None = None,
    ) -> None:
        self._store, self._root, self._rules, self._slide_mpp = store, scorer.inputs, rules, slide_mpp
        self._scorer = scorer
        self._report = report
        self._hashing_seconds = settle / 4  # in one look
        self._index = LiveIndex(scorer.outputs)
        self._settling = Settling(scorer.inputs, settle, ignored=scorer.outputs)
        self._said = set[str]()
        self.runner = Runner(store, scorer, callback, _describe, self._end)

    def look(self) -> None:
        """Queue each settled slide that has no current result, and say once what is passed over."""
        notices: list[str] = []
        doubted = []
        for slide in self._settling.settled(notices.append):
            bundle = bundle_for(slide.path, self._rules)
            if not self._is_due(slide):
                if bundle and self._is_doubted(slide):
                    doubted.append(slide)
            elif bundle:
                self._queue(slide)
            else:
                notices.append(f"Leaving {str(slide.path)!r}: no rule gives it a bundle.")
        self._say_what_is_new(notices)
        self._compare_bytes(doubted)
        self._index.update()

    def _end(self, job: Job) -> None:
        self._index.add(job)
        self._report(_describe(job))

    def _queue(self, slide: Sighting) -> None:
        job = Job(
            model=bundle_for(slide.path, self._rules),
            path=slide.path,
            folder=self._folder(slide.path),
            digest=slide.digest,
            stamp=slide.stamp,
            version=slide.version,
            slide_mpp=self._slide_mpp,
        )
        for earlier in self._under_other_names(slide.path):
            self._scorer.withdraw(earlier, "regrouped", self._store.last_result(earlier))
        self.runner.add(job)

    def _say_what_is_new(self, notices: list[str]) -> None:
        for notice in sorted(set(notices) - self._said):
            log.warning("%s", notice)
        self._said = set(notices)

    def _is_doubted(self, slide: Sighting) -> bool:
        """Return whether its files have been touched since its job, although their sizes and times are the same."""
        job = self._store.latest(path=slide.path)
        return bool(job and job.finished and job.version != slide.version)

    def _compare_bytes(self, doubted: list[Sighting]) -> None:
        """Queue the slides that now hold other bytes, last touched first.

        All are doubted once a folder has been copied. New slides must not wait for that, so a look reads only a few.
        """
        deadline = time.monotonic() + self._hashing_seconds
        for slide in reversed(doubted):
            job = self._store.latest(path=slide.path)
            if job and job.sha256 and job.sha256 == sha256_of(self._root / slide.path, threading.Event()):
                self._store.confirm(job, slide.version)
            else:
                self._queue(slide)
            if time.monotonic() > deadline:
                return

    def _is_due(self, slide: Sighting) -> bool:
        job = self._store.latest(digest=slide.digest)
        newest = job and self._store.latest(path=job.path)
        if not job or not newest or newest.id != job.id:  # an earlier scan may have been put back
            return True
        if job.path != slide.path:
            return True
        may_mend = job.outcome == "error" and "crashed" not in job.codes
        is_time = time.time() - (job.finished or 0) >= RETRY_AFTER
        was_locked = "unreadable" in job.codes and slide.touched / 1e9 > job.created  # such as by its permissions
        return ((may_mend and is_time) or was_locked) and self._store.tries(job) < MOST_TRIES

    def _under_other_names(self, slide: Path) -> list[Job]:
        """A DICOM series stands as its folder or as its first file, which can change as files arrive."""
        files = files_of(self._root / slide)
        names = {file.relative_to(self._root) for file in files if file.is_relative_to(self._root)}
        if self._store.latest(path=slide.parent) and set(files) <= set(files_of(self._root / slide.parent)):
            names.add(slide.parent)
        return [job for name in names - {slide} if (job := self._store.latest(path=name))]

    def _folder(self, slide: Path) -> Path:
        """A slide keeps its folder, so a.svs and a.ndpi never overwrite each other's results."""
        if earlier := self._store.latest(path=slide):
            return earlier.folder
        name = name_of(slide, (self._root / slide).is_dir())
        names = itertools.chain([name], (f"{name} ({number})" for number in itertools.count(2)))
        return next(folder for folder in map(slide.with_name, names) if not self._store.latest(folder=folder))


def _describe(job: Job) -> dict[str, Any]:
    return job.view() | {"path": str(job.path), "folder": str(job.folder)}

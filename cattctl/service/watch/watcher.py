"""Making a job of each slide that has settled in the watched place."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import Any

from cattctl import StoreError
from cattctl.service.delivery.destination import Destination
from cattctl.service.delivery.dispatch import Dispatch
from cattctl.service.job import Job, for_each_model
from cattctl.service.runner import Runner
from cattctl.service.scorer import Scorer
from cattctl.service.slides import sha256_of
from cattctl.service.store import Store
from cattctl.service.watch.external_ids import ExternalIds
from cattctl.service.watch.index import LiveIndex
from cattctl.service.watch.place import Notify, Place, Sighting
from cattctl.service.watch.rules import Rule, bundles_for, folder_names
from cattctl.service.watch.settling import Settling

log = logging.getLogger(__name__)

LOOKS_WHILE_SETTLING = 4

# For a slide whose result is `error`.
MOST_TRIES = 3
RETRY_AFTER = 600  # seconds

Report = Callable[[dict[str, Any]], None]


@dataclass(frozen=True)
class Settings:
    """Which slides are scored, when, and as what."""

    rules: Sequence[Rule]
    settle: float  # seconds for which a slide must stay unchanged
    poll: float | None = None  # seconds between two looks, in place of a share of `settle`
    since: date | None = None  # slides of earlier days are left alone
    ids: ExternalIds = field(default_factory=ExternalIds)
    slide_mpp: float | None = None


class Watcher:
    """Fills the queue from a place. Call `look` now and then, inside `with watcher.runner`."""

    def __init__(
        self,
        store: Store,
        scorer: Scorer,
        place: Place,
        settings: Settings,
        report: Report,
        destinations: Sequence[Destination] = (),
    ) -> None:
        self._store = store
        self._scorer = scorer
        self._place = place
        self._settings = settings
        self._report = report
        self._index = LiveIndex(scorer.outputs)
        self._settling = Settling(place, settings.settle)
        self._at_rest: dict[Sighting, str | None] = {}  # the version of each slide that needs nothing more
        self._last_notices: set[str] = set()
        self.runner = Runner(store, scorer, Dispatch(store, destinations, scorer.outputs, _describe), self._on_end)

    @property
    def slides_seen(self) -> int:
        """Count the slides that the last look found, whether or not they had settled."""
        return len(self._settling)

    def look(self) -> None:
        """Queue each settled slide that has no current result, and say once what is passed over."""
        notices: list[str] = []
        touched = []
        at_rest = {}
        for slide in filter(self._is_recent, self._settling.settled(notices.append)):
            # Most slides were scored long ago, and the database is not asked about them at every look.
            if slide in self._at_rest and self._at_rest[slide] == slide.version:
                at_rest[slide] = slide.version
                continue
            jobs = self._current_jobs(slide)
            standing = [job for job in jobs if not self._is_worth_repeating(job, slide)]
            is_due = not jobs or standing != jobs
            bundles = bundles_for(slide.label, self._settings.rules)
            if not bundles:
                if is_due:
                    notices.append(f"Leaving {str(slide.path)!r}: no rule gives it a bundle.")
            elif is_due and not set(bundles) <= {job.model for job in standing}:
                self._try_to_queue(slide, standing, notices.append)
            elif self._was_touched(slide):
                touched.append(slide)
            elif all(job.finished and not _may_mend(job) for job in jobs):
                at_rest[slide] = slide.version
        self._at_rest = at_rest
        self._log_new(notices)
        self._compare_bytes(touched)
        self._index.update_if_due()

    def _is_recent(self, slide: Sighting) -> bool:
        """Tell whether the slide is of the day `since` or later. One with no date may be new, so it counts."""
        since = self._settings.since
        return since is None or slide.day is None or slide.day >= since

    def _on_end(self, job: Job) -> None:
        why_missing = self._settings.ids.why_missing
        if why_missing and job.external_id is None:
            log.warning("The slide of job %s has no external_id: %s.", job.id, why_missing)
        self._index.add(job)
        self._report(_describe(job))

    def _try_to_queue(self, slide: Sighting, standing: Sequence[Job], notify: Notify) -> None:
        """Queue a slide, unless its store will not say what it is made of. The next look then asks again."""
        try:
            self._queue(slide, standing)
        except StoreError as error:
            if error.code == "store_down":
                self._settling.start_anew(slide)  # If the fault lies with this slide, it must not hold up the others.
                raise
            notify(f"Passing over {str(slide.path)!r} for now. {error}")

    def _queue(self, slide: Sighting, standing: Sequence[Job] = ()) -> None:
        """Give the slide a job for each of its bundles, except those that have a `standing` job in its panel."""
        bundles = bundles_for(slide.label, self._settings.rules)
        ids = self._settings.ids
        accession = self._place.accession(slide)
        job = Job(
            model=bundles[0],
            path=slide.path,
            url=slide.url,
            folder=self._slide_folder(slide),
            digest=slide.digest,
            stamp=slide.stamp,
            version=self._place.version(slide),
            slide_mpp=self._settings.slide_mpp,
            external_id=ids.id_for(slide.path, accession),
            accession=accession,
        )
        for earlier in self._jobs_under_other_names(slide):
            self._scorer.withdraw(earlier, "regrouped", self._store.last_result(earlier))
            self._index.note_change()
        if len(bundles) == 1 and not standing:
            self.runner.add(job)
            return
        wanted = [bundle for bundle in bundles if bundle not in {each.model for each in standing}]
        self.runner.add(*for_each_model(job, folder_names(wanted), standing[0].panel if standing else None))

    def _log_new(self, notices: list[str]) -> None:
        for notice in sorted(set(notices) - self._last_notices):
            log.warning("%s", notice)
        self._last_notices = set(notices)

    def _was_touched(self, slide: Sighting) -> bool:
        """Tell whether its files have been touched since its job, although their sizes and times are the same."""
        job = self._store.latest(path=slide.path)
        return bool(slide.version and job and job.finished and job.version != slide.version)

    def _compare_bytes(self, touched: list[Sighting]) -> None:
        """Queue the slides that now hold other bytes, last touched first.

        Copying a folder touches all its slides. New slides must not wait for those, so one look reads only a few.
        """
        deadline = time.monotonic() + self._settings.settle / LOOKS_WHILE_SETTLING
        for slide in reversed(touched):
            assert slide.version
            job = self._store.latest(path=slide.path)
            if job and job.sha256 and job.sha256 == sha256_of(self._scorer.inputs / slide.path, threading.Event()):
                self._store.confirm(job, slide.version)
            else:
                self._queue(slide)
            if time.monotonic() > deadline:
                return

    def _current_jobs(self, slide: Sighting) -> list[Job]:
        """Return the slide's last job, or each model's last in its panel, if they are of the slide as it is now."""
        job = self._store.latest(digest=slide.digest)
        if job is None or job.path != slide.path:
            return []
        newest = self._store.latest(path=slide.path)
        if newest is None or newest.id != job.id:  # an earlier scan has been put back
            return []
        return self._store.of_submission(job.panel) if job.panel else [job]

    def _is_worth_repeating(self, job: Job, slide: Sighting) -> bool:
        has_waited = time.time() - (job.finished or 0) >= RETRY_AFTER
        was_unlocked = "unreadable" in job.codes and slide.touched / 1e9 > job.created  # such as by new permissions
        return ((_may_mend(job) and has_waited) or was_unlocked) and self._store.tries(job) < MOST_TRIES

    def _jobs_under_other_names(self, slide: Sighting) -> list[Job]:
        """Return the jobs that a DICOM series was given before it had all its files."""
        paths = self._place.earlier_paths(slide, lambda path: self._store.latest(path=path) is not None)
        newest = [self._store.latest(path=path) for path in paths]
        return [job for last in newest if last for job in self._store.of_submission(last.submission)]

    def _slide_folder(self, slide: Sighting) -> Path:
        """Return the slide's folder. It keeps that for good, so a.svs and a.ndpi never overwrite each other."""
        earlier = self._store.latest(path=slide.path)
        if earlier:
            return earlier.slide_folder
        folder = slide.path.with_name(slide.name)
        number = 1
        while self._store.is_slide_folder(folder):
            number += 1
            folder = slide.path.with_name(f"{slide.name} ({number})")
        return folder


def _may_mend(job: Job) -> bool:
    """Tell whether another try may give a score, for a slide that is still listed as it was."""
    return (job.outcome == "error" and "crashed" not in job.codes) or "not_in_store" in job.codes


def _describe(job: Job) -> dict[str, Any]:
    return job.describe() | {"path": job.url or str(job.path), "folder": str(job.folder)}

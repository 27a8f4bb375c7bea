"""Jobs in the database. Each change is all or none, so a kill at any moment leaves a job in one state or the next."""

import json
import os
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from cattctl import Result
from cattctl.service import audit, state
from cattctl.service.database import Database
from cattctl.service.job import MOST_STARTS, PRIORITIES, Job, Priority
from cattctl.service.listing import Filter, Order, Page, Place, count_starting_with, first_places

FIELDS = [field.name for field in fields(Job)]
COLUMNS = ", ".join(f'"{name}"' for name in FIELDS)
JSON_FIELDS = ("roi", "order", "result")


class Store:
    """The jobs in the job database, and the audit log beside it. Threads may share it."""

    def __init__(self, path: Path) -> None:
        self.database = Database(path)
        self._audit_log = path.with_name(state.AUDIT_LOG)
        self._run = self.database.run
        # A kill leaves jobs running. They keep the start that it cost them.
        self._run("UPDATE jobs SET state = 'queued', started = NULL WHERE finished IS NULL AND state = 'running'")

    def close(self) -> None:
        """Close the database, and let another process have it."""
        self.database.close()

    def add(self, *jobs: Job) -> None:
        """Store new jobs: all of them, or none."""
        statement = f"INSERT INTO jobs ({COLUMNS}, status) VALUES ({_marks(FIELDS)}, ?)"
        with self.database.transaction():
            for job in jobs:
                self._run(statement, *(_stored(job, name) for name in FIELDS), job.status)

    def latest(self, **equal: str | Path | None) -> Job | None:
        """Return the newest job with a value in one column, as in `latest(key="k")`. None matches no job."""
        ((column, value),) = equal.items()
        return self._first(f"{column} = ? ORDER BY number DESC", value)

    def with_external_id(self, external_id: str) -> list[Job]:
        """Return all the jobs that have this external id, oldest first."""
        return self._all("external_id = ? ORDER BY number", external_id)

    def page(self, wanted: Filter, order: Order, after: Place | None, limit: int, now: float) -> Page:
        """Return up to `limit` jobs of a list: its first, or those that come after a place."""
        with self.database.lock:
            places = first_places(self.database, wanted, order, after, limit + 1, now)
            shown = places[:limit]
            jobs = [job for place in shown for job in self._all("number = ?", place.number)]
        return Page(jobs, shown[-1].cursor if len(places) > limit else None)

    def count_starting_with(self, prefix: str, most: int) -> int:
        """Count, up to `most`, the jobs whose external id or accession number starts so."""
        return count_starting_with(self.database, prefix, most)

    def of_submission(self, submission: str) -> list[Job]:
        """Return the newest job of each of a submission's models, oldest first."""
        newest = {job.model: job for job in self._all("id = ? OR panel = ? ORDER BY number", submission, submission)}
        return list(newest.values())

    def is_slide_folder(self, folder: Path) -> bool:
        """Tell whether a job has this as its slide's folder."""
        within = os.fsencode(folder) + b"/"
        beyond = os.fsencode(folder) + b"0"  # the byte after a slash
        panels = self._all("folder > ? AND folder < ? AND panel IS NOT NULL", within, beyond)
        return bool(self.latest(folder=folder)) or any(job.slide_folder == folder for job in panels)

    def last_result(self, job: Job) -> Result | None:
        """Return the newest result that a job for the same slide left in this job's folder, or with its model."""
        column, slide = ("url", job.url) if job.url else ("path", job.path)
        where = f"{column} = ? AND (+folder = ? OR +model = ?) AND result IS NOT NULL ORDER BY number DESC"
        last = self._first(where, slide, job.folder, job.model)
        return Result.from_dict(last.result) if last and last.result else None

    def tries(self, job: Job) -> int:
        """Return how many jobs there have been for this job's slide, with these very bytes."""
        if job.panel:
            return self._count("digest = ? AND sha256 IS ? AND model = ?", job.digest, job.sha256, job.model)
        return self._count("digest = ? AND sha256 IS ?", job.digest, job.sha256)

    def confirm(self, job: Job, version: str) -> None:
        """Note that the job's slide, in this version of its files, still holds the bytes that were scored."""
        self._run("UPDATE jobs SET version = ? WHERE id = ?", version, job.id)

    def unfinished(self) -> int:
        """Count the jobs that are queued or running."""
        return self._count("finished IS NULL")

    def places_taken(self) -> int:
        """Count the submissions that have an unfinished job."""
        [(count,)] = self._run("SELECT count(DISTINCT coalesce(panel, id)) FROM jobs WHERE finished IS NULL")
        return int(count)

    def next_in_line(
        self, passing: Collection[str] = (), *, stores: Collection[str] = (), untried: bool = False
    ) -> Job | None:
        """Return the oldest of the most urgent unfinished jobs, passing those with these ids and those that wait.

        It also passes those whose URLs start with one of `stores`, and with `untried` all that were ever postponed.
        Nothing may start while the audit log is behind: if that cannot be written, this raises OSError.
        """
        self._write_audit_log()
        is_ready = f"finished IS NULL AND coalesce(not_before, 0) <= ? AND id NOT IN ({_marks(passing)})"
        is_ready += " AND instr(url, ?) IS NOT 1" * len(stores)
        if untried:
            is_ready += " AND waits = 0"
        values = time.time(), *passing, *stores
        for priority in PRIORITIES:
            if job := self._first(f"priority = ? AND {is_ready} ORDER BY number", priority, *values):
                return job
        return None

    def start(self, job: Job) -> list[Job]:
        """Mark a job as running, with the rest of its panel, and return them.

        A job's last start is alone, so that a model that kills the process does not take the others with it.
        """
        panel = job.panel if job.starts + 1 < MOST_STARTS else None
        chosen = "(id = ? OR panel = ?) AND finished IS NULL"
        changes = "state = 'running', starts = starts + 1, started = ?"
        self._run(f"UPDATE jobs SET {changes} WHERE {chosen}", time.time(), job.id, panel)
        return self._all(f"{chosen} ORDER BY number", job.id, panel)

    def prioritise(self, submission: str, priority: Priority) -> None:
        """Give a priority to a submission's unfinished jobs."""
        chosen = "(id = ? OR panel = ?) AND finished IS NULL"
        self._run(f"UPDATE jobs SET priority = ? WHERE {chosen}", priority, submission, submission)

    def put_back(self, job: Job) -> None:
        """Queue a running job again after an orderly stop, which does not count as one of its starts."""
        changes = "state = 'queued', starts = starts - 1, started = NULL"
        self._run(f"UPDATE jobs SET {changes} WHERE id = ? AND finished IS NULL", job.id)

    def postpone(self, job: Job, until: float) -> None:
        """Put a running job back, and let the others pass it until a time."""
        with self.database.transaction():
            self.put_back(job)
            self._run("UPDATE jobs SET waits = waits + 1, not_before = ? WHERE id = ?", until, job.id)

    def finish(self, job: Job, destinations: Collection[str] = ()) -> Job | None:
        """Store how a job ended, and return it. Its result is then owed to each of the named destinations.

        A job ends once, so this returns None if it has ended already.
        """
        job = replace(job, finished=time.time())
        with self.database.lock:  # so that nobody sees the job's end before its audit line
            if not self._count("id = ? AND finished IS NULL", job.id):
                return None
            self._store_end(job, destinations)
            with suppress(OSError):  # `next_in_line` will raise it
                self._write_audit_log()
        return job

    def next_expired(self, before: float, destinations: Collection[str]) -> Job | None:
        """Return a job that ended before this time, and owes nothing to any of the named destinations."""
        owed = (
            f"SELECT 1 FROM deliveries WHERE job = jobs.id AND due NOT NULL AND destination IN ({_marks(destinations)})"
        )
        return self._first(f"finished < ? AND NOT EXISTS ({owed})", before, *destinations)

    def delete(self, job: Job) -> bool:
        """Delete a job and its deliveries, and return whether it was there. Its folder is noted, to be removed."""
        with self.database.transaction():
            self._run("INSERT INTO deleted SELECT id, coalesce(panel, id), folder FROM jobs WHERE id = ?", job.id)
            was_there = bool(self._count("id = ?", job.id))
            self._run("DELETE FROM jobs WHERE id = ?", job.id)
            self.database.needs_scrub = True
        return was_there

    def remains_of(self, submission: str) -> tuple[list[Job], dict[str, Path]]:
        """Return a submission's jobs, and by their ids the folders that its deleted jobs may have left."""
        with self.database.lock:
            deleted = self._run("SELECT job, folder FROM deleted WHERE submission = ?", submission)
            return self.of_submission(submission), {job_id: Path(os.fsdecode(folder)) for job_id, folder in deleted}

    def forget_deleted(self, ids: Collection[str]) -> None:
        """Note that these deleted jobs' files are gone too."""
        self._run(f"DELETE FROM deleted WHERE job IN ({_marks(ids)})", *ids)
        self.database.needs_scrub = True

    def cut_short(self) -> set[str]:
        """Return the submissions that have a job that was cancelled, or one whose deletion is not complete."""
        cancelled = f"SELECT coalesce(panel, id) FROM jobs WHERE priority IN ({_marks(PRIORITIES)}) AND state = ?"
        rows = self._run(f"{cancelled} UNION SELECT submission FROM deleted", *PRIORITIES, "cancelled")
        return {submission for (submission,) in rows}

    def _store_end(self, job: Job, destinations: Collection[str]) -> None:
        changed = ("state", "status", "finished", "result", "folder", "sha256", "accession")
        assignments = ", ".join(f"{name} = ?" for name in changed)
        with self.database.transaction():
            self._run(f"UPDATE jobs SET {assignments} WHERE id = ?", *(_stored(job, name) for name in changed), job.id)
            self._run("INSERT INTO unlogged (line) VALUES (?)", audit.line_for(job))
            for name in destinations:
                self._run("INSERT INTO deliveries (job, destination, due) VALUES (?, ?, ?)", job.id, name, job.finished)

    def _write_audit_log(self) -> None:
        with self.database.lock:
            for number, line in self._run("SELECT number, line FROM unlogged ORDER BY number"):
                audit.append(self._audit_log, line)
                self._run("DELETE FROM unlogged WHERE number = ?", number)

    def _first(self, where: str, *values: object) -> Job | None:
        return next(iter(self._all(f"{where} LIMIT 1", *values)), None)

    def _all(self, where: str, *values: object) -> list[Job]:
        return [_as_job(row) for row in self._run(f"SELECT {COLUMNS} FROM jobs WHERE {where}", *values)]

    def _count(self, where: str, *values: object) -> int:
        [(count,)] = self._run(f"SELECT count(*) FROM jobs WHERE {where}", *values)
        return int(count)


def _marks(values: Collection[object]) -> str:
    return ", ".join("?" for _ in values)


def _stored(job: Job, name: str) -> object:
    """Return one of a job's fields as its column holds it."""
    value = getattr(job, name)
    return json.dumps(value) if name in JSON_FIELDS and value is not None else value


def _as_job(values: tuple[Any, ...]) -> Job:
    row = dict(zip(FIELDS, values, strict=True))
    row["path"] = Path(os.fsdecode(row["path"]))
    row["folder"] = Path(os.fsdecode(row["folder"]))
    for name in JSON_FIELDS:
        if row[name] is not None:
            row[name] = json.loads(row[name])
    return Job(**row)

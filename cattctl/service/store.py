"""Jobs in SQLite. Each change is one statement, so a kill at any moment leaves a job in one state or the next."""

import fcntl
import json
import os
import sqlite3
import threading
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from cattctl import CattctlError, Result
from cattctl.service import audit, state
from cattctl.service.job import Job

FORMAT = 1
SCHEMA = f"""
BEGIN;
CREATE TABLE jobs (
    number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, model TEXT NOT NULL, path BLOB NOT NULL, folder BLOB NOT NULL,
    digest TEXT NOT NULL, key TEXT UNIQUE, stamp TEXT, sha256 TEXT, slide_mpp REAL, external_id TEXT,
    state TEXT NOT NULL, starts INTEGER NOT NULL, created REAL NOT NULL, finished REAL, result TEXT,
    calls INTEGER NOT NULL,
    call_due REAL,  -- while its callback is owed
    unlogged TEXT   -- its audit line, until that is in the log
);
CREATE INDEX by_path ON jobs (path);
CREATE INDEX by_folder ON jobs (folder);
CREATE INDEX by_digest ON jobs (digest);
CREATE INDEX by_finished ON jobs (finished);
CREATE INDEX by_call_due ON jobs (call_due) WHERE call_due IS NOT NULL;
CREATE INDEX by_unlogged ON jobs (finished) WHERE unlogged IS NOT NULL;
PRAGMA user_version = {FORMAT};
COMMIT;
"""
COLUMNS = [field.name for field in fields(Job)]


class Store:
    """One process has it at a time, and its threads share it."""

    def __init__(self, path: Path) -> None:
        self._log, self._lock = path.with_name(state.AUDIT_LOG), threading.RLock()
        state.make_private(path.parent)
        with ExitStack() as cleanup:
            try:
                lock = cleanup.enter_context(open(path.with_name(state.LOCK), "a", opener=state.private_opener))
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                open(path, "a", opener=state.private_opener).close()  # SQLite would let anyone read a new one
                connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
                self._database = cleanup.enter_context(closing(connection))
                [(version,)] = self._run("PRAGMA user_version")
                if version > FORMAT:
                    raise CattctlError(f"{path} is of format {version}, and this release reads {FORMAT}. Upgrade.")
                if not version:
                    connection.executescript(SCHEMA)
                # Format 1 may lack this column, and a release that does not know it leaves it empty.
                if not self._run("SELECT 1 FROM pragma_table_info('jobs') WHERE name = 'version'"):
                    self._run("ALTER TABLE jobs ADD COLUMN version TEXT")
                self._run("PRAGMA secure_delete = ON")  # or an expired job's names would stay in the file
                self._run("PRAGMA synchronous = EXTRA")
            except BlockingIOError:
                raise CattctlError(f"Another cattctl is using {path.parent}. Give each its own --state.") from None
            except sqlite3.Error as error:
                raise CattctlError(f"{path} cannot be used: {error}.") from error
            self._cleanup = cleanup.pop_all()

    def close(self) -> None:
        with self._lock:
            self._cleanup.close()

    def require_writable(self) -> None:
        """Raise sqlite3.Error unless the database can be changed now. It is left as it was."""
        with self._lock:
            try:
                self._run("BEGIN IMMEDIATE")
                self._run(f"PRAGMA user_version = {FORMAT}")
            finally:
                self._database.rollback()

    def add(self, job: Job) -> None:
        row = vars(job) | {"path": os.fsencode(job.path), "folder": os.fsencode(job.folder)}
        self._run(f"INSERT INTO jobs ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})", *row.values())

    def latest(self, **equal: str | Path | None) -> Job | None:
        """The newest job with this value in this column."""
        ((column, value),) = equal.items()
        value_as_stored = os.fsencode(value) if isinstance(value, Path) else value
        return self._first(f"{column} = ? ORDER BY number DESC", value_as_stored)

    def last_result(self, job: Job) -> Result | None:
        """Return the newest result that a job for the same slide left in this job's folder."""
        place = os.fsencode(job.path), os.fsencode(job.folder)
        last = self._first("path = ? AND folder = ? AND result IS NOT NULL ORDER BY number DESC", *place)
        return Result.from_dict(last.result) if last and last.result else None

    def tries(self, job: Job) -> int:
        """Return how many jobs there have been for this job's slide, with these very bytes."""
        return self._count("digest = ? AND sha256 IS ?", job.digest, job.sha256)

    def confirm(self, job: Job, version: str) -> None:
        """Note that the job's slide, in this version of its files, still holds the bytes that were scored."""
        self._run("UPDATE jobs SET version = ? WHERE id = ?", version, job.id)

    def unfinished(self) -> int:
        return self._count("finished IS NULL")

    def start_next(self) -> Job | None:
        """The oldest, which may be one that a kill left running. Nothing starts while the audit log is behind."""
        with self._lock:
            self._write_log()
            if not (job := self._first("finished IS NULL ORDER BY number")):
                return None
            self._run("UPDATE jobs SET state = 'running', starts = starts + 1 WHERE id = ?", job.id)
        return replace(job, state="running", starts=job.starts + 1)

    def put_back(self, job: Job) -> None:
        """An orderly stop is not held against it."""
        self._run("UPDATE jobs SET state = 'queued', starts = starts - 1 WHERE id = ? AND finished IS NULL", job.id)

    def finish(self, job: Job, call_back: bool = False) -> Job | None:
        """None if it has ended already, for a job ends once."""
        job = replace(job, finished=time.time())
        row = {
            "state": job.state,
            "finished": job.finished,
            "result": job.result and json.dumps(job.result),
            "folder": os.fsencode(job.folder),
            "sha256": job.sha256,
            "unlogged": audit.line_for(job),
            "call_due": job.finished if call_back else None,
        }
        with self._lock:
            if not self._count("id = ? AND finished IS NULL", job.id):
                return None
            changes = ", ".join(f"{column} = ?" for column in row)
            self._run(f"UPDATE jobs SET {changes} WHERE id = ?", *row.values(), job.id)
            with suppress(OSError):  # `start_next` will raise it
                self._write_log()
        return job

    def next_call(self) -> Job | None:
        return self._first("call_due <= ? ORDER BY call_due", time.time())

    def called(self, job: Job, again: float | None) -> None:
        self._run("UPDATE jobs SET calls = calls + ?, call_due = ? WHERE id = ?", again is not None, again, job.id)

    def calls_owed(self) -> int:
        return self._count("call_due IS NOT NULL")

    def next_expired(self, before: float, spare_calls: bool) -> Job | None:
        return self._first(
            "finished < ? AND unlogged IS NULL AND NOT (? AND call_due IS NOT NULL)", before, spare_calls
        )

    def forget(self, job: Job) -> None:
        self._run("DELETE FROM jobs WHERE id = ?", job.id)

    def _write_log(self) -> None:
        for job_id, line in self._run("SELECT id, unlogged FROM jobs WHERE unlogged IS NOT NULL ORDER BY finished"):
            audit.append(self._log, line)
            self._run("UPDATE jobs SET unlogged = NULL WHERE id = ?", job_id)

    def _first(self, where: str, *values: object) -> Job | None:
        if not (rows := self._run(f"SELECT {', '.join(COLUMNS)} FROM jobs WHERE {where} LIMIT 1", *values)):
            return None
        row = dict(zip(COLUMNS, rows[0], strict=True))
        row |= {name: Path(os.fsdecode(row[name])) for name in ("path", "folder")}
        return Job(**row | {"result": row["result"] and json.loads(row["result"])})

    def _count(self, where: str, *values: object) -> int:
        return int(self._run(f"SELECT count(*) FROM jobs WHERE {where}", *values)[0][0])

    def _run(self, statement: str, *values: object) -> list[Any]:
        with self._lock:
            return self._database.execute(statement, values).fetchall()

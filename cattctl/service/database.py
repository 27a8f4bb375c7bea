"""The job database's file: who may open it, its tables, and bringing an older one up to date."""

import fcntl
import json
import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from cattctl import CattctlError
from cattctl.service import state

FORMAT = 2
CALLBACK = "callback"  # the name of the only destination that format 1 had

# `Job` explains the columns of jobs. The long ones come last, so that reading the others does not touch them.
TABLES = (
    """CREATE TABLE jobs (
        number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, model TEXT NOT NULL,
        path BLOB NOT NULL, url TEXT, folder BLOB NOT NULL, digest TEXT NOT NULL, key TEXT UNIQUE,
        stamp TEXT, version TEXT, sha256 TEXT, slide_mpp REAL, external_id TEXT, accession TEXT, submitter TEXT,
        panel TEXT, priority TEXT NOT NULL DEFAULT 'routine', state TEXT NOT NULL, status TEXT,
        starts INTEGER NOT NULL, waits INTEGER NOT NULL DEFAULT 0, not_before REAL,
        created REAL NOT NULL, started REAL, finished REAL,
        "order" TEXT, result TEXT, roi TEXT
    )""",
    # A row for each result and destination. Its state is owed, delivered or given_up, and only an owed one is due.
    """CREATE TABLE deliveries (
        job TEXT NOT NULL REFERENCES jobs (id) ON DELETE CASCADE, destination TEXT NOT NULL,
        state TEXT NOT NULL DEFAULT 'owed', due REAL, failures INTEGER NOT NULL DEFAULT 0, problem TEXT, ended REAL,
        PRIMARY KEY (job, destination)
    )""",
    # Audit lines, until they are in the log.
    "CREATE TABLE unlogged (number INTEGER PRIMARY KEY, line TEXT NOT NULL)",
    # Jobs that have been deleted, until their files have been too.
    "CREATE TABLE deleted (job TEXT PRIMARY KEY, submission TEXT NOT NULL, folder BLOB NOT NULL)",
)
INDEXES = (
    "CREATE INDEX by_path ON jobs (path)",
    "CREATE INDEX by_url ON jobs (url) WHERE url IS NOT NULL",
    "CREATE INDEX by_folder ON jobs (folder)",
    "CREATE INDEX by_digest ON jobs (digest)",
    "CREATE INDEX by_panel ON jobs (panel) WHERE panel IS NOT NULL",
    "CREATE INDEX by_finished ON jobs (finished) WHERE finished IS NOT NULL",
    "CREATE INDEX by_turn ON jobs (priority) WHERE finished IS NULL",
    # listing.py reads these four.
    "CREATE INDEX by_group ON jobs (priority, state, status, created)",
    "CREATE INDEX by_model ON jobs (model, priority, state, status, created)",
    "CREATE INDEX by_external_id ON jobs (external_id, priority, state, status, created) WHERE external_id IS NOT NULL",
    "CREATE INDEX by_accession ON jobs (accession, priority, state, status, created) WHERE accession IS NOT NULL",
    "CREATE INDEX by_due ON deliveries (destination, due) WHERE due IS NOT NULL",
)


class Database:
    """An open job database. One process has it at a time, and its threads share it."""

    def __init__(self, path: Path) -> None:
        self.lock = threading.RLock()  # hold it to keep other threads from coming between statements
        self.needs_scrub = False
        state.make_private(path.parent)
        with ExitStack() as cleanup:
            lock_file = cleanup.enter_context(open(path.with_name(state.LOCK), "a", opener=state.private_opener))
            try:
                fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                message = f"Another cattctl is using {path.parent}. Give each its own state folder (--state)."
                raise CattctlError(message) from None
            open(path, "a", opener=state.private_opener).close()  # SQLite would let anyone read a new one
            try:
                connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
                self._connection = cleanup.enter_context(closing(connection))
                self._prepare(path)
            except sqlite3.Error as error:
                raise CattctlError(f"{path} cannot be used: {error}.") from error
            self._cleanup = cleanup.pop_all()

    def close(self) -> None:
        """Close the database, and let another process have it."""
        with self.lock:
            self._cleanup.close()

    def run(self, statement: str, *values: object) -> list[Any]:
        """Run a statement, and return its rows. A path is stored as bytes, since it need not be valid Unicode."""
        stored = [os.fsencode(value) if isinstance(value, Path) else value for value in values]
        with self.lock:
            return self._connection.execute(statement, stored).fetchall()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Make the block's changes all or none, even if the process is killed."""
        with self.lock:
            try:
                self.run("BEGIN IMMEDIATE")
                yield
                self.run("COMMIT")
            finally:
                self._connection.rollback()

    def scrub(self) -> None:
        """Write the file anew if it may hold deleted text. Every other thread waits meanwhile.

        `secure_delete` overwrites a row, but not the copies that SQLite left behind when it moved it between pages.
        """
        with self.lock:
            if self.needs_scrub:
                self.run("VACUUM")
                self.needs_scrub = False

    def require_writable(self) -> None:
        """Raise sqlite3.Error unless the database can be changed now. It is left as it was."""
        with self.lock:
            try:
                self.run("BEGIN IMMEDIATE")
                self.run(f"PRAGMA user_version = {FORMAT}")
            finally:
                self._connection.rollback()

    def _prepare(self, path: Path) -> None:
        """Make the tables in a new database, or bring an existing one to the present format."""
        [(version,)] = self.run("PRAGMA user_version")
        if version > FORMAT:
            raise CattctlError(f"{path} is of format {version}, and this release reads {FORMAT}. Upgrade cattctl.")
        self.needs_scrub = version > 0  # The last process may have stopped soon after a deletion.
        self.run("PRAGMA secure_delete = ON")  # or a deleted job's names would stay in the file
        self.run("PRAGMA synchronous = EXTRA")
        self.run("PRAGMA foreign_keys = ON")
        if version == FORMAT:
            return
        with self.transaction():
            if version == 1:
                self.run("ALTER TABLE jobs RENAME TO jobs_1")
            for table in TABLES:
                self.run(table)
            if version == 1:
                self._copy_format_1()
                self.run("DROP TABLE jobs_1")  # with its indexes, whose names are needed
            for index in INDEXES:
                self.run(index)
            self.run(f"PRAGMA user_version = {FORMAT}")

    def _copy_format_1(self) -> None:
        """Fill the tables from format 1's only table, which also held what a job owed."""
        # SQLite's own JSON functions refuse some of what Python writes, such as NaN.
        self._connection.create_function("status_of", 1, lambda result: result and json.loads(result)["status"])
        shared = ", ".join(self._columns_of("jobs_1") & self._columns_of("jobs"))
        self.run(f"INSERT INTO jobs ({shared}, status) SELECT {shared}, status_of(result) FROM jobs_1")
        owed = "SELECT id, ?, call_due, calls FROM jobs_1 WHERE call_due NOT NULL"
        self.run(f"INSERT INTO deliveries (job, destination, due, failures) {owed}", CALLBACK)
        self.run("INSERT INTO unlogged (line) SELECT unlogged FROM jobs_1 WHERE unlogged NOT NULL ORDER BY finished")

    def _columns_of(self, table: str) -> set[str]:
        return {name for (name,) in self.run("SELECT name FROM pragma_table_info(?)", table)}

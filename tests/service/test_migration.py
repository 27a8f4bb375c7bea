"""From the release's job database, of format 1, to the present one."""

import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from cattctl.service.database import FORMAT
from cattctl.service.listing import Filter
from cattctl.service.store import Store
from tests.service.parts import STORED, audit

# It opens copies of a database, each in a process that dies one statement later, until one gets to the end.
KILLED = """
import itertools, os, shutil, sys
from pathlib import Path
from cattctl.service.database import Database
original, run = Path(sys.argv[1]), Database.run
for last in itertools.count():
    copy = original.parent / f"killed {last:02}" / original.name
    copy.parent.mkdir()
    shutil.copy(original, copy)
    if os.fork() == 0:
        statements = itertools.count()
        def dying(self, *arguments):
            run(self, "PRAGMA cache_size = 1")  # so that a change reaches the file before it is committed
            return os._exit(9) if next(statements) == last else run(self, *arguments)
        Database.run = dying
        Database(copy)
        os._exit(0)
    if os.waitstatus_to_exitcode(os.wait()[1]) != 9:
        break
"""


@pytest.fixture(params=["serve/jobs.sqlite", "watch/watch.sqlite"], ids=["serve", "watch"])
def stored(request, tmp_path):
    """Return a copy of one of the release's databases, in which a callback and an audit line are owed."""
    path = tmp_path / request.param.partition("/")[2]
    shutil.copy(STORED / "jobs-1" / request.param, path)
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("""UPDATE jobs SET calls = 3, call_due = 7.5, unlogged = '{"job": "late"}' WHERE number = 1""")
    return path


def rows_of(path, table):
    with closing(sqlite3.connect(path)) as database:
        database.row_factory = sqlite3.Row
        return [dict(row) for row in database.execute(f"SELECT * FROM {table}")]


def dump_of(path):
    with closing(sqlite3.connect(path)) as database:
        return database.execute("PRAGMA user_version").fetchone()[0], list(database.iterdump())


def test_everything_is_kept(stored):
    before = rows_of(stored, "jobs")
    with closing(Store(stored)) as store:
        assert [job.id for job in store.page(Filter(status="review"), "urgent", None, 9, now=0).jobs] == [
            before[0]["id"]
        ]
        store.next_in_line()
    assert audit(stored.parent) == [{"job": "late"}]
    (delivery,) = rows_of(stored, "deliveries")
    owed = {"job": before[0]["id"], "destination": "callback", "state": "owed", "due": 7.5, "failures": 3}
    assert delivery.items() >= owed.items()
    for old, new in zip(before, rows_of(stored, "jobs"), strict=True):
        assert {name for name in old if old[name] != new.get(name, ())} == {"calls", "call_due", "unlogged"}
        assert (new["priority"], new["status"]) == ("routine", old["result"] and json.loads(old["result"])["status"])


def test_a_kill_at_any_moment_leaves_the_old_database_whole(stored):
    subprocess.run([sys.executable, "-c", KILLED, stored], check=True, timeout=120)
    *killed, whole = sorted(stored.parent.glob(f"killed */{stored.name}"))
    assert sum(path.read_bytes() != stored.read_bytes() for path in killed) > 10  # so there is something to undo
    assert [path for path in killed if dump_of(path) != dump_of(stored)] == []
    Store(killed[-1]).close()
    assert dump_of(killed[-1]) == dump_of(whole) and dump_of(whole)[0] == FORMAT

"""What is stored. tests/stored/jobs-1 and jobs-2 must open for ever: never remake them."""

import json
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from cattctl import CattctlError, Engine, Result
from cattctl.service import audit as audit_log
from cattctl.service.database import FORMAT
from cattctl.service.delivery.callback import Callback
from cattctl.service.job import Job
from cattctl.service.store import Store
from tests.service.parts import STORED, audit, receiving, until


def test_a_stored_service_of_format_2_keeps_what_that_format_added(serve, state):
    shutil.copytree(STORED / "jobs-2/serve", state)
    with closing(Store(state / "jobs.sqlite")) as store:
        remote = store.latest(url="s3://slides/third.svs")
        assert (remote.state, remote.submitter, remote.roi["type"]) == ("cancelled", "lis", "Polygon")
    features = (STORED / "features-3/slide.h5").read_bytes()
    with (
        Engine(STORED / "bundle-5/slide.catt") as engine,
        receiving() as receiver,
        serve({"model": engine}, keep_days=1e6, destinations=[Callback(receiver.url)]) as client,
    ):
        first = client.upload(features, key="done", name="first.h5", external_id="LIS-1", accession="S-1")
        second = client.upload(features, key="queued", name="second.h5", external_id="LIS-2", priority="stat")
        assert (first.status_code, second.status_code) == (200, 200)
        then, now = (client.ended(job)["result"]["probabilities"] for job in (first, second))
        assert now == pytest.approx(then, abs=1e-4)
        assert [job["accession"] for job in client.get("/v1/jobs?order=urgent").json()["jobs"]] == [None, "S-1", None]
        until(lambda: {body["external_id"] for *_, body in receiver.calls} == {"LIS-1", "LIS-2"})


def test_a_stored_service_keeps_its_keys_results_queue_and_owed_callbacks(serve, smallest, state):
    shutil.copytree(STORED / "jobs-1/serve", state)
    features = (STORED / "features-2/slide.h5").read_bytes()
    with (
        receiving() as receiver,
        serve({"model": smallest}, keep_days=1e6, destinations=[Callback(receiver.url)]) as client,
    ):
        first = client.upload(features, key="done", name="first.h5", external_id="LIS-1")
        second = client.upload(features, key="queued", name="second.h5", external_id="LIS-2")
        assert (first.status_code, second.status_code) == (200, 200)
        then, now = (Result.from_dict(client.ended(job)["result"]) for job in (first, second))
        assert now.probabilities == pytest.approx(then.probabilities, abs=1e-4)
        assert client.get(first.headers["Location"] + "/files/result.json").json()["slide"] == "first"
        until(lambda: {body["external_id"] for *_, body in receiver.calls} == {"LIS-1", "LIS-2"})
    stored, added = audit(state)
    assert added.keys() >= stored.keys() and added["slide_sha256"] == stored["slide_sha256"]


def test_a_newer_or_damaged_database_is_refused_and_left_alone(tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "jobs.sqlite")) as database:
        database.execute(f"PRAGMA user_version = {FORMAT + 1}")
    for contents, message in ((path.read_bytes(), f"format {FORMAT + 1}"), (b"text" * 100, "not a database")):
        path.write_bytes(contents)
        with pytest.raises(CattctlError, match=message):
            Store(path)
        assert path.read_bytes() == contents


@pytest.mark.parametrize("written", [0, 20, None], ids=["none", "some", "all"])
def test_a_kill_while_the_audit_log_is_written_leaves_one_whole_line(tmp_path, monkeypatch, written):
    def dying(path, line):
        path.write_text(f"{line}\n"[:written])
        raise SystemExit

    job = Job(model="m", path=Path("a.svs"), folder=Path("a"), digest="")
    with closing(Store(tmp_path / "jobs.sqlite")) as store, monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(audit_log, "append", dying)
        store.add(job)
        store.finish(replace(job, state="cancelled"))
    with closing(Store(tmp_path / "jobs.sqlite")) as store:
        assert store.next_in_line() is None and store.finish(job) is None
    *torn, last = (tmp_path / "audit.jsonl").read_text().splitlines()
    assert json.loads(last)["job"] == job.id and torn == ([last[:written]] if written else [])

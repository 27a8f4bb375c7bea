"""One slide for several models, in the service. Each model has a job of its own."""

import json
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.service import Server
from cattctl import Panel
from cattctl.service.delivery.callback import Callback
from cattctl.service.http.service import Service, Settings
from cattctl.service.job import Job, for_each_model
from cattctl.service.state import RESULTS, SERVICE_DATABASE
from cattctl.service.store import Store
from tests.helpers import renamed
from tests.service.parts import MODEL, audit, reasons, receiving, until

# The command, in which one function of cattctl is replaced.
PATCHED = """
import os
from cattctl import Panel
from cattctl.cli import main
from cattctl.service.store import Store
real = {function}
def patched(self, *arguments, **settings):
    if {condition}:
        os._exit(9)
    return real(self, *arguments, **settings)
{function} = patched
main()
"""


@pytest.fixture
def engines(gated):
    return {"er": gated, "pr": gated, "maps": gated}


@pytest.fixture
def passes(gated, monkeypatch):
    """Return the models of each call to a panel. The calls wait while the gate is shut."""
    calls = []
    real = Panel.infer_many

    def infer_many(panel, requests, cancel, **settings):
        calls.append(list(panel.engines))
        until(lambda: gated.gate.is_set() or cancel.is_set())
        return real(panel, requests, cancel=cancel, **settings)

    monkeypatch.setattr(Panel, "infer_many", infer_many)
    return calls


def jobs_of(response):
    return [{"id": job_id} for job_id in response.raise_for_status().json()["jobs"].values()]


@pytest.mark.parametrize("way", ["submit", "upload"])
def test_each_model_gets_a_job_a_callback_and_an_audit_line_from_one_pass(serve, engines, passes, state, way):
    with receiving() as receiver, serve(engines, max_queue=1, destinations=[Callback(receiver.url)]) as client:
        first = getattr(client, way)(key="k", models=["pr", "er"])
        ended = [client.ended(job) for job in jobs_of(first)]
        again = getattr(client, way)(key="k", models=["pr", "er"])
        assert (first.status_code, again.status_code, again.json()) == (202, 200, ended[0])
        assert [(job["model"], job["result"]["slide"]) for job in ended] == [("pr", "a/pr"), ("er", "a/er")]
        for job in ended:
            assert job["files"] == ["heatmap.png", "report.html", "result.json", "tiles.geojson"]
            assert client.get(f"/v1/jobs/{job['id']}/files/result.json").json() == job["result"]
        until(lambda: len(receiver.calls) == 2 and not any(state.glob("uploads/*")))
        until(lambda: 'cattctl_jobs_total{model="er",outcome="review"} 1' in client.get("/metrics").text)
        alone = client.ended(client.submit(model="er"))
    assert passes == [["pr", "er"]]
    assert [body for *_, body in receiver.calls[:2]] == ended
    assert [line["job"] for line in audit(state)] == [job["id"] for job in (*ended, alone)]
    assert alone.keys() == ended[0].keys() - {"model", "jobs"}
    assert (alone["result"]["slide"], alone["result"]["probabilities"]) == ("a", ended[1]["result"]["probabilities"])


def test_a_choice_of_models_that_cannot_be_met_is_refused(serve, engines):
    with serve(engines) as client:
        for fields, message in (
            ({"models": []}, "at least 1"),
            ({"models": ["er", "er"]}, "each once"),
            ({"models": ["er", "her2"]}, "er, pr, maps"),
            ({"models": ["er"], "model": "pr"}, "not both"),
            ({"models": ["er", "maps"]}, "folder called 'maps'"),
        ):
            answer = client.submit(**fields)
            assert answer.status_code == 422 and message in answer.json()["detail"]


def test_cancelling_one_job_leaves_the_others_their_upload_and_results(serve, engines, gated, passes, state):
    gated.gate.clear()
    with serve(engines) as client:
        for job in jobs_of(client.upload(models=["er", "pr"])):
            until(lambda: passes)
            client.post(f"/v1/jobs/{job['id']}/cancel").raise_for_status()
        er, pr = jobs_of(client.upload(models=["er", "pr"]))
        until(lambda: len(passes) == 2)  # so cancelling all has stopped the first pass
        client.post(f"/v1/jobs/{er['id']}/cancel").raise_for_status()
        gated.gate.set()
        assert (client.ended(er)["state"], client.ended(pr)["result"]["status"]) == ("cancelled", "review")
        until(lambda: not any(state.glob("uploads/*")) and not any(state.glob("results/*/a/er")))
    assert [path.parent.name for path in state.rglob("result.json")] == ["pr"]


def test_a_job_that_expires_takes_only_its_own_files(serve, engines, state):
    with serve(engines) as client:
        er, pr = (client.ended(job) for job in jobs_of(client.submit(models=["er", "pr"])))
    with closing(Store(state / SERVICE_DATABASE)) as store:
        service = Service(store, engines, Settings(state, [], 100, keep_days=1))
        for job, left in ((er, ["pr"]), (pr, [])):
            store._run("UPDATE jobs SET finished = ? WHERE id = ?", time.time() - 1e6, job["id"])
            assert service._expire_next()
            assert [path.parent.name for path in state.rglob("result.json")] == left
    assert not any(state.glob("results/*"))


def queue_in(server, root):
    """Leave two jobs for one slide in the state folder of a server that has not started yet."""
    with closing(Store(server.state / SERVICE_DATABASE)) as store:
        job = Job(model="", path=root / "a.svs", folder=Path(), digest="")
        jobs = for_each_model(replace(job, folder=RESULTS / job.id / "a"), {"er": "er", "pr": "pr"})
        store.add(*jobs)
    return [{"id": job.id} for job in jobs]


def dying(server, function, condition):
    program = PATCHED.format(function=function, condition=condition)
    arguments = server.command[server.command.index("serve") :]
    return subprocess.run([sys.executable, "-c", program, *arguments], timeout=60, capture_output=True).returncode


@pytest.fixture
def server(tmp_path, root):
    er, pr = renamed(MODEL, tmp_path, "er", "pr")
    return Server(tmp_path, "--model", er, "--model", pr, "--root", root, "--threads", 1)


def test_a_kill_between_two_jobs_ends_gives_each_exactly_one_result(server, root):
    jobs = queue_in(server, root)
    assert dying(server, "Store.finish", "arguments[0].model == 'pr'") == 9
    written = [path.read_text() for path in sorted(server.state.rglob("result.json"))]
    with server:
        assert [server.ended(job)["result"] for job in jobs] == list(map(json.loads, written))
    assert [line["job"] for line in server.audit()] == [job["id"] for job in jobs]


def test_a_model_that_kills_the_server_does_not_take_the_others_with_it(server, root):
    er, pr = queue_in(server, root)
    assert [dying(server, "Panel.infer_many", "'er' in self.engines") for _ in range(3)] == [9, 9, 9]
    with server:
        assert (reasons(server.ended(er)), server.ended(pr)["result"]["status"]) == (["crashed"], "review")
        assert server.ended(er)["result"]["slide"] == "a/er"

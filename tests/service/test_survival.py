"""The real command, killed and stopped."""

import shutil
import signal
import subprocess
import sys
from contextlib import closing

import pytest

from benchmarks.service import Server, flood, submit
from cattctl.service.job import Job
from cattctl.service.state import RESULTS, SERVICE_DATABASE
from cattctl.service.store import Store
from tests.helpers import cattctl
from tests.service.parts import MODEL, ROOT, SLIDE, STORED, TOKEN, reasons, until

# The command, with an engine that does something first.
PATCHED = """
import os, sys, time
from cattctl import Engine
from cattctl.cli import main
real = Engine.infer_many
def infer_many(self, requests, **settings):
    {}
    return real(self, requests, **settings)
Engine.infer_many = infer_many
main()
"""


def test_200_jobs_from_8_clients_each_get_one_result_through_two_kills(tmp_path, root):
    shutil.copy(STORED / "features-2/slide.h5", root / "a.h5")  # which is far quicker to score, having no heatmap
    with Server(tmp_path, "--model", MODEL, "--root", root, "--max-queue", 6, "--threads", 1) as server:
        jobs = []
        for name, numbers in (("a.svs", range(40)), ("a.h5", range(40, 200))):
            ended = flood(server, root / name, numbers, kill=True)
            assert ": review, uncertain." in server.log.read_text()  # so there was work left after the kill
            assert len({(job["result"]["status"], str(job["result"]["probabilities"])) for job in ended}) == 1
            assert ended[0]["result"]["status"] == "review"
            jobs += ended
        assert until(lambda: not any(server.state.glob("uploads/*")))
    assert [job["result"]["external_id"] for job in jobs] == [f"job {number}" for number in range(200)]
    ids = sorted(job["id"] for job in jobs)
    assert sorted(line["job"] for line in server.audit()) == ids
    assert sorted(path.parent.parent.name for path in server.state.rglob("result.json")) == ids


def test_a_slide_that_kills_the_server_is_given_up_and_the_queue_goes_on(tmp_path, root):
    go = tmp_path / "go"
    deadly = f"while requests[0].external_id == 'bad': os._exit(9) if os.path.exists({str(go)!r}) else time.sleep(0.02)"
    with Server(tmp_path, "--model", MODEL, "--root", root, program=["-c", PATCHED.format(deadly)]) as server:
        bad, good = (submit(server, root / "a.svs", name, upload=False) for name in ("bad", "good"))
        go.touch()
        assert server.process.wait(60) == 9
        assert [subprocess.run(server.command, timeout=60).returncode for _ in range(2)] == [9, 9]
        server.start()
        assert (reasons(server.ended(bad)), server.ended(good)["result"]["status"]) == (["crashed"], "review")


def test_a_slide_that_kills_the_server_as_it_is_read_ahead_spares_the_one_before_it(tmp_path, root):
    died = str(tmp_path / "died")
    pause = f"time.sleep(0.2 if os.path.exists({died!r}) else 60)"
    slow = f"tell = settings['progress']; settings['progress'] = lambda *counts: (tell(*counts), {pause})"
    deadly = f"{slow}; requests[0].name == 'bad' and open({died!r}, 'w') and os._exit(9)"
    server = Server(tmp_path, "--model", MODEL, "--threads", 1, program=["-c", PATCHED.format(deadly)])
    jobs = [Job(model="slide", path=SLIDE, folder=RESULTS / name, digest="") for name in ("good", "bad")]
    with closing(Store(server.state / SERVICE_DATABASE)) as store:
        store.add(*jobs)
    ended = []
    for _ in range(3):
        assert subprocess.run(server.command, timeout=60).returncode == 9
        ended.append([line["outcome"] for line in server.audit()])
    assert ended == [[], ["review"], ["review"]]
    with server:
        assert reasons(server.ended({"id": jobs[1].id})) == ["crashed"]


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_finishes_the_running_job_and_leaves_the_rest_queued(tmp_path, stop):
    slow = f"while 'Stopping' not in open({str(tmp_path / 'server.log')!r}).read(): time.sleep(0.02)"
    with Server(tmp_path, "--model", MODEL, program=["-c", PATCHED.format(slow)]) as server:
        first, _ = (submit(server, SLIDE, f"Jane Doe {number}", upload=True) for number in range(2))
        until(lambda: server.ask("GET", f"/v1/jobs/{first['id']}")["state"] == "running")
        server.process.send_signal(stop)
        assert server.process.wait(60) == 0
    assert [(line["job"], line["outcome"]) for line in server.audit()] == [(first["id"], "review")]
    assert len(list(server.state.glob("uploads/*"))) == 1
    assert not any(word in server.log.read_text() for word in ("Traceback", "Doe"))


def test_the_example_client_fetches_a_result_from_a_server_with_a_token(tmp_path, monkeypatch):
    (tmp_path / "token").write_text(TOKEN + "\n")
    with Server(tmp_path, "--model", MODEL, "--token-file", tmp_path / "token") as server:
        command = [sys.executable, ROOT / "examples/submit_slide.py", server.url, SLIDE, tmp_path / "out"]
        assert "Bearer" in subprocess.run(command, capture_output=True, text=True, timeout=60).stderr
        monkeypatch.setenv("CATTCTL_TOKEN", TOKEN)
        assert subprocess.check_output(command, text=True, timeout=60).startswith("review tumour The model")
        assert (tmp_path / "out/heatmap.png").exists()
        assert "Another cattctl" in cattctl("serve", "-m", MODEL, "--port", 0, "--state", server.state, status=1).stderr

"""Shards and a Ray cluster against one local run."""

import json
import os
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import Mock

import pytest
from click.testing import CliRunner

from cattctl import CattctlError
from cattctl.cli import machines, main
from cattctl.cluster.shares import Shares, share_out
from tests.formats import write_dicom
from tests.helpers import cattctl, json_lines, tissue, undated
from tests.ray_nodes import two_nodes

CODE = "--class-code", "tumour", "108369006", "SCT", "Neoplasm"
INPUTS = "a", "b"
NAMES = ["s00", "s01", "s02", "s03", "S00 (2)", "empty", "scan"]


def region(side):
    return json.dumps({"type": "Polygon", "coordinates": [[[0, 0], [side, 0], [side, 512], [0, 512], [0, 0]]]})


@pytest.fixture
def work(tmp_path, cohort, bundle, monkeypatch):
    """Relative paths to slides with a repeated name, a bad file and a DICOM series, and a region for each."""
    for folder in (*INPUTS, "regions"):
        (tmp_path / folder).mkdir()
    for number in range(4):
        shutil.copy(cohort / f"s{number:02}.svs", tmp_path / "a")
    shutil.copy(cohort / "s05.svs", tmp_path / "b/S00.svs")
    (tmp_path / "b/empty.svs").touch()
    write_dicom(tmp_path / "b/scan", tissue(512, 384), 0.5)
    for number, name in enumerate(NAMES):
        (tmp_path / f"regions/{name.split()[0]}.geojson").write_text(region(512 - 32 * number))
    shutil.copy(bundle, tmp_path / "m.catt")
    shutil.copy(bundle, tmp_path / "n.catt")
    monkeypatch.chdir(tmp_path)
    return *INPUTS, "-m", "m.catt", "--roi", "regions", "--json", "--threads", "1", "--no-isolate"


def untimed(results):
    return [result | {"seconds": None} for result in results]


def contents(folder):
    """Only a result's seconds and its report's date may differ, and so the hashes in its receipt."""

    def read(path):
        if path.name == ".complete":
            return json.loads(path.read_bytes())["key"]
        content = path.read_bytes()
        return untimed([json.loads(content)]) if path.name == "result.json" else undated(content)

    return {str(path.relative_to(folder)): read(path) for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize(("command", "numbers"), [("infer", (1, 2, 3)), ("extract", (0, 1, 2))])
def test_shards_together_give_the_files_of_one_run(work, command, numbers):
    local = json_lines(cattctl(command, *work, "-o", "local", status=1))
    assert [result["slide"] for result in local] == NAMES
    assert [result["status"] for result in local].count("rejected") == 1
    found = []
    for number in numbers:
        shard = CliRunner().invoke(main, [command, *work, "-o", "shards", "--shard", f"{number}/3"])
        results = json_lines(shard)
        assert len(results) < len(local)
        assert shard.exit_code == any(result["slide"] == "empty" for result in results)
        found += results
    assert untimed(sorted(found, key=lambda result: NAMES.index(result["slide"]))) == untimed(local)
    assert contents("shards") == contents("local")


def test_shards_of_several_models_together_give_the_files_of_one_run(work):
    command = "infer", *work, "-m", "n.catt"
    local = json_lines(cattctl(*command, "-o", "local", status=1))
    assert [result["slide"] for result in local] == [f"{name}/{model}" for name in NAMES for model in "mn"]
    for part in ("1/2", "2/2"):
        CliRunner().invoke(main, [*command, "-o", "shards", "--shard", part])
    assert contents("shards") == contents("local")


def test_a_shard_may_be_empty_but_not_misspelt(slide, bundle):
    printed = [cattctl("infer", slide, "-m", bundle, "--shard", part).stdout for part in ("1/2", "2/2")]
    assert printed.count("") == 1
    for wrong in ("3/2", "0/0", "-1/2", "2", "a/b"):
        assert "I/N" in cattctl("infer", slide, "-m", bundle, "--shard", wrong, status=2).stderr


def test_shards_lose_no_slide_when_the_folder_grows_between_their_starts(bundle, tmp_path):
    first = [f"s{number}" for number in range(12)]
    for name in first:
        (tmp_path / f"{name}.svs").touch()
    taken = []
    for number in (1, 2, 3):
        shard = cattctl("infer", tmp_path, "-m", bundle, "--json", "--no-isolate", "--shard", f"{number}/3", status=1)
        taken += [result["slide"] for result in json_lines(shard)]
        (tmp_path / f"added {number}.svs").touch()
    assert sorted(name for name in taken if name in first) == sorted(first)


@contextmanager
def client(nodes, *arguments, address=None):
    command = sys.executable, "-m", "cattctl", *arguments, "--ray", address or nodes.address
    with subprocess.Popen(command, env=nodes.environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


def outcome(process):
    printed, notices = process.communicate()
    assert process.returncode == 1, notices.decode()
    return [json.loads(line) for line in printed.splitlines()], notices.decode()


class Trap:
    """A region's file that is a pipe, so that the worker that reads it is held in the middle of its slide."""

    def __init__(self, name):
        self._path = Path(f"regions/{name}.geojson").resolve()
        self._region = self._path.read_text()
        self._path.unlink()
        os.mkfifo(self._path)
        self._pipe, self._caught = os.open(self._path, os.O_RDWR), {os.getpid()}

    def catch(self, client):
        while client.poll() is None:
            for process in {int(entry.name) for entry in Path("/proc").glob("[0-9]*")} - self._caught:
                with suppress(OSError):
                    if any(link.readlink() == self._path for link in Path(f"/proc/{process}/fd").iterdir()):
                        self._caught.add(process)
                        return process
            time.sleep(0.2)
        pytest.fail(client.stderr.read().decode())

    def remove(self):
        self._path.unlink()
        self._path.write_text(self._region)


@pytest.fixture
def collector(monkeypatch):
    """A socket on loopback, to which the environment tells Ray to post its usage statistics each second."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
        monkeypatch.setenv("RAY_USAGE_STATS_REPORT_INTERVAL_S", "1")
        monkeypatch.setenv("RAY_USAGE_STATS_REPORT_URL", f"http://127.0.0.1:{server.getsockname()[1]}/")
        yield server


def test_two_ray_nodes_give_the_files_of_a_local_run_though_a_worker_and_then_a_node_die(work, collector):
    scores = json_lines(cattctl("infer", *work, *CODE, "-o", "local", status=1))
    features = json_lines(cattctl("extract", *work, "-o", "local features", status=1))
    of_both = json_lines(cattctl("infer", *work, "-m", "n.catt", "-o", "local both", status=1))
    assert "scan/dicom/report.dcm" in contents("local") and len(contents("local features")) == 6
    with two_nodes() as nodes:
        traps = Trap("s02"), Trap("s03")
        with client(nodes, "infer", *work, *CODE, "--isolate", "-o", "ray") as run:
            workers = [trap.catch(run) for trap in traps]
            assert workers[0] != workers[1] and Path("ray/s01/result.json").exists()
            for trap in traps:
                trap.remove()
            nodes.lose_the_second()
            for worker in workers:
                with suppress(ProcessLookupError):
                    os.kill(worker, signal.SIGKILL)
            results, notices = outcome(run)
        assert untimed(results) == untimed(scores)
        assert contents("ray") == contents("local")
        assert "A worker died on s02" in notices and "A worker died on s03" in notices
        assert notices.count("Loaded tiny") == 1

        with client(nodes, "extract", *work, "-o", "ray features") as run:
            assert untimed(outcome(run)[0]) == untimed(features)
        assert contents("ray features") == contents("local features")

        with client(nodes, "infer", *work, "-m", "n.catt", "-o", "ray both") as run:
            assert untimed(outcome(run)[0]) == untimed(of_both)
        assert contents("ray both") == contents("local both")

        trap = Trap("s01")
        with client(nodes, "infer", *work, *CODE, "--isolate", "-o", "ray") as run:
            for _ in range(3):
                os.kill(trap.catch(run), signal.SIGKILL)
            again, notices = outcome(run)
        lost = again.pop(1)
        assert (lost["slide"], lost["status"], lost["probabilities"]) == ("s01", "error", None)
        left = contents("ray/s01")
        assert b"3 workers died" in left.pop("report.html") and left == {"result.json": untimed([lost])}
        assert untimed(again) == untimed(scores[:1] + scores[2:]) and notices.count("Keeping the result") == 5

        with client(nodes, "infer", "a", "-m", "b/empty.svs") as run:
            results, notices = outcome(run)
        assert not results and "empty.svs" in notices and "Traceback" not in notices

        with socket.socket() as deaf:
            deaf.bind(("127.0.0.1", 0))
            with client(nodes, "infer", *work, address=f"127.0.0.1:{deaf.getsockname()[1]}") as run:
                assert "Cannot join the Ray cluster" in outcome(run)[1]
    with pytest.raises(BlockingIOError):
        collector.accept()


def test_no_setting_makes_ray_start_a_cluster(monkeypatch):
    """Ray is a mock, since the head that it would start asks the clouds' metadata servers where it runs."""
    ray = Mock()
    monkeypatch.setitem(sys.modules, "ray", ray)
    monkeypatch.setattr(os, "environ", os.environ | {"RAY_ADDRESS": "local"})
    connected = runpy.run_module("cattctl.cluster.connection")["connected"]
    for address in ("auto", "local"):
        with pytest.raises(CattctlError, match="HOST:PORT"), connected(address):
            pass
    assert not ray.init.called


def test_ray_names_its_extra(slide, bundle, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert ".[ray]" in cattctl("infer", slide, "-m", bundle, "--ray", "auto", status=1).stderr
    assert "--profile" in cattctl("infer", slide, "-m", bundle, "--ray", "auto", "--profile", status=2).stderr


BIG, SMALL, HEAD = {"CPU": 32.0, "GPU": 4.0}, {"CPU": 12.0}, {"memory": 1.0}


@pytest.mark.parametrize(
    ("nodes", "options", "expected"),
    [
        ([HEAD, BIG, BIG, SMALL], ("auto", "auto", None), Shares(8, 8, 1)),
        ([BIG], ("auto", "cuda", 16), Shares(2, 16, 1)),
        ([BIG], ("tensorrt", "auto", 2), Shares(4, 2, 1)),
        ([HEAD, BIG, SMALL], ("cpu", "auto", None), Shares(3, 12, 0)),
        ([BIG, SMALL], ("auto", "cpu", 4), Shares(11, 4, 0)),
        ([SMALL], ("tensorrt", "auto", None), "offers a GPU"),
        ([SMALL], ("auto", "cuda", None), "offers a GPU"),
        ([HEAD], ("auto", "auto", None), "offers a core"),
        ([SMALL], ("auto", "auto", 16), "fewer threads"),
        ([BIG], ("auto", "cuda:1", None), "Ray gives each engine its GPU"),
    ],
)
def test_each_gpu_or_group_of_cores_gets_an_engine(monkeypatch, nodes, options, expected):
    def cluster(address, model, backend, device, threads):
        return share_out(nodes, device, threads)

    monkeypatch.setitem(sys.modules, "cattctl.cluster.runner", Mock(Cluster=cluster))
    runtime = dict(zip(["backend", "device", "threads"], options, strict=True))
    if isinstance(expected, Shares):
        assert machines.join_cluster("unused", Path("m.catt"), runtime) == expected
    else:
        with pytest.raises(CattctlError, match=expected):
            machines.join_cluster("unused", Path("m.catt"), runtime)

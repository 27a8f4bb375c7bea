"""A crash, a hang, a kill or a full disk costs no more than it must."""

import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from cattctl import Cancelled, Engine
from cattctl.engine.slides.isolation import decoders
from tests.helpers import TILE, cattctl, codes, json_lines, retiled, undated

# In the decoder's process, a slide's name says how to fail.
FAULTY = """
import ctypes, os, pathlib, resource, sys, time
sys.path[:] = sys.argv[1:]
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
from cattctl.engine.slides.isolation import worker
real = worker.Worker._answer
def answer(self, channel, method, *arguments):
    if method == "open":
        self.path = pathlib.Path(arguments[0])
    moment = "tiles" if method == "fill" and arguments[-1] == 64 else method
    if self.path.stem == f"crash in {moment}":
        ctypes.string_at(0)
    if self.path.stem == f"hang in {moment}":
        self.path.with_suffix(".tmp").write_text(str(os.getpid()))
        self.path.with_suffix(".tmp").rename(self.path.with_suffix(".pid"))
        time.sleep(600)
    real(self, channel, method, *arguments)
worker.Worker._answer = answer
worker.main()
"""


def command(*arguments, worker=decoders.WORKER):
    start = (
        f"from cattctl.engine.slides.isolation import decoders; "
        f"decoders.WORKER = {worker!r}; import cattctl.cli as c; c.main()"
    )
    return [sys.executable, "-c", start, *map(str, arguments)]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def has_ended(marker):
    try:
        return "zombie" in Path(f"/proc/{marker.read_text()}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return True


@pytest.fixture
def named(slide, tmp_path, monkeypatch):
    monkeypatch.setattr(decoders, "WORKER", FAULTY)
    return lambda name: Path(shutil.copy(slide, tmp_path / f"{name}.svs"))


def test_a_decoder_that_crashes_costs_one_slide(bundle, engine, slide, named):
    batch = [
        slide,
        named("crash in open"),
        slide,
        named("crash in fill"),
        named("crash in tiles"),
        named("crash in close"),
    ]
    results = json_lines(cattctl("infer", *batch, "-m", bundle, "--precision", "fp32", "--json", status=1))
    assert [result["status"] for result in results] == ["ok", "error", "ok", "error", "error", "ok"]
    assert all("crashed (Segmentation fault)" in results[number]["reasons"][0]["message"] for number in (1, 3, 4))
    assert results[0]["probabilities"] == results[2]["probabilities"] == engine.infer(slide).probabilities


def test_a_decoder_that_hangs_is_stopped_and_costs_one_slide(bundle, slide, named):
    path = named("hang in tiles")
    with Engine(bundle, isolate=True, time_limit=6) as engine:
        *hung, good = engine.infer_many([path, named("hang in open"), slide])  # the two hang at the same time
        assert has_ended(path.with_suffix(".pid"))
    assert ([codes(result) for result in hung], good.status) == ([["decoder_failed"]] * 2, "ok")


def test_cancelling_does_not_wait_for_a_hung_decoder(bundle, slide, named):
    path, cancel = named("hang in tiles"), threading.Event()
    threading.Thread(target=lambda: (wait_until(path.with_suffix(".pid").exists), cancel.set())).start()
    with Engine(bundle, isolate=True, time_limit=1e6) as engine:
        with pytest.raises(Cancelled):
            engine.infer(path, cancel=cancel)
        assert engine.infer(slide).status == "ok"


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_ctrl_c_or_a_kill_leaves_no_decoder_behind(bundle, slide, named, stop):
    marker = (path := named("hang in tiles")).with_suffix(".pid")
    arguments = command("infer", path, slide, "-m", bundle, "--time-limit", 1e6, worker=FAULTY)
    interruptible = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.default_int_handler)}
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, **interruptible) as process:
        try:
            wait_until(marker.exists)
            process.send_signal(stop)
            assert b"Traceback" not in process.communicate(timeout=60)[1]
        finally:
            process.kill()
    wait_until(lambda: has_ended(marker))


def test_ctrl_c_that_another_thread_receives_still_stops_a_hung_slide(bundle, named):
    path, stopped, gave_up = named("hang in tiles"), threading.Event(), threading.Event()

    def interrupt():
        wait_until(path.with_suffix(".pid").exists)
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)
        if not stopped.wait(30):
            gave_up.set()

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with Engine(bundle, isolate=True, time_limit=1e6) as engine, pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt).start()
            engine.infer(path, cancel=gave_up)
    finally:
        stopped.set()
        signal.signal(signal.SIGINT, before)
    assert not gave_up.is_set()


def contents(folder):
    """Return all but when each slide was scored and how long it took, which the receipt's hashes follow."""
    # A killed run's temporary files stay until they are a day old.
    files = [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".partial"]
    found = {str(path.relative_to(folder)): undated(path.read_bytes()) for path in files}
    for name in found:
        if name.endswith("result.json"):
            found[name] = json.loads(found[name]) | {"seconds": None}
        elif name.endswith(".complete"):
            found[name] = json.loads(found[name])["key"]
    return found


def test_row_25_twenty_kills_and_a_rerun_give_what_an_undisturbed_run_does(bundle, cohort, tmp_path):
    slides = sorted(cohort.glob("*.svs"))[:6] * 2
    infer = ("infer", *slides, "-m", bundle, "--precision", "fp32", "--no-isolate", "-o")
    cattctl(*infer, tmp_path / "undisturbed")
    undisturbed = contents(tmp_path / "undisturbed")
    out = tmp_path / "out"
    rng = random.Random(0)
    # Each run is forked from one process that has done the imports, which would take longer than the run.
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["tests.helpers"])
    kills = 0
    while kills < 20:
        begun = len(list(out.glob("*")))
        process = processes.Process(target=cattctl, args=(*infer, out))
        process.start()
        wait_until(lambda begun=begun, process=process: len(list(out.glob("*"))) > begun or not process.is_alive())
        time.sleep(rng.uniform(0, 0.06))
        process.kill()
        process.join()
        if process.exitcode == 0:  # it reached the end, so the next starts afresh
            assert contents(out) == undisturbed
            shutil.rmtree(out)
            continue
        assert process.exitcode == -signal.SIGKILL
        kills += 1
        left = contents(out)
        assert left == {name: undisturbed[name] for name in left}
    cattctl(*infer, out)
    assert contents(out) == undisturbed


def test_row_25_a_rerun_skips_only_what_is_complete_for_the_same_slide_bundle_and_settings(bundle, slide, tmp_path):
    path, out = Path(shutil.copy(slide, tmp_path / "s.svs")), tmp_path / "out"

    def is_kept(*options, model=bundle, folder="s"):
        done = cattctl("infer", path, "-m", model, "-o", out, "--json", *options)
        assert json_lines(done) == [json.loads((out / folder / "result.json").read_text())]
        return "Keeping" in done.stderr

    assert [is_kept(), is_kept(), is_kept("--threads", 1), is_kept("--overwrite")] == [False, True, True, False]
    for options in (["--slide-mpp", 0.5], ["--precision", "fp32"]):
        assert [is_kept(*options), is_kept(*options), is_kept()] == [False, True, False]
    other = retiled(bundle, tmp_path / "m.catt", TILE, 0.51)
    assert [is_kept(model=other, folder="s (2)"), is_kept()] == [False, True]
    for change in (
        (out / "s/heatmap.png").unlink,
        lambda: os.truncate(out / "s/tiles.geojson", 100),
        lambda: (out / "s/.complete").write_text("[1"),
        lambda: shutil.copy2(shutil.copy2(path, tmp_path / "same size and time"), path),
    ):
        change()
        assert [is_kept(), is_kept()] == [False, True]


@contextmanager
def full_disk(room):
    """The system itself refuses to write more than `room` bytes of any file."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("room", [0, 3000, 12000])
def test_a_full_disk_is_an_error_and_leaves_no_file(engine, slide, tmp_path, room):
    with full_disk(room):
        results = [engine.infer(slide, output=tmp_path), *engine.extract_many([slide], tmp_path)]
    assert [(result.status, codes(result), result.prediction) for result in results] == [
        ("error", ["system"], None)
    ] * 2
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]

"""How `auto` chooses on a CPU. The timings are made up, so no test depends on the machine's speed."""

import itertools
import json
import sys
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest

from cattctl import CattctlError, Engine
from cattctl.engine.backends import devices, open_backend, timings, verdicts
from cattctl.engine.backends.graphs import Graphs
from cattctl.engine.backends.selection import Options, select
from cattctl.engine.bundle.archive import Bundle, array_bytes
from tests.helpers import cattctl, reseal

MILLISECONDS = {"cpu fp32": 200, "cpu int8": 100, "openvino fp32": 180, "openvino bf16": 90, "openvino int8": 60}


@pytest.fixture
def timed(tmp_path, monkeypatch):
    """Turn timing on with an empty cache, and return what has been timed so far."""

    def measure(graphs, precision):
        graphs.load_tested(graphs.graph("encoder", precision))
        taken.append(f"{graphs.backend.name} {precision}")
        return MILLISECONDS[taken[-1]] / 1000

    taken = []
    monkeypatch.setenv("CATTCTL_TIMING", "on")
    monkeypatch.setenv("CATTCTL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(timings, "measure", measure)
    monkeypatch.setattr(timings, "_unsaved", {})
    return taken


def chosen(path, **options):
    with Bundle(path) as bundle, closing(select(bundle, Options(**options))) as selection:
        return f"{selection.backends[0].name} {selection.precision}"


@pytest.mark.parametrize(
    ("figures", "expected"),
    [
        ({"cpu fp32": 100, "cpu int8": 86}, "cpu fp32"),
        ({"cpu fp32": 100, "cpu int8": 84}, "cpu int8"),
        ({"cpu fp32": 100, "openvino fp32": 90}, "openvino fp32"),
        ({"cpu fp32": 100, "openvino fp32": 99}, "cpu fp32"),
        ({"cpu fp32": 100, "cpu int8": 80, "openvino fp32": 90}, "openvino fp32"),
        ({"cpu fp32": 100, "openvino bf16": 50, "openvino int8": 45}, "openvino bf16"),
        ({"cpu fp32": 100, "openvino bf16": 50, "openvino int8": 40}, "openvino int8"),
        # INT8 is too little faster than bf16, and that too little faster than fp32.
        ({"cpu fp32": 100, "openvino bf16": 88, "openvino int8": 80}, "cpu fp32"),
    ],
)
def test_a_less_exact_precision_must_save_15_percent(figures, expected):
    found = []
    for name, seconds in figures.items():
        backend, precision = name.split()
        found.append(timings.Timing("", "", "", "", backend, "", precision, 4, 1, seconds))
    best = timings.fastest(found)
    assert f"{best.backend} {best.precision}" == expected


def test_auto_times_each_candidate_once_and_the_result_names_the_fastest(timed, bundle, cohort, tmp_path):
    with Engine(bundle) as engine:
        runtime = engine.infer(cohort / "s00.svs").runtime  # far from a close call
    assert (runtime.backend, runtime.precision) == ("openvino", "int8")
    once = list(timed)
    assert set(MILLISECONDS) - {"openvino bf16"} <= set(once)
    same_encoder = reseal(bundle, tmp_path / "m.catt", lambda manifest: replace(manifest, name="other"))
    assert chosen(same_encoder, threads=3, batch_size=7) == "openvino int8"
    assert timed == once


def test_what_the_caller_names_is_kept(timed, bundle):
    assert chosen(bundle, backend="cpu", precision="fp32") == "cpu fp32" and not timed
    assert chosen(bundle, backend="cpu") == "cpu int8"
    assert chosen(bundle, precision="fp32") == "openvino fp32"
    assert timed == ["cpu fp32", "cpu int8", "openvino fp32"]


def test_a_close_call_is_still_scored_again(timed, bundle, slide, tmp_path):
    def always_close(manifest):
        return replace(manifest, graphs=tuple(replace(graph, score_error=1.0) for graph in manifest.graphs))

    with Engine(reseal(bundle, tmp_path / "m.catt", always_close)) as engine:
        runtime = engine.infer(slide).runtime
    assert (runtime.backend, runtime.rescored) == ("openvino", True)


def test_without_openvino_onnx_runtime_serves(timed, bundle, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    assert chosen(bundle) == "cpu int8"
    with pytest.raises(CattctlError, match=r"needs openvino.*\[openvino\]"):
        Engine(bundle, precision="bf16")


def test_an_openvino_that_cannot_start_is_passed_over(timed, bundle, monkeypatch, caplog):
    monkeypatch.setattr("cattctl.engine.backends.openvino._shared_core", lambda: 1 / 0)
    assert chosen(bundle) == "cpu int8"
    assert "Not using the openvino backend" in caplog.text


def test_what_failed_its_checks_is_not_taken_however_fast(timed, bundle, tmp_path, caplog):
    def in_doubt(manifest):
        graphs = [graph if graph.precision == "fp32" else replace(graph, doubt="no") for graph in manifest.graphs]
        return replace(manifest, graphs=tuple(graphs))

    assert chosen(bundle) == "openvino int8"
    assert chosen(reseal(bundle, tmp_path / "doubt.catt", in_doubt)) == "openvino fp32"
    with Bundle(bundle) as opened:
        tests = [name for name in opened.manifest.members if name.startswith("tests/encoder.int8")]
        wrong = {name: array_bytes(-opened.array(name)) for name in tests}
        verdicts.write(opened.sha256, open_backend("openvino"), "fp32", passed=False)
    assert chosen(bundle) == "cpu int8"
    assert not chosen(reseal(bundle, tmp_path / "wrong.catt", **wrong)).endswith("int8")
    assert "does not reproduce" in caplog.text


def test_another_cpu_or_version_is_timed_again(timed, bundle, monkeypatch, tmp_path):
    def timed_again():
        timed.clear()
        chosen(bundle, precision="fp32")
        return timed

    monkeypatch.setattr(devices, "CPU_INFO", tmp_path / "cpuinfo")
    devices.CPU_INFO.write_text("model name : One\ncpu MHz : 1\nflags : avx2\n")
    timed_again()
    devices.CPU_INFO.write_text("model name : One\ncpu MHz : 2\nflags : avx2\n")
    assert timed_again() == []
    devices.CPU_INFO.write_text("model name : One\ncpu MHz : 2\nflags : avx2 avx_vnni\n")
    assert timed_again() == ["cpu fp32", "openvino fp32"]
    monkeypatch.setattr("cattctl.engine.backends.openvino.OpenvinoBackend.version", "openvino 3000")
    assert timed_again() == ["openvino fp32"]


@pytest.mark.parametrize("change", [{"seconds": 0.0}, {"seconds": "1"}, {"backend": "cuda"}, None])
def test_a_damaged_timing_is_taken_again(timed, bundle, change):
    chosen(bundle, backend="cpu")
    for path in timings.folder().iterdir():
        path.write_text(json.dumps(json.loads(path.read_text()) | change) if change else "{")
    assert chosen(bundle, backend="cpu") == "cpu int8"
    assert len(timed) == 4


def test_a_cache_that_cannot_be_written_stops_nothing(timed, bundle, tmp_path, caplog):
    (tmp_path / "cache").write_text("a file, since root may write in any folder")
    assert chosen(bundle) == chosen(bundle) == "openvino int8"
    assert len(timed) == len(set(timed))
    assert caplog.text.count("The timings cannot be kept") == 1


def test_processes_that_time_at_once_go_by_the_first_figure(timed, bundle, monkeypatch):
    def measure(graphs, precision):
        monkeypatch.setattr(timings, "measure", lambda *_: 1.0)
        timings.timing_of(graphs, precision, 1)
        return 2.0

    monkeypatch.setattr(timings, "measure", measure)
    with Bundle(bundle) as opened:
        assert timings.timing_of(Graphs(opened, open_backend("cpu")), "fp32", 1).seconds == 1.0


@pytest.mark.parametrize(("wall", "cpu"), [(8.0, 1.0), (1.0, 8.0), (1.0, 0.0)], ids=["busy", "threads", "coarse"])
def test_other_work_on_the_machine_does_not_count(bundle, monkeypatch, wall, cpu):
    walls, cpus = itertools.count(step=wall), itertools.count(step=cpu * timings.FEWEST_BATCHES)
    monkeypatch.setattr(timings, "time", SimpleNamespace(perf_counter=walls.__next__, process_time=cpus.__next__))
    with Bundle(bundle) as opened:
        assert timings.measure(Graphs(opened, open_backend("cpu"), 4), "fp32") == 0.25


def test_doctor_shows_the_timings(timed, bundle):
    assert "none yet" in cattctl("doctor").stdout
    chosen(bundle, backend="cpu")
    assert "test_resnet cpu int8 100, cpu fp32 200 (batches of" in " ".join(cattctl("doctor").stdout.split())


def test_timing_can_be_switched_off(timed, bundle, monkeypatch):
    monkeypatch.setenv("CATTCTL_TIMING", "off")
    assert chosen(bundle) == "cpu int8" and not timed
    monkeypatch.setenv("CATTCTL_TIMING", "no")
    with pytest.raises(CattctlError, match="CATTCTL_TIMING must be on or off"):
        Engine(bundle)


def test_a_precision_that_leaves_many_close_calls_loses_to_a_slower_one():
    in_fp32 = timings.Timing("machine", "encoder", "", "", "openvino", "", "fp32", 1, 1, seconds=10)
    found = [in_fp32, replace(in_fp32, precision="bf16", seconds=4), replace(in_fp32, precision="int8", seconds=2)]
    assert timings.fastest(timings.with_close_calls(found, {})).precision == "int8"
    assert timings.fastest(timings.with_close_calls(found, {"int8": 0.4, "bf16": 0.1})).precision == "bf16"

"""Which backend, device and precision run, and how `verify` and `doctor` qualify a machine."""

import logging
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from triton.runtime.errors import OutOfResources

from cattctl import CattctlError, Engine
from cattctl.engine import pipeline
from cattctl.engine.backends import base, devices, graphs, selection, table
from cattctl.engine.backends.base import GPU_PIXELS_A_BATCH
from cattctl.engine.backends.graphs import BAG_REPEATS
from cattctl.engine.bundle.archive import Bundle, array_bytes
from cattctl.engine.head import Head
from cattctl.kernels import causal_attention
from tests.helpers import cattctl, json_lines, reseal


@pytest.fixture
def no_driver(monkeypatch):
    monkeypatch.setattr(devices, "DRIVER", "libnothing.so")


@pytest.fixture
def few(cohort, tmp_path):
    (folder := tmp_path / "few").mkdir()
    for name in ("s00.svs", "s01.svs", "s02.svs"):
        shutil.copy(cohort / name, folder)
    return folder


def without(monkeypatch, *modules):
    real = table.is_installed
    monkeypatch.setattr(table, "is_installed", lambda module: module not in modules and real(module))


def is_of_a_slide(outputs):
    return "features" in outputs and len(np.unique(outputs["features"].round(2), axis=0)) > 6


def distort(gpu, operator, change):
    """The features of encoders that hold this operator, on any but their three test tiles."""

    def distorted(graph, outputs):
        chosen = is_of_a_slide(outputs) and any(node.op_type == operator for node in graph.node)
        return {"features": change(outputs["features"])} if chosen else outputs

    gpu.trt.distort = distorted


@pytest.mark.parametrize(
    "asked",
    [
        ["--backend", "tensorrt"],
        ["--backend", "cuda"],
        ["--backend", "torch", "--device", "cuda"],
        ["--device", "cuda:0,1"],
        ["--backend", "tensorrt", "--device", "cpu"],
    ],
    ids=" ".join,
)
@pytest.mark.parametrize("command", ["infer", "extract", "verify"])
def test_asking_for_tensorrt_or_any_gpu_without_one_is_a_line_and_no_run(no_driver, gpu_bundle, slide, command, asked):
    inputs = [gpu_bundle] if command == "verify" else [slide, "-m", gpu_bundle, "-o", output := slide.parent / "never"]
    done = cattctl(command, *inputs, *asked, status=1)
    assert done.stdout == "" and len(done.stderr.splitlines()) == 1
    assert ("cannot run on device cpu" if "cpu" in asked else "no NVIDIA driver") in done.stderr
    assert command == "verify" or not output.exists()


def test_training_on_a_missing_gpu_backend_stops_before_any_work(no_driver, cohort, tiny, tmp_path):
    command = "train", cohort / "labels.csv", "--slides", cohort, *tiny, "--backend", "tensorrt", "-o", tmp_path
    assert len(cattctl(*command, status=1).stderr.splitlines()) == 1 and not list(tmp_path.rglob("*.h5"))


@pytest.mark.parametrize(("count", "cause"), [(0, "sees no GPU"), (-803, "CUDA error 803"), (1, "no cuda:1.*cuda:0")])
def test_the_driver_s_answer_is_in_the_error(listed_gpus, bundle, monkeypatch, count, cause):
    monkeypatch.setenv("FAKE_GPUS", str(count))
    with pytest.raises(CattctlError, match=cause):
        Engine(bundle, device="cuda:1")


@pytest.mark.parametrize(("device", "indexes"), [("cuda", [0]), ("cuda:1,cuda:0,1", [1, 0]), ("cuda:all", [0, 1])])
def test_devices_are_named(listed_gpus, device, indexes):
    assert devices.chosen_gpus(device) == [
        devices.Device(n, "Fake GPU", "9.0", 80 << 30, "12.8", f"{n:032}") for n in indexes
    ]


def test_a_backend_that_lacks_its_package_or_its_graph_says_what_to_do(gpu, bundle, monkeypatch):
    with pytest.raises(CattctlError, match="--target tensorrt --precision fp16"):
        Engine(bundle, backend="tensorrt", precision="fp16")
    with pytest.raises(CattctlError, match="--target torch"):
        Engine(bundle, backend="torch", device="cpu")
    without(monkeypatch, "tensorrt", "tensorrt_rtx")
    with pytest.raises(CattctlError, match=r"needs tensorrt.*\[tensorrt\]"):
        Engine(bundle, backend="tensorrt")


def test_auto_takes_the_fastest_backend_that_works_and_says_which(gpu, gpu_bundle, bundle, slide, monkeypatch):
    def chosen(path):
        done = cattctl("infer", slide, "-m", path, "--json")
        runtime = json_lines(done)[0]["runtime"]
        assert f"{runtime['backend']} backend" in done.stderr.splitlines()[-1]
        return runtime["backend"], runtime["precision"]

    assert (chosen(gpu_bundle), chosen(bundle)) == (("tensorrt", "fp16"), ("tensorrt", "fp32"))
    gpu.trt.distort = lambda _, outputs: {name: 2 * values for name, values in outputs.items()}
    assert chosen(gpu_bundle) == ("cuda", "fp16")
    monkeypatch.setattr(gpu.session, "loads", False)
    assert chosen(gpu_bundle) == ("cpu", "fp32")
    with pytest.raises(CattctlError):
        Engine(gpu_bundle, device="cuda")


def test_several_gpus_share_the_slides(gpu, gpu_bundle, few, engine):
    results = json_lines(cattctl("infer", few, few, "-m", gpu_bundle, "--device", "cuda:all", "--json"))
    assert {result["device"] for result in results} == {"cuda:0", "cuda:1"}
    for result, expected in zip(results, engine.infer_many(sorted(few.iterdir()) * 2), strict=True):
        assert result["probabilities"] == pytest.approx(expected.probabilities, abs=0.01)


def test_a_slide_that_overflows_in_fp16_is_scored_again_or_not_at_all(gpu, gpu_bundle, slide):
    def overflowing(graph, outputs):
        narrow = any(tensor.name.endswith(".half") for tensor in graph.initializer)
        if narrow and is_of_a_slide(outputs):
            outputs["features"][0, 0] = np.inf
        return outputs

    gpu.trt.distort = overflowing
    with Engine(gpu_bundle) as auto, Engine(gpu_bundle, precision="fp16") as forced:
        again, failed = auto.infer(slide), forced.infer(slide)
    assert (again.status, again.runtime.precision, again.runtime.rescored) == ("ok", "fp32", True)
    assert (failed.status, failed.probabilities) == ("error", None)


def test_a_tensorrt_encoder_feeds_the_kernels_where_its_features_lie(
    gpu, gpu_bundle, slide, engine, monkeypatch, caplog
):
    """PyTorch is on the CPU here, where it can read the fake GPU's memory."""

    def as_tensor(array, real=torch.as_tensor, **settings):
        if interface := getattr(array, "__cuda_array_interface__", None):
            array = gpu.driver.view(interface["data"][0], interface["shape"], interface["typestr"], 0)
        return real(array, **settings)

    def open_backend(name, device, *others, real=selection.open_backend, **settings):
        return real(name, devices.CPU if name == "torch" else device, *others, **settings)

    bags, fused = [], causal_attention.fused
    monkeypatch.setattr(torch, "as_tensor", as_tensor)
    monkeypatch.setattr(selection, "open_backend", open_backend)
    monkeypatch.setattr(causal_attention, "fused", lambda *inputs: bags.append(inputs[0].shape[1]) or fused(*inputs))
    caplog.set_level(logging.INFO, "cattctl")
    with Engine(gpu_bundle) as loaded:
        gpu.driver.downloads.clear()
        result = loaded.infer(slide)
    assert "tensorrt backend on cuda:0, fp16, with the head in Triton kernels" in caplog.text
    assert bags[-1] == result.tiles and not gpu.driver.downloads
    assert result.probabilities == pytest.approx(engine.infer(slide).probabilities, abs=0.01)


def test_the_tensorrt_backend_needs_no_pytorch():
    script = (
        "import sys, cattctl.cli, cattctl.engine.backends.tensorrt as t; "
        "t.tensorrt_cache.find_tensorrt(); print(*sys.modules)"
    )
    imported = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout.split()
    assert "cuda.bindings.driver" in imported and not {"torch", "triton", "onnx"} & set(imported)


def test_verify_prints_the_error_of_every_graph_on_every_backend(no_driver, gpu_bundle, few):
    checks = json_lines(cattctl("verify", gpu_bundle, "--slides", few, "--json"))
    found = {(check["backend"], check["precision"], check["subject"]) for check in checks}
    assert {("cpu", "fp32", "head"), ("torch", "fp16", "encoder"), ("torch", "fp16", "scores of 3")} < found
    assert all(0 <= check["error"] <= check["limit"] for check in checks)
    assert re.search(r"torch\W+cpu\W+fp16\W+encoder[\d\We]+1.0e-02\W+ok", cattctl("verify", gpu_bundle).stdout)


def test_verify_fails_on_a_graph_that_does_not_give_its_test_output(bundle, tmp_path):
    with Bundle(bundle) as opened:
        wrong = {(name := "tests/head.fp32.cpu.expected.npy"): array_bytes(opened.array(name) + 1)}
    printed = cattctl("verify", reseal(bundle, tmp_path / "m.catt", **wrong), "--backend", "cpu", status=1).stdout
    assert re.findall(r"(fp32|int8)\W+(\w+).*FAILED", printed) == [("fp32", "head")]


def test_auto_uses_int8_on_a_gpu_only_after_verify_has_passed_on_slides_there(gpu, gpu_bundle, few, tmp_path):
    def precision(path=gpu_bundle, device="auto"):
        # A result gives fp32 if its slide was a close call, so ask what the engine loaded.
        done = cattctl("infer", few / "s00.svs", "-m", path, "--device", device)
        (loaded,) = re.findall(r"Loaded .*, (fp32|fp16|int8)", done.stderr)
        return loaded

    verify = "verify", gpu_bundle, "--backend", "tensorrt", "--device", "cuda:0"
    cattctl(*verify)
    assert precision() == "fp16"
    cattctl(*verify, "--slides", few)
    assert (precision(), precision(device="cuda:1")) == ("int8", "fp16")
    assert precision(reseal(gpu_bundle, tmp_path / "m.catt", lambda m: replace(m, name="other"))) == "fp16"
    gpu.trt.__version__ = "11.2.0"
    assert precision() == "fp16"
    distort(gpu, "QuantizeLinear", lambda features: features[:, ::-1])
    assert "FAILED" in cattctl(*verify, "--slides", few, status=1).stdout
    assert precision() == "fp16"


def test_a_gpu_that_failed_verify_in_fp32_is_not_used_unless_forced(gpu, gpu_bundle, few, slide):
    distort(gpu, "Conv", lambda features: features[:, ::-1])
    cattctl("verify", gpu_bundle, "--backend", "tensorrt", "--device", "cuda:0", "--slides", few, status=1)
    with Engine(gpu_bundle) as engine:
        assert engine.infer(slide).runtime.backend == "cuda"
    with pytest.raises(CattctlError, match="failed `cattctl verify"):
        Engine(gpu_bundle, backend="tensorrt")


def test_a_full_gpu_fails_verify_but_is_not_remembered_as_wrong(gpu, gpu_bundle, few):
    gpu.driver.largest_block = 1000
    cattctl("verify", gpu_bundle, "--backend", "tensorrt", "--device", "cuda:0", "--slides", few, status=1)
    assert not list(gpu.cache.glob("verified/*"))


@pytest.mark.parametrize("output", ["features", "logits"])
def test_a_fault_that_shows_only_on_many_rows_is_found_on_loading(gpu, gpu_bundle, output, monkeypatch):
    def distorted(_, outputs):
        many = len(outputs.get("evidence", outputs.get("features"))) > 100
        return {name: values + (many and name == output) for name, values in outputs.items()}

    monkeypatch.setattr(base, "GPU_PIXELS_A_BATCH", GPU_PIXELS_A_BATCH)
    monkeypatch.setattr(graphs, "BAG_REPEATS", BAG_REPEATS)
    gpu.trt.distort = distorted
    with pytest.raises(CattctlError, match="does not reproduce"):
        Engine(gpu_bundle, backend="tensorrt")


def test_a_head_for_the_kernels_does_not_make_a_bundle_one_for_pytorch(gpu_bundle, tmp_path):
    def without_torch_encoders(manifest):
        return replace(manifest, graphs=tuple(g for g in manifest.graphs if (g.role, g.target) != ("encoder", "torch")))

    path = reseal(gpu_bundle, tmp_path / "m.catt", without_torch_encoders)
    assert "--target torch" in cattctl("verify", path, "--backend", "torch", "--device", "cpu", status=1).stdout


def test_without_a_compiler_for_triton_the_head_runs_unfused(gpu_bundle, slide, monkeypatch, caplog):
    def no_compiler(*_, **__):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr("triton.runtime.interpreter.InterpretedFunction.run", no_compiler)
    monkeypatch.setattr("triton.JITFunction.run", no_compiler)
    with Engine(gpu_bundle, backend="torch") as engine:
        assert engine.infer(slide).status == "ok" and "nothing is fused: Failed to find C compiler" in caplog.text


def test_doctor_gives_a_remedy_for_each_lack(no_driver, monkeypatch):
    without(monkeypatch, "tensorrt", "tensorrt_rtx")
    printed = cattctl("doctor").stdout
    assert "no NVIDIA driver" in printed and 'pip install ".[tensorrt]"' in printed and "onnxruntime-gpu" in printed


def test_doctor_lists_gpus_and_clashes(gpu, monkeypatch):
    installed = {"onnxruntime": "1", "onnxruntime-gpu": "1", "tensorrt-cu13": "11"}
    monkeypatch.setattr("cattctl.cli.gpu_doctor.version", installed.get)
    printed = " ".join(cattctl("doctor").stdout.split())
    assert "cuda:1 Fake GPU, capability 9.0, 80 GiB tensorrt backend ok: tensorrt 11.1.0 ran a test" in printed
    assert "onnxruntime-gpu overwrite each other: uninstall both" in printed and "install tensorrt-cu12" in printed


def test_doctor_runs_a_graph_before_it_says_that_a_backend_works(gpu, monkeypatch):
    gpu.trt.distort = lambda _, outputs: {"features": 0 * outputs["features"]}
    monkeypatch.setattr(gpu.session, "loads", False)
    printed = " ".join(cattctl("doctor").stdout.split())
    assert "tensorrt backend fails: A test convolution gave 0 in place of 48." in printed
    assert "cuda backend fails: ONNX Runtime's CUDA provider did not load" in printed


def test_doctor_says_that_tensorrt_rtx_does_not_suit_an_h100(gpu, monkeypatch):
    monkeypatch.setattr("cattctl.cli.gpu_doctor.version", {"tensorrt-rtx": "1.7"}.get)
    assert "tensorrt-rtx cannot run these models on this GPU" in " ".join(cattctl("doctor").stdout.split())


def test_a_head_whose_kernel_triton_refuses_runs_unfused(gpu_bundle, slide, engine, monkeypatch, caplog):
    def too_large(*_):
        raise OutOfResources(200_000, 100_000, "shared memory")

    monkeypatch.setattr(causal_attention, "fused", too_large)
    with Engine(gpu_bundle, backend="torch", device="cpu") as loaded:
        result = loaded.infer(slide)
    assert "it is not fused: out of resource: shared memory" in caplog.text
    assert result.probabilities == pytest.approx(engine.infer(slide).probabilities, abs=1e-4)


def test_profile_names_the_stage_that_holds_up_the_rest(bundle, slide, monkeypatch):
    """The clock moves only while the head runs."""
    ticks, real = [], Head._read_outputs
    monkeypatch.setattr(pipeline, "time", type("Clock", (), {"perf_counter": lambda: len(ticks)}))
    monkeypatch.setattr(Head, "_read_outputs", lambda *inputs: ticks.append(1) or real(*inputs))
    done = cattctl("infer", slide, "-m", bundle, "--precision", "fp32", "--profile", "--json")
    lines = done.stderr.splitlines()[-6:]
    assert [line.split()[0] for line in lines] == ["open", "read", "encode", "score", "write", "Bottleneck:"]
    assert lines[3].split()[1:] == ["1.00", "1", "100%"] and lines[5].startswith("Bottleneck: score.")
    assert len(json_lines(done)) == 1

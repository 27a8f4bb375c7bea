"""Writing a bundle: the function and its command, parity, and INT8."""

import inspect
import json
import shutil
import threading

import h5py
import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file

from cattctl import Cancelled, CattctlError, Engine, runs
from cattctl.cli.export import export as command
from cattctl.engine.backends.graphs import relative_error
from cattctl.engine.bundle.archive import Bundle
from cattctl.engine.bundle.manifest import most_moved
from cattctl.engine.bundle.margins import shift_of
from cattctl.errors import UsageError
from cattctl.exporting import convert
from cattctl.exporting.builder import Builder, EncoderBuilder
from cattctl.exporting.export import export
from cattctl.exporting.int8 import linears, score_check
from cattctl.models.encoders.catalogue import find_encoder
from cattctl.models.encoders.encoder import EncoderModule, load_encoder
from cattctl.models.head import FoldedHead
from tests.helpers import TILE, cattctl, codes, load, tissue


def manifest_of(path):
    with Bundle(path) as bundle:
        return bundle.manifest


def test_the_bundle_records_parity_and_the_error_of_int8_scores(bundle):
    manifest = manifest_of(bundle)
    exact, quantised = (manifest.graph("encoder", precision) for precision in ("fp32", "int8"))
    assert 0 < exact.parity["feature_error"] < 1e-4 and exact.parity["probability_error"] < 1e-4
    assert 0 < manifest.graph("head", "fp32").parity["logit_error"] < 1e-4
    assert quantised.doubt is None and quantised.parity["slides"] == 20  # four of the 24 calibrated it
    assert 0 < quantised.parity["largest_move"] <= most_moved(shift_of(quantised, manifest.decision))
    assert quantised.score_error < 0.2


def test_the_bundle_names_no_slide_and_no_path(bundle):
    assert str(bundle.parent).encode() not in bundle.read_bytes() and b"s00.svs" not in bundle.read_bytes()


def test_the_bundle_scores_as_the_trained_head_does(run, cohort, engine):
    head = runs.load_head(run, trained := runs.load_run(run))
    with h5py.File(run / "features/s01.h5") as file:
        logits = head(torch.tensor(file["features"][()])).log()
    expected = (logits * trained.calibration.scale + torch.tensor(trained.calibration.offsets)).softmax(0).tolist()
    assert list(engine.infer(cohort / "s01.svs").probabilities.values()) == pytest.approx(expected, abs=1e-5)


def test_a_head_that_fails_parity_stops_the_export(run, tmp_path, monkeypatch):
    def wrongly_folded(head):
        folded = FoldedHead(head)
        folded.members[0].readout.bias += 0.01
        return folded

    monkeypatch.setattr(convert, "FoldedHead", wrongly_folded)
    assert "fp32 head graph does not match" in cattctl("export", run, "-o", tmp_path / "m.catt", status=1).stderr
    assert not list(tmp_path.iterdir())


def test_an_encoder_that_fails_parity_stops_the_export(tiny, tmp_path, monkeypatch):
    encoder_graph = convert.encoder_graph

    def wrongly_normalised(encoder):
        encoder.shift += 0.01
        return encoder_graph(encoder)

    monkeypatch.setattr(convert, "encoder_graph", wrongly_normalised)
    assert "fp32 encoder graph does not match" in cattctl("export", *tiny, "-o", tmp_path / "m.catt", status=1).stderr
    assert not list(tmp_path.iterdir())


def test_int8_that_strays_is_dropped_unless_named_and_then_only_forced(run, slide, tmp_path, monkeypatch):
    monkeypatch.setattr(score_check, "MAX_AUC_LOSS", -1)
    assert "AUC falls" in cattctl("export", run, "-o", tmp_path / "m.catt").stderr
    assert manifest_of(tmp_path / "m.catt").graph("encoder", "int8") is None
    assert "will not use INT8" in cattctl("export", run, "--precision", "int8", "-o", tmp_path / "m.catt").stderr
    with Engine(tmp_path / "m.catt") as auto, Engine(tmp_path / "m.catt", precision="int8") as forced:
        result = auto.infer(slide)
        assert (result.status, result.runtime.precision, result.runtime.rescored) == ("ok", "fp32", False)
        assert codes(forced.infer(slide)) == ["unverified_model"]


def test_without_slides_to_measure_on_there_is_no_int8(run, cohort, tmp_path):
    slides = sorted(cohort.glob("*.svs"))
    assert "no labelled slides" in cattctl("export", run, "--calibrate", *slides, "-o", tmp_path / "m.catt").stderr
    assert manifest_of(tmp_path / "m.catt").graph("encoder", "int8") is None


def test_a_run_on_our_own_feature_files_joins_only_the_encoder_that_made_them(run, cohort, tiny, slide, tmp_path):
    cattctl(
        "train", cohort / "labels.csv", "--features", run / "features", "--folds", 0, "--members", 1, "-o", tmp_path
    )
    export = "export", tmp_path, "-o", tmp_path / "m.catt", *tiny
    assert "tiling is 64 px at 1 mpp, not 64 px at 0.5 mpp" in cattctl(*export, "--mpp", 1, status=1).stderr
    assert "no slides to calibrate" in cattctl(*export).stderr
    with Engine(tmp_path / "m.catt") as engine:
        assert engine.infer(slide).status == "ok"


def test_a_run_on_other_features_scores_them_and_gives_review_for_slides(run, cohort, tiny, slide, tmp_path):
    for path in (run / "features").iterdir():
        with h5py.File(path) as file:
            np.save(tmp_path / f"{path.stem}.npy", file["features"][()])
    cattctl(
        "train", cohort / "labels.csv", "--features", tmp_path, "--folds", 0, "--members", 1, "-o", tmp_path / "run"
    )
    cattctl("export", tmp_path / "run", "-o", tmp_path / "head.catt")
    cattctl("export", tmp_path / "run", *tiny, "-o", tmp_path / "joined.catt")
    with Engine(tmp_path / "head.catt") as head, Engine(tmp_path / "joined.catt") as joined:
        assert (head.infer(tmp_path / "s01.npy").status, codes(head.infer(slide))) == ("ok", ["wrong_input"])
        assert codes(joined.infer(slide)) == ["unverified_model"]


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("run.json", lambda data: json.dumps(json.loads(data) | {"format": 99}).encode(), "newer run"),
        ("run.json", lambda data: data[:50], "damaged"),
        ("head.safetensors", lambda data: data[:500], "damaged"),
    ],
)
def test_a_damaged_or_newer_run_is_refused(run, tmp_path, file, change, cause):
    copy = shutil.copytree(run, tmp_path / "run")
    (copy / file).write_bytes(change((copy / file).read_bytes()))
    assert cause in cattctl("export", copy, "-o", tmp_path / "m.catt", status=1).stderr


@pytest.mark.parametrize("tile", [96, 200])
def test_a_fixed_size_model_resizes_inside_its_graph(tmp_path, slide, tile):
    torch.manual_seed(0)
    save_file(timm.create_model("test_vit", num_classes=0).state_dict(), weights := tmp_path / "vit.safetensors")
    encoder = "--extractor", "timm:test_vit", "--weights", weights, "--tile-size", tile
    cattctl("export", *encoder, "--calibrate", slide, "-o", tmp_path / "vit.catt")
    manifest = manifest_of(tmp_path / "vit.catt")
    assert (manifest.kind, manifest.fingerprint.input_size, manifest.fingerprint.tiling.size) == ("encoder", 160, tile)
    assert manifest.graph("encoder", "int8").parity["min_cosine"] > 0.99


def test_an_encoder_too_large_for_one_onnx_file_keeps_its_weights_apart(tmp_path, slide, monkeypatch):
    torch.manual_seed(0)
    save_file(timm.create_model("test_vit", num_classes=0).state_dict(), weights := tmp_path / "vit.safetensors")
    monkeypatch.setattr(convert, "MAX_INLINE_BYTES", 1000)
    encoder = "--extractor", "timm:test_vit", "--weights", weights, "--tile-size", 160
    cattctl("export", *encoder, "--calibrate", slide, "-o", tmp_path / "vit.catt")
    with Bundle(tmp_path / "vit.catt") as bundle:
        for precision in ("fp32", "int8"):
            graph, apart = (bundle.read(f"graphs/encoder.{precision}.cpu.{part}") for part in ("onnx", "weights"))
            assert len(apart) > 3 * len(graph)
            cattctl("extract", slide, "-m", bundle.path, "--precision", precision, "-o", tmp_path)


def test_int8_survives_a_transformer_s_outlier_channels(monkeypatch):
    torch.manual_seed(0)
    network = timm.create_model("test_vit", num_classes=0, global_pool="token")
    for block in network.blocks:  # the same function, with two channels a hundred times the rest
        block.norm2.weight.data[:2] *= 100
        block.mlp.fc1.weight.data[:, :2] /= 100
    encoder = EncoderModule("vit", find_encoder("timm:test_vit")[1], network, 160, 0.5)
    tiles = np.stack([tissue(160, 160, seed) for seed in range(12)])
    errors = []
    for balancing in (linears._balancing, lambda weight, _: torch.ones(weight.shape[1])):
        monkeypatch.setattr(linears, "_balancing", balancing)
        graph = load(convert.encoder_graph(linears.with_int8_linears(encoder, tiles[:8])))
        errors.append(relative_error(graph(tiles[8:])["features"], encoder(torch.tensor(tiles[8:])).numpy()))
    assert errors[0] < 0.05 and errors[0] < errors[1] / 3


def test_the_encoder_takes_any_batch(weights):
    encoder = load_encoder("timm:test_resnet", TILE, weights)
    graph = load(convert.encoder_graph(encoder))
    tiles = torch.randint(256, (5, TILE, TILE, 3), dtype=torch.uint8)
    for batch in (tiles[:1], tiles):
        assert relative_error(graph(batch.numpy())["features"], encoder(batch).numpy()) < 1e-5


def test_the_function_takes_each_flag_with_its_default():
    keywords = inspect.signature(export).parameters
    with command.make_context("export", []) as context:
        flags = context.params | {"output": str(context.params["output"])}
    defaults = {name: keyword.default for name, keyword in keywords.items() if name not in ("progress", "cancel")}
    assert flags == defaults


def test_the_function_takes_a_run_and_reports_its_steps_but_prints_nothing(run, tmp_path, capfd):
    steps = []
    path = export(
        runs.open_run(run),
        output=str(tmp_path / "new/lymph.catt"),
        precision="fp32",
        prevalence={"tumour": 0.05},
        intended_use=" For lymph nodes\n",
        progress=lambda step, done, total: steps.append(step),
    )
    assert path == tmp_path / "new/lymph.catt" and capfd.readouterr() == ("", "")
    assert list(dict.fromkeys(steps)) == ["Converting the head", "Converting the encoder", "Marking the training data"]
    manifest = manifest_of(path)
    assert (manifest.name, manifest.calibration.prevalence) == ("lymph", pytest.approx((0.95, 0.05)))
    assert manifest.intended_use == "For lymph nodes"
    assert {graph.precision for graph in manifest.graphs} == {"fp32"}


@pytest.mark.parametrize("step", ["Converting the head", "Measuring INT8 scores"])
def test_a_cancelled_export_stops_and_writes_nothing(run, tmp_path, step):
    cancel = threading.Event()

    def progress(current, done, total):
        assert not cancel.is_set()
        if current == step:
            cancel.set()

    with pytest.raises(Cancelled):
        export(run, output=tmp_path / "m.catt", progress=progress, cancel=cancel)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"run": None}, "Give a run's folder"),
        ({"run": "nowhere"}, "there is no folder nowhere"),
        ({"precision": ["fp8"]}, "cannot be 'fp8'. Choose from fp32, fp16, bf16, int8"),
        ({"target": "gpu"}, "cannot be 'gpu'"),
        ({"target": ["torch"], "precision": ["int8"]}, "has no INT8"),
        ({"calibrate": "nowhere.svs"}, "does not exist"),
        ({"tile_size": 64}, "--tile-size cannot be used without --extractor"),
        ({"extractor": "resnet18", "tile_size": 8}, "whole number from 16"),
        ({"extractor": "resnet18", "mpp": float("nan")}, "finite number"),
        ({"extractor": "resnet18", "icc": "apply"}, "ignore or srgb"),
        ({"extractor": "resnet18", "weights": "nowhere.pt"}, "must be a file"),
        ({"slide_mpp": 0.5}, "without --calibrate or --check-slides"),
        ({"slide_mpp": 0, "check_slides": "."}, "finite number"),
        ({"check_features": "."}, "without --check-slides"),
        ({"run": None, "extractor": "resnet18", "prevalence": {"a": 0.5}}, "without a run"),
    ],
)
def test_the_function_refuses_what_the_command_does(run, tmp_path, settings, cause):
    with pytest.raises(UsageError, match=cause):
        export(**{"run": run, "output": tmp_path / "m.catt", **settings})
    assert not list(tmp_path.iterdir())


def test_a_multi_label_run_refuses_the_settings_of_slides(image_run, tmp_path):
    done = cattctl("export", image_run, "--prevalence", "a=5%", "-o", tmp_path / "m.catt", status=2)
    assert "--prevalence cannot be used with a multi-label run" in done.stderr


def test_an_output_that_cannot_be_written_is_a_cattctl_error(run, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(CattctlError, match="The export failed"):
        export(run, output=tmp_path / "file/m.catt")


def test_an_int8_graph_that_overflows_the_fp16_between_its_layers_is_left_out(weights, caplog):
    encoder = load_encoder("timm:test_resnet", TILE, weights)
    next(encoder.network.parameters()).mul_(1e6)
    builder = Builder()
    encoders = EncoderBuilder(builder, encoder, np.stack([tissue(TILE, TILE, seed) for seed in range(4)]))
    candidate = encoders.quantised("tensorrt")
    encoders.add_int8(candidate, score_check.NO_SLIDES)
    assert [graph.precision for graph in builder.graphs] == ["fp32"] and "overflows" in caplog.text
    with pytest.raises(CattctlError, match="overflows in INT8"):
        encoders.add_int8(candidate, score_check.NO_SLIDES, named=True)

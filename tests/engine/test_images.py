"""Scoring images: as they come, on every backend, and drawn."""

import json
import shutil
import subprocess
import sys
import threading
from dataclasses import replace

import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from cattctl import Cancelled, CattctlError, Engine, runs
from cattctl.engine import images
from cattctl.engine.backends import cpu
from cattctl.engine.bundle.manifest import ImageRule
from cattctl.engine.bundle.tasks import task_of
from cattctl.engine.outputs import label_maps
from cattctl.errors import Rejected
from cattctl.kernels import variance_modulation
from tests.helpers import cattctl, codes, json_lines, reseal, tissue, write_slide
from tests.images import frame

RED = frame(np.random.default_rng(5), ["red"], corner=1)
GREY = RED.convert("L")
DEEP = np.asarray(GREY.convert("RGB")).astype(np.uint16) * 257


@pytest.fixture(scope="module")
def scorer(image_bundle):
    with Engine(image_bundle, precision="fp32") as engine:
        yield engine


def rotated(path):
    (exif := Image.Exif())[0x0112] = 6
    RED.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)


def test_the_engine_gives_the_trained_model_s_scores(scorer, image_run):
    run = runs.load_run(image_run)
    model = runs.load_image_model(image_run, run)
    logits, variance = model(torch.tensor(images.fitted(RED, run.image))[None])[0, :6].split(3)
    result = scorer.infer(np.asarray(RED), external_id="7")
    assert (result.status, result.prediction, result.external_id, scorer.kind) == ("ok", ["red"], "7", "image")
    pairs = zip(run.calibrations, logits.sigmoid().tolist(), strict=True)
    red, green, blue = (calibration.apply([1 - raw, raw], "softmax")[1] for calibration, raw in pairs)
    assert list(result.probabilities.values()) == pytest.approx([red, green, blue], abs=1e-5)
    assert list(result.uncertainty.values()) == pytest.approx([1 - red, green, blue], abs=1e-5)
    assert list(result.variance.values()) == pytest.approx(variance.tolist(), abs=1e-5)


@pytest.mark.parametrize(
    ("name", "save", "expected"),
    [
        ("a.BMP", RED.save, RED),
        ("a.tif", lambda path: RED.save(path, compression="tiff_lzw"), RED),
        ("alpha.png", RED.convert("RGBA").save, RED),
        ("clear.png", Image.new("RGBA", RED.size, (9, 9, 9, 0)).save, Image.new("RGB", RED.size)),
        ("turned.png", rotated, RED),
        ("turned.tiff", rotated, RED),
        ("grey.png", GREY.save, GREY),
        ("deep.png", Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257).save, GREY),
        ("deep.tif", Image.fromarray((np.asarray(GREY).astype(np.uint16) * 257).astype(">u2")).save, GREY),
        ("white.tif", lambda path: tifffile.imwrite(path, ~(DEEP[..., 0]), photometric="miniswhite"), GREY),
        ("colour.tif", lambda path: tifffile.imwrite(path, np.asarray(RED).astype(np.uint16) * 257), RED),
        ("misnamed.jpg", lambda path: RED.save(path, "PNG"), RED),
    ],
)
def test_images_as_they_come_give_the_same_pixels(tmp_path, name, save, expected):
    save(tmp_path / name)
    assert np.array_equal(images.read_image(tmp_path / name), expected.convert("RGB"))


def test_planes_of_16_bits_are_read_though_pillow_would_scramble_them(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", DEEP.transpose(2, 0, 1), photometric="rgb", planarconfig="separate")
    assert np.array_equal(images.read_image(tmp_path / "a.tif"), GREY.convert("RGB"))


def test_a_red_out_inside_a_black_surround_is_blank(scorer):
    disc = np.hypot(*np.mgrid[-50:50, -50:50]) < 50
    assert codes(scorer.infer(disc[..., None] * np.array([200, 30, 30], np.uint8)))[0] == "blank"


def test_no_label_of_a_frame_that_cannot_be_judged_is_certain(scorer):
    dark = scorer.infer(np.asarray(RED) // 16)
    assert "dark" in codes(dark) and "uncertain" not in codes(dark)
    assert dark.uncertain_labels == list(scorer.classes)


def test_scoring_again_keeps_a_user_s_table_that_has_the_name_of_a_video_s(scorer, tmp_path):
    RED.save(tmp_path / "a.png")
    scorer.infer(tmp_path / "a.png", output=tmp_path)
    (tmp_path / "a/timeline.csv").write_text("my notes")
    GREY.save(tmp_path / "a.png")
    assert scorer.infer(tmp_path / "a.png", output=tmp_path).slide == "a"
    assert (tmp_path / "a/timeline.csv").read_text() == "my notes"


def test_a_foreign_picture_is_unlike_training_and_the_frames_are_not(scorer, frames):
    all_red = tissue(64, 80) * np.array([1, 0, 0], np.uint8)  # The tiny backbone sees little but colours.
    assert "unlike_training" in codes(scorer.infer(all_red))
    assert np.mean([result.novelty > 1 for result in scorer.infer_many(frames.glob("*.png"))]) < 0.025


def test_a_rotated_jpeg_is_set_upright(tmp_path):
    rotated(tmp_path / "a.jpg")
    assert np.abs(np.asarray(images.read_image(tmp_path / "a.jpg"), float) - RED).mean() < 8


@given(st.sampled_from(["JPEG", "PNG", "BMP", "TIFF"]), st.integers(0, 200), st.integers(0, 255), st.booleans())
@pytest.mark.filterwarnings("ignore")
def test_damaged_bytes_give_an_image_or_a_refusal(home, kind, place, value, cut):
    RED.save(path := home / "damaged.png", kind)
    data = path.read_bytes()
    path.write_bytes(data[:place] + bytes([value]) + data[place + 1 :] * (not cut))
    try:
        assert images.read_image(path).mode == "RGB"
    except Rejected as error:
        assert error.code in ("unreadable", "too_large", "too_coarse", "wrong_input")


def test_each_bad_input_has_its_reason_and_the_rest_go_on(scorer, frames, slide, tmp_path, monkeypatch):
    (tmp_path / "cut.png").write_bytes((frames / "f00.png").read_bytes()[:300])
    (tmp_path / "text.jpg").write_text("no image")
    RED.save(tmp_path / "stack.tif", save_all=True, append_images=[RED])
    RED.convert("F").save(tmp_path / "float.tif")
    RED.resize((900, 900)).save(tmp_path / "large.png")
    Image.fromarray(np.asarray(GREY) // 16).save(tmp_path / "dark.png")
    write_slide(tmp_path / "tiled.tif", tissue(256, 256))
    monkeypatch.setattr("cattctl.engine.images.MAX_PIXELS", 800 * 800)
    expected = {
        "unreadable": [tmp_path / name for name in ("cut.png", "text.jpg", "gone.png")],
        "wrong_input": [slide, *(tmp_path / f"{name}.tif" for name in ("tiled", "stack", "float")), np.zeros((40, 40))],
        "too_large": [tmp_path / "large.png"],
        "too_coarse": [np.zeros((8, 40, 3), np.uint8)],
        "dark": [tmp_path / "dark.png"],
        "blank": [np.full((40, 40, 3), (200, 0, 0), np.uint8)],
    }
    sources = [each for bad in expected.values() for source in bad for each in (source, frames / "f01.png")]
    results, good = list(scorer.infer_many(sources)), scorer.infer(frames / "f01.png").probabilities
    assert [codes(result)[0] for result in results[::2]] == [code for code, bad in expected.items() for _ in bad]
    assert "blank" in codes(results[-4])  # The dark image is flat too.
    assert [result.status for result in results[::2]] == ["rejected"] * 10 + ["review"] * 2
    assert all(result.probabilities == pytest.approx(good, abs=1e-5) for result in results[1::2])
    assert "needs one trained on slides" in results[6].reasons[0].message


def test_an_image_given_to_a_slide_bundle_is_told_so(engine, bundle, frames, tmp_path):
    RED.save(tmp_path / "a.tif")
    results = list(engine.infer_many([frames / "f00.png", tmp_path / "a.tif", np.asarray(RED)]))
    assert list(map(codes, results)) == [["no_mpp"], ["no_mpp"], ["wrong_input"]]  # a file may be a slide's picture
    assert all("--images" in result.reasons[0].message for result in results)
    assert "--images" in cattctl("infer", frames, "-m", bundle, status=1).stdout


def test_a_feed_may_reuse_its_buffer_and_is_read_only_a_little_ahead(scorer):
    def feed():
        for number in range(10_000):
            taken.append(number)
            buffer[:] = np.asarray(frame(np.random.default_rng(number), [["red", "green"][number % 2]]))
            yield buffer

    taken, buffer = [], np.empty((64, 80, 3), np.uint8)
    results = scorer.infer_many(feed())
    first = [next(results).probabilities for _ in range(6)]
    assert [found["red"] > found["green"] for found in first] == [True, False] * 3 and len(taken) < 1000
    (cancel := threading.Event()).set()
    with pytest.raises(Cancelled):
        scorer.infer(buffer, cancel=cancel)
    with pytest.raises(CattctlError, match="makes no features"):
        scorer.extract_many([], ".")


def test_auto_scores_only_a_close_call_again_and_forced_int8_says_so(image_bundle, scorer, frames, tmp_path):
    paths = sorted(frames.glob("*.png"))
    exact = list(scorer.infer_many(paths))

    def near_the_first(manifest):
        red, _, _ = task_of(manifest).uncalibrated(list(exact[0].probabilities.values()))
        return replace(
            manifest, decision=replace(manifest.decision, thresholds=(red, *manifest.decision.thresholds[1:]))
        )

    path = reseal(image_bundle, tmp_path / "m.catt", near_the_first)
    with Engine(path) as auto, Engine(path, precision="int8") as forced, Engine(path, precision="fp32") as in_float:
        for found, rough, expected in zip(*(each.infer_many(paths) for each in (auto, forced, in_float)), strict=True):
            rescored = found.runtime.rescored
            assert rescored == (found.runtime.precision == "fp32")
            assert found.probabilities == pytest.approx((expected if rescored else rough).probabilities, abs=1e-5)
            assert found.prediction == expected.prediction
            assert rescored or not any("rounding" in reason.message for reason in rough.reasons)
        assert "rounding in int8" in forced.infer(paths[0]).reasons[0].message
        assert auto.infer(paths[0]).runtime.rescored and not all(r.runtime.rescored for r in auto.infer_many(paths))


def test_only_a_spare_fp32_graph_runs_on_the_bundle_s_own_weights(image_bundle, monkeypatch):
    in_place, open_session = [], cpu.open_session

    def noting(*arguments, **keywords):
        in_place.append(keywords.get("in_place", False))
        return open_session(*arguments, **keywords)

    monkeypatch.setattr(cpu, "open_session", noting)
    for precision in ("fp32", "auto"):
        with Engine(image_bundle, backend="cpu", precision=precision) as engine:
            engine._selection.encoders("fp32")
    assert in_place == [False, False, True]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("backend", ["torch", "tensorrt", "cuda"])
def test_every_backend_agrees_and_torch_calls_the_kernel(
    image_bundle, scorer, frames, backend, precision, request, monkeypatch
):
    batches, fused, paths = [], variance_modulation.fused, sorted(frames.glob("f0[0-4].png"))
    monkeypatch.setattr(variance_modulation, "fused", lambda *inputs: batches.append(len(inputs[0])) or fused(*inputs))
    if backend != "torch":
        request.getfixturevalue("gpu")
    with Engine(image_bundle, backend=backend, precision=precision, batch_size=8) as engine:
        for found, expected in zip(engine.infer_many(paths), scorer.infer_many(paths), strict=True):
            assert found.probabilities == pytest.approx(expected.probabilities, abs=1e-2 if "16" in precision else 1e-5)
            assert found.uncertainty == pytest.approx(expected.uncertainty, abs=1e-2)
    assert batches[-1:] == [5] * (backend == "torch")


def test_tensorrt_s_graphs_are_all_in_the_bundle_and_verify_takes_images(image_bundle, frames, tmp_path):
    graphs = json_lines(cattctl("info", image_bundle, "--json"))[0]["graphs"]
    assert {(graph["precision"], graph["target"]) for graph in graphs} > {("fp16", "tensorrt"), ("int8", "tensorrt")}
    assert "scores of 96" in cattctl("verify", image_bundle, "--images", frames, "--backend", "cpu").stdout
    assert "multilevel, sigmoid, on timm:smallest_vit at 32 px" in cattctl("info", image_bundle).stdout


def test_one_frame_at_a_time_gives_the_same(image_bundle, scorer):
    with Engine(image_bundle, precision="fp32", batch_size=1, threads=2) as live:
        assert live.profile()["encode"].threads == 1
        assert live.infer(np.asarray(RED)).probabilities == pytest.approx(
            scorer.infer(np.asarray(RED)).probabilities, abs=1e-5
        )


def test_a_folder_is_scored_and_drawn_without_pytorch(image_bundle, frames, tmp_path):
    (folder := tmp_path / "in").mkdir()
    RED.save(folder / "a.jpg"), shutil.copy(frames / "labels.csv", folder), (folder / "b.png").touch()
    script = "import sys; sys.modules['torch'] = None; from cattctl.cli import main; main()"
    command = [sys.executable, "-c", script, "infer", folder, "-m", image_bundle, "-o", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and done.stdout.startswith("a: red, ok\n") and "b: rejected" in done.stdout
    assert json.loads((tmp_path / "a/result.json").read_text())["prediction"] == ["red"]
    assert {path.stem for path in (tmp_path / "a").rglob("*.png")} == {"heatmap", "red", "green", "blue"}


def test_images_resume_as_slides_do(scorer, frames, tmp_path):
    paths = [shutil.copy(frames / f"f0{number}.png", tmp_path) for number in range(3)]
    out = tmp_path / "out"
    first = list(scorer.infer_many(paths, output=out))
    (out / "f01/heatmap.png").unlink()
    written = [(out / f"f0{number}/result.json").stat().st_mtime_ns for number in range(3)]
    second = list(scorer.infer_many(paths, output=out, resume=True))
    kept = [(out / f"f0{number}/result.json").stat().st_mtime_ns == written[number] for number in range(3)]
    assert kept == [True, False, True]
    assert second[::2] == first[::2]
    assert second[1].probabilities == pytest.approx(first[1].probabilities, abs=1e-5)
    assert (out / "f01/heatmap.png").exists()
    with pytest.raises(CattctlError, match="no tiles"):
        scorer.infer(paths[0], arrays=True)


def test_a_map_glows_where_the_attention_is_and_an_even_one_nowhere():
    picture, rule, attention = Image.new("RGB", (400, 320), "grey"), ImageRule(224, 256, "bilinear"), np.zeros((4, 4))
    attention[0, 3] = 1
    glow = np.ptp(np.asarray(label_maps._overlay(picture, attention.ravel().astype(np.float32), rule)), axis=2)
    assert np.argwhere(glow == glow.max()).mean(0) == pytest.approx((38, 353), abs=4) and not glow[160:].any()
    assert not np.ptp(np.asarray(label_maps._overlay(picture, np.full(16, 1 / 16, np.float32), rule)), axis=2).any()


def test_a_broad_map_lights_only_its_strongest_part():
    slope = np.tile(np.linspace(0, 2, 16, dtype=np.float32) ** 2, 16)
    glow = label_maps._glow(slope / slope.sum(), 400, 320)
    assert (glow > 0).mean() == pytest.approx(label_maps.MOST_LIT, abs=0.01)
    assert glow[:, -1].all()


def test_the_map_of_a_label_that_is_far_below_its_threshold_is_faint(scorer, tmp_path):
    scorer.infer(np.asarray(RED), output=tmp_path)
    red, green = (np.ptp(np.asarray(Image.open(tmp_path / f"frame/maps/{name}.png")), 2) for name in ("red", "green"))
    assert green.max() < 40 < red.max()

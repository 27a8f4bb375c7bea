"""Files that cattctl once wrote must open for ever, and score as they did. tests/stored/README.md lists them."""

import csv
import json
import shutil
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import timm.models

import tests.images  # noqa: F401  It registers the backbone of the stored runs on images.
from cattctl import CattctlError, Engine, Result, write_index
from tests.helpers import cattctl, codes, json_lines, tamper

STORED = Path(__file__).parent / "stored"
SLIDE = STORED / "inputs/slide.svs"
FRAME = STORED / "inputs/frame.png"
BAG = STORED / "inputs/bag.npy"
SAME = 1e-6
default_cfgs = timm.models.generate_default_cfgs({"smallest_resnet": {}})  # timm looks for this name


@timm.models.register_model
def smallest_resnet(pretrained=False, num_classes=0, **_):
    """Build the encoder of the stored runs, which is small enough to keep in git."""
    shape = {"layers": (1, 1, 1, 1), "channels": (8, 8, 16, 16), "stem_type": "deep", "stem_width": 8}
    network = timm.models.ResNet(timm.models.BasicBlock, num_classes=num_classes, zero_init_last=False, **shape)
    network.pretrained_cfg = {}
    return network


def stored_result(name):
    then = json.loads((STORED / f"{name}.json").read_text())
    if name == "bundle-5/image":  # It was stored before images had bands, and each label is near its threshold.
        return then | {"status": "review", "reasons": [{"code": "uncertain"}]}
    return then


def score(bundle, source, backend="cpu", precision="fp32"):
    with Engine(bundle, backend=backend, precision=precision, threads=1) as engine:
        return engine.infer(source)


def assert_same_score(result, then, tolerance=SAME):
    now = result.to_dict()
    assert now.keys() >= then.keys()
    for name in ("status", "prediction", "tiles"):
        assert now[name] == then[name]
    assert set(codes(result)) == {reason["code"] for reason in then["reasons"]}
    assert now["probabilities"] == pytest.approx(then["probabilities"], abs=tolerance)
    assert now["variance"] == pytest.approx(then["uncertainty"], abs=tolerance)  # its name then


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("bundle-4/slide", "inputs/slide.svs"),
        ("bundle-4/slide", "features-2/slide.h5"),
        ("bundle-4/gpu", "inputs/slide.svs"),
        ("bundle-4/features", "inputs/bag.npy"),
        ("bundle-4/imported", "inputs/bag.npy"),
        ("bundle-4/image", "inputs/frame.png"),
        ("bundle-5/slide", "inputs/slide.svs"),
        ("bundle-5/slide", "features-3/slide.h5"),
        ("bundle-5/image", "inputs/frame.png"),
    ],
)
def test_a_stored_bundle_scores_as_it_did(name, source):
    assert_same_score(score(STORED / f"{name}.catt", STORED / source), stored_result(name))


def test_a_stored_int8_encoder_scores_as_it_did():
    result = score(STORED / "bundle-4/int8.catt", SLIDE, precision="int8")
    # Processors round INT8 differently. This is still nearer than the float encoder's score, which is 2e-3 away.
    assert_same_score(result, stored_result("bundle-4/int8"), tolerance=1e-3)


def test_a_stored_bundle_with_a_rare_class_gives_its_old_odds_at_the_real_shares():
    """Format 4 was calibrated as if the classes were equally common. Bayes' rule is all that changes."""
    then = stored_result("bundle-4/rare-class")
    weighed = np.array(list(then["probabilities"].values())) * (18, 8)
    then["probabilities"] = dict(zip(then["probabilities"], weighed / weighed.sum(), strict=True))
    assert_same_score(score(STORED / "bundle-4/rare-class.catt", BAG), then)


@pytest.mark.parametrize(
    ("name", "source", "backend", "precision", "tolerance"),
    [
        ("bundle-4/gpu", SLIDE, "torch", "fp32", 1e-4),
        ("bundle-4/gpu", SLIDE, "torch", "fp16", 1e-2),
        ("bundle-4/gpu", SLIDE, "tensorrt", "fp16", 1e-2),
        ("bundle-4/image", FRAME, "torch", "fp32", 1e-4),
        ("bundle-5/image", FRAME, "torch", "fp32", 1e-4),
    ],
)
def test_a_stored_bundle_scores_on_its_other_targets(name, source, backend, precision, tolerance, request):
    if backend == "tensorrt":
        request.getfixturevalue("gpu")
    assert_same_score(score(STORED / f"{name}.catt", source, backend, precision), stored_result(name), tolerance)


def test_a_stored_encoder_makes_the_stored_features(tmp_path):
    with Engine(STORED / "bundle-4/encoder.catt", threads=1) as engine:
        (result,) = engine.extract_many([SLIDE], tmp_path)
    assert result.status == "ok"
    with h5py.File(tmp_path / "slide.h5") as now, h5py.File(STORED / "features-2/slide.h5") as then:
        np.testing.assert_array_equal(now["coords"], then["coords"])
        # The order of the sums depends on the CPU, so the release's features are stored from two of them.
        released = then["features"], np.load(STORED / "features-2/slide-on-zen-4.npy")
        assert any(np.allclose(now["features"], features, rtol=1e-5, atol=SAME) for features in released)


@pytest.mark.parametrize("bundle", sorted(STORED.glob("bundle-*/*.catt")), ids=lambda path: "/".join(path.parts[-2:]))
def test_nothing_of_a_stored_manifest_is_lost(bundle):
    with zipfile.ZipFile(bundle) as archive:
        then = json.loads(archive.read("manifest.json"))
    (now,) = json_lines(cattctl("info", bundle, "--json"))
    restated = {"decision", "calibration", "card", "verified"}  # Format 5 says these in other terms.
    assert now.keys() >= then.keys()
    then["graphs"] = [{"shares_fp32": False} | graph for graph in then["graphs"]]  # a field that came later
    if then["fingerprint"]:
        then["fingerprint"]["tiling"].setdefault("normalised", False)  # and another
    for name in then.keys() - restated:
        assert now[name] == then[name], name
    assert (now["card"] or {}).items() >= (then["card"] or {}).items()


@pytest.mark.parametrize(
    ("run", "name", "source"),
    [
        ("slide-run-3", "bundle-4/slide", SLIDE),
        ("slide-run-4", "bundle-5/slide", SLIDE),
        ("image-run-2", "bundle-4/image", FRAME),
        ("image-run-3", "bundle-5/image", FRAME),
    ],
)
def test_a_stored_run_exports_a_bundle_that_scores_as_its_first_did(run, name, source, tmp_path):
    copy = shutil.copytree(STORED / run, tmp_path / "run")
    cattctl("export", copy, "--precision", "fp32", "-o", tmp_path / "again.catt")
    assert_same_score(score(tmp_path / "again.catt", source), stored_result(name))


def test_stored_features_that_left_much_out_as_ink_go_to_review(tmp_path):
    features = shutil.copy(STORED / "features-2/slide.h5", tmp_path)
    with h5py.File(features, "r+") as file:
        file.attrs["quality"] = json.dumps(json.loads(file.attrs["quality"]) | {"ink_share": 0.3})
    assert "unscored_tissue" in codes(score(STORED / "bundle-4/slide.catt", features))


@pytest.mark.parametrize("name", ["bundle-4/slide", "bundle-4/image", "result-1/damaged/result", "bundle-5/slide"])
def test_a_stored_result_reads_back_whole(name):
    then = stored_result(name)
    now = Result.from_dict(then).to_dict()
    assert (now.pop("quality") or {}).items() >= (then.pop("quality") or {}).items()
    assert now.items() >= then.items()


def test_a_stored_output_folder_gets_a_new_index_in_place_of_its_own(tmp_path):
    output = shutil.copytree(STORED / "result-1", tmp_path / "out")
    assert write_index(output) == output / "index.html"
    with (output / "results.csv").open() as table:
        rows = {row["slide"]: row for row in csv.DictReader(table)}
    assert rows["damaged"]["status"] == "rejected"
    assert float(rows["slide"]["p_tumour"]) == stored_result("result-1/slide/result")["probabilities"]["tumour"]
    assert "unscored_share" in rows["slide"]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_bundle_of_a_format_that_was_never_released_is_refused_by_name(version, tmp_path):
    def restate(manifest):
        return json.dumps(json.loads(manifest) | {"format": version})

    bundle = tamper(STORED / "bundle-4/features.catt", tmp_path / "early.catt", "manifest.json", restate)
    with pytest.raises(CattctlError, match=f"format {version}.*Export"):
        Engine(bundle)


def test_a_feature_file_of_a_format_that_was_never_released_is_refused_by_name_and_can_be_made_again(tmp_path):
    features = shutil.copy(STORED / "features-2/slide.h5", tmp_path)
    with h5py.File(features, "r+") as file:
        file.attrs["cattctl_format"] = 1
    with Engine(STORED / "bundle-4/slide.catt", threads=1) as engine:
        refused = engine.infer(features)
        assert refused.status == "rejected"
        assert "format 1" in refused.reasons[0].message
        list(engine.extract_many([SLIDE], tmp_path))
        assert engine.infer(features).succeeded

"""Files that released versions wrote must open for ever. Never remake one: add a folder for each new format."""

import json
import shutil
from pathlib import Path

import h5py
import pytest
import timm.models

import tests.images  # noqa: F401  It registers the backbone of the stored runs on images.
from tests.helpers import cattctl, json_lines

# A later folder holds only the files whose format changed.
FOLDERS = sorted((Path(__file__).parent / "stored").iterdir())
STORED = [folder for folder in FOLDERS if (folder / "model.catt").exists()]
OF_IMAGES = [folder / "images" for folder in FOLDERS if (folder / "images").exists()]
default_cfgs = timm.models.generate_default_cfgs({"smallest_resnet": {}})  # timm looks for this name


@timm.models.register_model
def smallest_resnet(pretrained=False, num_classes=0, **_):
    """The encoder of the stored runs, small enough to keep in git."""
    shape = {"layers": (1, 1, 1, 1), "channels": (8, 8, 16, 16), "stem_type": "deep", "stem_width": 8}
    network = timm.models.ResNet(timm.models.BasicBlock, num_classes=num_classes, zero_init_last=False, **shape)
    network.pretrained_cfg = {}
    return network


@pytest.fixture(params=STORED, ids=lambda folder: folder.name)
def stored(request, tmp_path):
    for folder in STORED[: STORED.index(request.param) + 1]:
        shutil.copytree(folder, tmp_path / "stored", dirs_exist_ok=True)
    return tmp_path / "stored"


def assert_scores_as_it_did(stored, source, bundle, backend="cpu", precision="fp32"):
    then = json.loads((stored / "result.json").read_text())
    (now,) = json_lines(
        cattctl("infer", source, "--model", bundle, "--backend", backend, "--precision", precision, "--json")
    )
    assert now.keys() >= then.keys()
    assert all(now[name] == then[name] for name in ("prediction", "tiles"))
    assert (now["status"], [reason["code"] for reason in now["reasons"]]) == ("review", ["uncertain"])  # a close call
    assert now["probabilities"] == pytest.approx(then["probabilities"], abs={"fp32": 1e-4, "fp16": 1e-2}[precision])


@pytest.mark.parametrize("source", ["slide.svs", "slide.h5"])
def test_a_stored_bundle_scores_a_slide_and_its_stored_features(stored, source):
    assert_scores_as_it_did(stored, stored / source, stored / "model.catt")


@pytest.mark.parametrize("stored", [f for f in STORED if f.name == "format-4"], indirect=True)
def test_stored_features_that_left_much_out_as_ink_go_to_review(stored):
    with h5py.File(stored / "slide.h5", "r+") as file:
        file.attrs["quality"] = json.dumps(json.loads(file.attrs["quality"]) | {"ink_share": 0.3})
    (result,) = json_lines(cattctl("infer", stored / "slide.h5", "--model", stored / "model.catt", "--json"))
    assert "unscored_tissue" in [reason["code"] for reason in result["reasons"]]


@pytest.mark.parametrize("stored", STORED[1:2], indirect=True, ids=lambda folder: folder.name)
@pytest.mark.parametrize(("backend", "precision"), [("torch", "fp32"), ("torch", "fp16"), ("tensorrt", "fp16")])
def test_a_stored_bundle_scores_on_its_other_targets(stored, backend, precision, request):
    if backend == "tensorrt":
        request.getfixturevalue("gpu")
    assert_scores_as_it_did(stored, stored / "slide.svs", stored / "model.catt", backend, precision)


@pytest.mark.parametrize("stored", [f for f in STORED if (f / "run").exists()], indirect=True, ids=lambda f: f.name)
def test_a_stored_run_exports(stored):
    cattctl("export", stored / "run", "--precision", "fp32", "-o", stored / "again.catt")
    assert_scores_as_it_did(stored, stored / "slide.svs", stored / "again.catt")


@pytest.mark.parametrize("folder", OF_IMAGES, ids=lambda folder: folder.parent.name)
def test_a_stored_image_bundle_scores_as_it_did_and_so_does_its_run(folder, tmp_path):
    cattctl("export", folder / "run", "-o", tmp_path / "again.catt")
    then, bundle = json.loads((folder / "result.json").read_text()), folder / "model.catt"
    for model, backend in ((bundle, "cpu"), (bundle, "torch"), (tmp_path / "again.catt", "cpu")):
        options = "--model", model, "--backend", backend, "--precision", "fp32", "--json"
        (now,) = json_lines(cattctl("infer", folder / "frame.png", *options))
        assert now.keys() >= then.keys() and (now["status"], now["prediction"]) == ("ok", then["prediction"])
        assert all(now[name] == pytest.approx(then[name], abs=1e-4) for name in ("probabilities", "uncertainty"))

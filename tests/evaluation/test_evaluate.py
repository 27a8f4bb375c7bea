import inspect
import json
import logging
import shutil
import threading

import numpy as np
import pytest

from cattctl import Cancelled, CattctlError, evaluate
from cattctl.cli import main
from cattctl.engine.bundle.archive import Bundle
from tests.helpers import cattctl, feature_cohort, json_lines


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    home = tmp_path_factory.mktemp("trained")
    cattctl(*feature_cohort(home, ["a", "b"] * 30, signal=1.5), "--arch", "mean", "--folds", 3, "--members", 1)
    cattctl("export", home / "run", "-o", home / "m.catt")
    return home / "m.catt"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Return the arguments that evaluate at a site whose second scanner shifts every feature."""
    folder = tmp_path_factory.mktemp("site")
    labels = ["a", "b"] * 40
    feature_cohort(folder, labels, range(100, 180), signal=1.5)
    bags = dict(np.load(folder / "bags.npz"))
    for number in range(20, 80):
        bags[f"s{number}"] += 3
    np.savez(folder / "bags.npz", **bags)
    rows = (f"s{n},{label},{'old' if n < 20 else 'New'}\n" for n, label in enumerate(labels))
    (folder / "labels.csv").write_text("slide_id,label,Scanner\n" + "".join(rows))
    return {"labels": str(folder / "labels.csv"), "features": str(folder / "bags.npz"), "by": "scanner"}


def command_for(site):
    return "evaluate", site["labels"], "--features", site["features"], "--by", site["by"]


def test_each_flag_is_a_keyword_with_the_same_default():
    context = main.commands["evaluate"].make_context("evaluate", [__file__, "--model", "m.catt"])
    flags = {name: value for name, value in context.params.items() if name not in ("labels", "model", "as_json")}
    keywords = {name: parameter.default for name, parameter in inspect.signature(evaluate).parameters.items()}
    assert {name: keywords.pop(name) for name in flags} == flags
    assert set(keywords) == {"labels", "model", "progress", "cancel"}


def test_the_function_prints_nothing_and_returns_what_the_command_prints(model, site, capfd, monkeypatch):
    monkeypatch.setenv("CATTCTL_MODEL", str(model))
    monkeypatch.setattr(logging.getLogger("cattctl"), "handlers", [])  # an earlier command left its own
    steps = set()
    evaluation = evaluate(**site, progress=lambda step, *_: steps.add(step))
    assert capfd.readouterr() == ("", "")
    assert "Looking for training data" in steps
    assert evaluation.targets["s1"] == "b"

    returned = json.loads(json.dumps(evaluation.to_dict()))
    (printed,) = json_lines(cattctl(*command_for(site), "--json"))
    for result in returned["results"] + printed["results"]:
        del result["seconds"]
    assert returned == printed
    assert evaluation.metrics["auc"] == printed["auc"]


def test_it_can_be_cancelled_and_then_writes_no_copy(model, site, tmp_path):
    cancel = threading.Event()
    with pytest.raises(Cancelled):
        evaluate(**site, model=model, recalibrate=tmp_path / "m.catt", progress=lambda *_: cancel.set(), cancel=cancel)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model": None}, "CATTCTL_MODEL"),
        ({"model": "lost.catt"}, "lost.catt"),
        ({"labels": "lost.csv"}, "lost.csv cannot be read"),
        ({"features": "lost.npz"}, "lost.npz does not exist"),
        ({"features": None}, "Give one kind of input"),
        ({"features": None, "images": "."}, "needs slides or features"),
        ({"backend": "abacus"}, "abacus"),
        ({"precision": "fp8"}, "fp8"),
        ({"batch_size": 0}, "batch"),
        ({"threads": 0}, "threads"),
        ({"device": "tpu"}, "tpu"),
    ],
)
def test_a_setting_that_cannot_be_used_is_our_own_error(model, site, monkeypatch, settings, cause):
    monkeypatch.delenv("CATTCTL_MODEL", raising=False)
    with pytest.raises(CattctlError, match=cause):
        evaluate(**site | {"model": model} | settings)


def test_a_site_sees_its_figures_by_scanner(model, site):
    report = evaluate(**site, model=model).to_dict()
    new = report["groups"]["new"]
    old = report["groups"]["old"]
    assert (new["scored"], new["reasons"]["unlike_training"], old["scored"]) == (60, 60, 20)
    assert np.add(new["confusion"], old["confusion"]).tolist() == report["confusion"]
    assert "| old " in cattctl(*command_for(site), "-m", model).stdout


def test_a_recalibrated_copy_knows_the_site_and_leaves_the_model_alone(model, site, tmp_path):
    original = model.read_bytes()
    copy = tmp_path / "ours.catt"
    before = evaluate(**site, model=model, recalibrate=copy).to_dict()
    after = evaluate(**site, model=copy, recalibrate=tmp_path / "again.catt").to_dict()
    assert "unlike_training" not in after["reasons"]
    assert after["auc"] == pytest.approx(before["auc"], abs=1e-3)
    assert after["recalibrated"]["ece"] == before["recalibrated"]["ece"]
    assert model.read_bytes() == original
    with Bundle(model) as old, Bundle(copy) as new:
        assert (new.manifest.members, new.manifest.name) == (old.manifest.members, "ours")
        assert new.manifest.calibration.figures["ece"] == pytest.approx(after["ece"], abs=1e-4)
    assert "80 local slides" in cattctl("info", copy).stdout


def test_the_copy_replaces_neither_the_model_nor_the_table(model, site):
    command = *command_for(site), "-m", model, "--recalibrate"
    assert "a copy" in cattctl(*command, model, status=2).stderr
    assert "end in .catt" in cattctl(*command, site["labels"], status=2).stderr


def test_too_few_slides_are_refused_for_recalibration_and_give_a_run_none(model, tmp_path):
    cattctl(*feature_cohort(tmp_path, ["a", "b"] * 6), "--arch", "mean", "--folds", 2, "--epochs", 1)
    run = json.loads((tmp_path / "run/run.json").read_text())
    assert run["calibration"] is run["reference"] is None
    with pytest.raises(CattctlError, match="needs 20"):
        evaluate(tmp_path / "labels.csv", features=tmp_path / "bags.npz", model=model, recalibrate=tmp_path / "m.catt")


def test_a_training_slide_that_is_asked_for_and_cannot_be_scored_is_a_failure(bundle, cohort, tmp_path):
    for name in ("s00.svs", "s01.svs"):
        shutil.copy(cohort / name, tmp_path)
    (tmp_path / "t.csv").write_text("slide_id,label,mpp\ns00,normal,\ns01,tumour,4\n")
    command = "evaluate", tmp_path / "t.csv", "--slides", tmp_path, "-m", bundle, "--include-training", "--json"
    (report,) = json_lines(cattctl(*command, status=1))
    assert (report["scored_from_training"], report["left_out"]["s01"]["code"]) == (1, "too_coarse")


def test_a_bundle_for_images_is_measured_by_label(image_bundle, frames, bundle, tmp_path):
    command = "evaluate", frames / "labels.csv", "--images", frames, "--include-training", "--model"
    report = evaluate(frames / "labels.csv", images=frames, model=image_bundle, include_training=True).to_dict()
    assert report["scored"] == 96
    assert report["map"] > 0.9
    assert report["tuned_of1"] > 0.8
    assert report["results"][0]["file"] == "f00.png"
    assert report["intervals"]["sensitivity_blue"][0] < report["sensitivity_blue"]
    assert "ap_blue" in cattctl(*command, image_bundle, "-o", tmp_path).stdout
    assert (tmp_path / "figures/precision-recall.svg").read_text().count("<polyline") == 3
    assert (tmp_path / "predictions.csv").read_text().startswith("file,label,p_")
    assert "--slides or --features" in cattctl(*command, bundle, status=2).stderr

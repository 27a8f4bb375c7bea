"""Probabilities and bands hold at the classes' real shares, and calibration changes no prediction."""

import json
import zipfile
from dataclasses import replace

import numpy as np
import pytest

from cattctl import Engine, Request
from cattctl.engine.bundle.archive import Bundle
from cattctl.engine.bundle.calibration import Calibration
from cattctl.engine.bundle.manifest import Graph
from cattctl.evaluation.metrics import calibration_error
from cattctl.odds import log_odds
from tests.cohort.parts import read_labels
from tests.helpers import cattctl, feature_cohort, reseal

QUICK = "--arch", "mean", "--members", 1


def write_cohort(folder, count, share, seed, shift=0.0):
    """One-tile bags in which tumour lies three deviations from normal, so some predictions must be wrong."""
    folder.mkdir(exist_ok=True)
    is_tumour = np.arange(count) < count * share
    features = np.random.default_rng(seed).normal(size=(count, 1, 36)) + 0.5 * is_tumour[:, None, None] + shift
    np.savez(folder / "bags.npz", **{f"s{n}": bag.astype(np.float32) for n, bag in enumerate(features)})
    rows = (f"s{n},{'tumour' if x else 'normal'}\n" for n, x in enumerate(is_tumour))
    (folder / "labels.csv").write_text("slide_id,label\n" + "".join(rows))
    return folder / "labels.csv", "--features", folder / "bags.npz"


def results(model, cohort):
    """Return each bag's result, with its label."""
    table, _, bags = cohort
    cases = read_labels(table)
    with Engine(model) as engine:
        scored = engine.infer_many(Request(bags, key=case.slide_id) for case in cases)
        return [result.to_dict() | {"label": case.label} for case, result in zip(cases, scored, strict=True)]


def column(found, name):
    return np.array([result[name] for result in found])


def tumour(found):
    return np.array([result["probabilities"]["tumour"] for result in found])


@pytest.fixture(scope="module")
def rare(tmp_path_factory):
    """A model that learned where 5% of the slides are tumour."""
    home = tmp_path_factory.mktemp("rare")
    cattctl("train", *write_cohort(home, 800, 0.05, seed=0), *QUICK, "--folds", 3, "-o", home / "run")
    cattctl("export", home / "run", "-o", home / "m.catt")
    return home


def test_with_a_rare_class_probabilities_are_honest_and_ok_predictions_are_seldom_wrong(rare, tmp_path):
    found = results(rare / "m.catt", write_cohort(tmp_path, 2000, 0.05, seed=1))
    labels = column(found, "label")
    predictions = column(found, "prediction")
    is_ok = column(found, "status") == "ok"
    assert calibration_error((labels == "tumour").astype(int), np.c_[1 - tumour(found), tumour(found)]) < 0.03
    assert tumour(found).mean() == pytest.approx(0.05, abs=0.015)
    for name in ("normal", "tumour"):
        chosen = is_ok & (predictions == name)
        assert np.sum(labels[chosen] != name) <= 0.07 * chosen.sum()
    assert is_ok.sum() > 500  # or abstaining from everything would pass
    assert np.mean(predictions[labels == "tumour"] == "tumour") > 0.85  # the likeliest class would find about 0.7
    threshold = found[0]["thresholds"]["tumour"]
    assert threshold < 0.2 and np.array_equal(predictions == "tumour", tumour(found) > threshold)
    assert "95% normal, 5% tumour" in cattctl("info", rare / "m.catt").stdout


def test_a_stated_prevalence_moves_the_odds_and_no_prediction(rare, tmp_path):
    cattctl("export", rare / "run", "--prevalence", "Tumour=50%", "-o", tmp_path / "even.catt")
    cohort = write_cohort(tmp_path, 60, 0.5, seed=2)
    before, after = results(rare / "m.catt", cohort), results(tmp_path / "even.catt", cohort)
    assert np.array_equal(column(before, "prediction"), column(after, "prediction"))
    assert np.median(log_odds(tumour(after)) - log_odds(tumour(before))) == pytest.approx(np.log(19), abs=1e-3)
    assert "50% normal, 50% tumour" in cattctl("info", tmp_path / "even.catt").stdout


@pytest.mark.parametrize(
    ("shares", "words"),
    [
        (["0.05"], "such as tumour=0.05"),
        (["tumour=5"], "between 0 and 1"),
        (["tumour=nan"], "between 0 and 1"),
        (["cancer=0.1"], "the classes are normal"),
        (["tumour=0.1", "Tumour=0.2"], "twice"),
        (["tumour=0.1", "normal=0.5"], "add up to 1"),
    ],
)
def test_a_prevalence_that_makes_no_sense_is_refused(rare, tmp_path, shares, words):
    options = [word for share in shares for word in ("--prevalence", share)]
    assert words in cattctl("export", rare / "run", *options, "-o", tmp_path / "m.catt", status=1).stderr


def as_released(source, target, **fields):
    """The bundle in format 4, which had one band and no prevalence."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        manifest = json.loads(old.read("manifest.json")) | {"format": 4} | fields
        del manifest["averages_strongest_tile"], manifest["evidence_scale"]
        new.writestr("manifest.json", json.dumps(manifest))
        for name in manifest["members"]:
            new.writestr(name, old.read(name))
    return target


def test_a_stored_bundle_is_moved_to_its_cohort_s_shares_and_keeps_its_predictions(rare, tmp_path):
    balanced = {"scale": 1.0, "offsets": [0.0, 0.0], "band": 0.7, "slides": 800, "local": False, "figures": {}}
    cohort = write_cohort(tmp_path, 400, 0.05, seed=3)
    stored = results(as_released(rare / "m.catt", tmp_path / "old.catt", calibration=balanced), cohort)
    assert np.array_equal(column(stored, "prediction"), column(results(rare / "m.catt", cohort), "prediction"))
    assert stored[0]["thresholds"]["tumour"] == pytest.approx(0.05)
    is_sure = (column(stored, "status") == "ok") & (column(stored, "prediction") == "tumour")
    assert (tumour(stored)[is_sure] > 0.9).all()


def test_a_model_with_no_calibration_is_uncertain_under_odds_of_two_to_one(rare, tmp_path):
    model = reseal(rare / "m.catt", tmp_path / "m.catt", lambda m: replace(m, calibration=None, references=()))
    found = results(model, write_cohort(tmp_path, 100, 0.0, seed=4, shift=0.25))
    is_uncertain = [any(reason["code"] == "uncertain" for reason in result["reasons"]) for result in found]
    assert np.array_equal(is_uncertain, np.abs(tumour(found) - 0.5) < 1 / 6) and 0 < sum(is_uncertain) < 100


def test_a_run_with_one_split_is_calibrated_within_its_training_slides(tmp_path):
    cohort = write_cohort(tmp_path, 60, 0.5, seed=5)
    rows = (f"s{n},{n % 3 > 0},False,{n % 3 == 0}\n" for n in range(60))
    (tmp_path / "splits_0_bool.csv").write_text(",train,val,test\n" + "".join(rows))
    cattctl("train", *cohort, *QUICK, "--splits", tmp_path / "splits_0_bool.csv", "-o", tmp_path / "run")
    assert json.loads((tmp_path / "run/run.json").read_text())["calibration"]["slides"] == 40
    assert len((tmp_path / "run/predictions.csv").read_text().splitlines()) == 1 + 20


def test_calibration_changes_no_prediction_among_three_classes(tmp_path):
    cattctl(*feature_cohort(tmp_path, list("abc") * 8), *QUICK, "--folds", 0)
    cattctl("export", tmp_path / "run", "-o", tmp_path / "m.catt")
    *train, _, _ = feature_cohort(tmp_path, list("abc") * 40, range(100, 220), signal=0.3)

    def predictions(calibration):
        def change(manifest):
            decision = replace(manifest.decision, thresholds=(0.6, 0.3, 0.1))
            return replace(manifest, decision=decision, calibration=calibration)

        return column(results(reseal(tmp_path / "m.catt", tmp_path / "other.catt", change), train[1:]), "prediction")

    assert np.array_equal(predictions(None), predictions(Calibration(0.3, (1, 0, -2), (1, 1, 1), 24)))


def test_recalibration_moves_the_int8_margin_with_the_threshold(rare, tmp_path):
    def with_a_tuned_threshold(manifest):
        margin = 0.99 - 1 / (1 + np.e / 99)  # what a shift of 1 in log-odds can carry over 0.99
        graphs = (*manifest.graphs, Graph("head", "int8", {}, score_error=margin))
        return replace(manifest, graphs=graphs, decision=replace(manifest.decision, thresholds=(0.01, 0.99)))

    with Bundle(rare / "m.catt") as bundle:
        members = {x.replace("fp32", "int8"): bundle.read(x) for x in bundle.manifest.members if "fp32" in x}
    model = reseal(rare / "m.catt", tmp_path / "m.catt", with_a_tuned_threshold, **members)
    cohort = write_cohort(tmp_path, 100, 0.3, seed=6)
    cattctl("evaluate", *cohort, "-m", model, "--precision", "fp32", "--recalibrate", tmp_path / "ours.catt")
    with Bundle(tmp_path / "ours.catt") as ours:
        threshold, margin = ours.manifest.decision.thresholds[1], ours.manifest.graphs[-1].score_error
    carried = np.abs(1 / (1 + np.exp([-1, 1] - log_odds(threshold))) - threshold).max()
    assert carried > 0.2 and margin == pytest.approx(carried, rel=1e-12)

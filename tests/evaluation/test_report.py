"""`evaluate` by patient, its intervals, the difference of two bundles, and the folder that it writes."""

import csv
import json
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from cattctl import CattctlError, Engine, ModelCard, UsageError, evaluate
from cattctl.engine.bundle.archive import Bundle
from cattctl.evaluation import bootstrap
from cattctl.evaluation.exhibits import Axis, Line, Plot
from tests.helpers import cattctl, reseal

STORED = Path(__file__).parents[1] / "stored/bundle-4/rare-class.catt"


@pytest.fixture(scope="module", autouse=True)
def in_one_process():
    """Starting a decoder's process would take most of the time of each evaluation."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cattctl.evaluation.evaluate.Engine", lambda path, **_: Engine(path))
        yield


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Return the keywords for 60 patients with two slides each, whose labels agree with most of the predictions."""
    folder = tmp_path_factory.mktemp("table")
    with Bundle(STORED) as bundle:
        width = bundle.manifest.width
        classes = bundle.manifest.decision.classes
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(60, width))
    np.savez(folder / "bags.npz", **{f"s{n}": centres[n // 2] + rng.normal(size=(5, width)) / 3 for n in range(120)})
    keywords = {"labels": folder / "labels.csv", "features": folder / "bags.npz", "model": STORED}

    def write(labels):
        rows = [f"s{n},=P{n // 2},{labels[n // 2]},{'<i>Leeds' if n < 60 else 'York'}\n" for n in range(120)]
        keywords["labels"].write_text("slide_id,patient_id,label,site\n" + "".join(rows))

    write(classes * 30)
    scores = [result.probabilities[classes[1]] for result in evaluate(**keywords, unit="patient").results.values()]
    ranks = np.argsort(np.argsort(scores)) + rng.normal(0, 15, 60)
    write([classes[int(rank > 30)] for rank in ranks])
    return keywords


def rows_of(folder):
    with (folder / "predictions.csv").open() as file:
        return list(csv.DictReader(file))


def test_the_folder_holds_the_figures_the_predictions_and_each_plot(table, tmp_path):
    evaluation = evaluate(**table, unit="patient", output=tmp_path)
    rows = rows_of(tmp_path)
    positive = evaluation.classes[1]
    assert [rows[0][name] for name in ("slide_id", "patient_id", "site")] == ["s0;s1", "'=P0", "<i>Leeds"]
    truth = np.array([row["label"] == positive for row in rows])
    called = np.array([row["prediction"] == positive for row in rows])
    assert evaluation.metrics["auc"] == pytest.approx(
        roc_auc_score(truth, [float(row[f"p_{positive}"]) for row in rows])
    )
    assert evaluation.metrics[f"sensitivity_{positive}"] == called[truth].mean()
    for name in ("auc", "map", "accuracy", f"specificity_{positive}"):
        low, high = evaluation.intervals[name]
        assert low <= evaluation.metrics[name] <= high

    stored = json.loads((tmp_path / "metrics.json").read_text())
    assert (stored["unit"], stored["scored"], stored["results"][0]["patient_id"]) == ("patient", 60, "=P0")
    report = (tmp_path / "report.html").read_text()
    assert "&lt;i&gt;Leeds" in report
    assert "had their slides pooled" in report
    for name in ("roc", "precision-recall", "calibration"):
        picture = (tmp_path / f"figures/{name}.svg").read_text()
        assert ElementTree.fromstring(picture).find("{*}polyline") is not None
        assert picture.strip() in report


def test_only_an_earlier_evaluation_is_replaced(table, tmp_path):
    evaluate(**table, output=tmp_path)
    (tmp_path / "figures/mine.svg").write_text("mine")
    evaluate(**table, unit="patient", output=tmp_path)
    assert (len(rows_of(tmp_path)), (tmp_path / "figures/mine.svg").read_text()) == (60, "mine")
    (tmp_path / "metrics.json").write_text('{"auc": {"mean": 0.9, "std": 0.1}}')  # as a run has it
    with pytest.raises(CattctlError, match=r"not of an evaluation.*predictions\.csv"):
        evaluate(**table, output=tmp_path)
    assert len(rows_of(tmp_path)) == 60


def test_a_folder_that_cannot_be_made_is_refused_before_any_work(table):
    with pytest.raises(CattctlError, match="cannot be written"):
        evaluate(**table, output=table["labels"] / "out", progress=pytest.fail)


def test_two_bundles_are_compared_on_the_same_draws(table, tmp_path):
    def with_higher_threshold(manifest):
        scores = [result.probabilities for result in evaluate(**table).results.values()]
        cut = float(np.median([each[manifest.decision.classes[1]] for each in scores]))
        return replace(manifest, name="other", decision=manifest.decision.tied_at(manifest.calibration, (1 - cut, cut)))

    other = reseal(STORED, tmp_path / "other.catt", with_higher_threshold)
    evaluation = evaluate(**table | {"model": [STORED, other]}, output=tmp_path / "out")
    comparison = evaluation.comparison
    # Only the threshold differs. So the AUC is uncertain, and yet its difference is surely nothing.
    assert np.ptp(evaluation.intervals["auc"]) > 0.1
    assert comparison.intervals["auc"] == (0, 0)
    sensitivity = f"sensitivity_{evaluation.classes[1]}"
    difference = evaluate(**table | {"model": other}).metrics[sensitivity] - evaluation.metrics[sensitivity]
    assert comparison.differences[sensitivity] == difference != 0
    assert comparison.intervals[sensitivity][0] <= difference <= comparison.intervals[sensitivity][1]
    assert [row["model"] for row in rows_of(tmp_path / "out")[::120]] == [evaluation.model, "other"]
    assert (tmp_path / "out/figures/roc.svg").read_text().count("<polyline") == 2

    def of_other_classes(manifest):
        return replace(manifest, decision=replace(manifest.decision, classes=("x", "y")))

    with pytest.raises(UsageError, match="cannot be compared"):
        evaluate(**table | {"model": [STORED, reseal(STORED, other, of_other_classes)]})


def test_a_patient_who_lacks_a_slide_is_counted_and_told_of(table, tmp_path):
    bags = dict(np.load(table["features"]))
    bags["s2"][0] = bags["s4"][0] = bags["s5"][0] = np.nan
    del bags["s0"]
    np.savez(tmp_path / "bags.npz", **bags)
    command = "evaluate", table["labels"], "--features", tmp_path / "bags.npz", "-m", STORED, "--unit", "patient"
    report = json.loads(cattctl(*command, "--json", status=1).stdout)
    left_out = {name: reason["code"] for name, reason in report["left_out"].items()}
    assert left_out == {"s0": "no_file", "s2": "not_finite", "s4": "not_finite", "s5": "not_finite"}
    assert (report["scored"], report["reasons"]["incomplete_case"]) == (59, 2)


def test_a_copy_that_is_calibrated_on_patients_is_for_patients(table, tmp_path):
    evaluate(**table, unit="patient", recalibrate=tmp_path / "ours.catt")
    evaluation = evaluate(**table | {"model": tmp_path / "ours.catt"})
    assert evaluation.unit == "patient"
    assert "pooled_slides" not in evaluation.reasons
    assert "100% had several slides" in str(ModelCard.read(tmp_path / "ours.catt"))


def test_draws_that_are_made_a_few_at_a_time_are_the_same(monkeypatch):
    patients = np.arange(30) // 3
    monkeypatch.setattr(bootstrap, "MOST_WEIGHTS", 30 * 7)
    drawn = bootstrap.draw(lambda weights: {"first": weights[:, 0]}, patients)
    assert drawn["first"].tolist() == bootstrap.draw_weights(patients)[:, 0].tolist()


def test_a_plot_puts_each_value_in_its_place_and_keeps_text_as_text():
    axis = Axis.spanning("<months>", [0, 230])
    assert list(axis.ticks) == [0, 50, 100, 150, 200, 250]
    plot = Plot("a", "A & B", axis, Axis("y"), [Line("</svg>", [0, 125, 250], [1, 0.5, 0.5], "steps")])
    picture = ElementTree.fromstring(plot.svg())
    assert picture.find("{*}polyline").get("points") == "0.0,0.0 150.0,0.0 150.0,150.0 300.0,150.0"
    assert {"<months>", "</svg>"} <= {text.text for text in picture.iterfind("{*}text")}

"""Several settings over the same folds and seeds."""

import csv
import json

import numpy as np
import pytest

from cattctl import runs
from cattctl.errors import UsageError
from cattctl.training.compare import compare
from cattctl.training.feature_sets import feature_sets
from tests.helpers import cattctl, feature_cohort, figures, predictions
from tests.training.helpers import bags


def test_settings_share_their_folds_and_each_is_a_run(tmp_path):
    _, *cohort, out = feature_cohort(tmp_path, ["a", "b"] * 20, signal=0.4)
    settings = "--arch", "mean", "--arch", "dsmil-catt", "--dictionary-size", 2, "--dictionary-size", 4
    done = cattctl("compare", *cohort, out, *settings, "--seeds", 2, "--folds", 3, "--members", 1, "--epochs", 3)
    with (out / "comparison.csv").open() as file:
        rows = {row["setting"]: row for row in csv.DictReader(file)}
    assert list(rows) == ["mean", "dsmil-catt_k2", "dsmil-catt_k4"]

    aucs = {name: sum(figures(out / (name + seed))["auc"]["mean"] for seed in ("", ".seed-1")) / 2 for name in rows}
    row = rows["dsmil-catt_k4"]
    assert float(row["difference"]) == pytest.approx(aucs["dsmil-catt_k4"] - aucs["mean"])
    assert float(row["low"]) < float(row["difference"]) < float(row["high"])
    assert float(row["seconds"]) > 0
    assert f"{float(row['difference']):+.3f}" in done.stdout

    folds = [[row["fold"] for row in predictions(out / name)] for name in ("mean", "dsmil-catt_k2", "mean.seed-1")]
    assert folds[0] == folds[1] != folds[2]
    assert not list(out.glob("*/checkpoints"))
    head = runs.load_head(out / "dsmil-catt_k2", runs.load_run(out / "dsmil-catt_k2"))
    assert len(head.members[0].catt.dictionary) == 2


def test_the_interval_is_paired_so_twins_differ_by_exactly_nothing(tmp_path):
    _, *cohort = feature_cohort(tmp_path, ["a", "b"] * 20, signal=0.2)
    twins = "--arch", "transmil-catt", "--pool", "host", "--pool", "mean"  # TransMIL always pools by the mean
    first, second = json.loads(cattctl("compare", *cohort, *twins, "--folds", 2, "--epochs", 1, "--json").stdout)
    assert first["auc"] < 0.95
    assert (second["difference"], second["low"], second["high"]) == (0, 0, 0)


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"arch": "mean"}, "only one setting"),
        ({"arch": ["mean", "max"], "combine": "add"}, "--combine cannot be used with these architectures"),
        ({"arch": ["mean", "max"], "folds": 0}, "needs folds"),
        ({"arch": ["mean", "max"], "images": ".", "features": None}, "mean is not an architecture for images"),
        ({"arch": ["dsmil-catt", "abmil-catt"], "pool": "critical"}, "only DSMIL"),
    ],
)
def test_a_comparison_that_means_nothing_is_refused(tmp_path, keywords, cause):
    with pytest.raises(UsageError, match=cause):
        compare(**bags(tmp_path, ["a", "b"] * 6) | keywords)


def test_sets_of_features_are_paired_on_the_cases_that_all_can_read(tmp_path):
    _, labels, *_ = feature_cohort(tmp_path, ["a", "b"] * 15)
    good = dict(np.load(tmp_path / "bags.npz"))
    rng = np.random.default_rng(0)
    noise = {name: rng.normal(size=(9, 24)) for name in good if name != "s3"}
    noise["s5"] = np.full((9, 24), np.nan)
    noise["s8"] = noise["s20"]  # only this set shows that they are copies
    flags = []
    for name, arrays in {"noise": noise, "good": good}.items():
        (tmp_path / name).mkdir()
        np.savez(tmp_path / name / "bags.npz", **arrays)
        flags += ["--features", tmp_path / name / "bags.npz"]
    out = tmp_path / "out"
    done = cattctl("compare", labels, *flags, "--arch=mean", "--members=1", "--folds=3", "--json", "-o", out, status=1)

    first, second = json.loads(done.stdout)
    assert (first["setting"], second["setting"]) == ("noise-bags_mean", "good-bags_mean")
    assert 0 < second["low"] < second["difference"] == pytest.approx(second["auc"] - first["auc"])
    folds = [{row["slide_id"]: row["fold"] for row in predictions(out / each["setting"])} for each in (first, second)]
    assert folds[0] == folds[1]
    assert good.keys() - folds[1].keys() == {"s3", "s5"}
    run = runs.open_run(out / "good-bags_mean")
    assert run.record.training["copies"] == [["s8", "s20"]]
    assert run.left_out["s5"].message.startswith("For noise-bags: ")


def test_each_encoder_has_its_own_name_weights_and_folder_of_features():
    encoders = ["uni", "timm:hf-hub:owner/model", "ctranspath"]
    sets = feature_sets({"slides": "s", "output": "out", "extractor": encoders, "weights": ["ctranspath=a=b.pth"]})
    assert {name: (own["extractor"], own["weights"], str(own["cache"])) for name, own in sets.items()} == {
        "uni": ("uni", None, "out/features/uni"),
        "model": ("timm:hf-hub:owner/model", None, "out/features/model"),
        "ctranspath": ("ctranspath", "a=b.pth", "out/features/ctranspath"),
    }
    stated = feature_sets({"extractor": ["uni", "mine.onnx"], "mean": 0, "std": 1})
    assert {name: own["std"] for name, own in stated.items()} == {"uni": None, "mine": 1}
    (only,) = feature_sets({"extractor": ("uni",), "weights": ("epoch=3.pth",), "features": ()}).values()
    assert only == {"extractor": "uni", "weights": "epoch=3.pth", "features": None}


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"extractor": ["uni", "ctranspath"], "weights": "c.pth"}, "as ENCODER=FILE"),
        ({"extractor": ["uni", "ctranspath"], "weights": {"virchow": "c.pth"}}, "virchow, which is not one"),
        ({"extractor": "uni", "weights": ["a.pth", "b.pth"]}, "two files for one encoder"),
        ({"extractor": ["uni", "virchow"], "mean": 0, "std": 1}, "no ONNX file"),
        ({"features": ["bags", "./bags/"]}, "the same value twice"),
    ],
)
def test_sets_of_features_that_are_ambiguous_are_refused(keywords, cause):
    with pytest.raises(UsageError, match=cause):
        feature_sets(keywords)

"""Training with the patient as the unit."""

import shutil

import numpy as np
import pytest

from cattctl import CattctlError, train
from tests.helpers import predictions

QUICK = {"arch": "max", "folds": 2, "members": 1, "epochs": 15, "learning_rate": 0.02}


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """Return the keywords for 40 patients with three slides each. A tumour shows on only one of its patient's."""
    folder = tmp_path_factory.mktemp("patients")
    rng = np.random.default_rng(0)
    bags = {f"p{number}-{slide}": rng.normal(size=(4 + slide, 8)) for number in range(40) for slide in range(3)}
    for number in range(1, 40, 2):
        bags[f"p{number}-{number % 3}"][0] += 8
    np.savez(folder / "bags.npz", **bags)
    labels = {name: ["normal", "tumour"][int(name[1:-2]) % 2] for name in bags}
    rows = [f"{name},{name[:-2].upper()},{label},Leeds\n" for name, label in labels.items()]
    (folder / "labels.csv").write_text("slide_id,patient_id,label,site\n" + "".join(rows))
    return {"labels": folder / "labels.csv", "features": folder / "bags.npz"}


@pytest.fixture(scope="module")
def pooled(cohort, tmp_path_factory):
    return train(**cohort, **QUICK, unit="patient", output=tmp_path_factory.mktemp("run"))


def test_pooling_learns_a_label_that_most_of_a_patient_s_slides_do_not_show(cohort, pooled, tmp_path):
    assert pooled.metrics["auc"]["mean"] > 0.95
    assert train(**cohort, **QUICK, output=tmp_path).metrics["auc"]["mean"] < 0.8


def test_the_predictions_count_patients_and_the_record_keeps_each_slide(pooled):
    rows = predictions(pooled.path)
    assert len(rows) == 40
    assert [rows[1][name] for name in ("slide_id", "patient_id", "site")] == ["p1-0;p1-1;p1-2", "P1", "Leeds"]
    record = pooled.record
    assert (record.unit, record.pooled_share, len(record.slides), len(record.held_out)) == ("patient", 1, 120, 40)
    folds = {name: int(row["fold"]) for row in rows for name in row["slide_id"].split(";")}
    assert {slide.slide_id: slide.fold for slide in record.slides} == folds
    assert "40 patients, whose 120 slides were pooled" in (pooled.path / "report.html").read_text()


def test_its_predictions_serve_as_a_split_and_a_run_by_slide_does_not_replace_it(cohort, pooled, tmp_path):
    again = train(
        **cohort, arch="max", epochs=1, unit="patient", splits=pooled.path / "predictions.csv", output=tmp_path
    )
    assert [row["fold"] for row in predictions(again.path)] == [row["fold"] for row in predictions(pooled.path)]
    with pytest.raises(CattctlError, match="unit is patient there"):
        train(**cohort, **QUICK, output=pooled.path)


def test_a_run_that_replaces_another_leaves_none_of_its_figures(cohort, pooled, tmp_path):
    shutil.copytree(pooled.path, tmp_path, dirs_exist_ok=True)
    assert len(list(tmp_path.glob("figures/*.svg"))) == 3
    train(**cohort, arch="max", epochs=1, members=1, folds=0, overwrite=True, output=tmp_path)
    assert not list(tmp_path.glob("figures/*.svg"))

"""The remedies, and the audit that shows whether they are needed."""

import json
import re

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from cattctl import Cancelled, CattctlError, Engine, compare, export, runs, train
from cattctl.engine.features.other_tools import read_bag
from cattctl.training.losses import class_shares
from tests.helpers import tissue, write_slide
from tests.training.helpers import bags, tiny_encoder

SLIDES = 120
LABELS = np.arange(SLIDES) % 2


def two_hospitals(folder, agreement, seed=0):
    """Write bags in which the label shows faintly, and the site loudly. They agree in that share of the slides."""
    folder.mkdir(exist_ok=True)
    sites = np.where(np.arange(SLIDES) < agreement * SLIDES, LABELS, 1 - LABELS)
    signs = np.stack([0.4 * LABELS, 2 * sites], 1).repeat(16, 1)
    features = np.random.default_rng(seed).normal(size=(SLIDES, 4, 32)) + signs[:, None]
    np.savez(folder / "bags.npz", **{f"s{number}": bag for number, bag in enumerate(features)})
    rows = [f"s{number},{LABELS[number]},{['North', 'South'][sites[number]]}" for number in range(SLIDES)]
    (folder / "labels.csv").write_text("\n".join(["slide_id,label,site", *rows]))
    return {"labels": folder / "labels.csv", "features": folder / "bags.npz", "output": folder / "run"}


def test_the_site_offset_is_the_default_and_holds_up_when_the_shortcut_reverses(tmp_path):
    given = two_hospitals(tmp_path / "a", 0.9)
    reversed_bags = np.load(two_hospitals(tmp_path / "b", 0.1, seed=1)["features"])

    def auc(**settings):
        run = train(**given, arch="dsmil", members=1, folds=0, overwrite=True, **settings)
        head = runs.load_head(run.path, run.record)
        return roc_auc_score(LABELS, [head(torch.tensor(bag).float())[1].item() for bag in reversed_bags.values()])

    by_default = auc()
    assert by_default > 0.85
    assert auc(deconfound="none") < by_default - 0.2


def test_the_offset_is_off_where_the_site_fixes_the_label(tmp_path, notices):
    run = train(**two_hospitals(tmp_path, 1), arch="mean", members=1, epochs=1)
    assert "The site offset is off" in notices.text
    assert "The site alone predicts the label, with AUC 1.00" in notices.text
    assert run.record.training["deconfound"] == "none"
    assert run.auc_sites_held_out is None


@pytest.mark.parametrize("agreement", [0.5, 0.8])
def test_the_audit_measures_the_shortcut(tmp_path, agreement):
    run = train(**two_hospitals(tmp_path, agreement), members=1, epochs=8, folds=3)
    audit = json.loads((run.path / "audit.json").read_text())
    report = (run.path / "report.html").read_text()
    is_shortcut = agreement > 0.5
    assert audit["site_alone_auc"] == pytest.approx(agreement, abs=0.12)
    assert ("site alone predicts" in report) == is_shortcut
    assert "no patient_id" in report
    assert len(audit["warnings"]) == (2 if is_shortcut else 1)
    assert min(site["slides"] for site in audit["sites"]) == [round(60 * (1 - agreement)), round(60 * agreement)]
    for estimate in (audit["estimates"]["auc"], audit["sites_held_out_auc"]):
        low, high = estimate["interval"]
        assert low < estimate["value"] < high
        assert f"{low:.3f} to {high:.3f}" in report
    assert report.count("<b>Entry ") == run.record.head.graft.size


def test_cancelling_while_sites_are_held_out_is_not_taken_for_a_cohort_that_is_too_small(tmp_path):
    def cancel_after_the_final_fit(step, done, total):
        if step == "Training" and done > 3:
            raise Cancelled("The callback cancelled it.")

    given = two_hospitals(tmp_path, 0.5)
    with pytest.raises(Cancelled):
        train(**given, arch="mean", members=1, epochs=1, folds=2, progress=cancel_after_the_final_fit)


def test_the_report_is_one_offline_file_with_tiles_of_each_entry(run):
    report = (run / "report.html").read_text()
    assert set(re.findall(r'(?:src|href)="(\w+)', report)) == {"data"}
    assert report.count("<img") >= report.count("<b>Entry ") > 1


def test_a_site_s_class_shares_lean_on_the_cohort_s():
    shares = class_shares(np.array([0, 0, 0, 1]), ["a", "a", None, "b"], 2, ["a", "b", "new", None])
    np.testing.assert_allclose(shares[:, 1], [0.25 / 3, 1.25 / 2, 0.25, 0.25])


def test_a_model_that_normalises_the_stain_gives_a_tinted_slide_the_same_features(cohort, tiny, tmp_path):
    settings = {**tiny_encoder(tiny), "folds": 2, "members": 1, "epochs": 2, "arch": "mean"}
    compare(cohort / "labels.csv", slides=cohort, output=tmp_path, deconfound=["none", "stain"], **settings)
    pixels = np.pad(tissue(512, 512), ((128, 128), (128, 128), (0, 0)), constant_values=255)
    tinted = (255 * (pixels / 255) ** np.array([1.4, 0.8, 1.1])).round().astype(np.uint8)
    slides = [write_slide(tmp_path / f"{name}.svs", each) for name, each in (("plain", pixels), ("tinted", tinted))]

    def bundle(remedy):
        folder = tmp_path / f"mean_deconfound-{remedy}"
        return export(folder, output=tmp_path / f"{remedy}.catt", precision="fp32", check_slides=cohort)

    def stored_features(remedy):
        folder = tmp_path / f"mean_deconfound-{remedy}"
        return folder / runs.load_run(folder).slides[1].features

    def effect_of_the_tint(engine):
        first, second = (engine.infer(slide, arrays=True).arrays.features.mean(0) for slide in slides)
        return np.linalg.norm(first - second)

    with Engine(bundle("none")) as as_scanned, Engine(bundle("stain")) as normalising:
        assert effect_of_the_tint(normalising) < effect_of_the_tint(as_scanned) / 4
        scored = normalising.infer(cohort / "s01.svs", arrays=True).arrays.features
        (reason,) = normalising.infer(stored_features("none")).reasons
    np.testing.assert_allclose(scored, read_bag(stored_features("stain")).features, atol=1e-4)
    assert reason.code == "feature_mismatch" and "stain normalised" in reason.message


def test_the_site_offset_needs_a_site_column(tmp_path):
    with pytest.raises(CattctlError, match="needs a site column"):
        train(**bags(tmp_path, ["a", "b"] * 6), deconfound="site")

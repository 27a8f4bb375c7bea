"""Calibration, the band of uncertain predictions, and novelty."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from cattctl import Engine
from cattctl.engine.bundle.calibration import Calibration
from cattctl.engine.bundle.manifest import Decision
from cattctl.engine.bundle.tasks import Classification
from cattctl.evaluation import calibrate, metrics
from cattctl.odds import log_odds
from tests.helpers import cattctl, codes, reseal, tissue, write_slide

EQUAL = Decision(("a", "b"), (0.5, 0.5))


def overconfident(count, classes=2, times=3, shift=0, seed=0):
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, 2, (count, classes))
    said = np.exp(times * logits + shift * np.arange(classes))
    return (logits + rng.gumbel(size=logits.shape)).argmax(1), said / said.sum(1, keepdims=True)


def calibrated(labels, raw, decision):
    return calibrate.with_bands(calibrate.fit_calibration(labels, raw, decision.link), labels, raw, decision)


@pytest.mark.parametrize(("classes", "link"), [(2, "softmax"), (2, "sigmoid"), (3, "softmax")])
def test_overconfidence_is_undone_on_new_slides(classes, link):
    decision = Decision(tuple("abc"[:classes]), (1 / classes,) * classes, link)
    fitted = calibrated(*overconfident(2000, classes, times=2), decision)
    labels, raw = overconfident(4000, classes, times=2, seed=1)
    said = fitted.apply(raw, link)
    assert fitted.scale == pytest.approx(1 / 2, abs=0.05)
    assert metrics.calibration_error(labels, said) < 0.03 < metrics.calibration_error(labels, raw)
    sure = np.array([Classification(decision, fitted).is_reliable(row) for row in raw])
    assert np.mean(raw.argmax(1)[sure] != labels[sure]) == pytest.approx(0.05, abs=0.02)


def test_a_model_that_has_learned_nothing_is_always_uncertain_and_a_perfect_one_never_certain():
    labels, raw = overconfident(200)
    assert calibrated(np.roll(labels, 1), raw, EQUAL).figures["uncertain"] == 1
    perfect = calibrated(labels[:24], np.eye(2)[labels[:24]], EQUAL)
    assert perfect.apply([0, 1], "softmax")[1] < 0.95 and perfect.reliable_above == (2 / 3, 2 / 3)


@given(st.floats(0.001, 0.999), st.floats(0.1, 2), st.floats(-3, 3), st.sampled_from(["softmax", "sigmoid"]))
def test_a_calibration_can_be_undone(p, scale, offset, link):
    calibration = Calibration(scale, (-offset, offset), (1, 1), 1)
    shown = calibration.apply([1 - p, p], link)
    assume(shown.min() > 1e-7)
    assert log_odds(calibration.undo(shown, link)[1]) == pytest.approx(log_odds(p), abs=1e-4)


def test_a_reference_passes_its_like_flags_others_and_needs_enough_patients():
    means = np.random.default_rng(0).normal(size=(560, 32)) * np.r_[0, np.ones(31)]
    reference = calibrate.fit_reference(means[:60], np.arange(60))
    assert (reference.novelty(means[60:]) <= 1).all() and (reference.novelty(means[60:] + 3) > 1).all()
    assert calibrate.fit_reference(means[:60], np.arange(60) % 9) is None


@pytest.mark.parametrize(("shift", "is_novel"), [(0.1, False), (0.3, True)])
def test_large_slides_of_alike_tissue_do_not_make_a_slight_shift_novel(shift, is_novel):
    # The tiles have a deviation of 1, and each slide has 10,000 of them.
    means = np.random.default_rng(0).normal(scale=0.01, size=(60, 32))
    reference = calibrate.fit_reference(means, np.arange(60), np.ones((60, 32)))
    assert ((reference.novelty(means + shift) > 1) == is_novel).all()


def test_the_tiles_variances_do_not_widen_the_reference_of_varied_slides():
    means = np.random.default_rng(0).normal(scale=0.3, size=(60, 32))
    patients = np.arange(60)
    assert calibrate.fit_reference(means, patients, np.ones((60, 32))) == calibrate.fit_reference(means, patients)


def test_a_slide_of_another_stain_is_review_with_its_score(engine, slide, tmp_path):
    heavy = (255 * (tissue(512, 512) / 255) ** (2.5, 1.2, 1.2)).astype(np.uint8)
    usual, other = engine.infer_many([slide, write_slide(tmp_path / "s.svs", heavy)])
    assert usual.novelty < 1 < other.novelty
    assert (usual.status, other.status, "unlike_training" in codes(other)) == ("ok", "review", True)


def test_a_prediction_inside_the_band_is_review(bundle, engine, slide, tmp_path):
    probability = engine.infer(slide).probabilities["tumour"]
    for edge, expected in ((probability - 0.001, []), (probability + 0.001, ["uncertain"])):

        def with_edge(manifest, edge=edge):
            return replace(manifest, calibration=replace(manifest.calibration, reliable_above=(1, edge)))

        with Engine(reseal(bundle, tmp_path / "m.catt", with_edge), precision="fp32") as other:
            assert codes(other.infer(slide)) == expected


def test_the_model_card_gives_data_metrics_and_a_licence_warning(bundle, tmp_path):
    card = cattctl("info", bundle).stdout
    assert all(part in card for part in ("24 slides, 12 patients; 12 normal, 12 tumour", "auc ", "24 out-of-fold"))
    assert "Warning" not in card
    for licence in ("CC BY-NC-ND 4.0", "cc-by-nc-4.0", "Apache-2.0, research only"):
        path = reseal(
            bundle, tmp_path / "m.catt", lambda manifest, text=licence: replace(manifest, licences={"encoder": text})
        )
        assert "not for commercial use" in cattctl("info", path).stdout

"""Calibrating a multi-label model, and measuring how far it can be trusted."""

import numpy as np
import pytest
from sklearn.metrics import average_precision_score

from cattctl.engine.bundle.manifest import Decision
from cattctl.evaluation.calibrate_labels import calibrated_task
from cattctl.evaluation.label_figures import drawn_label_metrics, measure_trust
from cattctl.odds import sigmoid

DECISION = Decision(("bold", "shy"), (0.5, 0.5), "sigmoid", "each")


def scored(rng, images):
    """Return the truth, and the scores of a model that is too sure of one label and too unsure of the other."""
    odds = rng.normal(-1, 3, (images, 2))
    return rng.random(odds.shape) < sigmoid(odds), sigmoid(odds * (2, 0.3) + (2, 0.3))


def test_each_label_s_calibration_and_band_hold_on_new_images():
    rng = np.random.default_rng(0)
    task = calibrated_task(DECISION, *scored(rng, 600))
    targets, raw = scored(rng, 5000)
    for label in (0, 1):
        answers = (targets, task.calibrated(raw), task.is_present(raw), task.is_uncertain(raw))
        truth, probabilities, *rest = (each[:, label] for each in answers)
        figures = measure_trust(truth, probabilities, *rest)
        assert figures["ece"] < 0.04 < 0.1 < measure_trust(truth, raw[:, label], *rest)["ece"]
        assert figures["wrong_of_certain"] < 0.07
        assert figures["uncertain"] < 0.7
        assert figures["uncertainty_auc"] > 0.75
    assert task.unlearned == ()


def test_a_hard_label_is_reliable_where_its_probability_is_as_sure_as_an_easy_one_s():
    rng = np.random.default_rng(0)
    raw = sigmoid(rng.normal((0, -1.5), (6, 0.7), (400, 2)))
    task = calibrated_task(DECISION, rng.random(raw.shape) < raw, raw)
    assert task.uncertain_labels(np.array([0.001, 0.04])) == []
    assert task.uncertain_labels(np.array([0.001, 0.45])) == ["shy"]


def test_a_guessed_label_is_not_learned_and_a_rare_one_gets_no_verdict():
    rng = np.random.default_rng(0)
    targets, raw = scored(rng, 200)
    targets[:, 0] = rng.permutation(targets[:, 0])
    targets[:, 1] = np.arange(200) < 4
    task = calibrated_task(DECISION, targets, raw)
    assert task.unlearned == ("bold",)
    assert task.calibrations[1] is None


def test_the_figures_of_four_predictions():
    targets = np.array([True, False, False, True])
    probabilities = np.array([0.95, 0.95, 0.25, 0.45])
    figures = measure_trust(targets, probabilities, probabilities > 0.5, probabilities == 0.45)
    expected = {"ece": (0.9 + 0.25 + 0.55) / 4, "uncertain": 0.25, "wrong_of_certain": 1 / 3, "uncertainty_auc": 0.625}
    assert figures == pytest.approx(expected)


def test_a_draw_s_average_precision_is_that_of_the_images_drawn():
    rng = np.random.default_rng(0)
    targets, raw = scored(rng, 40)
    tied = raw.round(1)
    weights = rng.integers(3, size=(5, 40)).astype(float)
    draws = drawn_label_metrics(targets, tied, weights, DECISION.classes)
    expected = [average_precision_score(targets, tied, sample_weight=drawn) for drawn in weights]
    assert draws["map"] == pytest.approx(expected)

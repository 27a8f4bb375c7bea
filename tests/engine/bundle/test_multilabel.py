"""Each label of an image follows the rules of a classifier of two classes."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cattctl.engine.bundle.archive import Bundle
from cattctl.engine.bundle.calibration import Calibration
from cattctl.engine.bundle.manifest import Decision, Graph
from cattctl.engine.bundle.margins import margin_for
from cattctl.engine.bundle.tasks import Classification, MultiLabel, task_of
from cattctl.odds import sigmoid

LABELS = Decision(("a", "b"), (0.5, 0.5), "sigmoid", "each")
BANDED = Calibration(1.0, (0.0, 0.0), reliable_above=(float(sigmoid(3)),) * 2, slides=100)


def int8(shift):
    return Graph("encoder", "int8", {}, score_error=margin_for(shift, LABELS))


@pytest.fixture(scope="module")
def released():
    with Bundle(Path(__file__).parents[2] / "stored/bundle-4/image.catt") as bundle:
        return bundle.manifest


@given(st.integers(0, 2**32))
def test_a_label_gets_the_answer_that_a_slide_of_two_classes_would(seed):
    rng = np.random.default_rng(seed)
    threshold, probability = sigmoid(rng.normal(0, (1, 4)))
    edges = rng.uniform(0.6, 1.05, 2).clip(max=1)
    calibration = Calibration(rng.uniform(0.2, 2), tuple(rng.normal(size=2)), tuple(edges), slides=100)
    slide = Classification(Decision(("no", "a"), (1 - threshold, threshold)), calibration)
    image = MultiLabel(Decision(("a",), (threshold,), "sigmoid", "each"), (calibration,))
    of_both = np.array([1 - probability, probability])
    expected = slide.predict(of_both)
    found = image.predict(of_both[1:])
    assert (found.answer == ["a"]) == (expected.answer == "a")
    assert found.probabilities["a"] == pytest.approx(expected.probabilities["a"], abs=1e-5)
    assert found.thresholds["a"] == pytest.approx(expected.thresholds["a"], abs=1e-6)
    assert image.uncertainty(of_both[1:]) == pytest.approx(1 - expected.probabilities[expected.answer], abs=1e-5)
    low, high = image.bands["a"]
    is_in_band = low <= found.probabilities["a"] <= high
    assert (image.uncertain_labels(of_both[1:]) == ["a"]) == is_in_band != slide.is_reliable(of_both)
    assert image.uncalibrated(image.calibrated(np.array([threshold]))) == pytest.approx(threshold)


@pytest.mark.parametrize(
    ("logits", "is_close", "may_hide"),
    [((-9, 9), False, False), ((-9, 0.4), True, False), ((-3.4, 9), False, True), ((-3.4, 1), False, False)],
)
def test_rounding_matters_near_a_threshold_or_where_it_could_make_an_image_uncertain(logits, is_close, may_hide):
    task = MultiLabel(LABELS, (BANDED, BANDED))
    outputs = sigmoid(logits)
    assert task.is_close_call(outputs, [int8(0.5)]) == is_close
    assert task.may_hide_uncertainty(outputs, int8(0.5)) == may_hide
    assert task.is_settled(outputs, 0.5) == (not is_close and not may_hide)


def test_a_label_outside_its_band_is_uncertain_if_rounding_may_have_changed_it():
    outputs = sigmoid((-9, -2))
    assert MultiLabel(LABELS).uncertain_labels(outputs, int8(1.5)) == []
    assert MultiLabel(LABELS).uncertain_labels(outputs, int8(2.5)) == ["b"]


def test_a_label_that_was_not_learned_is_uncertain_at_any_probability():
    task = MultiLabel(LABELS, (BANDED, BANDED), unlearned=("b",))
    assert task.uncertain_labels(np.array([0.0, 0.0])) == ["b"]
    assert task.bands["b"] == [0, 1]


def test_a_manifest_shows_the_thresholds_that_its_results_do(released):
    calibrated = replace(released, label_calibrations=(replace(BANDED, scale=0.3, offsets=(1.0, -1.0)), None, BANDED))
    assert calibrated.thresholds == pytest.approx(task_of(calibrated).thresholds)
    assert calibrated.thresholds["red"] < 0.2
    with pytest.raises(ValueError, match="one for each label"):
        replace(released, label_calibrations=(BANDED,))


@pytest.mark.parametrize(
    "change", [{"metrics": {"map": {"mean": 0.4, "std": 0}}}, {"warnings": ("The model has not learned to tell...",)}]
)
def test_a_released_bundle_whose_card_shows_that_it_has_not_learned_says_so(released, change):
    assert task_of(released).unlearned == ()
    assert task_of(replace(released, card=replace(released.card, **change))).unlearned == ("red", "green", "blue")

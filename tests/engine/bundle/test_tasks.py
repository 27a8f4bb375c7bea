"""Predictions from a head's outputs, and when rounding may have made one look surer than it is."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cattctl.engine.bundle.calibration import Calibration
from cattctl.engine.bundle.manifest import Decision, Graph
from cattctl.engine.bundle.margins import margin_for
from cattctl.engine.bundle.tasks import Classification, MultiLabel
from cattctl.odds import log_odds, sigmoid

EQUAL = Decision(("a", "b"), (0.5, 0.5))


def two(probability):
    return np.array([1 - probability, probability], np.float32)


def banded(edge, decision=EQUAL):
    return Classification(decision, Calibration(1.0, (0.0, 0.0), (edge, edge), slides=100))


def int8(shift, decision=EQUAL):
    """Return a graph of which export measured this shift in log-odds."""
    return Graph("encoder", "int8", {}, score_error=margin_for(shift, decision))


def test_calibration_changes_the_figures_but_not_the_prediction():
    task = Classification(EQUAL, Calibration(1.0, (2.0, 0.0), (0.5, 0.5), slides=100))
    answer, probabilities, thresholds, _ = task.predict(two(0.6))
    assert answer == "b"
    assert thresholds["b"] == pytest.approx(sigmoid(-2))
    assert thresholds["b"] < probabilities["b"] < 0.5
    assert task.decision.margin(two(0.6)) == pytest.approx(0.1)


def test_each_label_above_its_threshold_is_predicted():
    task = MultiLabel(Decision(("a", "b", "c"), (0.5, 0.1, 0.5), "sigmoid", "each"))
    outputs = np.array([0.4, 0.2, 0.9], np.float32)
    assert task.predict(outputs)[:3] == (["b", "c"], {"a": 0.4, "b": 0.2, "c": 0.9}, {"a": 0.5, "b": 0.1, "c": 0.5})
    assert task.decision.margin(outputs) == pytest.approx(np.tanh(np.log(0.6 / 0.4) / 4))


@pytest.mark.parametrize(("outputs", "said"), [((0.1, 0.4), "No class"), ((0.6, 0.99), "2 classes"), ((0.1, 0.99), "")])
def test_sigmoids_must_say_yes_to_exactly_one_class(outputs, said):
    found = Classification(Decision(("a", "b"), (0.5, 0.5), "sigmoid")).describe_uncertainty(np.array(outputs))
    assert found.startswith(said) if said else found is None


@pytest.mark.parametrize(
    ("edge", "probability", "expected"),
    [
        (0.75, 0.762, True),  # it may be 0.749 in float, although it is far from the threshold
        (0.75, 0.238, True),
        (0.75, 0.78, False),
        (0.75, 0.74, False),  # it is `review` already
        (0.5, 0.68, True),  # odds under two to one are always uncertain
        (0.98, 0.99, False),  # near in probability, but far in log-odds
    ],
)
def test_int8_can_hide_uncertainty_only_just_outside_the_band(edge, probability, expected):
    assert banded(edge).may_hide_uncertainty(two(probability), int8(0.1)) is expected


@given(st.floats(0.02, 0.98), st.floats(0.5, 0.99), st.floats(0.01, 2), st.floats(-8, 8), st.floats(-1, 1))
def test_no_move_within_the_measured_error_passes_an_uncertain_slide_as_sure(threshold, edge, shift, exact, share):
    decision = Decision(("a", "b"), (1 - threshold, threshold))
    task = banded(edge, decision)
    rough = two(sigmoid(exact + share * shift))
    if task.describe_uncertainty(two(sigmoid(exact))) and not task.describe_uncertainty(rough):
        assert task.may_hide_uncertainty(rough, int8(shift, decision))


def test_with_three_classes_a_rival_that_gains_counts_too():
    task = Classification(Decision(("a", "b", "c"), (1 / 3,) * 3))
    graph = Graph("encoder", "int8", {}, score_error=float(np.tanh(0.2 / 4)))
    near = sigmoid(log_odds(2 / 3) + 0.1)
    assert task.may_hide_uncertainty(np.array([near, 0.99 - near, 0.01]), graph)
    assert not task.may_hide_uncertainty(np.array([0.9, 0.09, 0.01]), graph)


def test_under_a_low_threshold_a_clear_negative_is_no_close_call():
    decision = Decision(("normal", "tumour"), (0.9, 0.1))
    graphs = [int8(0.9, decision)]
    assert graphs[0].score_error > 0.1  # which is further than any probability can lie below the threshold
    close = [Classification(decision).is_close_call(two(tumour), graphs) for tumour in (1e-4, 0.04, 0.05, 0.21, 0.22)]
    assert close == [False, False, True, True, False]

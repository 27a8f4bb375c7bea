"""A value or a risk from a head's one output, and when rounding may have changed it."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cattctl import Curve, Interval
from cattctl.engine.bundle.manifest import Decision, Graph
from cattctl.engine.bundle.margins import margin_for, shift_for, with_scaled_margin
from cattctl.engine.bundle.tasks import Regression, Survival
from cattctl.engine.outputs.wording import few_points, value_text
from tests.numeric import RISK, VALUE


def output(number):
    return np.array([number], np.float32)


def int8(shift):
    return Graph("encoder", "int8", {}, score_error=shift)


def test_a_value_is_in_the_label_s_units_and_has_its_interval():
    numbers = Regression(VALUE).predict(output(1.5)).numbers
    assert (numbers.value, numbers.interval) == (55, Interval(47, 67, 0.9))


def test_a_risk_is_a_log_hazard_ratio_with_a_group_and_a_curve():
    prediction = Survival(RISK).predict(output(0.2 + 2 * math.log(2)))
    assert prediction.answer == prediction.numbers.risk_group == "high"
    assert prediction.numbers.risk == pytest.approx(math.log(2))
    assert prediction.numbers.survival.probabilities == pytest.approx([1, 0.64, 0.25, 0.16])
    assert Survival(RISK).predict(output(0.1)).answer == "low"
    assert Survival(RISK).predict(output(1e30)).numbers.survival.probabilities == [1, 0, 0, 0]


@pytest.mark.parametrize(
    ("task", "number", "said"),
    [
        (Regression(VALUE), 3.4, None),
        (Regression(VALUE), 3.6, "outside"),
        (Regression(VALUE), -3.6, "outside"),
        (Regression(replace(VALUE, errors=None)), 0, "no interval"),
        (Survival(RISK), 0.35, "near the cut"),
        (Survival(RISK), 0.05, "near the cut"),
        (Survival(RISK), 0.37, None),
        (Survival(replace(RISK, cuts=(0.0, 1.0), groups=("low", "middle", "high"))), 2.3, "near the cut"),
    ],
)
def test_what_is_uncertain(task, number, said):
    found = task.describe_uncertainty(output(number))
    assert said in found if said else found is None


@given(st.sampled_from([Regression(VALUE), Survival(RISK)]), st.floats(-4, 4), st.floats(0.01, 0.5), st.floats(-1, 1))
def test_no_move_within_the_measured_error_goes_unnoticed(task, scale, shift, share):
    for exact in (scale, 0.2 + scale / 8):  # anywhere, and near the cut
        rough = output(exact + 0.999 * share * shift)
        is_far_off = abs(share * shift) > task.tolerance
        if is_far_off or task.predict(rough).answer != task.predict(output(exact)).answer:
            assert task.is_close_call(rough, [int8(shift)])
            assert not task.is_settled(rough, shift)
        if task.describe_uncertainty(output(exact)) and not task.describe_uncertainty(rough):
            assert task.may_hide_uncertainty(rough, int8(shift))
            assert not task.is_settled(rough, shift)


@pytest.mark.parametrize("task", [Regression(VALUE), Survival(RISK)])
def test_a_small_error_needs_no_float_until_another_runtime_widens_it(task):
    assert not task.is_close_call(output(1), [int8(0.1)])
    assert not task.may_hide_uncertainty(output(1), int8(0.1))
    assert task.is_close_call(output(1), [with_scaled_margin(int8(0.1), None, 3)])


@pytest.mark.parametrize(
    ("rule", "changes"),
    [
        (VALUE, {"scale": 0.0}),
        (VALUE, {"errors": (1.0, -1.0)}),
        (VALUE, {"errors": (1.0,)}),
        (VALUE, {"coverage": 90.0}),
        (RISK, {"scale": -1.0}),
        (RISK, {"groups": ("low",)}),
        (RISK, {"times": (0.0, 1.0)}),
        (RISK, {"survival": (1.0, 0.5, 0.6, 0.4)}),
        (RISK, {"survival": (1.1, 0.5, 0.4, 0.3)}),
    ],
)
def test_a_damaged_rule_is_refused(rule, changes):
    with pytest.raises(ValueError, match=r"needs|must"):
        replace(rule, **changes)


@given(st.floats(0.01, 0.99), st.floats(0, 8), st.booleans())
def test_a_margin_gives_its_shift_back(threshold, shift, has_rivals):
    decision = (
        Decision(("a", "b", "c"), (1 / 3,) * 3) if has_rivals else Decision(("a", "b"), (1 - threshold, threshold))
    )
    assert shift_for(margin_for(shift, decision), decision) == pytest.approx(shift, abs=1e-6)


@pytest.mark.parametrize(
    ("value", "width", "text"), [(12345.678, 20, "12345.7"), (0.123456, 0.5, "0.123"), (2e6, 3e5, "2000000")]
)
def test_a_value_has_the_digits_that_its_interval_bears(value, width, text):
    assert value_text(value, Interval(value, value + width, 0.9)) == text


@pytest.mark.parametrize(
    ("step", "steps", "shown"),
    [(1, 60, [12, 24, 36, 48, 60]), (182.5, 21, [1095, 2190, 3285]), (0.5, 2, [0.5, 1]), (1, 0, [])],
)
def test_a_few_round_times_stand_for_a_curve(step, steps, shown):
    curve = Curve([step * number for number in range(steps + 1)], [1.0] * (steps + 1))
    assert [time for time, _ in few_points(curve)] == shown

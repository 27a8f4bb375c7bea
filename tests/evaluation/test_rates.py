"""Sensitivity, specificity, PPV and NPV."""

import numpy as np
import pytest
from scipy.stats import binomtest

from cattctl.evaluation.rates import drawn_rates, measure_rates, one_hot, wilson_interval

TRUTH = one_hot(np.array([0, 0, 0, 0, 1, 1, 1, 2]), 3)
CALLED = one_hot(np.array([0, 0, 0, 1, 1, 0, 0, 0]), 3)


def test_each_class_is_measured_against_the_rest():
    rates = measure_rates(TRUTH, CALLED, "abc")
    assert [rates[f"{rate}_b"] for rate in ("sensitivity", "specificity", "ppv", "npv")] == [1 / 3, 4 / 5, 1 / 2, 4 / 6]
    assert rates["sensitivity_c"] == 0
    assert "ppv_c" not in rates


def test_a_draw_counts_each_case_as_often_as_it_was_drawn():
    counts = np.array([2, 0, 1, 3, 1, 0, 2, 1])
    drawn = drawn_rates(TRUTH, CALLED, "abc", counts[None].astype(float))
    assert np.isnan(drawn.pop("ppv_c"))
    expected = measure_rates(TRUTH.repeat(counts, 0), CALLED.repeat(counts, 0), "abc")
    assert {name: value.item() for name, value in drawn.items()} == pytest.approx(expected)


@pytest.mark.parametrize("right", [0, 7, 20])
def test_the_interval_is_wilson_s_and_a_patient_s_repeats_do_not_narrow_it(right):
    is_right = np.arange(20) < right
    patients = np.arange(20)
    expected = pytest.approx(tuple(binomtest(right, 20).proportion_ci(method="wilson")), abs=1e-6)
    assert wilson_interval(is_right, patients) == expected
    assert wilson_interval(is_right.repeat(5), patients.repeat(5)) == expected

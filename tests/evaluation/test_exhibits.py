"""Figures and axes stay legible in any unit."""

from xml.etree import ElementTree

import pytest

from cattctl.evaluation.exhibits import Axis, Plot, with_interval


@pytest.mark.parametrize(
    ("value", "interval", "text"),
    [
        (0.9124, (0.05, 1), "0.912 (0.050 to 1.000)"),
        (0.00031, (0.00024, 0.0004), "0.00031 (0.00024 to 0.00040)"),
        (13.149, None, "13.15"),
        (89378.237, (74820.165, 104507.46), "89378 (74820 to 104507)"),
        (1e-17, None, "0.000"),
    ],
)
def test_a_figure_keeps_its_leading_digits_in_any_unit(value, interval, text):
    assert with_interval(value, interval) == text


def test_long_numbers_on_an_axis_are_whole_and_stand_apart():
    axis = Axis.spanning("dose", [1000000.5, 1000003.5])
    texts = list(ElementTree.fromstring(Plot("a", "A", axis, axis, []).svg()).iterfind("{*}text"))
    across = {text.text: float(text.get("x")) for text in texts if text.get("y") == "320"}
    assert across == {"1000000.5": 0, "1000001.5": 100, "1000002.5": 200, "1000003.5": 300}

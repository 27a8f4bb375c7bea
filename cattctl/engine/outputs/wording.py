"""A regression or survival model's answer in words, which every output shares."""

import math
from typing import NamedTuple

import numpy as np

from cattctl.engine.bundle.rules import LARGEST_RISK, number_text
from cattctl.results import Curve, Interval, Result

LONGEST_NAME = 30  # so that the status still fits on a heatmap's line
SHOWN_TIMES = 5  # at most, where the whole curve has no room


class Wording(NamedTuple):
    """The answer in a few words, such as "high risk", and the figures that go with it."""

    answer: str
    detail: str


def word_numbers(result: Result) -> Wording | None:
    """Return a result's value or risk in words, or None if it has neither."""
    if result.risk is not None:
        ratio = hazard_ratio_text(result.risk)
        return Wording(f"{result.risk_group} risk", f"hazard {ratio} times the median training patient's")
    if result.value is None:
        return None
    interval = result.interval
    answer = f"{_shortened(result.target or '')} {value_text(result.value, interval)}"
    if interval is None:
        return Wording(answer, "no interval")
    ends = f"{value_text(interval.low, interval)} to {value_text(interval.high, interval)}"
    return Wording(answer, f"{100 * interval.coverage:g}% interval {ends}")


def _shortened(name: str) -> str:
    return name if len(name) <= LONGEST_NAME else name[: LONGEST_NAME - 3] + "..."


def value_text(value: float, interval: Interval | None) -> str:
    """Return a value with as many decimals as give the width of its interval three digits."""
    if interval is None or interval.high <= interval.low:
        return number_text(value)
    decimals = max(0, 2 - math.floor(math.log10(interval.high - interval.low)))
    return f"{value:.{decimals}f}"


def hazard_ratio_text(risk: float) -> str:
    """Return the hazard ratio that a risk stands for."""
    return number_text(math.exp(np.clip(risk, -LARGEST_RISK, LARGEST_RISK)), 3)


def time_text(time: float) -> str:
    """Return a time with all its digits, so that two times never read alike."""
    return np.format_float_positional(time, trim="-")


def few_points(curve: Curve) -> list[tuple[float, float]]:
    """Return some evenly spread times of the curve after its start, each with its probability."""
    points = [point for point in zip(curve.times, curve.probabilities, strict=True) if point[0] > 0]
    least = max(1, math.ceil(len(points) / SHOWN_TIMES))
    round_steps = (step for step in range(least, len(points) // 2 + 1) if _is_round(points[step - 1][0]))
    step = next(round_steps, least)
    return points[step - 1 :: step]


def _is_round(time: float) -> bool:
    """Tell whether a time has only one digit besides zeros, or is whole years of months or of days."""
    return time == float(f"{time:.1g}") or time % 12 == 0 or time % 365 == 0


def percent(probability: float) -> str:
    """Return the probability in words. No model is certain, so it is never rounded to 0% or 100%."""
    if probability > 0.99:
        return "over 99%"
    if probability < 0.01:
        return "under 1%"
    return f"{probability:.0%}"

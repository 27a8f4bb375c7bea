"""A regression's interval and a survival model's curve. Both come from predictions of patients that were held out."""

import math
from itertools import count

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq

from cattctl.aliases import Floats
from cattctl.evaluation.survival import kaplan_meier

MOST_STEPS = 60  # of a curve
FEWEST_AT_RISK = 10  # A curve ends where fewer patients were still followed, or a quarter of a small cohort.
# Steps that fall on whole years, for a column whose heading names its unit.
STEPS_BY_UNIT = {"month": (1, 3, 6, 12), "day": (1, 7, 30, 182.5, 365)}
WIDEST_LOG_HAZARD = 200


def conformal_errors(errors: Floats, patients: int, coverage: float) -> tuple[float, float] | None:
    """Return the bounds that hold a new patient's error with this probability, or None if the patients are too few.

    Each bound may be passed equally often, so the interval of a skewed target is longer on one side.
    """
    beyond = math.floor((patients + 1) * (1 - coverage) / 2 + 1e-9)  # the rank of each bound, from its own end
    if beyond < 1:
        return None
    ordered = np.sort(errors)
    place = (beyond - 1) * len(errors) // patients
    return min(float(ordered[place]), 0.0), max(float(ordered[-1 - place]), 0.0)


def round_range(values: Floats, deviation: float) -> tuple[float, float]:
    """Return round numbers just outside the values. A bundle holds no patient's own value."""
    step = 10.0 ** math.floor(math.log10(deviation / 2))
    ends = math.floor(values.min() / step), math.ceil(values.max() / step)
    lowest, highest = (float(f"{end * step:.15g}") for end in ends)
    return lowest, highest


def baseline_curve(
    times: Floats, events: NDArray[np.bool_], risks: Floats, heading: str
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return round times, and the survival at each for a risk of 0.

    It is set so that the mean curve of the held-out `risks` is the Kaplan-Meier curve of the patients.
    """
    fewest = max(1, min(FEWEST_AT_RISK, len(times) // 4))
    grid = round_times(float(np.sort(times)[-fewest] or times.max()), heading)
    survival = [_at_no_risk(share, risks) for share in kaplan_meier(times, events).at(grid)]
    return grid, tuple(np.minimum.accumulate(survival).tolist())


def round_times(last: float, heading: str) -> tuple[float, ...]:
    """Return evenly spaced times from 0, up to `last`. A bundle holds no patient's own time."""
    least_step = last / MOST_STEPS
    of_unit = next((steps for unit, steps in STEPS_BY_UNIT.items() if unit in heading.casefold()), ())
    usable = [step for step in of_unit if least_step <= step <= last / 5]
    decimal = (factor * 10.0**power for power in count(math.floor(math.log10(least_step))) for factor in (1, 2, 5))
    step = usable[0] if usable else next(step for step in decimal if step >= least_step)
    return tuple(float(f"{step * number:.12g}") for number in range(math.floor(last / step) + 1))


def _at_no_risk(share: float, risks: Floats) -> float:
    """Return the survival at a risk of 0, under which this share of patients with these risks survives."""
    if share in (0, 1):
        return float(share)

    def excess(log_hazard: float) -> float:
        return float(np.exp(-np.exp(np.minimum(log_hazard + risks, WIDEST_LOG_HAZARD))).mean() - share)

    reach = WIDEST_LOG_HAZARD + np.abs(risks).max()
    return math.exp(-math.exp(min(brentq(excess, -reach, reach), WIDEST_LOG_HAZARD)))

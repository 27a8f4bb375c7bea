"""How a head's one output becomes a value with an interval, or a risk with a group and a survival curve.

The fields of these dataclasses are keys of run.json and manifest.json. docs/contributor/formats.md describes each.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from cattctl.aliases import Floats

LARGEST_RISK = 100  # Every curve has fallen to 0 long before, and a larger one could overflow.
ROUNDING_ERROR = 1e-12


def number_text(number: float, digits: int = 6) -> str:
    """Return a number with so many significant digits, and no exponent."""
    return np.format_float_positional(number, digits, fractional=False, trim="-")


def places_for(numbers: Sequence[float]) -> int:
    """Return three decimal places, unless the numbers are large or tiny, as errors in a column's unit may be."""
    largest = max(map(abs, numbers))
    if not ROUNDING_ERROR < largest < math.inf:
        return 3
    power = math.floor(math.log10(largest))
    if power > 0:
        return max(0, 3 - power)
    return max(3, 1 - power)


@dataclass(frozen=True, kw_only=True)
class ValueRule:
    """What a regression model's output means, in the units of its label column."""

    name: str  # of that column
    centre: float
    scale: float
    # The range of the training values, and their standard deviation.
    lowest: float
    highest: float
    spread: float
    # The truth minus the value lay between these two for the share `coverage` of held-out patients.
    errors: tuple[float, float] | None = None
    coverage: float = 0.9
    learned: bool | None = None  # whether it beat chance on held-out patients, or None if that was not measured

    def __post_init__(self) -> None:
        if not (self.scale > 0 and self.spread > 0 and self.lowest <= self.highest):
            raise ValueError("a value rule needs a scale and a spread above 0, and a range in order")
        if not 0 < self.coverage < 1:
            raise ValueError("an interval's coverage must be between 0 and 1")
        if self.errors is not None and (len(self.errors) != 2 or not self.errors[0] <= 0 <= self.errors[1]):
            raise ValueError("an interval needs two errors, one on each side of the value")

    @property
    def gives(self) -> str:
        """The name of its answer, in a result and in messages."""
        return "value"

    @property
    def range_text(self) -> str:
        """The range of the training values, such as "5 to 75"."""
        return f"{number_text(self.lowest)} to {number_text(self.highest)}"

    def value(self, outputs: ArrayLike) -> float:
        """Return the value that the head's one output stands for."""
        return self.centre + self.scale * float(np.asarray(outputs).item())

    def interval(self, value: float) -> tuple[float, float] | None:
        """Return the ends of the value's interval, or None if too few patients were held out to set one."""
        if self.errors is None:
            return None
        below, above = self.errors
        return value + below, value + above


@dataclass(frozen=True, kw_only=True)
class RiskRule:
    """What a survival model's output means. A risk is the log of the hazard ratio to the median training patient."""

    name: str  # of the time column
    centre: float
    scale: float
    spread: float  # the standard deviation of the training patients' risks
    cuts: tuple[float, ...] = (0.0,)  # A risk above a cut is in the next group.
    groups: tuple[str, ...] = ("low", "high")
    # The curve at a risk of 0. Its times are round ones, since a bundle holds no patient's own.
    times: tuple[float, ...]
    survival: tuple[float, ...]
    learned: bool | None = None  # whether it beat chance on held-out patients, or None if that was not measured

    def __post_init__(self) -> None:
        if not (self.scale > 0 and self.spread >= 0):
            raise ValueError("a risk rule needs a scale above 0, and a spread that is not below 0")
        if not self.cuts or len(self.groups) != len(self.cuts) + 1 or sorted(self.cuts) != list(self.cuts):
            raise ValueError("a risk rule needs its cuts in order, and one group more than it has cuts")
        if not self.times or len(self.times) != len(self.survival) or sorted(self.times) != list(self.times):
            raise ValueError("a survival curve needs its times in order, and a probability for each")
        if any(later > earlier for earlier, later in pairwise((1, *self.survival, 0))):
            raise ValueError("a survival curve must lie between 1 and 0, and never rise")

    @property
    def gives(self) -> str:
        """The name of its answer, in a result and in messages."""
        return "risk"

    def risk(self, outputs: ArrayLike) -> float:
        """Return the risk that the head's one output stands for."""
        return self.scale * (float(np.asarray(outputs).item()) - self.centre)

    def group(self, risk: float) -> str:
        """Return the name of the risk's group."""
        return self.groups[bisect_left(self.cuts, risk)]

    def curve(self, risk: float) -> Floats:
        """Return the probability of having had no event at each of the `times`, under proportional hazards."""
        hazard_ratio = np.exp(np.clip(risk, -LARGEST_RISK, LARGEST_RISK))
        return np.asarray(np.power(self.survival, hazard_ratio))

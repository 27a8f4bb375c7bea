"""What every task offers, and the answer that it gives."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from cattctl.engine.bundle.manifest import Graph
from cattctl.results import Curve, Interval

# The head's own probabilities, one for each class. For regression and survival, it is the head's one output.
Outputs = NDArray[np.floating]


class Numbers(NamedTuple):
    """The answer of a regression or survival model. Each part is the `Result`'s field of that name."""

    target: str
    value: float | None = None
    interval: Interval | None = None
    risk: float | None = None
    risk_group: str | None = None
    survival: Curve | None = None


class Prediction(NamedTuple):
    """The model's answer, and the calibrated figures that a result shows beside it."""

    answer: str | list[str] | None  # a class, some labels or a risk group. Regression has none
    probabilities: dict[str, float]
    thresholds: dict[str, float]
    numbers: Numbers | None = None


class Task(Protocol):
    """Turns a head's outputs into a prediction, and says how firm that prediction is."""

    def predict(self, outputs: Outputs) -> Prediction:
        """Return the model's answer, with its probabilities and thresholds."""

    def is_close_call(self, outputs: Outputs, graphs: Sequence[Graph]) -> bool:
        """Tell whether the rounding of these graphs may have changed the prediction."""

    def describe_uncertainty(self, outputs: Outputs) -> str | None:
        """Return a sentence on why the prediction cannot be relied on, or None if it can."""

    def may_hide_uncertainty(self, outputs: Outputs, graph: Graph) -> bool:
        """Tell whether a prediction that looks reliable could be uncertain without this graph's rounding."""

    def is_settled(self, outputs: Outputs, shift: float) -> bool:
        """Tell whether no shift up to this size can change the prediction, or hide its uncertainty.

        The shift is in log-odds or, for a head with one unbounded output, in that output.
        """


def by_class(classes: tuple[str, ...], values: Outputs) -> dict[str, float]:
    """Return each class's value, rounded."""
    return {name: rounded(value) for name, value in zip(classes, values, strict=True)}


def rounded(value: np.floating) -> float:
    """Return a float32 with only the digits that it really has."""
    return float(str(value))

"""Predicting a number: a value with its interval, or a risk with its group and its survival curve."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cattctl.engine.bundle.manifest import Graph
from cattctl.engine.bundle.rules import RiskRule, ValueRule
from cattctl.engine.bundle.tasks.base import Numbers, Outputs, Prediction, rounded
from cattctl.results import Curve, Interval

# How far rounding may move a value, as a share of half of its interval's width. If the errors are normal, moving every
# value so far takes a 90% interval's coverage down to 89%.
VALUE_TOLERANCE = 0.15
# How far it may move a risk. The first moves no point of a curve by over 0.04. The second keeps the patients' order.
RISK_TOLERANCE = 0.1
RISK_TOLERANCE_IN_SPREADS = 0.25

NEAR_THE_CUT = 0.1  # in standard deviations of the training patients' risks


class NumericTask(ABC):
    """What regression and survival share. The head has one output, and every shift is in that output's units."""

    rule: ValueRule | RiskRule

    @property
    @abstractmethod
    def tolerance(self) -> float:
        """How far rounding may shift the output before the answer is another one."""

    @property
    @abstractmethod
    def directions(self) -> tuple[str, str]:
        """What a tile speaks for if it lowers the output, and if it raises it."""

    @abstractmethod
    def predict(self, outputs: Outputs) -> Prediction:
        """Return the model's answer."""

    @abstractmethod
    def describe_uncertainty(self, outputs: Outputs) -> str | None:
        """Return a sentence on why the prediction cannot be relied on, or None if it can."""

    @abstractmethod
    def _may_change(self, outputs: Outputs, shift: float) -> bool:
        """Tell whether a shift up to this size can change the answer."""

    @abstractmethod
    def _may_become_uncertain(self, outputs: Outputs, shift: float) -> bool:
        """Tell whether a shift up to this size can reach an output that is uncertain."""

    def is_close_call(self, outputs: Outputs, graphs: Sequence[Graph]) -> bool:
        """Tell whether the rounding of these graphs may have changed the answer."""
        shift = sum(graph.score_error for graph in graphs if graph.precision != "fp32")
        return shift > 0 and self._may_change(outputs, shift)

    def may_hide_uncertainty(self, outputs: Outputs, graph: Graph) -> bool:
        """Tell whether a prediction that looks reliable could be uncertain without this graph's rounding."""
        return self.describe_uncertainty(outputs) is None and self._may_become_uncertain(outputs, graph.score_error)

    def is_settled(self, outputs: Outputs, shift: float) -> bool:
        """Tell whether no shift of the output up to this size can change the answer, or hide its uncertainty."""
        if not np.isfinite(shift) or self._may_change(outputs, shift):
            return False
        is_uncertain_anyway = self.describe_uncertainty(outputs) is not None
        return is_uncertain_anyway or not self._may_become_uncertain(outputs, shift)


@dataclass(frozen=True)
class Regression(NumericTask):
    """Predicts a value, and an interval that holds the truth for a stated share of patients."""

    rule: ValueRule

    @property
    def tolerance(self) -> float:
        """How far rounding may shift the output before the interval loses its coverage."""
        rule = self.rule
        half_width = (rule.errors[1] - rule.errors[0]) / 2 if rule.errors else rule.spread
        return VALUE_TOLERANCE * half_width / rule.scale

    @property
    def directions(self) -> tuple[str, str]:
        """What a tile speaks for if it lowers the output, and if it raises it."""
        return "a lower value", "a higher value"

    def predict(self, outputs: Outputs) -> Prediction:
        """Return the value and its interval."""
        value = self.rule.value(outputs)
        interval = None
        if ends := self.rule.interval(value):
            interval = Interval(_shown(ends[0]), _shown(ends[1]), self.rule.coverage)
        return Prediction(None, {}, {}, Numbers(self.rule.name, value=_shown(value), interval=interval))

    def describe_uncertainty(self, outputs: Outputs) -> str | None:
        """Return a sentence on why the value cannot be relied on, or None if it can."""
        rule = self.rule
        if self._room(outputs) < 0:
            return f"The value lies outside those that the model learned from, {rule.range_text}."
        if rule.errors is None:
            return "The value has no interval, because training held out too few patients to set one."
        return None

    def _may_change(self, outputs: Outputs, shift: float) -> bool:
        return shift > self.tolerance

    def _may_become_uncertain(self, outputs: Outputs, shift: float) -> bool:
        return self._room(outputs) < shift * self.rule.scale

    def _room(self, outputs: Outputs) -> float:
        """Return how far inside the training range the value lies."""
        value = self.rule.value(outputs)
        return min(value - self.rule.lowest, self.rule.highest - value)


@dataclass(frozen=True)
class Survival(NumericTask):
    """Predicts a risk, its group, and the probability of having had no event at each of some times."""

    rule: RiskRule

    @property
    def tolerance(self) -> float:
        """How far rounding may shift the output before the curve, or the patients' order, is another one."""
        return min(RISK_TOLERANCE, RISK_TOLERANCE_IN_SPREADS * self.rule.spread) / self.rule.scale

    @property
    def directions(self) -> tuple[str, str]:
        """What a tile speaks for if it lowers the output, and if it raises it."""
        return "a lower risk", "a higher risk"

    @property
    def band(self) -> float:
        """The distance from a cut within which a risk's group is uncertain."""
        return NEAR_THE_CUT * self.rule.spread

    def predict(self, outputs: Outputs) -> Prediction:
        """Return the risk group, with the risk and the curve."""
        rule = self.rule
        risk = rule.risk(outputs)
        group = rule.group(risk)
        curve = Curve(list(rule.times), [_shown(probability) for probability in rule.curve(risk)])
        return Prediction(group, {}, {}, Numbers(rule.name, risk=_shown(risk), risk_group=group, survival=curve))

    def describe_uncertainty(self, outputs: Outputs) -> str | None:
        """Return a sentence on why the risk group cannot be relied on, or None if it can."""
        if self._distance_from_cut(outputs) > self.band:
            return None
        return "The risk is so near the cut between two groups that its group cannot be relied on."

    def _may_change(self, outputs: Outputs, shift: float) -> bool:
        return shift > self.tolerance or self._distance_from_cut(outputs) <= shift * self.rule.scale

    def _may_become_uncertain(self, outputs: Outputs, shift: float) -> bool:
        return self._distance_from_cut(outputs) <= self.band + shift * self.rule.scale

    def _distance_from_cut(self, outputs: Outputs) -> float:
        risk = self.rule.risk(outputs)
        return min(abs(risk - cut) for cut in self.rule.cuts)


def numeric_task(rule: ValueRule | RiskRule) -> Regression | Survival:
    """Return the task that applies this rule."""
    return Regression(rule) if isinstance(rule, ValueRule) else Survival(rule)


def _shown(number: float) -> float:
    """Return the number with no more digits than the head's float32 gave it."""
    return rounded(np.float32(number))

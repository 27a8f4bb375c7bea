"""Predicting one class. It is decided on the head's own probabilities, so calibration cannot change it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cattctl.engine.bundle.calibration import Calibration
from cattctl.engine.bundle.manifest import Decision, Graph
from cattctl.engine.bundle.margins import shift_of
from cattctl.engine.bundle.tasks.base import Outputs, Prediction, by_class
from cattctl.odds import log_odds, sigmoid

# A prediction is uncertain unless its odds are this high, and this many times the odds at its threshold.
LEAST_ODDS = 2


@dataclass(frozen=True)
class Classification:
    """Predicts exactly one of the classes."""

    decision: Decision
    calibration: Calibration | None = None

    def predict(self, outputs: Outputs) -> Prediction:
        """Return the predicted class, with calibrated probabilities and thresholds."""
        classes = self.decision.classes
        probabilities = self._calibrated(outputs).astype(np.float32)
        thresholds = self._calibrated(np.array(self.decision.thresholds))
        return Prediction(
            answer=classes[self.decision.predict(outputs)],
            probabilities=by_class(classes, probabilities),
            thresholds={name: float(f"{value:.7g}") for name, value in zip(classes, thresholds, strict=True)},
        )

    def is_close_call(self, outputs: Outputs, graphs: Sequence[Graph]) -> bool:
        """Tell whether the rounding of these graphs may have changed the prediction.

        The error is applied in log-odds. Rounding moves a probability near 0 or 1 far less than one near the middle,
        so under a low threshold a fixed distance in probability would make even the clearest negative a close call.
        """
        least_sure = self._least_sure(outputs, self._rounding(graphs))
        return self.decision.predict(least_sure) != self.decision.predict(outputs)

    def is_reliable(self, outputs: Outputs) -> bool:
        """Tell whether the prediction lies outside the uncertain band, which always covers odds under two to one."""
        predicted = self.decision.predict(outputs)
        probability = self._calibrated(outputs)[predicted]
        if self.calibration and probability <= self.calibration.reliable_above[predicted]:
            return False
        scale = self.calibration.scale if self.calibration else 1.0
        lead = self.decision.lead(outputs, scale)
        return bool(min(lead, float(log_odds(probability))) >= np.log(LEAST_ODDS))

    def describe_uncertainty(self, outputs: Outputs) -> str | None:
        """Return a sentence on why the prediction cannot be relied on, or None if it can."""
        if self.decision.link == "sigmoid":
            # With a sigmoid for each class, the model can say yes to none of them, or to several.
            passing = np.greater_equal(outputs, self.decision.thresholds).sum()
            if passing == 0:
                return "No class passes its threshold, so the prediction is only the likeliest class."
            if passing > 1:
                return f"{passing} classes pass their thresholds, so the prediction is only the likeliest class."
        if not self.is_reliable(outputs):
            return "The model is not sure enough of this prediction for it to be relied on."
        return None

    def may_hide_uncertainty(self, outputs: Outputs, graph: Graph) -> bool:
        """Tell whether a prediction that looks reliable could be uncertain without this graph's rounding."""
        if self.describe_uncertainty(outputs):
            return False
        return not self.is_settled(outputs, shift_of(graph, self.decision))

    def is_settled(self, outputs: Outputs, shift: float) -> bool:
        """Tell whether no shift of the log-odds up to this size can change the prediction, or hide its uncertainty."""
        if not np.isfinite(shift):
            return False
        least_sure = self._least_sure(outputs, shift)
        if self.decision.predict(least_sure) != self.decision.predict(outputs):
            return False
        is_uncertain_anyway = self.describe_uncertainty(outputs) is not None
        return is_uncertain_anyway or self.describe_uncertainty(least_sure) is None

    def stays_reliable(self, outputs: Outputs, move: float, graphs: Sequence[Graph]) -> bool:
        """Tell whether the prediction is reliable, and still is after a move in log-odds and the graphs' rounding."""
        return self.describe_uncertainty(outputs) is None and self.is_settled(outputs, move + self._rounding(graphs))

    def _least_sure(self, outputs: Outputs, shift: float) -> Outputs:
        """Return the outputs after a shift of their log-odds that goes wholly against the prediction."""
        if shift == 0:
            return outputs
        shifts = np.full(len(outputs), shift)
        shifts[self.decision.predict(outputs)] *= -1
        return sigmoid(log_odds(outputs) + shifts)

    def _rounding(self, graphs: Sequence[Graph]) -> float:
        """Return how far these graphs together can shift the log-odds."""
        return sum(shift_of(graph, self.decision) for graph in graphs if graph.precision != "fp32")

    def _calibrated(self, outputs: Outputs) -> Outputs:
        if self.calibration is None:
            return outputs
        return self.calibration.apply(outputs, self.decision.link)

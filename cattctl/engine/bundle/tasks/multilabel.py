"""Predicting several labels for an image."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cattctl.engine.bundle.manifest import Decision, Graph, most_moved
from cattctl.engine.bundle.tasks.base import Outputs, Prediction, by_class


@dataclass(frozen=True)
class MultiLabel:
    """Predicts each label whose probability is above its threshold. It has no uncertain band."""

    decision: Decision

    def predict(self, outputs: Outputs) -> Prediction:
        """Return the labels that are present, with every label's probability and threshold."""
        labels = self.decision.classes
        present = np.flatnonzero(outputs > self.decision.thresholds)
        return Prediction(
            answer=[labels[number] for number in present],
            probabilities=by_class(labels, outputs),
            thresholds=dict(zip(labels, self.decision.thresholds, strict=True)),
        )

    def is_close_call(self, outputs: Outputs, graphs: Sequence[Graph]) -> bool:
        """Tell whether the rounding of these graphs may have changed a label."""
        errors = [graph.score_error for graph in graphs if graph.precision != "fp32"]
        return bool(errors) and self.decision.margin(outputs) <= sum(errors)

    def describe_uncertainty(self, outputs: Outputs) -> str | None:
        """Return None: the result gives each label's uncertainty as a figure, and leaves it to the reader."""
        return None

    def may_hide_uncertainty(self, outputs: Outputs, graph: Graph) -> bool:
        """Return False, since there is no band to fall into."""
        return False

    def is_settled(self, outputs: Outputs, shift: float) -> bool:
        """Tell whether no shift of the log-odds up to this size can change a label."""
        return bool(most_moved(np.array(shift)) < self.decision.margin(outputs))

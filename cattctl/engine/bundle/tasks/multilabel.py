"""Several labels for an image. Each label follows the rules of a classifier of two classes, absent and present."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from cattctl.aliases import Floats
from cattctl.engine.bundle.calibration import Calibration
from cattctl.engine.bundle.manifest import Decision, Graph
from cattctl.engine.bundle.margins import shift_of
from cattctl.engine.bundle.tasks.base import Outputs, Prediction, by_class
from cattctl.engine.bundle.tasks.classification import LEAST_ODDS
from cattctl.errors import listed
from cattctl.odds import log_odds, sigmoid

Flags = NDArray[np.bool_]  # one for each label


@dataclass(frozen=True)
class MultiLabel:
    """Predicts each label whose probability is above its threshold.

    A method that returns an array also takes the outputs of many images, with a row for each.
    """

    decision: Decision
    calibrations: tuple[Calibration | None, ...] = ()  # each label's, of absent and present. An old bundle has none
    unlearned: tuple[str, ...] = ()  # the labels that are uncertain at any probability, as the model only guesses them

    def predict(self, outputs: Outputs) -> Prediction:
        """Return the labels that are present, with every label's calibrated probability and threshold."""
        labels = self.decision.classes
        return Prediction(
            answer=self._named(self.is_present(outputs)),
            probabilities=by_class(labels, self.calibrated(outputs).astype(np.float32)),
            thresholds=self.thresholds,
        )

    def is_present(self, outputs: Outputs) -> Flags:
        """Tell which labels are predicted."""
        return np.greater(outputs, self.decision.thresholds)

    def calibrated(self, outputs: Outputs) -> Floats:
        """Return each label's calibrated probability."""
        return sigmoid(self._calibrated_odds(log_odds(outputs)))

    def uncalibrated(self, probabilities: Floats) -> Floats:
        """Return the head's own probabilities, which `calibrated` turns into these."""
        scales, offsets = self._scales_and_offsets
        return sigmoid((log_odds(probabilities) - offsets) / scales)

    def uncertainty(self, outputs: Outputs) -> Floats:
        """Return the chance that each label's prediction is wrong."""
        odds = self._calibrated_odds(log_odds(outputs))
        return sigmoid(np.where(self.is_present(outputs), -odds, odds))

    def is_uncertain(self, outputs: Outputs, shift: float = 0.0) -> Flags:
        """Tell which labels lie in their bands, or within a shift of the log-odds from them."""
        lows, highs = self._edges
        odds = log_odds(outputs)
        return (self._calibrated_odds(odds + shift) >= lows) & (self._calibrated_odds(odds - shift) <= highs)

    def uncertain_labels(self, outputs: Outputs, graph: Graph | None = None) -> list[str]:
        """Return the labels that lie in their bands, or whose predictions this graph's rounding may have changed."""
        is_uncertain = self.is_uncertain(outputs)
        if graph and graph.precision != "fp32":
            is_uncertain |= self._is_near_threshold(outputs, shift_of(graph, self.decision))
        return self._named(is_uncertain)

    @property
    def thresholds(self) -> dict[str, float]:
        """Each label's threshold, as a calibrated probability."""
        shown = self.calibrated(np.array(self.decision.thresholds))
        return dict(zip(self.decision.classes, _seven_digits(shown), strict=True))

    @property
    def bands(self) -> dict[str, list[float]]:
        """The lowest and the highest calibrated probability at which each label is uncertain."""
        ends = sigmoid(np.transpose(self._edges))
        return {name: _seven_digits(band) for name, band in zip(self.decision.classes, ends, strict=True)}

    def is_close_call(self, outputs: Outputs, graphs: Sequence[Graph]) -> bool:
        """Tell whether the rounding of these graphs may have changed a label."""
        shifts = [shift_of(graph, self.decision) for graph in graphs if graph.precision != "fp32"]
        return bool(shifts) and self._may_change(outputs, sum(shifts))

    def describe_uncertainty(self, outputs: Outputs) -> str | None:
        """Return a sentence that names the labels which cannot be relied on, or None. The unlearned have their own."""
        if labels := [name for name in self.uncertain_labels(outputs) if name not in self.unlearned]:
            return f"The model is not sure enough about {listed(labels)}."
        return None

    def may_hide_uncertainty(self, outputs: Outputs, graph: Graph) -> bool:
        """Tell whether an image whose labels all look reliable could be uncertain without this graph's rounding."""
        if self.is_uncertain(outputs).any():
            return False
        return bool(self.is_uncertain(outputs, shift_of(graph, self.decision)).any())

    def is_settled(self, outputs: Outputs, shift: float) -> bool:
        """Tell whether no shift of the log-odds up to this size can change a label, or hide an image's uncertainty."""
        if self._may_change(outputs, shift):
            return False
        return bool(self.is_uncertain(outputs).any() or not self.is_uncertain(outputs, shift).any())

    def _may_change(self, outputs: Outputs, shift: float) -> bool:
        return bool(self._is_near_threshold(outputs, shift).any())

    def _is_near_threshold(self, outputs: Outputs, shift: float) -> Flags:
        return np.less_equal(np.abs(log_odds(outputs) - log_odds(self.decision.thresholds)), shift)

    def _named(self, chosen: Flags) -> list[str]:
        return [self.decision.classes[number] for number in np.flatnonzero(chosen)]

    def _calibrated_odds(self, odds: Floats) -> Floats:
        scales, offsets = self._scales_and_offsets
        return scales * odds + offsets

    @cached_property
    def _scales_and_offsets(self) -> tuple[Floats, Floats]:
        scales = np.ones(len(self.decision.classes))
        offsets = np.zeros_like(scales)
        for number, calibration in enumerate(self.calibrations):
            if calibration:
                of_absent, of_present = calibration.offsets
                scales[number] = calibration.scale
                offsets[number] = of_present - of_absent
        return scales, offsets

    @cached_property
    def _edges(self) -> tuple[Floats, Floats]:
        """The two ends of each label's band, in calibrated log-odds."""
        thresholds = self._calibrated_odds(log_odds(self.decision.thresholds))
        lows = np.minimum(thresholds, 0) - np.log(LEAST_ODDS)
        highs = np.maximum(thresholds, 0) + np.log(LEAST_ODDS)
        for number, calibration in enumerate(self.calibrations):
            if calibration:
                of_absent, of_present = map(_odds_at_edge, calibration.reliable_above)
                lows[number] = min(lows[number], -of_absent)
                highs[number] = max(highs[number], of_present)
        is_guessed = np.isin(self.decision.classes, self.unlearned)
        return np.where(is_guessed, -np.inf, lows), np.where(is_guessed, np.inf, highs)


def _odds_at_edge(edge: float) -> float:
    return float(log_odds(edge)) if edge < 1 else np.inf


def _seven_digits(values: Floats) -> list[float]:
    return [float(f"{value:.7g}") for value in values]

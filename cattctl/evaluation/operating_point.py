"""Moving a class's threshold to where it has a wanted sensitivity or specificity.

docs/researcher/calibration.md gives the method.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv

from cattctl.aliases import Floats, Labels, Probabilities
from cattctl.engine.bundle.manifest import Decision, Estimate, Goal, OperatingPoint
from cattctl.errors import CattctlError
from cattctl.evaluation.calibrate import FEWEST_OF_A_CLASS
from cattctl.odds import LEAST_PROBABILITY, to_logits, to_probabilities

SLACK = 1e-9  # so that 20 times 0.05 counts as 1
TAIL = 0.025  # of a 95% interval

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Scores:
    """The head's own probabilities for slides that it never saw, with each slide's class and patient."""

    raw: Probabilities
    labels: Labels
    patients: Labels

    def rows(self, chosen: Labels) -> "Scores":
        """Return the scores of some of the slides."""
        return Scores(self.raw[chosen], self.labels[chosen], self.patients[chosen])


def set_operating_point(goal: Goal, decision: Decision, scores: Scores) -> tuple[Decision, OperatingPoint]:
    """Return the decision that meets the goal, and what it gives on these slides. Raise CattctlError if none can."""
    require_enough(goal, decision, scores.labels, scores.patients)
    moved = moved_decision(goal, decision, scores)
    positive = decision.classes.index(goal.positive)
    is_positive = scores.labels == positive
    is_right = np.array([moved.predict(row) == positive for row in scores.raw]) == is_positive
    point = OperatingPoint(
        goal,
        sensitivity=_share(is_right[is_positive], scores.patients[is_positive]),
        specificity=_share(is_right[~is_positive], scores.patients[~is_positive]),
        positives=len(set(scores.patients[is_positive])),
        negatives=len(set(scores.patients[~is_positive])),
    )
    is_beyond_float32 = min(moved.thresholds) < 10 * LEAST_PROBABILITY
    if is_beyond_float32 or getattr(point, goal.measure).value < goal.level - SLACK:
        raise CattctlError(
            f"No threshold gives {goal}, because the model is certain of some of its mistakes. Ask for less."
        )
    return moved, point


def require_enough(goal: Goal, decision: Decision, labels: Labels, patients: Labels) -> None:
    """Refuse a cohort in which even the most extreme score would not be expected to meet the goal."""
    is_counted = _is_counted(goal, decision, labels)
    fewest = max(FEWEST_OF_A_CLASS, math.ceil(1 / (1 - goal.level) - SLACK) - 1)
    counted = len(set(patients[is_counted]))
    others = len(set(patients[~is_counted]))
    if counted < fewest or others < FEWEST_OF_A_CLASS:
        which = "with" if goal.measure == "sensitivity" else "without"
        raise CattctlError(
            f"Setting {goal} takes {fewest} held-out patients {which} {goal.positive}, and {FEWEST_OF_A_CLASS} others. "
            f"There are {counted} and {others}."
        )


def moved_decision(goal: Goal, decision: Decision, scores: Scores) -> Decision:
    """Return the decision whose threshold for the positive class is expected to meet the goal on new patients."""
    positive = decision.classes.index(goal.positive)
    log_thresholds = to_logits(decision.thresholds, "softmax")
    logits = to_logits(scores.raw, "softmax")
    # The class is predicted where this is above the log of its threshold.
    leads = logits[:, positive] - np.delete(logits - log_thresholds, positive, axis=1).max(1)
    # Specificity is the sensitivity for all the other classes, whose scores run the other way.
    sign = 1 if goal.measure == "sensitivity" else -1
    is_counted = _is_counted(goal, decision, scores.labels)
    log_thresholds[positive] = sign * _cut(sign * leads, is_counted, scores.patients, goal.level)
    thresholds = tuple(to_probabilities(log_thresholds, "softmax").tolist())
    rule = "largest_ratio" if decision.has_rivals else decision.rule
    return Decision(decision.classes, thresholds, decision.link, rule)


def _is_counted(goal: Goal, decision: Decision, labels: Labels) -> Mask:
    """Tell for each slide whether it is among those of which the goal's share must be predicted rightly."""
    is_positive: Mask = labels == decision.classes.index(goal.positive)
    return is_positive if goal.measure == "sensitivity" else ~is_positive


def _cut(leads: Floats, is_counted: Mask, patients: Labels, level: float) -> float:
    """Return a cut above which a new counted patient lies with a probability of at least `level`."""
    order = np.argsort(leads[is_counted])
    counted = leads[is_counted][order]
    weights = _weights(patients[is_counted])[order]
    # A new patient is as likely to fall into any of the n + 1 gaps between n others.
    gaps = round(weights.sum()) + 1
    gaps_to_lose = math.floor(gaps * (1 - level) + SLACK)
    lowest_kept = counted[np.searchsorted(np.cumsum(weights) / weights.sum(), gaps_to_lose / gaps - SLACK)]
    # Down to the next slide of another class, a lower cut costs nothing.
    others_below = leads[~is_counted & (leads < lowest_kept)]
    next_below = others_below.max() if len(others_below) else lowest_kept - 1
    return float(lowest_kept + next_below) / 2


def _weights(patients: Labels) -> Floats:
    """Return a weight for each slide, such that each patient counts once."""
    _, numbers, slides = np.unique(patients, return_inverse=True, return_counts=True)
    return np.asarray(1 / slides[numbers])


def _share(is_right: Mask, patients: Labels) -> Estimate:
    """Return the share of patients who are predicted rightly, with Clopper and Pearson's interval."""
    weights = _weights(patients)
    right = float(weights[is_right].sum())
    wrong = float(weights[~is_right].sum())
    low = float(betaincinv(right, wrong + 1, TAIL)) if right else 0.0
    high = float(betaincinv(right + 1, wrong, 1 - TAIL)) if wrong else 1.0
    return Estimate(right / (right + wrong), (low, high))

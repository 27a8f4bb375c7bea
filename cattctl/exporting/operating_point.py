"""The sensitivity or specificity that a user asks of a bundle."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cattctl.engine.bundle.manifest import Goal, Measure, OperatingPoint
from cattctl.engine.outputs.colours import positive_class
from cattctl.errors import CattctlError, UsageError, listed
from cattctl.exporting.prevalence import class_named, parse_share
from cattctl.runs import SlideRun


class Wanted(NamedTuple):
    """A goal as it was stated, before the run's classes are known."""

    measure: Measure
    level: float
    positive: str  # it is empty if no class was named


def parse_wanted(sensitivity: float | str | None, specificity: float | str | None) -> Wanted | None:
    """Return what is wanted, from a number or from words such as `95%` and `tumour=0.95`."""
    if sensitivity is None and specificity is None:
        return None
    if sensitivity is not None and specificity is not None:
        raise UsageError("One threshold sets both figures, so give only one of --sensitivity and --specificity.")
    measure: Measure = "sensitivity" if specificity is None else "specificity"
    stated = str(sensitivity if specificity is None else specificity)
    name, _, number = stated.rpartition("=")
    level = parse_share(number)
    if not 0 < level < 1:
        raise UsageError(
            f"{measure} (--{measure}) must be above 0 and below 1, such as 0.95, 95% or tumour=0.95, not {stated!r}."
        )
    return Wanted(measure, level, name)


def at_operating_point(run: SlideRun, wanted: Wanted | None) -> tuple[SlideRun, OperatingPoint | None]:
    """Return the run with the thresholds that give what is wanted, and with the bands that go with them.

    All that export measures afterwards, such as INT8's margin and the rule for stopping early, is then for these.
    """
    if wanted is None:
        return run, None
    # They are imported here, so that this package imports on a GPU machine without scikit-learn.
    from cattctl.evaluation.calibrate import with_bands
    from cattctl.evaluation.operating_point import Scores, set_operating_point

    assert run.decision
    if run.head.link == "sigmoid" and run.head.outputs > 1:
        raise CattctlError(f"This model has a sigmoid for each class, so no one threshold sets its {wanted.measure}.")
    if not run.held_out:
        raise CattctlError(
            f"This run holds no out-of-fold predictions to set a {wanted.measure} on: it was imported, had no folds, "
            "or was trained by an earlier release. Train it with folds (--folds)."
        )
    goal = Goal(wanted.measure, wanted.level, _positive(wanted, run.decision.classes))
    scores = Scores(
        raw=np.array([score.probabilities for score in run.held_out]),
        labels=np.array([score.label for score in run.held_out]),
        patients=np.array([score.patient for score in run.held_out]),
    )
    decision, point = set_operating_point(goal, run.decision, scores)
    calibration = run.calibration and with_bands(run.calibration, scores.labels, scores.raw, decision)
    return replace(run, decision=decision, calibration=calibration), point


def _positive(wanted: Wanted, classes: tuple[str, ...]) -> str:
    if wanted.positive:
        return class_named(wanted.positive, classes, wanted.measure)
    if positive := positive_class(classes):
        return positive
    example = f"--{wanted.measure} {classes[-1]}={wanted.level:g}"
    raise UsageError(f"The model has the classes {listed(classes)}, so name the one that you mean, as in {example}.")

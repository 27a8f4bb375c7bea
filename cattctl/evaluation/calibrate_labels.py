"""Calibrating a multi-label model. Each label is treated as a classifier of two classes, absent and present."""

import numpy as np
from scipy.stats import mannwhitneyu

from cattctl.aliases import Floats, Labels, Probabilities, Targets
from cattctl.engine.bundle.calibration import Calibration
from cattctl.engine.bundle.manifest import Decision
from cattctl.engine.bundle.novelty import Reference
from cattctl.engine.bundle.tasks import MultiLabel
from cattctl.evaluation.calibrate import fit_calibration, fit_reference, is_enough, with_bands

# A label is learned if its AUC is at least this, and guessing would reach that AUC no more often than CHANCE.
LEAST_AUC = 0.6
CHANCE = 0.05
# Single images vary far more than slides' means do, so even a foreign one lies only a little further out.
IMAGE_LEEWAY = 1.15


def calibrated_task(decision: Decision, targets: Targets, raw: Probabilities) -> MultiLabel:
    """Return the task with what held-out images show of each label: its calibration, and whether it was learned.

    A label with too few images on either side gets no calibration and no verdict.
    """
    calibrations: list[Calibration | None] = []
    unlearned = []
    for name, threshold, has_label, scores in zip(decision.classes, decision.thresholds, targets.T, raw.T, strict=True):
        if not is_enough(has_label.astype(int), classes=2):
            calibrations.append(None)
            continue
        calibrations.append(_calibration_of(has_label, scores, threshold))
        if not _beats_chance(has_label, scores):
            unlearned.append(name)
    return MultiLabel(decision, tuple(calibrations), tuple(unlearned))


def fit_image_reference(pooled: Floats, groups: Labels) -> Reference | None:
    """Return where these images' pooled features lie, or None if there are too few patients to hide each among."""
    return fit_reference(pooled, groups, leeway=IMAGE_LEEWAY)


def _calibration_of(has_label: Targets, scores: Probabilities, threshold: float) -> Calibration:
    classes = has_label.astype(int)
    of_both = np.stack([1 - scores, scores], 1)
    decision = Decision(("absent", "present"), (1 - threshold, threshold))
    return with_bands(fit_calibration(classes, of_both, decision.link), classes, of_both, decision)


def _beats_chance(has_label: Targets, scores: Probabilities) -> bool:
    test = mannwhitneyu(scores[has_label], scores[~has_label], alternative="greater")
    auc = test.statistic / (has_label.sum() * (~has_label).sum())
    return bool(auc >= LEAST_AUC and test.pvalue <= CHANCE)

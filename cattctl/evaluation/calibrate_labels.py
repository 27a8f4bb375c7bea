"""Calibrating a multi-label model. Each label is treated as a classifier of two classes, absent and present."""

from dataclasses import replace

import numpy as np
from scipy.stats import mannwhitneyu

from cattctl.aliases import Floats, Labels, Probabilities, Targets
from cattctl.engine.bundle.calibration import Calibration
from cattctl.engine.bundle.manifest import Decision
from cattctl.engine.bundle.novelty import Reference
from cattctl.engine.bundle.tasks import MultiLabel
from cattctl.evaluation.calibrate import band_edge, fit_calibration, fit_reference, is_enough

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
    for name, has_label, scores in zip(decision.classes, targets.T, raw.T, strict=True):
        if not is_enough(has_label.astype(int), classes=2):
            calibrations.append(None)
            continue
        calibrations.append(fit_calibration(has_label.astype(int), np.stack([1 - scores, scores], 1), "softmax"))
        if not _beats_chance(has_label, scores):
            unlearned.append(name)
    return _with_bands(MultiLabel(decision, tuple(calibrations), tuple(unlearned)), targets, raw)


def _with_bands(task: MultiLabel, targets: Targets, raw: Probabilities) -> MultiLabel:
    """Return the task with one edge for predictions that a label is absent, and one for those that it is present.

    The labels share them, since calibration has put all on one scale. A hard label alone seldom has the images to prove
    any of its predictions reliable, and every image would then be `review`.
    """
    pairs = zip(task.decision.classes, task.calibrations, strict=True)
    is_used = np.array([calibration is not None and name not in task.unlearned for name, calibration in pairs])
    sureness = 1 - task.uncertainty(raw)[:, is_used]
    predictions = task.is_present(raw)[:, is_used]
    truth = targets[:, is_used]
    edges = []
    for side in (False, True):
        is_predicted = predictions == side
        edges.append(band_edge(sureness[is_predicted], truth[is_predicted] != side, int(np.sum(truth == side))))
    banded = [replace(each, reliable_above=tuple(edges)) if each else None for each in task.calibrations]
    return replace(task, calibrations=tuple(banded))


def fit_image_reference(pooled: Floats, groups: Labels) -> Reference | None:
    """Return where these images' pooled features lie, or None if there are too few patients to hide each among."""
    return fit_reference(pooled, groups, leeway=IMAGE_LEEWAY)


def _beats_chance(has_label: Targets, scores: Probabilities) -> bool:
    test = mannwhitneyu(scores[has_label], scores[~has_label], alternative="greater")
    auc = test.statistic / (has_label.sum() * (~has_label).sum())
    return bool(auc >= LEAST_AUC and test.pvalue <= CHANCE)

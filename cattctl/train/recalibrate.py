"""A copy of a bundle that is calibrated on a site's own slides, and knows their look."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.model_selection import StratifiedGroupKFold

from cattctl import metrics
from cattctl.engine.bundle import Bundle, write_bundle
from cattctl.engine.engine import Engine
from cattctl.engine.stream import Progress
from cattctl.errors import CattctlError
from cattctl.train import trust
from cattctl.train.cohort import Cohort
from cattctl.train.evaluate import evaluate
from cattctl.train.labels import Case, class_numbers
from cattctl.train.splits import groups_of

FOLDS, LEAST_AUC = 5, 0.6


def evaluate_and_recalibrate(
    engine: Engine, cohort: Cohort, source: Bundle, target: Path, progress: Progress
) -> dict[str, Any]:
    _labels(list(cohort.sources), engine.classes)  # before the long work
    heard = {}
    engine._observe = lambda name, score: heard.update({name: (score.raw, score.mean)})
    report, manifest, cases = evaluate(engine, cohort, progress), source.manifest, list(cohort.sources)
    labels, groups = _labels(cases, engine.classes), groups_of([replace(case, group=None) for case in cases])
    raw, means = (np.array(part, float) for part in zip(*(heard[x["slide"]] for x in report["results"]), strict=True))
    if (auc := metrics.auc(labels, raw)) < LEAST_AUC:
        raise CattctlError(
            f"The model's AUC on these slides is {auc:.2f}, which no calibration can mend. Train it again."
        )
    assert manifest.decision
    count = len(engine.classes)
    decision = replace(
        manifest.decision, thresholds=(0.5 if manifest.decision.link == "sigmoid" else 1 / count,) * count
    )

    unseen = np.empty_like(raw)
    for known, rest in StratifiedGroupKFold(FOLDS).split(raw, labels, groups):
        unseen[rest] = trust.fit_calibration(labels[known], raw[known], decision, local=True).apply(
            raw[rest], decision.link
        )
    own, reference = manifest.references[:1], trust.fit_reference(means, groups)
    copy = replace(
        manifest,
        name=target.stem,
        decision=decision,
        calibration=trust.fit_calibration(labels, raw, decision, local=True),
        references=(*own, *filter(None, [reference])),
    )
    write_bundle(target, copy, {name: source.read(name) for name in manifest.members})
    figures = metrics.measure(labels, unseen, unseen.argmax(1)) | {"ece": metrics.calibration_error(labels, unseen)}
    return report | {"recalibrated": {"path": str(target), **figures}}


def _labels(cases: list[Case], classes: Sequence[str]) -> metrics.Labels:
    labels = np.array(class_numbers(cases, classes), int)
    patients = {case.patient or case.slide_id for case in cases}
    if not (trust.is_enough(labels, len(classes)) and len(patients) >= 2 * FOLDS):
        raise CattctlError(
            f"Recalibration needs {trust.FEWEST_SLIDES} scored slides of {2 * FOLDS} patients, "
            f"with {trust.FEWEST_OF_A_CLASS} of each class."
        )
    return labels

"""A copy of a bundle that is calibrated on a site's own slides, and knows their look."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import roc_auc_score

from cattctl.aliases import Floats, Labels, Probabilities, Unit
from cattctl.cohort.cases import Case
from cattctl.cohort.folds import patients_of, stratified_folds
from cattctl.cohort.targets import class_numbers
from cattctl.engine.bundle.archive import Bundle, require_bundle_or_nothing, write_bundle
from cattctl.engine.bundle.calibration import Calibration
from cattctl.engine.bundle.manifest import Decision, Manifest
from cattctl.engine.bundle.margins import with_moved_margin
from cattctl.errors import CattctlError, UsageError
from cattctl.evaluation import calibrate, metrics, operating_point
from cattctl.evaluation.operating_point import Scores

FOLDS = 5
LEAST_AUC = 0.6
STOP_RULE_DROPPED = "it was recalibrated, and its rule held only for the thresholds and the slides of its training"


@dataclass
class Observations:
    """What recalibration needs of each scored slide, in the order of the slides."""

    raw: list[Probabilities] = field(default_factory=list)  # the head's own probabilities
    means: list[Floats] = field(default_factory=list)  # of the features
    variances: list[Floats] = field(default_factory=list)

    def add(self, raw: Probabilities, features: NDArray[np.float32]) -> None:
        """Note one slide."""
        self.raw.append(raw)
        self.means.append(features.mean(0, dtype=float))
        self.variances.append(features.var(0, dtype=float))


def require_usable_path(copy: Path, model: Path) -> None:
    """Refuse a path for the copy that would replace the model, or a file that is not a bundle."""
    if copy.resolve() == model.resolve():
        raise UsageError("recalibrate (--recalibrate) writes a copy. Give it another name than the model's.")
    if copy.suffix.lower() != ".catt":
        raise UsageError("recalibrate (--recalibrate) names the bundle to write, which must end in .catt.")
    require_bundle_or_nothing(copy)


def require_classes(manifest: Manifest) -> None:
    """Refuse a regression or survival model."""
    if manifest.numeric_rule:
        raise UsageError(
            "recalibrate (--recalibrate) is only for a model with classes. "
            "To adapt a regression or survival model to your site, train it with your own patients."
        )


def require_enough(cases: Sequence[Case], classes: Sequence[str]) -> None:
    """Refuse a cohort that is too small to calibrate on."""
    labels = np.array(class_numbers(cases, classes), int)
    patients = {case.patient or case.slide_id for case in cases}
    if not calibrate.is_enough(labels, len(classes)) or len(patients) < calibrate.FEWEST_PATIENTS:
        raise CattctlError(
            f"Recalibration needs {calibrate.FEWEST_SLIDES} scored slides of {calibrate.FEWEST_PATIENTS} patients, "
            f"with {calibrate.FEWEST_OF_A_CLASS} of each class."
        )


def write_recalibrated(
    bundle: Bundle, path: Path, cases: Sequence[Case], seen: Observations, *, unit: Unit, pooled_share: float
) -> dict[str, float]:
    """Write a copy of the bundle that is calibrated on these slides. Return its figures, cross-validated on them."""
    manifest = bundle.manifest
    decision = manifest.decision
    assert decision
    require_enough(cases, decision.classes)
    labels = np.array(class_numbers(cases, decision.classes), int)
    patients = patients_of(cases)
    raw = np.array(seen.raw, float)
    _require_some_skill(manifest, labels, raw)

    scores = Scores(raw, labels, patients)
    calibration, local_decision = _fit(manifest, scores)
    point = None
    if manifest.operating_point:
        local_decision, point = operating_point.set_operating_point(manifest.operating_point.goal, decision, scores)
    references = manifest.references[:1]  # that of the training slides. Another site's is dropped
    if local_reference := calibrate.fit_reference(np.array(seen.means), patients, np.array(seen.variances)):
        references += (local_reference,)
    copy = replace(
        manifest,
        name=path.stem,
        unit=unit,
        pooled_share=pooled_share,
        decision=local_decision,
        operating_point=point,
        calibration=calibrate.with_bands(calibration, labels, raw, local_decision),
        references=references,
        graphs=tuple(with_moved_margin(graph, decision, local_decision) for graph in manifest.graphs),
    )
    if manifest.stop_rule:
        copy = replace(copy, stop_rule=None, no_stop_rule=STOP_RULE_DROPPED)
    if not manifest.classes_checked and _tells_each_pair_apart(labels, raw):
        verified = manifest.knows_its_encoder or manifest.kind == "features"
        copy = replace(copy, classes_checked=True, verified=verified)
    write_bundle(path, copy, {name: bundle.read(name) for name in manifest.members})
    return _cross_validated(manifest, scores)


def _require_some_skill(manifest: Manifest, labels: Labels, raw: Probabilities) -> None:
    auc = metrics.auc(labels, raw)
    if auc >= LEAST_AUC:
        return
    if manifest.classes_checked:
        remedy = "Train it again."
    else:
        remedy = "Check the order of the classes (--classes) that it was imported with."
    raise CattctlError(f"The model's AUC on these slides is {auc:.2f}, which no calibration can mend. {remedy}")


def _tells_each_pair_apart(labels: Labels, raw: Probabilities) -> bool:
    """Tell whether the labels show that no two of an imported model's classes are swapped."""
    for one, other in combinations(range(raw.shape[1]), 2):
        rows = np.isin(labels, (one, other))
        if roc_auc_score(labels[rows] == one, raw[rows, one] - raw[rows, other]) < LEAST_AUC:
            return False
    return True


def _fit(manifest: Manifest, scores: Scores) -> tuple[Calibration, Decision]:
    """Return the site's calibration, and the rule that meets the bundle's goal there, or weighs the classes equally."""
    decision = manifest.decision
    assert decision
    calibration = replace(calibrate.fit_calibration(scores.labels, scores.raw, decision.link), local=True)
    if manifest.operating_point:
        return calibration, operating_point.moved_decision(manifest.operating_point.goal, decision, scores)
    return calibration, decision.tied_at(calibration, calibration.prevalence)


def _cross_validated(manifest: Manifest, scores: Scores) -> dict[str, float]:
    """Return the figures that the slides get from calibrations that were fitted without their patients."""
    labels = scores.labels
    raw = scores.raw
    calibrated = np.empty_like(raw)
    predictions = np.empty_like(labels)
    for fold in stratified_folds(labels, scores.patients, FOLDS, seed=None):
        calibration, local_decision = _fit(manifest, scores.rows(fold.training))
        calibrated[fold.test] = calibration.apply(raw[fold.test], local_decision.link)
        predictions[fold.test] = [local_decision.predict(row) for row in raw[fold.test]]
    figures = metrics.measure(labels, calibrated, predictions)
    figures["ece"] = metrics.calibration_error(labels, calibrated)
    return figures

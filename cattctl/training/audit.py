"""How far a run's figures can be trusted. The warnings go on the model card, so they name no file or patient."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.stats import chi2_contingency

from cattctl.aliases import Labels, Probabilities, Targets
from cattctl.cohort.cases import Case
from cattctl.cohort.folds import Fold, cross_validation, groups_of, patients_of
from cattctl.cohort.targets import answers_of
from cattctl.engine.bundle.manifest import Estimate
from cattctl.engine.bundle.tasks import MultiLabel
from cattctl.errors import CattctlError, listed
from cattctl.evaluation import bootstrap, metrics
from cattctl.evaluation.held_out import HeldOut
from cattctl.training.losses import class_shares

FORMAT = 1
# The site is a shortcut if it alone gives this AUC, and chance would give its link with the label less often than this.
SHORTCUT_AUC = 0.6
SHORTCUT_P = 0.05
SHORTCUT_FOLDS = 5
ALIKE = 0.02  # from an image's lowest probability to its highest

UNLEARNED = (
    "The model has not learned to tell the labels apart: it gives them all nearly the same score. "
    "Give more epochs (--epochs), or use the default recipe."
)


@dataclass(frozen=True)
class SiteResult:
    """One site's slides, and how well those that were held out were scored."""

    site: str
    slides: list[int]  # of each class
    auc: float | None = None
    accuracy: float | None = None


@dataclass(frozen=True)
class Audit:
    """A run's `audit.json`: how sure its figures are, and how much of them a hospital's name could explain."""

    estimates: dict[str, Estimate] = field(default_factory=dict)
    sites: list[SiteResult] = field(default_factory=list)
    site_alone_auc: float | None = None
    sites_held_out_auc: Estimate | None = None
    warnings: list[str] = field(default_factory=list)
    format: int = FORMAT


def site_folds(cases: Sequence[Case], labels: Labels, classes: Sequence[str], most: int, seed: int) -> list[Fold]:
    """Return folds that part neither a site nor a patient. There are none if the sites are too few or too one-sided."""
    if not any(case.site for case in cases):
        return []
    groups = groups_of([replace(case, group=case.site) for case in cases])
    for count in range(min(most, len(set(groups))), 1, -1):
        try:
            folds = cross_validation(labels, groups, classes, count, seed)
        except CattctlError:
            continue
        measurable = [fold for fold in folds if len(set(labels[fold.test])) > 1]
        if measurable:
            return measurable
    return []


def holds_out_whole_sites(fold: Fold, cases: Sequence[Case]) -> bool:
    """Return whether the fold learns from none of the sites that it tests."""
    learned = {cases[index].site for index in fold.training.tolist()}
    tested = {cases[index].site for index in fold.test.tolist()} - {None}
    return learned.isdisjoint(tested)


def audit_slides(
    cases: Sequence[Case], labels: Labels, classes: Sequence[str], held_out: HeldOut | None, new_sites: HeldOut | None
) -> Audit:
    """Audit a slide run, from the scores of its folds and from those with whole sites held out."""
    sites = _by_site(cases, labels, len(classes), held_out)
    site_alone_auc = _site_alone_auc(cases, labels, classes) if len(sites) > 1 else None
    warnings = []
    if site_alone_auc and site_alone_auc >= SHORTCUT_AUC and _is_no_accident(sites):
        warnings.append(warning_of_shortcut("label", "AUC", site_alone_auc))
    if held_out:
        warnings += _warnings_of_slide_folds(cases, held_out)
    weights = bootstrap.draw_weights(patients_of(cases))
    return Audit(
        estimates=_estimates(held_out, weights),
        sites=sites,
        site_alone_auc=site_alone_auc,
        sites_held_out_auc=_estimates(new_sites, weights).get("auc"),
        warnings=warnings,
    )


def warning_of_shortcut(target: str, metric: str, site_alone: float) -> str:
    """Return the warning that the site alone predicts the target, with this value of the metric."""
    return (
        f"The site alone predicts the {target}, with {metric} {site_alone:.2f}. A model can score well here by "
        "recognising the hospital, so trust the figure with whole sites held out, and test on slides from elsewhere."
    )


def warnings_of_image_folds(
    cases: Sequence[Case], labels: Sequence[str], folds: Sequence[Fold], final: Fold
) -> list[str]:
    """Return what is known to be wrong with an image run before any training."""
    targets = answers_of(cases)

    def without_positive(parts: Sequence[Labels]) -> str:
        """List the labels of which some part has no positive."""
        columns = zip(labels, targets.T, strict=True)
        return listed([name for name, column in columns if not all(column[part].any() for part in parts)])

    warnings = []
    if not _knows_patients(cases):
        warnings.append("The table has no patient_id. If any patient has several images, these figures are too high.")
    if names := without_positive([fold.test for fold in folds]):
        warnings.append(f"Some folds test no positive of {names}, so their mAP leaves that out.")
    if names := without_positive([final.validation]):
        warnings.append(f"No validation image has {names}, so that keeps a threshold of 0.5.")
    if names := without_positive([fold.training for fold in (*folds, final)]):
        warnings.append(f"Some fits learn from no positive of {names}.")
    return warnings


def warnings_of_labels(task: MultiLabel) -> list[str]:
    """Return what held-out images showed to be wrong with an image model, or were too few to show."""
    warnings = []
    if task.unlearned:
        warnings.append(
            f"Held-out images do not show that the model has learned {listed(task.unlearned)}, so every result will "
            "be `review`. Give more images or epochs (--epochs), or name the other labels with classes (--classes)."
        )
    if names := [name for name, each in zip(task.decision.classes, task.calibrations, strict=True) if not each]:
        warnings.append(f"Too few held-out images have {listed(names)}, or lack it, so that is not calibrated.")
    return warnings


def scores_labels_alike(targets: Targets, probabilities: Probabilities) -> bool:
    """Return whether training ended before the labels parted. With the paper's recipe that takes many steps."""
    has_some_labels = targets.any(1) & ~targets.all(1)
    ranges = np.ptp(probabilities, axis=1)[has_some_labels]
    return len(ranges) > 0 and bool(np.median(ranges) < ALIKE)


def _knows_patients(cases: Sequence[Case]) -> bool:
    return any(case.patient or case.group for case in cases)


def warnings_of_patients(cases: Sequence[Case]) -> list[str]:
    """Return a warning if the folds of these slides may have parted a patient's."""
    if _knows_patients(cases):
        return []
    return [
        "The table has no patient_id, and its ids hold no patient's barcode. If any patient has several slides, "
        "these figures are too high: name the patients' column with patient_column (--patient-column)."
    ]


def _warnings_of_slide_folds(cases: Sequence[Case], held_out: HeldOut) -> list[str]:
    warnings = warnings_of_patients(cases)
    folds = held_out.by_fold()
    with_one_class = [fold for fold in folds if len(set(fold.labels)) < 2]
    if with_one_class:
        warnings.append(
            f"{len(with_one_class)} of {len(folds)} folds hold a single class, and count for neither AUC nor mAP."
        )
    return warnings


def _estimates(held_out: HeldOut | None, weights: bootstrap.Values) -> dict[str, Estimate]:
    """Return the mean and the 95% interval of each metric that the bootstrap draws."""
    if not held_out:
        return {}
    summary = held_out.summary()
    draws = bootstrap.drawn_metrics(held_out, weights)
    folds = len(set(held_out.folds))
    return {name: bootstrap.estimate_of(summary[name]["mean"], draws[name], folds) for name in summary if name in draws}


def _by_site(cases: Sequence[Case], labels: Labels, classes: int, held_out: HeldOut | None) -> list[SiteResult]:
    """Return each site's result, the largest site first."""
    sites = np.array([case.site or "" for case in cases])
    results = []
    for site in sorted(set(sites.tolist()) - {""}):
        rows = held_out.rows(sites[held_out.slides] == site) if held_out else None
        figures = rows.figures() if rows and len(rows.slides) else {}
        counts = np.bincount(labels[sites == site], minlength=classes).tolist()
        results.append(SiteResult(site, counts, figures.get("auc"), figures.get("accuracy")))
    return sorted(results, key=lambda result: -sum(result.slides))


def _site_alone_auc(cases: Sequence[Case], labels: Labels, classes: Sequence[str]) -> float | None:
    """Return the AUC of guessing each patient's label from the other patients at the same site."""
    count = min(SHORTCUT_FOLDS, np.bincount(labels).min())
    try:
        folds = cross_validation(labels, patients_of(cases), classes, count, seed=0)
    except CattctlError:
        return None
    aucs = []
    for fold in folds:
        if len(set(labels[fold.test])) < 2:
            continue
        known_sites = [cases[index].site for index in fold.training.tolist()]
        tested_sites = [cases[index].site for index in fold.test.tolist()]
        guesses = class_shares(labels[fold.training], known_sites, len(classes), tested_sites)
        aucs.append(metrics.auc(labels[fold.test], guesses))
    return float(np.mean(aucs)) if aucs else None


def _is_no_accident(sites: list[SiteResult]) -> bool:
    """Return whether the sites' mixes of classes differ by more than chance."""
    counts = np.array([site.slides for site in sites])
    of_present_classes = counts[:, counts.any(0)]
    return bool(chi2_contingency(of_present_classes).pvalue < SHORTCUT_P)

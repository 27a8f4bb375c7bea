"""Training on slides or features: cross-validation, the final head, its audit, and the run folder."""

import json
import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from cattctl import runs
from cattctl.aliases import Labels
from cattctl.cohort import recognition
from cattctl.cohort.copies import ids_of_copies
from cattctl.cohort.folds import Fold, final_fold, groups_of, patients_of
from cattctl.engine.bundle.manifest import TissueRule
from cattctl.engine.bundle.novelty import Reference
from cattctl.errors import Cancelled, CattctlError
from cattctl.evaluation.calibrate import fit_reference
from cattctl.evaluation.held_out import HeldOut
from cattctl.models.aggregators.causal_branches import CausalBranch
from cattctl.models.head import HeadSpec
from cattctl.runs import HeldOutScore, Run, RunSlide, SlideRun
from cattctl.training.audit import Audit, audit_slides, holds_out_whole_sites, site_folds
from cattctl.training.bags import dictionary
from cattctl.training.bags.calibration import calibrate, inner_folds
from cattctl.training.bags.dataset import Dataset, TrainingBag
from cattctl.training.bags.evidence_scale import fit_evidence_scale
from cattctl.training.bags.features import make_dataset
from cattctl.training.bags.fit import Fit, Fitter, TestedFit
from cattctl.training.bags.recipe import parts_of
from cattctl.training.bags.report import render_report
from cattctl.training.bags.standardise import erased_count
from cattctl.training.bags.study import Study, plan_studies
from cattctl.training.checkpoints import Checkpoints
from cattctl.training.cross_validate import CrossValidation, cross_validate
from cattctl.training.monitor import Monitor
from cattctl.training.options import Options
from cattctl.training.overwriting import require_same_run

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trained:
    """A finished run, with what a comparison needs of it."""

    run: Run
    held_out: HeldOut | None
    audit: Audit
    seconds: float


@dataclass(frozen=True)
class _Fits:
    """The heads that a run keeps."""

    outer: CrossValidation[TestedFit]  # the folds that give its figures
    inner: CrossValidation[TestedFit]  # folds for calibration alone, if the outer ones cannot serve
    final: Fit
    learned: Labels  # the final head's slides, without those that a split only tests

    @property
    def seconds(self) -> float:
        """The time that the outer folds and the final head took."""
        return sum(fit.seconds for fit in (*self.outer.fits, self.final))


def train_on_bags(options: Options, device: torch.device, monitor: Monitor) -> Run:
    """Train a slide model, and write its run folder."""
    cohort, encoder, (study,) = plan_studies([options])
    if not options.overwrite:
        require_same_run(options.output, study.inputs())
    data = make_dataset(cohort, encoder, [study], options, monitor)
    trained = run_study(study, data, options.output, device, monitor)
    Checkpoints(options.output).clear()
    for warning in trained.audit.warnings:
        log.warning("%s", warning)
    return trained.run


def run_study(study: Study, data: Dataset, folder: Path, device: torch.device, monitor: Monitor) -> Trained:
    """Fit a study's heads, and write its run folder.

    The checkpoints stay in `folder`. Clear them once all the work that could be interrupted is done.
    """
    cases = data.cases
    classes, labels, folds = replace(study, splits=data.splits).partition(cases)
    whole = final_fold(folds, len(cases))
    for_calibration = inner_folds(folds, labels, groups_of(cases), classes, study.seed)
    by_site = site_folds(cases, labels, classes, study.site_folds, study.seed) if folds else []
    folds_are_by_site = bool(by_site) and all(holds_out_whole_sites(fold, cases) for fold in folds)
    if folds_are_by_site:
        by_site = []

    fitter = Fitter(
        bags=data.bags,
        labels=labels,
        classes=classes,
        spec=_head_spec(study, len(classes), data.bags, [whole, *folds]),
        recipe=replace(study.recipe, epochs=study.recipe.epochs_for(len(cases))),
        site_offset=study.remedies.site,
        seed=study.seed,
        device=device,
        checkpoints=Checkpoints(folder),
        monitor=monitor,
    )
    monitor.expect_epochs(len([*folds, whole, *by_site, *for_calibration]) * fitter.epochs_a_fit)
    outer = cross_validate(fitter, folds)
    held_out = _held_out(outer, labels)
    final = fitter.fit(whole)

    warnings = data.warnings()
    try:
        at_new_sites = held_out if folds_are_by_site else _held_out(cross_validate(fitter, by_site), labels)
    except Cancelled:
        raise
    except CattctlError as error:  # without its largest site, a cohort may be too small for these settings
        warnings.append(f"Whole sites could not be held out: {error}")
        at_new_sites = None
    audit = audit_slides(cases, labels, classes, held_out, at_new_sites)
    audit = replace(audit, warnings=audit.warnings + warnings)
    fits = _Fits(outer, cross_validate(fitter, for_calibration), final, whole.training)

    monitor("Writing the report", 0, 1)
    record = _record(study, data, fitter, fits, folder)
    names = [classes[label] for label in labels]
    texts = outer.files("slide_id", [case.slide_id for case in cases], names, classes)
    texts[runs.AUDIT] = json.dumps(asdict(audit), indent=1) + "\n"
    texts[runs.REPORT] = render_report(record, held_out, audit, final.head, data.chosen(fits.learned))
    run = runs.save_run(folder, record, _weights(fits, data), texts)
    return Trained(run, held_out, audit, fits.seconds)


def _head_spec(study: Study, classes: int, bags: Sequence[TrainingBag], folds: Sequence[Fold]) -> HeadSpec:
    """Return the shape of every fit's head. Its dictionary is one that the smallest of the folds can fill."""
    recipe = study.recipe
    aggregator, method = parts_of(study.architecture)
    smallest = min((fold.training for fold in folds), key=len)
    means = np.stack([bags[number].mean for number in smallest.tolist()])
    width = means.shape[1]
    branch = None
    if method:
        size = recipe.dictionary_size or dictionary.default_size(method, means)
        dictionary.require_size(size, means)
        pool = "mean" if aggregator == "transmil" else recipe.pool
        if method == "ibmil":
            branch = CausalBranch(size, method="ibmil")
        else:
            branch = CausalBranch(size, recipe.combine, pool, recipe.shared)
    spec = HeadSpec(
        aggregator,
        width=width,
        outputs=1 if recipe.single_output and classes == 2 else classes,
        graft=branch,
        members=recipe.members,
        link=recipe.link,
        average=recipe.average,
        erased=erased_count(width) if study.remedies.stain else 0,
    )
    if spec.ordered and len({bag.has_positions for bag in bags}) > 1:
        raise CattctlError("TransMIL depends on the order of the tiles, and only some of the files have coordinates.")
    return spec


def _held_out(validation: CrossValidation[TestedFit], labels: Labels) -> HeldOut | None:
    """Return the scores of all folds' test slides, or None if there are no folds."""
    parts = [
        HeldOut(fold.test, np.full(len(fold.test), number), labels[fold.test], fit.probabilities, fit.predictions)
        for number, (fold, fit) in enumerate(zip(validation.folds, validation.fits, strict=True))
    ]
    return HeldOut.joined(parts) if parts else None


def _weights(fits: _Fits, data: Dataset) -> dict[str, nn.Module]:
    """Return each module that the run keeps, by the name of its file."""
    weights: dict[str, nn.Module] = {runs.HEAD: fits.final.head}
    for number, fit in enumerate([*fits.outer.fits, *fits.inner.fits]):
        weights[runs.fold_head(number)] = fit.head
    if data.encoder:
        weights[runs.ENCODER] = data.encoder.network
    return weights


def _record(study: Study, data: Dataset, fitter: Fitter, fits: _Fits, folder: Path) -> SlideRun:
    """Return `run.json`, with the final head's calibration, novelty reference and evidence scale."""
    first = data.bags[0]  # all were made alike
    learned = data.chosen(fits.learned)
    for_calibration = _held_out(fits.inner, fitter.labels) or _held_out(fits.outer, fitter.labels)
    return SlideRun(
        fitter.spec,
        fits.final.decision,
        _run_slides(data.bags, [fitter.classes[label] for label in fitter.labels], fits, folder),
        fingerprint=first.origin.fingerprint if first.origin else None,
        claim=first.claim,
        sorted_tiles=first.has_positions,
        tissue=first.origin.tissue if first.origin else TissueRule(),
        calibration=calibrate(for_calibration, fits.learned, fits.final.decision),
        held_out=_held_out_scores(for_calibration, fits.learned, patients_of(data.cases)),
        reference=_reference_of(learned),
        evidence_scale=fit_evidence_scale(fits.final.head, learned, fitter.labels[fits.learned]),
        training=_how_it_was_trained(study, data, fitter, fits),
    )


def _held_out_scores(held_out: HeldOut | None, learned: Labels, patients: Labels) -> tuple[HeldOutScore, ...]:
    """Return the scores on which export may set an operating point. Those that a split only tests are left out."""
    if not held_out:
        return ()
    usable = held_out.rows(np.isin(held_out.slides, learned))
    rows = zip(usable.labels.tolist(), patients[usable.slides].tolist(), usable.probabilities.tolist(), strict=True)
    return tuple(HeldOutScore(label, patient, tuple(probabilities)) for label, patient, probabilities in rows)


def _reference_of(bags: Sequence[TrainingBag]) -> Reference | None:
    means = np.stack([bag.mean for bag in bags])
    variances = np.stack([bag.variance for bag in bags])
    return fit_reference(means, groups_of([bag.case for bag in bags]), variances)


def _how_it_was_trained(study: Study, data: Dataset, fitter: Fitter, fits: _Fits) -> dict[str, Any]:
    """Return what the report and the model card say of the training."""
    learned = [bag.case for bag in data.chosen(fits.learned)]
    origin = data.bags[0].origin
    return {
        "patients": len({case.patient for case in learned} - {None}),
        "sites": len({case.site for case in learned} - {None}),
        "folds": len(fits.outer.folds),
        "splits": [split.source for split in study.splits],
        "final_slides": len(learned),
        "seed": study.seed,
        "recipe": asdict(fitter.recipe),
        "deconfound": str(study.remedies),
        "device": fitter.device.type,
        "seconds": round(fits.seconds, 1),
        "feature_precision": origin.precision if origin else None,
        "left_out": {slide_id: asdict(reason) for slide_id, reason in data.left_out.items()},
        "review": {bag.case.slide_id: list(map(asdict, bag.reasons)) for bag in data.bags if bag.reasons},
        "copies": ids_of_copies(data.cases),
        "unnamed_files": data.unnamed,
        "inputs": study.inputs(),
    }


def _run_slides(bags: Sequence[TrainingBag], labels: Sequence[str], fits: _Fits, folder: Path) -> tuple[RunSlide, ...]:
    """Record each slide, and which fits saw it. The inner folds are numbered on from the outer, as their heads are."""
    outer_fold_of = _fold_of(fits.outer.folds, first=0)
    inner_fold_of = _fold_of(fits.inner.folds, first=len(fits.outer.folds))
    learned = set(fits.learned.tolist())
    slides = []
    for number, (bag, label) in enumerate(zip(bags, labels, strict=True)):
        content_id = bag.origin.content_id if bag.origin else None
        slide = RunSlide(
            bag.case.slide_id,
            label,
            fold=outer_fold_of.get(number),
            inner_fold=inner_fold_of.get(number),
            test_only=number not in learned,
            path=str(Path(bag.slide.path).absolute()) if bag.slide else None,
            features=_feature_file(bag, folder),
            mpp=bag.case.mpp,
            sketch=bag.sketch,
            content_id=content_id or None,
            marks=recognition.marks_of(recognition.bag_traits(bag.tiles, bag.mean, bag.variance)),
        )
        slides.append(slide)
    return tuple(slides)


def _fold_of(folds: Sequence[Fold], first: int) -> dict[int, int]:
    """Return, for each slide that is tested, the number of a fold that tests it."""
    return {slide: number for number, fold in enumerate(folds, first) for slide in fold.test.tolist()}


def _feature_file(bag: TrainingBag, folder: Path) -> str | None:
    """Return the path of the bag's file, relative to the run if it lies there. An array of an .npz file has none."""
    if bag.source.key:
        return None
    path = Path(bag.source.path).resolve()
    run = folder.resolve()
    return str(path.relative_to(run) if path.is_relative_to(run) else path)

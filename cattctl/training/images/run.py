"""Training on images: cross-validation, the final model, and the run folder."""

import json
import logging
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cattctl import runs
from cattctl.cohort.cases import Cohort
from cattctl.cohort.copies import ids_of_copies
from cattctl.cohort.folds import Fold, groups_of, make_image_folds
from cattctl.cohort.reading import read_cohort
from cattctl.cohort.split_files import own_splits, read_splits
from cattctl.errors import UsageError, listed
from cattctl.evaluation.calibrate_labels import fit_image_reference
from cattctl.evaluation.held_out import summarise
from cattctl.models.encoders.encoder import weights_sha256
from cattctl.models.multilabel.backbone import default_backbone, find_backbone
from cattctl.models.multilabel.model import ImageModel, pretrained_model
from cattctl.models.multilabel.spec import ImageSpec
from cattctl.runs import ImageRun, Run, RunImage
from cattctl.training import audit, overwriting
from cattctl.training.cross_validate import CrossValidation, cross_validate
from cattctl.training.images import held_out
from cattctl.training.images.checks import chosen_switches
from cattctl.training.images.dataset import ImageSet, load_images
from cattctl.training.images.fit import Fit, Fitter, Study
from cattctl.training.images.held_out import Calibrator, TestedImages
from cattctl.training.images.recipe import DEFAULT_ARCHITECTURE, DEFAULT_IMAGE_SIZE, FINE_TUNING, choose_recipe
from cattctl.training.images.report import report_files
from cattctl.training.monitor import Monitor
from cattctl.training.options import Options, named
from cattctl.training.overwriting import Inputs

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """One run, before any image is read."""

    start: ImageModel
    study: Study
    inputs: Inputs

    def with_seed(self, seed: int) -> "Plan":
        """Return the same run with another seed."""
        return Plan(self.start, replace(self.study, seed=seed), self.inputs | {"seed": seed})


@dataclass(frozen=True)
class Trained:
    """A finished run, with the scores of its folds. The fitter's files are still to be cleaned up."""

    run: Run
    validation: CrossValidation[Fit]
    fitter: Fitter


def train_on_images(options: Options, device: torch.device, monitor: Monitor) -> Run:
    """Train a multi-label model, and write its run folder."""
    cohort = read_image_cohort(options)
    plan = plan_run(options, cohort)
    if not options.overwrite:
        overwriting.require_same_run(options.output, plan.inputs)
    trained = run_plan(plan, load_images(cohort, monitor), options.output, device, monitor)
    trained.fitter.clean_up(keep_states=options.cache is not None)
    return trained.run


def read_image_cohort(options: Options) -> Cohort:
    """Read the table, and find each row's image."""
    cohort = read_cohort(
        options.labels, options.layout, images=options.images, group_by=options.group_by, classes=options.classes
    )
    log.info("The labels are %s.", listed(cohort.labels))
    return cohort


def plan_run(options: Options, cohort: Cohort) -> Plan:
    """Load the backbone, and settle how the model is to be trained."""
    spec = _image_spec(options, len(cohort.labels))
    study = _study(options, spec, cohort)
    start = pretrained_model(spec, options.weights)
    return Plan(start, study, _inputs(start, study, cohort))


def run_plan(plan: Plan, data: ImageSet, folder: Path, device: torch.device, monitor: Monitor) -> Trained:
    """Cross-validate, fit and calibrate the final model, and write the run folder."""
    study = plan.study
    spec = plan.start.spec
    started = time.perf_counter()
    folds, whole = make_image_folds(data.cases, study.folds, study.splits, study.seed)
    warnings = _logged(audit.warnings_of_image_folds(data.cases, data.labels, folds, whole))
    # Where the backbone learns, inner folds would take hours.
    inner = held_out.inner_folds(data, folds, whole, study.seed) if spec.frozen and not study.tuning else []
    fitter = Fitter(plan.start, study, data, folder, device, monitor)
    monitor.expect_epochs((_count_fits(folds) + len(inner)) * study.epochs)
    validation, model, final = _fit_all(fitter, folds, whole)
    for_calibration = cross_validate(fitter, inner) if inner else validation
    calibrator = Calibrator.of(data, for_calibration.folds, for_calibration.fits, whole, final)
    task = calibrator.task_for(final)
    if _scores_labels_alike(data, [*folds, whole], [*validation.fits, final]):
        task = replace(task, unlearned=data.labels)
        warnings += _logged([audit.UNLEARNED])
    else:
        warnings += _logged(audit.warnings_of_labels(task))

    tested = [TestedImages.of_fold(calibrator, fold, fit) for fold, fit in zip(folds, validation.fits, strict=True)]
    as_shown = summarise([each.figures(data.labels) for each in tested])
    validation = replace(validation, summary=validation.summary | as_shown)
    used = held_out.used_by(whole)
    reference = fit_image_reference(fitter.pooled_features(model, used), groups_of(data.cases)[used])
    record = ImageRun(
        model=spec,
        image=fitter.rule,
        decision=task.decision,
        images=_run_images(data, whole),
        licence=find_backbone(spec.backbone)[1].licence,
        training={
            "inputs": plan.inputs,
            **_how_it_was_trained(study, data, validation, final),
            "device": device.type,
            "seconds": round(time.perf_counter() - started, 1),
            "warnings": warnings,
        },
        calibrations=task.calibrations,
        unlearned=task.unlearned,
        reference=reference,
    )
    texts = _texts(record, data, validation, tested, final, study)
    run = runs.save_run(folder, record, {runs.IMAGE_MODEL: model.cpu()}, texts)
    return Trained(run, validation, fitter)


def _logged(warnings: list[str]) -> list[str]:
    for warning in warnings:
        log.warning("%s", warning)
    return warnings


def _texts(
    record: ImageRun,
    data: ImageSet,
    validation: CrossValidation[Fit],
    tested: list[TestedImages],
    final: Fit,
    study: Study,
) -> dict[str, str]:
    """Return the run's text files, by name."""
    labels = [";".join(image.labels) for image in record.images]
    texts = validation.files("file", data.cases, labels, data.labels)
    estimates = held_out.estimates(data, validation)
    found = audit.Audit(estimates=estimates, warnings=record.training["warnings"])
    texts[runs.AUDIT] = json.dumps(asdict(found), indent=1) + "\n"
    return texts | report_files(record, validation, tested, estimates, final, study.epochs)


def _image_spec(options: Options, labels: int) -> ImageSpec:
    architecture = options.arch or DEFAULT_ARCHITECTURE
    backbone, _ = find_backbone(options.backbone or default_backbone(architecture))
    size = options.image_size or DEFAULT_IMAGE_SIZE
    frozen = not options.preset
    try:
        return ImageSpec(architecture, backbone, labels, size, frozen, pooled=True, **chosen_switches(options))
    except ValueError as error:
        raise UsageError(f"{architecture} cannot be trained with these switches: {error}.") from error


def _study(options: Options, spec: ImageSpec, cohort: Cohort) -> Study:
    labelled = [case for case in cohort.rows if case.has_target]
    splits = read_splits(options.splits, labelled, options.id_column)
    splits = splits or own_splits(options.labels, labelled, options.folds, options.group_by)
    if len(splits) == 1 and options.folds:
        log.warning(
            "The table's own split takes the place of %s. To cross-validate, set %s to none.",
            named("folds"),
            named("split_column"),
        )
    recipe = choose_recipe(spec.architecture, spec.mode, spec.frozen)
    recipe = recipe.changed(epochs=options.epochs, rate=options.learning_rate, batch=options.batch_size)
    tuning = FINE_TUNING.changed(epochs=options.fine_tune_epochs, rate=options.fine_tune_rate, batch=options.batch_size)
    return Study(recipe, options.fold_count, splits, options.seed, options.cache, tuning if options.fine_tune else None)


def _inputs(start: ImageModel, study: Study, cohort: Cohort) -> Inputs:
    """Return all that decides the run, mostly under the names of the options. It tells a finished run from another."""
    spec = start.spec
    named_otherwise = ("labels", "frozen", "size", "pooled")
    tuning = study.tuning
    return {
        "command": "train --images",
        "image_size": spec.size,
        **{name: value for name, value in asdict(spec).items() if name not in named_otherwise},
        "the backbone's weights": overwriting.digest_of(weights_sha256(start.backbone.network)),
        "preset": None if spec.frozen else "paper",
        "epochs": study.recipe.epochs,
        "learning_rate": study.recipe.rate,
        "batch_size": study.recipe.batch,
        "fine_tune_epochs": tuning.epochs if tuning else None,
        "fine_tune_rate": tuning.rate if tuning else None,
        "fine_tune_batch_size": tuning.batch if tuning else None,
        "folds": None if study.splits else study.folds,
        "seed": study.seed,
        "classes": cohort.labels,
        **overwriting.split_inputs(study.splits),
        **overwriting.cohort_inputs(cohort),
    }


def _count_fits(folds: list[Fold]) -> int:
    return 1 if len(folds) == 1 else len(folds) + 1


def _fit_all(fitter: Fitter, folds: list[Fold], whole: Fold) -> tuple[CrossValidation[Fit], ImageModel, Fit]:
    """Return the folds' fits, the final model, and that model's fit."""
    if len(folds) == 1:  # the final model is the one that is tested
        model, final = fitter.fit(folds[0])
        return CrossValidation.of(fitter, folds, [final]), model, final
    validation = cross_validate(fitter, folds)
    model, final = fitter.fit(whole)
    return validation, model, final


def _scores_labels_alike(data: ImageSet, folds: list[Fold], fits: list[Fit]) -> bool:
    return any(
        audit.scores_labels_alike(data.targets[fold.validation], np.array(fit.validation_probabilities))
        for fold, fit in zip(folds, fits, strict=True)
    )


def _how_it_was_trained(study: Study, data: ImageSet, validation: CrossValidation[Fit], final: Fit) -> dict[str, Any]:
    """Return what the report and the model card say of the training."""
    training = {
        "folds": len(validation.folds),
        "splits": [split.source for split in study.splits],
        "seed": study.seed,
        "recipe": asdict(study.recipe),
        "epoch": final.epoch,
        "left_out": {name: asdict(reason) for name, reason in data.left_out.items()},
        "copies": ids_of_copies(data.cases),
    }
    if study.tuning:
        verdicts = [fit.tuning for fit in validation.fits]
        training["tuning"] = {"recipe": asdict(study.tuning), "folds": verdicts, "final": final.tuning}
    return training


def _run_images(data: ImageSet, whole: Fold) -> tuple[RunImage, ...]:
    """Record each image, and what the final model made of it."""
    learned = set(whole.training.tolist())
    used = learned | set(whole.validation.tolist())
    return tuple(
        RunImage(str(path), data.labels_of(number), number in learned, content_id, test_only=number not in used)
        for number, (path, content_id) in enumerate(zip(data.paths, data.content_ids, strict=True))
    )

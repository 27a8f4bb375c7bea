"""Training a classifier of slides: cross-validation, the final head, its audit, and the run folder."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import torch

from cattctl import runs
from cattctl.aliases import Labels
from cattctl.cohort.folds import final_fold, groups_of, patients_of
from cattctl.engine.bundle.manifest import Decision
from cattctl.evaluation.held_out import HeldOut
from cattctl.runs import HeldOutScore, Run, SlideRun
from cattctl.training.audit import Audit, audit_slides
from cattctl.training.bags.calibration import calibrate, inner_folds
from cattctl.training.bags.dataset import Dataset
from cattctl.training.bags.evidence_scale import fit_evidence_scale
from cattctl.training.bags.fit import Fitter, TestedFit
from cattctl.training.bags.new_sites import NewSites
from cattctl.training.bags.record import Heads, head_spec, record_fields
from cattctl.training.bags.report import report_files
from cattctl.training.bags.study import Study
from cattctl.training.checkpoints import Checkpoints
from cattctl.training.cross_validate import CrossValidation, cross_validate
from cattctl.training.monitor import Monitor


@dataclass(frozen=True)
class Trained:
    """A finished run, with what a comparison needs of it."""

    run: Run
    held_out: HeldOut | None
    audit: Audit
    seconds: float


def run_study(study: Study, data: Dataset, folder: Path, device: torch.device, monitor: Monitor) -> Trained:
    """Fit a classifier's heads, and write its run folder.

    The checkpoints stay in `folder`. Clear them once all the work that could be interrupted is done.
    """
    cases = data.cases
    partition = replace(study, splits=data.splits).partition(cases)
    classes, labels, folds = partition
    whole = final_fold(folds, len(cases))
    for_calibration = inner_folds(folds, labels, groups_of(cases), classes, study.seed)
    new_sites = NewSites.planned(study, cases, partition)

    fitter = Fitter(
        bags=data.bags,
        labels=labels,
        classes=classes,
        spec=head_spec(study, len(classes), data.bags, [whole, *folds]),
        recipe=replace(study.recipe, epochs=study.recipe.epochs_for(len(cases))),
        site_offset=study.remedies.site,
        seed=study.seed,
        device=device,
        checkpoints=Checkpoints(folder),
        monitor=monitor,
    )
    monitor.expect_epochs(len([*folds, whole, *new_sites.folds, *for_calibration]) * fitter.epochs_a_fit)
    outer = cross_validate(fitter, folds)
    held_out = _held_out(outer, labels)
    final = fitter.fit(whole)

    at_new_sites, of_sites = new_sites.predict(
        held_out, lambda by_site: _held_out(cross_validate(fitter, by_site), labels)
    )
    audit = audit_slides(cases, labels, classes, held_out, at_new_sites)
    audit = replace(audit, warnings=audit.warnings + data.warnings() + of_sites)
    inner = cross_validate(fitter, for_calibration)
    heads = Heads(
        final=final.head,
        learned=whole.training,
        of_folds=[fit.head for fit in (*outer.fits, *inner.fits)],
        folds=folds,
        inner_folds=for_calibration,
        recipe=fitter.recipe,
        device=device,
        seconds=sum(fit.seconds for fit in (*outer.fits, final)),
    )

    monitor("Writing the report", 0, 1)
    record = _record(study, data, heads, final.decision, labels, _held_out(inner, labels) or held_out, folder)
    names = [classes[label] for label in labels]
    texts = outer.files("slide_id", cases, names, classes)
    texts[runs.AUDIT] = json.dumps(asdict(audit), indent=1) + "\n"
    texts |= report_files(record, held_out, audit, data, heads)
    run = runs.save_run(folder, record, heads.weights(data), texts)
    return Trained(run, held_out, audit, heads.seconds)


def _held_out(validation: CrossValidation[TestedFit], labels: Labels) -> HeldOut | None:
    """Return the scores of all folds' test slides, or None if there are no folds."""
    parts = [
        HeldOut(fold.test, np.full(len(fold.test), number), labels[fold.test], fit.probabilities, fit.predictions)
        for number, (fold, fit) in enumerate(zip(validation.folds, validation.fits, strict=True))
    ]
    return HeldOut.joined(parts) if parts else None


def _record(
    study: Study,
    data: Dataset,
    heads: Heads,
    decision: Decision,
    labels: Labels,
    for_calibration: HeldOut | None,
    folder: Path,
) -> SlideRun:
    """Return `run.json`, with the final head's calibration and evidence scale."""
    return SlideRun(
        decision=decision,
        calibration=calibrate(for_calibration, heads.learned, decision),
        held_out=_held_out_scores(for_calibration, heads.learned, patients_of(data.cases)),
        evidence_scale=fit_evidence_scale(heads.final, data.chosen(heads.learned), labels[heads.learned]),
        **record_fields(study, data, heads, [decision.classes[label] for label in labels], folder),
    )


def _held_out_scores(held_out: HeldOut | None, learned: Labels, patients: Labels) -> tuple[HeldOutScore, ...]:
    """Return the scores on which export may set an operating point. Those that a split only tests are left out."""
    if not held_out:
        return ()
    usable = held_out.rows(np.isin(held_out.slides, learned))
    rows = zip(usable.labels.tolist(), patients[usable.slides].tolist(), usable.probabilities.tolist(), strict=True)
    return tuple(HeldOutScore(label, patient, tuple(probabilities)) for label, patient, probabilities in rows)

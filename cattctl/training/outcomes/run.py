"""Training for regression or survival: cross-validation, the final head, its audit, and the run folder."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cattctl import runs
from cattctl.aliases import Labels
from cattctl.cohort.cases import Case
from cattctl.cohort.folds import final_fold
from cattctl.cohort.units import WHOSE, whose
from cattctl.csv_files import csv_text
from cattctl.engine.bundle.rules import RiskRule, ValueRule
from cattctl.evaluation import bootstrap
from cattctl.evaluation.outcome_estimates import estimates_of, summary_of
from cattctl.evaluation.outcomes import Outcomes
from cattctl.runs import Run, SlideRun
from cattctl.training.bags.dataset import Dataset
from cattctl.training.bags.evidence_scale import fit_evidence_scale
from cattctl.training.bags.members import epochs_a_fit
from cattctl.training.bags.new_sites import NewSites
from cattctl.training.bags.record import Heads, head_spec, record_fields
from cattctl.training.bags.study import Study
from cattctl.training.checkpoints import Checkpoints
from cattctl.training.monitor import Monitor
from cattctl.training.outcomes.audit import OutcomeAudit, audit_outcomes, is_above
from cattctl.training.outcomes.fit import Fit, Fitter
from cattctl.training.outcomes.report import report_files
from cattctl.training.outcomes.targets import SurvivalTargets, Targets, targets_of

NOT_LEARNED = "Held-out patients do not show that the model does better than chance, so every result will be `review`."
NO_INTERVAL = "Too few patients were held out to set an interval, so a result will have none."


@dataclass(frozen=True)
class TrainedOnOutcomes:
    """A finished run, with what a comparison needs of it."""

    run: Run
    held_out: Outcomes | None
    audit: OutcomeAudit
    seconds: float


def run_outcome_study(
    study: Study, data: Dataset, folder: Path, device: torch.device, monitor: Monitor
) -> TrainedOnOutcomes:
    """Fit a study's heads, and write its run folder. The checkpoints stay in `folder`."""
    cases = data.cases
    partition = replace(study, splits=data.splits).partition(cases)
    folds = partition.folds
    whole = final_fold(folds, len(cases))
    new_sites = NewSites.planned(study, cases, partition)

    fitter = Fitter(
        bags=data.bags,
        targets=targets_of(study.task, cases, study.target_name),
        spec=head_spec(study, 1, data.bags, [whole, *folds]),
        recipe=replace(study.recipe, epochs=study.recipe.epochs_for(len(cases))),
        site_offset=study.remedies.site,
        seed=study.seed,
        device=device,
        checkpoints=Checkpoints(folder),
        monitor=monitor,
    )
    fit_count = len([*folds, whole, *new_sites.folds])
    monitor.expect_epochs(fit_count * epochs_a_fit(fitter.spec, fitter.recipe, len(cases)))
    fits, held_out = fitter.cross_validate(folds)
    final = fitter.fit(whole.training)
    rule = _deployed_rule(fitter.targets, final, whole.training, held_out)

    at_new_sites, of_sites = new_sites.predict(held_out, lambda by_site: fitter.cross_validate(by_site)[1])
    monitor("Writing the report", 0, 1)
    audit = audit_outcomes(cases, fitter.targets, study.clinical, folds, held_out, at_new_sites)
    audit = replace(audit, warnings=audit.warnings + data.warnings() + _warnings_of(rule) + of_sites)

    heads = Heads(
        final=final.head,
        learned=whole.training,
        of_folds=[fit.head for fit in fits],
        folds=folds,
        recipe=fitter.recipe,
        device=device,
        seconds=sum(fit.seconds for fit in (*fits, final)),
    )
    record = _record(study, data, fitter, heads, final, rule, folder)
    texts = {
        runs.PREDICTIONS: _predictions_text(cases, held_out or final.validated.rows(np.zeros(0, int))),
        runs.METRICS: json.dumps(summary_of(held_out) if held_out else {}, indent=1) + "\n",
        runs.AUDIT: json.dumps(asdict(audit), indent=1) + "\n",
        **report_files(record, held_out, audit, fitter.targets.patients),
    }
    run = runs.save_run(folder, record, heads.weights(data), texts)
    return TrainedOnOutcomes(run, held_out, audit, heads.seconds)


def _deployed_rule(
    targets: Targets[Any, Any], final: Fit, learned: Labels, held_out: Outcomes | None
) -> ValueRule | RiskRule:
    """Return the final head's rule. What a user's split only tests must leave no trace in it.

    The folds' heads are whole ones like the final head, so their predictions serve best, if they cover its cases.
    """
    predictions = final.validated
    if held_out:
        usable = held_out.rows(np.isin(held_out.cases, learned))
        if 2 * len(set(usable.cases)) >= len(learned):
            predictions = usable
    weights = np.zeros((bootstrap.DRAWS, len(targets.patients)))
    weights[:, learned] = bootstrap.draw_weights(targets.patients[learned])
    has_learned = is_above(estimates_of(predictions, weights).get(predictions.main), predictions.chance)
    rule: ValueRule | RiskRule = targets.finished_rule(final.rule, learned, predictions)
    return replace(rule, learned=has_learned)


def _warnings_of(rule: ValueRule | RiskRule) -> list[str]:
    warnings = [] if rule.learned else [NOT_LEARNED]
    if isinstance(rule, ValueRule) and rule.errors is None:
        warnings.append(NO_INTERVAL)
    return warnings


def _record(
    study: Study, data: Dataset, fitter: Fitter, heads: Heads, final: Fit, rule: ValueRule | RiskRule, folder: Path
) -> SlideRun:
    """Return `run.json`."""
    fields = record_fields(study, data, heads, [None] * len(data.bags), folder)
    fields["training"]["members_share"] = round(final.members_share, 3)
    targets = fitter.targets
    if isinstance(targets, SurvivalTargets):
        fields["training"]["events"] = len(set(targets.patients[heads.learned][targets.events[heads.learned]]))
    return SlideRun(
        decision=None,
        value_rule=rule if isinstance(rule, ValueRule) else None,
        risk_rule=rule if isinstance(rule, RiskRule) else None,
        evidence_scale=fit_evidence_scale(final.head, data.chosen(heads.learned), np.zeros_like(heads.learned)),
        **fields,
    )


def _predictions_text(cases: Sequence[Case], held_out: Outcomes) -> str:
    columns = held_out.columns()
    rows = []
    for number, *cells in zip(held_out.cases.tolist(), held_out.folds.tolist(), *columns.values(), strict=True):
        rows.append([cases[number].slide_id, *cells, *whose(cases[number])])
    return csv_text([["slide_id", "fold", *columns, *WHOSE], *rows])

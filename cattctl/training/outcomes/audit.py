"""How far the figures of a regression or survival run can be trusted. The warnings name no file or patient."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cattctl.cohort.cases import Case
from cattctl.cohort.folds import Fold
from cattctl.engine.bundle.manifest import Estimate
from cattctl.evaluation import bootstrap
from cattctl.evaluation.clinical import Baseline, clinical_baselines
from cattctl.evaluation.outcome_estimates import estimates_of
from cattctl.evaluation.outcomes import METRIC_NAMES, Outcomes, Risks
from cattctl.training.audit import FORMAT, warning_of_shortcut, warnings_of_patients
from cattctl.training.outcomes.targets import Targets

SHORTCUT = 0.2  # The site is a shortcut if it alone gets this share of the way from chance to a perfect figure.


@dataclass(frozen=True)
class SiteResult:
    """One site's cases, and the main figure of those that were held out."""

    site: str
    cases: int
    figure: float | None


@dataclass(frozen=True)
class OutcomeAudit:
    """The `audit.json` of a regression or survival run. Single figures are the main one: Pearson's r or the C-index."""

    estimates: dict[str, Estimate] = field(default_factory=dict)
    sites: list[SiteResult] = field(default_factory=list)
    site_alone: Estimate | None = None
    sites_held_out: Estimate | None = None
    clinical: list[Baseline] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    format: int = FORMAT


def audit_outcomes(
    cases: Sequence[Case],
    targets: Targets[Any, Any],
    clinical_columns: Sequence[str],
    folds: Sequence[Fold],
    held_out: Outcomes | None,
    new_sites: Outcomes | None,
) -> OutcomeAudit:
    """Audit a run, from the predictions of its folds and from those with whole sites held out."""
    sites = _by_site(targets, held_out)
    if held_out is None:
        return OutcomeAudit(sites=sites)
    weights = bootstrap.draw_weights(targets.patients)
    main = held_out.main
    warnings = warnings_of_patients(cases)

    by_fold = held_out.by_fold()
    if without := sum(main not in fold.figures() for fold in by_fold):
        warnings.append(f"{without} of {len(by_fold)} folds are too small to give {METRIC_NAMES[main]}.")

    site_alone = estimates_of(_site_alone(targets, folds, held_out), weights).get(main) if len(sites) > 1 else None
    shortcut = held_out.chance + SHORTCUT * (1 - held_out.chance)
    if site_alone and site_alone.value >= shortcut and is_above(site_alone, held_out.chance):
        warning = warning_of_shortcut("outcome", METRIC_NAMES[main], site_alone.value)
        warnings.append(f"{warning} Also try --deconfound site.")

    clinical = []
    if clinical_columns and isinstance(held_out, Risks):
        clinical = clinical_baselines(cases, clinical_columns, held_out)
        if unmeasured := [name for name in clinical_columns if (name,) not in {row.columns for row in clinical}]:
            warnings.append(f"Too few held-out events have {', '.join(unmeasured)} to give a clinical baseline.")
    return OutcomeAudit(
        estimates=estimates_of(held_out, weights),
        sites=sites,
        site_alone=site_alone,
        sites_held_out=estimates_of(new_sites, weights).get(main) if new_sites else None,
        clinical=clinical,
        warnings=warnings,
    )


def is_above(estimate: Estimate | None, chance: float) -> bool:
    """Tell whether the whole of the estimate's interval is above chance."""
    return bool(estimate and estimate.interval and estimate.interval[0] > chance)


def _by_site(targets: Targets[Any, Any], held_out: Outcomes | None) -> list[SiteResult]:
    """Return each site's result, the largest site first."""
    results = []
    for site in sorted(set(targets.sites.tolist()) - {""}):
        is_of_site = targets.sites == site
        figure = None
        if held_out and is_of_site[held_out.cases].any():
            figure = held_out.rows(is_of_site[held_out.cases]).figures().get(held_out.main)
        results.append(SiteResult(site, int(is_of_site.sum()), figure))
    return sorted(results, key=lambda result: -result.cases)


def _site_alone(targets: Targets[Any, Any], folds: Sequence[Fold], held_out: Outcomes) -> Outcomes:
    """Return the held-out cases, each scored by its fold's training patients at the same site."""
    by_fold = np.stack([targets.site_offsets(fold.training) for fold in folds])
    return held_out.with_scores(by_fold[held_out.folds, held_out.cases])

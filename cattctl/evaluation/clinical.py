"""What a survival model adds to the clinical columns. Stage alone often beats a model of the slides."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from cattctl.aliases import Floats, Labels
from cattctl.cohort.cases import Case
from cattctl.cohort.folds import patients_of, stratified_folds
from cattctl.engine.bundle.manifest import Estimate
from cattctl.evaluation import bootstrap
from cattctl.evaluation.exhibits import Table, with_interval
from cattctl.evaluation.likelihoods import Cox
from cattctl.evaluation.outcome_estimates import estimates_of, summary_of
from cattctl.evaluation.outcomes import Risks

FOLDS = 5  # for cases that come in a single one
PENALTY = 1.0  # on standardised columns. It only keeps a rare category's coefficient finite


@dataclass(frozen=True)
class Baseline:
    """The C-index of some clinical columns, on the cases that have them all."""

    columns: tuple[str, ...]
    cases: int
    alone: Estimate
    model: Estimate  # of the model alone, on the same cases
    with_model: Estimate
    gain: Estimate  # from `alone` to `with_model`


def clinical_baselines(cases: Sequence[Case], columns: Sequence[str], risks: Risks) -> list[Baseline]:
    """Return a baseline for each column, and one for all together. One with too few events is left out."""
    choices = [[number] for number in range(len(columns))]
    if len(columns) > 1:
        choices.append(list(range(len(columns))))
    patients = patients_of(cases)
    weights = bootstrap.draw_weights(patients)
    baselines = []
    for chosen in choices:
        cells = [[cases[case].clinical[number] for number in chosen] for case in risks.cases.tolist()]
        known = risks.rows(np.array([None not in row for row in cells]))
        if len(set(patients[known.cases[known.events]])) < FOLDS:
            continue
        inputs = np.hstack(
            [_encoded(column) for column in zip(*(row for row in cells if None not in row), strict=True)]
        )
        estimates = _estimates(known, inputs, patients, weights)
        if estimates:
            baselines.append(Baseline(tuple(columns[number] for number in chosen), len(set(known.cases)), *estimates))
    return baselines


def baseline_table(baselines: Sequence[Baseline]) -> Table:
    """Return the baselines as a report shows them."""
    rows = []
    for baseline in baselines:
        figures = [
            with_interval(one.value, one.interval) for one in (baseline.alone, baseline.model, baseline.with_model)
        ]
        gain = with_interval(baseline.gain.value, baseline.gain.interval, "+")
        rows.append([", ".join(baseline.columns), baseline.cases, *figures, gain])
    return Table(
        "C-index of the clinical columns",
        ["Columns", "Cases", "Alone", "The model alone", "With the model", "Gain over the columns"],
        rows,
        "Each row counts the cases that have all of its columns. Cox models weigh the columns and the risk, and are "
        "measured on patients that they were not fitted to. The slides add something only if the gain's interval is "
        "above 0.",
    )


def _encoded(cells: Sequence[float | str | None]) -> Floats:
    """Return a column of numbers as it is, and one of categories as a column for each."""
    if isinstance(cells[0], str):
        return np.asarray(np.array(cells)[:, None] == np.unique(np.array(cells)), float)
    return np.array(cells, float)[:, None]


def _in_folds(risks: Risks, patients: Labels) -> Risks:
    """Return the rows in several folds, so that each can be tested by a Cox model that was fitted to the others."""
    if len(set(risks.folds)) > 1:
        return risks
    folds = np.zeros(len(risks.cases), int)
    for number, fold in enumerate(stratified_folds(risks.events.astype(int), patients[risks.cases], FOLDS, seed=0)):
        folds[fold.test] = number
    return replace(risks, folds=folds)


def _estimates(risks: Risks, inputs: Floats, patients: Labels, weights: Floats) -> list[Estimate]:
    """Return the C-index of the inputs, of the model and of both, and the gain. It is empty with no pairs to rank."""
    in_folds = _in_folds(risks, patients)
    alone = _cross_validated(in_folds, inputs, patients)
    both = _cross_validated(in_folds, np.column_stack([inputs, risks.risks]), patients)
    if "c_index" not in summary_of(alone):
        return []
    estimates = [estimates_of(rows, weights)["c_index"] for rows in (alone, risks, both)]
    gains = both.drawn(weights)["c_index"] - alone.drawn(weights)["c_index"]
    gain = bootstrap.estimate_of(estimates[2].value - estimates[0].value, gains, len(set(in_folds.folds)), (-1, 1))
    return [*estimates, gain]


def _cross_validated(risks: Risks, inputs: Floats, patients: Labels) -> Risks:
    """Return the rows, each with its risk from a Cox model of the inputs that never saw its patient."""
    deviations = inputs.std(0)
    inputs = (inputs - inputs.mean(0)) / np.where(deviations > 0, deviations, 1)
    cox = Cox(risks.times, risks.events, np.ones(len(inputs)), np.zeros(len(inputs)))
    scores = np.zeros(len(inputs))
    for fold in np.unique(risks.folds):
        is_tested = risks.folds == fold
        others = np.flatnonzero(~np.isin(patients[risks.cases], patients[risks.cases[is_tested]]))
        if risks.events[others].any():
            fit = cox.rows(others).fit(inputs[others], np.full(inputs.shape[1], PENALTY))
            # A matrix product may round equal rows apart, and so break their tie.
            scores[is_tested] = (inputs[is_tested] * fit.coefficients).sum(1)
    return risks.with_scores(scores)

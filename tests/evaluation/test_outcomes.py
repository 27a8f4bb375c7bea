import re

import numpy as np
import pandas as pd
import pytest
from lifelines import CoxPHFitter, KaplanMeierFitter
from lifelines.statistics import logrank_test
from lifelines.utils import concordance_index
from scipy.stats import multivariate_normal, pearsonr, spearmanr
from sklearn.linear_model import Ridge
from sklearn.metrics import mean_absolute_error, r2_score, root_mean_squared_error

from cattctl.cohort.cases import Case
from cattctl.evaluation import bootstrap, survival
from cattctl.evaluation.clinical import clinical_baselines
from cattctl.evaluation.likelihoods import Cox, Gaussian
from cattctl.evaluation.outcome_estimates import estimates_of
from cattctl.evaluation.outcome_exhibits import outcome_exhibits
from cattctl.evaluation.outcomes import Risks, Values
from tests.numeric import RISK


def censored(risks, rng):
    failures = rng.exponential(np.exp(-risks))
    ends = rng.exponential(1, len(risks))
    return np.minimum(failures, ends), failures <= ends


@pytest.fixture(params=[(200, 8), (200, 1), (12, 0)], ids=["no ties", "ties", "few and tied at 0"])
def cohort(request):
    count, places = request.param
    rng = np.random.default_rng(count)
    risks = rng.normal(size=count).round(places)
    times, events = censored(risks, rng)
    return times.round(places), events, risks


def test_the_c_index_of_each_draw_is_that_of_lifelines(cohort):
    times, events, risks = cohort
    weights = np.vstack([np.ones(len(times), int), np.random.default_rng(0).integers(4, size=(2, len(times)))])
    expected = [concordance_index(times.repeat(row), -risks.repeat(row), events.repeat(row)) for row in weights]
    assert survival.c_index(times, events, risks, weights.astype(float)) == pytest.approx(expected, abs=1e-12)


def test_the_kaplan_meier_curve_is_that_of_lifelines(cohort):
    times, events, _ = cohort
    ours = survival.kaplan_meier(times, events)
    theirs = KaplanMeierFitter().fit(times, events)
    assert ours.times.tolist() == theirs.timeline.tolist()
    assert ours.survival == pytest.approx(theirs.survival_function_.to_numpy()[:, 0], abs=1e-12)
    assert np.column_stack([ours.low, ours.high]) == pytest.approx(theirs.confidence_interval_.to_numpy(), abs=1e-12)
    assert survival.at_risk(times, ours.times).tolist() == theirs.event_table["at_risk"].tolist()
    assert ours.at([0.25, 9]) == pytest.approx(theirs.predict([0.25, 9]).to_numpy())


def test_the_log_rank_test_is_that_of_lifelines(cohort):
    times, events, risks = cohort
    high = risks > 0
    expected = logrank_test(times[high], times[~high], events[high], events[~high]).p_value
    assert survival.log_rank(times, events, high) == pytest.approx(expected, rel=1e-9)


def test_patients_without_an_event_give_no_figure():
    times = np.arange(3.0)
    events = np.zeros(3, bool)
    assert Risks(np.arange(3), np.zeros(3), times, events, times, np.array(["low"] * 3)).figures() == {}
    assert survival.log_rank(times, events, times > 0) is None


def test_the_cox_model_is_that_of_lifelines():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(80, 3))
    times, events = censored(inputs @ [2, -1, 0], rng)
    theirs = CoxPHFitter().fit(pd.DataFrame(inputs).assign(time=times, event=events), "time", "event")
    ours = Cox(times, events, np.ones(80), np.zeros(80)).fit(inputs, np.full(3, 1e-9))
    assert ours.coefficients == pytest.approx(theirs.params_.to_numpy(), abs=1e-4)
    assert ours.log_likelihood == pytest.approx(theirs.log_likelihood_)

    twice = np.arange(80).repeat(2)
    halved = Cox(times, events, np.full(80, 0.5), np.zeros(80)).rows(twice).fit(inputs[twice], np.full(3, 1e-9))
    assert halved.coefficients == pytest.approx(ours.coefficients)


def test_ridge_regression_has_the_usual_coefficients_and_marginal_likelihood():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(30, 5))
    values = inputs[:, 0] + rng.normal(size=30) + 7
    fits = [Gaussian(values, np.ones(30), np.zeros(30)).fit(inputs, np.full(5, penalty)) for penalty in (1.0, 50.0)]
    assert fits[1].coefficients == pytest.approx(Ridge(50).fit(inputs, values).coef_)

    contrasts = np.linalg.svd(np.ones((1, 30)))[2][1:]  # they take out the free constant

    def marginal(penalty):
        shape = contrasts @ (np.eye(30) + inputs @ inputs.T / penalty) @ contrasts.T
        seen = contrasts @ values
        return multivariate_normal(cov=shape * (seen @ np.linalg.solve(shape, seen)) / 29).logpdf(seen)

    assert fits[0].log_evidence - fits[1].log_evidence == pytest.approx(marginal(1) - marginal(50), abs=1e-6)


def test_the_figures_of_a_regression_are_the_usual_ones():
    rng = np.random.default_rng(0)
    truth = rng.normal(1e6, 3, 50).round()
    values = truth + rng.normal(1, 2, 50)
    rows = Values(np.arange(50), np.zeros(50), truth, values, values - 2, values + 2)
    expected = {
        "pearson": pearsonr(truth, values).statistic,
        "spearman": spearmanr(truth, values).statistic,
        "r2": r2_score(truth, values),
        "mae": mean_absolute_error(truth, values),
        "rmse": root_mean_squared_error(truth, values),
        "coverage": np.mean(np.abs(truth - values) <= 2),
    }
    assert rows.figures() == pytest.approx(expected)
    counts = rng.integers(3, size=50)
    drawn = rows.drawn(counts[None].astype(float))
    assert drawn["r2"] == pytest.approx([r2_score(truth.repeat(counts), values.repeat(counts))])
    assert rows.rows(truth == truth[0]).figures().keys() == {"mae", "rmse", "coverage"}


def test_a_model_gains_only_over_the_columns_that_do_not_already_hold_its_risk():
    rng = np.random.default_rng(0)
    stages, grades = rng.integers(3, size=(2, 300)).astype(float)
    times, events = censored(stages + grades, rng)
    cases = [Case(f"s{n}", "", clinical=(stages[n] if n else None, "bac"[int(grades[n])])) for n in range(300)]
    risks = Risks(np.arange(300), np.arange(300) % 2, times, events, grades, np.array(["low"] * 300))
    stage, grade, both = clinical_baselines(cases, ["stage", "grade"], risks)
    assert (stage.cases, grade.cases, both.columns) == (299, 300, ("stage", "grade"))
    halves = [slice(2, None, 2), slice(1, None, 2)]
    expected = np.mean([concordance_index(times[half], -stages[half], events[half]) for half in halves])
    assert stage.alone.value == pytest.approx(expected)
    assert stage.gain.interval[0] > 0.02
    assert grade.gain.value == pytest.approx(0, abs=0.005)
    assert both.alone.value == pytest.approx(stage.with_model.value, abs=0.01)


def test_the_interval_of_a_cross_validated_model_that_knows_nothing_holds_chance():
    rng = np.random.default_rng(0)
    folds = np.arange(100) % 2
    weights = bootstrap.draw_weights(np.arange(100))
    holds_chance = []
    for inputs, truth in zip(rng.normal(size=(150, 100, 3)), rng.normal(size=(150, 100)), strict=True):
        slopes = np.stack([truth[folds != fold] @ inputs[folds != fold] for fold in (0, 1)])
        values = (inputs * slopes[folds]).sum(1)
        low, high = estimates_of(Values(np.arange(100), folds, truth, values, values, values), weights)[
            "pearson"
        ].interval
        holds_chance.append(low < 0 < high)
    assert np.mean(holds_chance) > 0.9


def test_the_groups_of_a_cross_validated_model_that_knows_nothing_seldom_differ():
    rng = np.random.default_rng(0)
    folds = np.arange(100) % 2
    p_values = []
    for inputs in rng.normal(size=(300, 100, 3)):
        times, events = censored(np.zeros(100), rng)
        surprises = events - times
        slopes = np.stack([surprises[folds != fold] @ inputs[folds != fold] for fold in (0, 1)])
        risks = (inputs * slopes[folds]).sum(1)
        rows = Risks(np.arange(100), folds, times, events, risks, np.where(risks > 0, "high", "low"))
        curves, _ = outcome_exhibits(rows, RISK, np.arange(100))
        p_values.append(float(re.search(r"p [=<] ([\d.]+)", curves.lines[-1].label)[1]))
    assert 0.01 < np.mean(np.array(p_values) < 0.05) < 0.06


def test_beside_a_clinical_column_an_external_cohort_s_model_has_its_own_figure():
    rng = np.random.default_rng(0)
    risks, ages = rng.normal(size=(2, 60))
    rows = Risks(np.arange(60), np.zeros(60, int), *censored(risks, rng), risks, np.array(["low"] * 60))
    (baseline,) = clinical_baselines([Case(f"s{n}", "", clinical=(ages[n],)) for n in range(60)], ["age"], rows)
    assert baseline.model == estimates_of(rows, bootstrap.draw_weights(np.arange(60)))["c_index"]

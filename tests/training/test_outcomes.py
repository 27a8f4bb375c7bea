"""A regression or survival model learns, stays with its linear model unless patients show better, and says how well."""

import csv
import json

import numpy as np
import pytest
import torch
from lifelines.utils import concordance_index

from cattctl import CattctlError, runs, train
from cattctl.cohort.cases import Case
from cattctl.evaluation.likelihoods import Cox, Gaussian
from cattctl.evaluation.survival import kaplan_meier
from cattctl.models.head import FoldedHead
from cattctl.training.bags.recipe import ARCHITECTURES
from cattctl.training.compare import compare
from cattctl.training.outcomes.blend import Blend, choose_blend
from cattctl.training.outcomes.linear import fit_linear
from cattctl.training.outcomes.rules import baseline_curve, conformal_errors, round_times
from cattctl.training.outcomes.targets import targets_of
from tests.helpers import cattctl, figures, predictions

WIDTH = 8
QUICK = {"arch": "mean", "members": 1, "epochs": 1, "folds": 2}


def censored(risks, rng):
    failures = rng.exponential(50 * np.exp(-risks))
    ends = rng.exponential(60, len(risks))
    return np.minimum(failures, ends), failures <= ends


def cohort_of(folder, count, *, in_two_tiles=False, **changes):
    """Write bags whose first feature has each patient's hidden level, and return the keywords that train on them.

    `in_two_tiles` puts it in two tiles alone, and takes it from the others, so that a bag's mean says nothing.
    """
    rng = np.random.default_rng(0)
    levels = rng.normal(size=count)
    bags = rng.normal(scale=0.3, size=(count, 6, WIDTH))
    if in_two_tiles:
        bags[:, :2, 0] += 6 + 1.5 * levels[:, None]
        bags[:, 2:, 0] -= (6 + 1.5 * levels[:, None]) / 2
    else:
        bags[:, :, 0] += levels[:, None]
    ids = [f"s{number}" for number in range(count)]
    np.savez(folder / "bags.npz", **dict(zip(ids, bags.astype(np.float32), strict=True)))
    times, events = censored(1.5 * levels, rng)
    columns = {"slide_id": ids, "patient_id": ids, "label": 100 + 10 * levels + rng.normal(size=count)}
    columns |= {"time": times, "event": events.astype(int), "level": levels} | changes
    with (folder / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    return {"labels": folder / "labels.csv", "features": folder / "bags.npz", "output": folder / "run"}


def column(rows, name):
    return np.array([float(row[name]) for row in rows])


def test_a_survival_run_ranks_patients_nearly_as_their_true_risk_does(tmp_path):
    given = cohort_of(tmp_path, 300, site=["<a>", "b", "c"] * 100)
    flags = "--task", "survival", "--clinical", "level", "--clinical", "site", "--arch", "mean", "--epochs", 1
    printed = cattctl(
        "train", given["labels"], "--features", given["features"], "-o", given["output"], *flags, "--folds", 2
    )
    run = given["output"]
    rows = predictions(run)
    assert list(rows[0])[:6] == ["slide_id", "fold", "time", "event", "risk", "risk_group"]
    assert all(row["risk_group"] == ("high" if float(row["risk"]) > 0 else "low") for row in rows)
    folds = [[row for row in rows if row["fold"] == fold] for fold in "01"]
    by_fold = [concordance_index(column(fold, "time"), -column(fold, "risk"), column(fold, "event")) for fold in folds]
    assert figures(run) == {"c_index": pytest.approx({"mean": np.mean(by_fold), "std": np.std(by_fold)})}
    assert f"{np.mean(by_fold):.3f}" in printed.stdout

    audit = json.loads((run / "audit.json").read_text())
    true_risk = audit["clinical"][0]["alone"]["value"]
    assert np.mean(by_fold) > true_risk - 0.03 > 0.7
    assert audit["sites_held_out"]["value"] > 0.7
    assert f"{true_risk:.3f} alone" in printed.stdout
    report = (run / "report.html").read_text()
    assert all(text in report for text in ("At risk", "log-rank p &lt; 0.001", f"{true_risk:.3f}", "&lt;a&gt;"))
    assert "log-rank" in (run / "figures" / "kaplan-meier.svg").read_text()
    assert runs.load_run(run).risk_rule.learned


def test_a_regression_run_gives_values_and_intervals_in_the_table_s_units(tmp_path):
    run = train(**cohort_of(tmp_path, 200), **QUICK, task="regression")
    rows = predictions(run.path)
    truth, values, low, high = (column(rows, name) for name in ("label", "value", "low", "high"))
    assert run.metrics["mae"]["mean"] == pytest.approx(np.abs(truth - values).mean())
    assert run.metrics["r2"]["mean"] > 0.95
    assert run.metrics["coverage"]["mean"] == pytest.approx(np.mean((low <= truth) & (truth <= high)))
    assert run.metrics["coverage"]["mean"] == pytest.approx(0.9, abs=0.05)
    assert run.record.value_rule.errors == conformal_errors(truth - values, 200, 0.9)
    assert (run.record.value_rule.lowest, run.record.value_rule.highest) == (
        np.floor(truth.min()),
        np.ceil(truth.max()),
    )


@pytest.mark.parametrize("task", ["regression", "survival"])
def test_the_members_count_where_a_bag_s_mean_says_nothing(tmp_path, task):
    given = cohort_of(tmp_path, 160, in_two_tiles=True)
    run = train(**given, task=task, arch="max", epochs=20, learning_rate=0.2, dropout=0, members=2, folds=2)
    assert run.record.training["members_share"] > 0.8
    name, least = ("r2", 0.5) if task == "regression" else ("c_index", 0.65)
    assert run.metrics[name]["mean"] > least


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_architecture_folds_into_a_score_that_its_tiles_explain(tmp_path, monkeypatch, arch):
    monkeypatch.setattr("cattctl.training.outcomes.fit.choose_blend", lambda *_: Blend(1, 0.5))
    task = ("regression", "survival")[ARCHITECTURES.index(arch) % 2]
    run = train(**cohort_of(tmp_path, 12), task=task, arch=arch, members=1, folds=0, epochs=1)
    head = runs.load_head(run.path, run.record)
    bag = torch.zeros(6, WIDTH)
    bag[:2, 0] = torch.tensor([6, -3])
    outputs = FoldedHead(head)(bag)
    assert outputs["score"].item() == pytest.approx(head(bag).item(), abs=1e-4)
    assert (outputs["evidence"].argmax(), outputs["evidence"].argmin()) == (0, 1)


def test_shuffled_times_teach_nothing_and_the_run_says_so(tmp_path):
    times, events = censored(np.zeros(120), np.random.default_rng(1))
    run = train(**cohort_of(tmp_path, 120, time=times, event=events), **QUICK, task="survival")
    low, high = json.loads((run.path / "audit.json").read_text())["estimates"]["c_index"]["interval"]
    assert low < 0.5 < high
    assert run.record.risk_rule.learned is False
    assert any("better than chance" in warning for warning in run.warnings)


def test_what_a_split_only_tests_leaves_no_trace_in_the_model(tmp_path):
    kept = []
    for shift in (0, 50):
        values = np.arange(60.0) + shift * (np.arange(60) >= 40)
        given = cohort_of(tmp_path, 60, label=values, split=["train"] * 40 + ["test"] * 20)
        run = train(**given, task="regression", arch="mean", epochs=1, overwrite=True)
        kept.append((run.record.value_rule, (run.path / runs.HEAD).read_bytes()))
    assert kept[0] == kept[1]
    assert kept[0][0].errors


def test_the_command_compares_survival_models(tmp_path):
    given = cohort_of(tmp_path, 40)
    flags = "--task", "survival", "--arch", "mean", "--arch", "max", "--epochs", 1, "--members", 1, "--folds", 2
    printed = cattctl("compare", given["labels"], "--features", given["features"], "-o", tmp_path / "runs", *flags)
    assert "C-index" in printed.stdout
    assert f"{figures(tmp_path / 'runs' / 'max')['c_index']['mean']:.3f}" in printed.stdout


def test_settings_are_compared_by_the_task_s_own_figure(tmp_path):
    given = cohort_of(tmp_path, 80, in_two_tiles=True)
    first, second = compare(
        **given, task="regression", arch=["mean", "max"], epochs=20, learning_rate=0.2, members=1, dropout=0, folds=2
    ).rows
    assert second.difference == pytest.approx(second.pearson - first.pearson)
    assert 0.2 < second.low < second.difference < second.high
    assert (given["output"] / "comparison.csv").read_text().startswith("setting,pearson,pearson_std,difference")


@pytest.mark.parametrize(
    ("changes", "settings", "cause"),
    [
        ({"event": [0] * 20}, {"task": "survival"}, "2 patients with an event"),
        ({"label": [3] * 20}, {"task": "regression"}, "the same label"),
        ({"patient_id": ["p", "q"] * 10}, {"task": "regression"}, "5 patients"),
        ({}, {"task": "survival", "preset": "tcga"}, "--preset cannot be used for survival"),
        ({}, {"task": "survival", "label_column": "label"}, "--label-column cannot be used for survival"),
        ({}, {"time_column": "time"}, r"--time-column cannot be used unless the task \(--task\) is survival"),
        ({}, {}, "--task regression"),
    ],
)
def test_what_cannot_be_learned_is_refused(tmp_path, changes, settings, cause):
    with pytest.raises(CattctlError, match=cause):
        train(**cohort_of(tmp_path, 20, **changes), **settings)


def test_members_that_know_nothing_seldom_get_a_weight():
    rng = np.random.default_rng(0)
    blends = []
    for linear, noise, members in rng.normal(size=(200, 3, 100)):
        blends.append(choose_blend(Gaussian(linear + noise, np.ones(100), np.zeros(100)), linear, members))
    assert np.mean([blend == Blend() for blend in blends]) > 0.9
    assert np.mean([blend.members for blend in blends]) < 0.01


def test_the_linear_model_shrinks_noise_away_and_keeps_a_signal():
    rng = np.random.default_rng(0)
    means = rng.normal(size=(200, 40))
    spreads = []
    for strength in (0, 1):
        cox = Cox(*censored(strength * means[:, 0], rng), np.ones(200), np.zeros(200))
        spreads.append(fit_linear(means, cox, np.arange(200) % 5, lambda: None).scores(means).std())
    assert spreads[0] < 0.15
    assert 0.5 < spreads[1] < 1.2


@pytest.mark.parametrize("task", ["regression", "survival"])
def test_the_site_offset_keeps_a_site_s_ways_from_being_learned(task):
    rng = np.random.default_rng(0)
    is_second = np.arange(200) % 2
    times, events = censored(1.5 * is_second, rng)
    values = 1.5 * is_second + rng.normal(size=200)
    cases = [Case(f"s{n}", "", site="ab"[n % 2], value=values[n], time=times[n], event=events[n]) for n in range(200)]
    targets = targets_of(task, cases, "outcome")
    everyone = np.arange(200)
    plain, offset = (
        targets.likelihood(everyone, offsets).fit(is_second[:, None] * 1.0, np.ones(1)).coefficients[0]
        for offsets in (np.zeros(200), targets.site_offsets(everyone))
    )
    assert abs(offset) < 0.25 * plain


@pytest.mark.parametrize("patients", [19, 39, 200])
def test_an_interval_holds_its_share_of_new_patients_with_skewed_errors(patients):
    errors = np.random.default_rng(0).exponential(size=(2000, patients)) - 1
    bounds = np.array([conformal_errors(row, patients, 0.9) for row in errors]) + 1
    assert np.mean(np.exp(-bounds[:, 0]) - np.exp(-bounds[:, 1])) == pytest.approx(0.9, abs=0.005)
    assert conformal_errors(errors[0, :18], 18, 0.9) is None


def test_the_baseline_curve_is_the_true_one_and_averages_to_kaplan_meier():
    rng = np.random.default_rng(0)
    risks = rng.normal(size=3000)
    times, events = censored(risks, rng)
    grid, curve = map(np.array, baseline_curve(times, events, risks, "os_months"))
    assert {12, 36, 60} <= set(grid)
    assert curve[grid <= 60] == pytest.approx(np.exp(-grid[grid <= 60] / 50), abs=0.03)
    assert (curve ** np.exp(risks)[:, None]).mean(0) == pytest.approx(kaplan_meier(times, events).at(grid))


@pytest.mark.parametrize(("last", "heading", "step"), [(0.37, "t", 0.01), (3000, "OS_days", 182.5), (4, "months", 0.1)])
def test_a_curve_has_round_times(last, heading, step):
    times = round_times(last, heading)
    assert np.diff(times) == pytest.approx(step)
    assert times[0] == 0
    assert last - 1.01 * step < times[-1] <= last

"""A threshold that is set for a sensitivity or a specificity gives it on new patients."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binomtest

from cattctl import CattctlError, ModelCard, UsageError, evaluate, export, runs
from cattctl.engine.bundle.archive import Bundle
from cattctl.engine.bundle.manifest import Decision, Goal
from cattctl.engine.bundle.margins import shift_of
from cattctl.evaluation.operating_point import Scores, set_operating_point
from cattctl.exporting.operating_point import at_operating_point, parse_wanted
from cattctl.odds import to_probabilities
from tests.evaluation.test_prevalence import QUICK, column, results, write_cohort
from tests.helpers import cattctl

TWO = Decision(("normal", "tumour"), (0.5, 0.5))
THREE = Decision(("normal", "tumour", "other"), (1 / 3,) * 3)
SENSITIVE = Goal("sensitivity", 0.95, "tumour")


def scores_of(decision, each, rng, apart=1.5):
    classes = len(decision.classes)
    labels = np.repeat(np.arange(classes), each)
    logits = rng.normal(size=(len(labels), classes)) + apart * np.eye(classes)[labels]
    return Scores(to_probabilities(logits, "softmax").astype(np.float32), labels, np.arange(len(labels)))


@pytest.mark.parametrize("decision", [TWO, THREE])
@pytest.mark.parametrize("measure", ["sensitivity", "specificity"])
def test_over_many_cohorts_new_patients_get_the_goal_and_lie_within_the_interval(decision, measure):
    rng = np.random.default_rng(0)
    new = scores_of(decision, 4000, rng)
    counted = new.raw[(new.labels == 1) == (measure == "sensitivity")]
    shares = []
    within = []
    for _ in range(100):
        moved, point = set_operating_point(Goal(measure, 0.9, "tumour"), decision, scores_of(decision, 30, rng))
        is_found = (counted / moved.thresholds).argmax(1) == 1
        shares.append(np.mean(is_found == (measure == "sensitivity")))
        low, high = getattr(point, measure).interval
        within.append(low <= shares[-1] <= high)
    assert 0.895 <= np.mean(shares) <= 0.93
    assert np.mean(within) >= 0.95


def test_a_patient_counts_once_however_many_slides_they_have():
    scores = scores_of(TWO, 60, np.random.default_rng(0))
    decision, point = set_operating_point(SENSITIVE, TWO, scores)
    assert point.sensitivity.interval == pytest.approx(binomtest(58, 60).proportion_ci())
    worst = 60 + scores.raw[60:, 1].argmin()
    again, same = set_operating_point(SENSITIVE, TWO, scores.rows(np.r_[np.arange(120), [worst] * 30]))
    assert (again, same.positives) == (decision, 60)
    assert same.sensitivity.interval == pytest.approx(point.sensitivity.interval)


def test_classes_that_lie_far_apart_lose_no_patient():
    _, point = set_operating_point(SENSITIVE, TWO, scores_of(TWO, 100, np.random.default_rng(0), apart=10))
    assert (point.sensitivity.value, point.specificity.value) == (1, 1)


def test_a_goal_that_the_scores_cannot_bear_out_is_refused():
    rng = np.random.default_rng(0)
    set_operating_point(SENSITIVE, TWO, scores_of(TWO, 19, rng))
    with pytest.raises(CattctlError, match=r"takes 19 held-out patients with tumour.* There are 18"):
        set_operating_point(SENSITIVE, TWO, scores_of(TWO, 18, rng))
    certain = scores_of(TWO, 40, rng)
    certain.raw[-5:] = 1, 0
    with pytest.raises(CattctlError, match="No threshold gives 95% sensitivity for tumour"):
        set_operating_point(SENSITIVE, TWO, certain)


@pytest.mark.parametrize("stated", [(95, None), ("high", None), (None, 1), (0, None), (0.9, 0.9), ("nan", None)])
def test_a_wrong_share_is_refused(stated):
    with pytest.raises(UsageError, match="--s"):
        parse_wanted(*stated)


def test_a_run_that_cannot_have_one_says_why(run):
    record = runs.load_run(run)
    wanted = parse_wanted("90%", None)
    for changes, cause in (
        ({"held_out": ()}, "no out-of-fold predictions"),
        ({"decision": THREE}, "name the one that you mean"),
        ({"head": replace(record.head, link="sigmoid")}, "a sigmoid for each class"),
    ):
        with pytest.raises(CattctlError, match=cause):
            at_operating_point(replace(record, **changes), wanted)


def test_the_bands_the_prevalence_and_a_recalibration_all_follow_the_threshold(tmp_path):
    cattctl("train", *write_cohort(tmp_path, 400, 0.5, seed=0), *QUICK, "--folds", 3, "-o", tmp_path / "run")
    model = tmp_path / "m.catt"
    printed = cattctl("export", tmp_path / "run", "--sensitivity", "Tumour=99%", "-o", model).stdout
    assert "set for 99% sensitivity for tumour, on 200 out-of-fold patients" in " ".join(printed.split())
    new = write_cohort(tmp_path / "new", 600, 0.5, seed=1)
    found = results(model, new)
    is_right = column(found, "prediction") == column(found, "label")
    assert is_right[:300].mean() >= 0.98 > is_right[300:].mean()
    assert is_right[column(found, "status") == "ok"].mean() >= 0.95

    rare = export(tmp_path / "run", output=tmp_path / "rare.catt", sensitivity=0.99, prevalence="tumour=0.05")
    assert (column(results(rare, new), "prediction") == column(found, "prediction")).all()
    assert ModelCard.read(rare).thresholds["tumour"] < ModelCard.read(model).thresholds["tumour"] / 10

    # At this site every score is lower, so the threshold of training would miss many.
    table, _, bags = local = write_cohort(tmp_path / "local", 240, 0.5, seed=2, shift=-0.4)
    evaluation = evaluate(table, model=model, features=bags, recalibrate=tmp_path / "ours.catt")
    assert "99% sensitivity for tumour, on 120 local patients" in str(ModelCard.read(tmp_path / "ours.catt"))
    assert np.mean([result.prediction == "tumour" for result in evaluation.results.values()][:120]) < 0.9
    assert set(column(results(tmp_path / "ours.catt", local)[:120], "prediction")) == {"tumour"}


def test_int8_s_margin_is_that_of_the_moved_threshold(run, bundle, tmp_path):
    moved = export(run, output=tmp_path / "m.catt", encoder_from=bundle, precision=["int8"], specificity=0.9)
    with Bundle(bundle) as first, Bundle(moved) as second:
        assert first.manifest.decision != second.manifest.decision
        shifts = [shift_of(each.graph("encoder", "int8"), each.decision) for each in (first.manifest, second.manifest)]
    assert shifts[1] == pytest.approx(shifts[0], rel=1e-3)

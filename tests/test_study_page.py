"""The manual's study runs from its tables to its external validation, and gives the files that it names."""

import csv
import json
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from cattctl import evaluate, runs
from tests.helpers import cattctl, reseal
from tests.numeric import VALUE
from tests.test_manual import CODE_BLOCK, ROOT, prose, shell_commands

PAGE = ROOT / "docs/researcher/study.md"
SITES = ("igc", "mayo", "nyu", "asterand")  # the page sets the second and the fourth aside
QUICK = {"--arch": "mean", "--members": 1, "--folds": 2, "--site-folds": 0, "--learning-rate": 0.02}


def write_cohort(patients=120):
    """Write files like the lung cohort's. One feature shows the subtype, and another the risk."""
    rng = np.random.default_rng(0)
    bags = {}
    labels = ["slide_id,patient_id,site,label"]
    outcomes = ["patient_id,os_months,os_event,age,stage"]
    for patient in range(patients):
        is_squamous = patient // len(SITES) % 2
        risk = rng.normal()
        for slide in range(1 + (patient % 3 == 0)):
            bags[f"P{patient}-{slide}"] = rng.normal([3 * is_squamous, 2 * risk, 0, 0], size=(5, 4))
            labels.append(
                f"P{patient}-{slide},P{patient},{SITES[patient % len(SITES)]},{['LUAD', 'LUSC'][is_squamous]}"
            )
        months = rng.exponential(30 * np.exp(-1.5 * risk))
        outcomes.append(
            f"P{patient},{min(months, 60):.2f},{int(months < 60)},{rng.integers(40, 80)},{rng.integers(1, 5)}"
        )
    np.savez("bags.npz", **bags)
    Path("labels.csv").write_text("\n".join(labels))
    Path("outcomes.csv").write_text("\n".join(outcomes))


def test_the_study_runs_as_the_page_gives_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_cohort()
    for block in CODE_BLOCK.finditer(PAGE.read_text("utf-8")):
        if block[1] == "python":
            exec(block[2], {})
        for _, *arguments in shell_commands(block[0]):
            quick = QUICK.items() if arguments[0] == "train" else ()
            cattctl(*arguments, *(word for flag in quick if flag[0] not in arguments for word in flag))

    named = re.findall(r"`([\w-]+/[\w./-]*)`", prose(PAGE))
    assert len(named) > 5
    assert [path for path in named if not Path(path).exists()] == []
    written = {f"figures/{path.name}" for run in ("subtype", "survival") for path in Path(run).glob("figures/*")}
    assert written < set(runs.FIGURES)

    subtype, survival = (
        json.loads(Path(name, "metrics.json").read_text()) for name in ("validation", "survival-validation")
    )
    assert (subtype["unit"], subtype["scored"], subtype["left_out"]) == ("patient", 60, {})
    assert subtype["auc"] > 0.95
    assert (survival["unit"], survival["scored"], len(survival["clinical"])) == ("patient", 60, 3)
    assert survival["intervals"]["c_index"][0] > 0.6
    with Path("validation/predictions.csv").open() as file:
        evaluated = {row["patient_id"]: float(row["p_LUSC"]) for row in csv.DictReader(file)}
    with Path("cases/results.csv").open() as file:
        assert {row["slide"]: float(row["p_LUSC"]) for row in csv.DictReader(file)} == evaluated

    # With one slide of a patient known from training, their other slide cannot count either.
    Path("mixed.csv").write_text("slide_id,patient_id,label\nP0-0,A,LUAD\nP1-0,A,LUAD\nP3-0,B,LUAD\n")
    mixed = json.loads(
        cattctl("evaluate", "mixed.csv", "--features=bags.npz", "-m", "subtype.catt", "--unit=slide", "--json").stdout
    )
    assert (mixed["scored"], list(mixed["left_out"])) == (1, ["P0-0", "P1-0"])

    # The survival model's one output also serves as a regression's, here of a column that it knows nothing of.
    as_regression = partial(replace, risk_rule=None, value_rule=replace(VALUE, name="age"))
    model = reseal(Path("survival.catt"), Path("age.catt"), as_regression)
    ages = evaluate("outcomes.csv", slide_table="external.csv", features="bags.npz", model=model, output="age")
    assert ages.intervals["pearson"][0] < 0 < ages.intervals["pearson"][1]
    assert Path("age/predictions.csv").read_text().startswith("slide_id,label,value,low,high,status")
    assert Path("age/figures/predicted.svg").exists()

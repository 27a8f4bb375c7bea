"""Train for survival and regression, beside a linear model of the mean features on the same folds.

    python -m benchmarks.outcomes synthetic -o WORK/ [--cohort share|grade|shuffled] [--seeds 3]
    python -m benchmarks.outcomes lung DATA/ -o WORK/ [--study LUAD|LUSC|hypoxia_buffa]

DATA holds the lung cohort: bags.npz, labels.csv and outcomes.csv. The linear baselines are lifelines' and
scikit-learn's. Cox is given at several penalties, so the best of them is one that was chosen on the test patients.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from lifelines import CoxPHFitter
from lifelines.utils import concordance_index
from sklearn.linear_model import RidgeCV
from sklearn.preprocessing import StandardScaler

import cattctl

PATIENTS = 500
WIDTH = 64
CENSORED = 0.6
COX_PENALTIES = (0.1, 1.0, 10.0)
COHORTS = ("share", "grade", "shuffled")
LUNG_STUDIES = ("LUAD", "LUSC", "hypoxia_buffa")


def write_synthetic(folder: Path, cohort: str, seed: int) -> pd.DataFrame:
    """Write a cohort's bags, and return its table with the true risks. `shuffled` is `share` with the times shuffled.

    In `share`, the risk rises with the share of tumour tiles. In `grade`, it is one feature of the few tumour tiles.
    That feature also varies among the other tiles, from patient to patient, so the mean of a bag hides it.
    """
    rng = np.random.default_rng(seed)
    tumour, grade = np.linalg.qr(rng.normal(size=(WIDTH, 2)))[0].T
    risks = rng.uniform(-1, 1, PATIENTS) * np.sqrt(3)
    bags = {}
    for number, risk in enumerate(risks):
        count = rng.integers(30, 70)
        tiles = rng.normal(size=(count, WIDTH)) + 0.2 * rng.normal(size=WIDTH)
        tumour_tiles = round(count * (0.15 if cohort == "grade" else 0.5 + risk / 4))
        tiles[:tumour_tiles] += 6 * tumour
        if cohort == "grade":
            tiles[:tumour_tiles] += 2 * risk * grade
            tiles[tumour_tiles:] += rng.normal() * grade
        bags[f"p{number}"] = rng.permutation(tiles).astype(np.float32)
    folder.mkdir(parents=True, exist_ok=True)
    np.savez(folder / "bags.npz", **bags)

    failures = rng.exponential(60 * np.exp(-risks))
    ends = rng.exponential(size=PATIENTS)
    ends *= np.quantile(failures / ends, 1 - CENSORED)
    order = rng.permutation(PATIENTS) if cohort == "shuffled" else np.arange(PATIENTS)
    outcome = {"time": np.minimum(failures, ends)[order], "event": (failures <= ends)[order].astype(int)}
    return pd.DataFrame({"slide_id": list(bags), "patient_id": list(bags), "true_risk": risks, **outcome})


def measure_synthetic(work: Path, cohort: str, seed: int, **settings: Any) -> dict[str, Any]:
    """Return the model's C-index beside that of the true risk."""
    folder = work / f"{cohort}-{seed}"
    table = write_synthetic(folder, cohort, seed)
    table.to_csv(folder / "table.csv", index=False)
    features = folder / "bags.npz"
    run = cattctl.train(folder / "table.csv", features=features, output=folder / "run", task="survival", **settings)
    held_out = pd.read_csv(run.path / "predictions.csv").merge(table[["slide_id", "true_risk"]])
    by_fold = [concordance_index(fold.time, -fold.true_risk, fold.event) for _, fold in held_out.groupby("fold")]
    return {"cohort": cohort, "seed": seed, "true_risk": np.mean(by_fold), **figures_of(run, features)}


def measure_lung(work: Path, data: Path, study: str, **settings: Any) -> dict[str, Any]:
    """Return the figures of overall survival in one subtype, or of a regression on both."""
    table = data / "outcomes.csv"
    if study in ("LUAD", "LUSC"):
        work.mkdir(parents=True, exist_ok=True)
        patients = pd.read_csv(table, dtype=str)
        table = work / f"{study}.csv"
        patients[patients.project == study].to_csv(table, index=False)
        settings |= {"task": "survival", "time_column": "os_months", "event_column": "os_event", "clinical": "stage"}
    else:
        settings |= {"task": "regression", "label_column": study}
    features = data / "bags.npz"
    run = cattctl.train(table, slide_table=data / "labels.csv", features=features, output=work / study, **settings)
    return {"study": study, **figures_of(run, features)}


def figures_of(run: cattctl.Run, features: Path) -> dict[str, Any]:
    """Return a run's figures with their intervals, and those of the linear baselines on its folds."""
    audit = json.loads((run.path / "audit.json").read_text())
    held_out = pd.read_csv(run.path / "predictions.csv")
    with np.load(features) as bags:
        means = np.stack(
            [np.vstack([bags[name] for name in ids.split(";")]).mean(0, float) for ids in held_out.slide_id]
        )
    return {
        "cases": len(held_out),
        **{name: [found["value"], *found["interval"]] for name, found in audit["estimates"].items()},
        **(cox_baselines if "risk" in held_out else ridge_baseline)(held_out, means),
        **{
            f"{row['columns'][0]}_{name}": row[name]["value"]
            for row in audit["clinical"]
            for name in ("alone", "with_model")
        },
        "members_share": run.record.training["members_share"],
    }


def cox_baselines(held_out: pd.DataFrame, means: np.ndarray) -> dict[str, float]:
    """Return the C-index of a ridge Cox model at each penalty."""
    table = pd.DataFrame(means).assign(time=held_out.time, event=held_out.event)
    figures = {}
    for penalty in COX_PENALTIES:
        by_fold = []
        for fold in held_out.fold.unique():
            cox = CoxPHFitter(penalizer=penalty).fit(table[held_out.fold != fold], "time", "event")
            by_fold.append(cox.score(table[held_out.fold == fold], "concordance_index"))
        figures[f"cox_{penalty:g}"] = float(np.mean(by_fold))
    return figures


def ridge_baseline(held_out: pd.DataFrame, means: np.ndarray) -> dict[str, float]:
    """Return Pearson's r of ridge regression, whose penalty is chosen within each fold."""
    by_fold = []
    for fold in held_out.fold.unique():
        tested = held_out.fold == fold
        inputs = StandardScaler().fit(means[~tested]).transform(means)
        ridge = RidgeCV(np.logspace(0, 5, 21)).fit(inputs[~tested], held_out.label[~tested])
        by_fold.append(np.corrcoef(ridge.predict(inputs[tested]), held_out.label[tested])[0, 1])
    return {"ridge": float(np.mean(by_fold))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kind", choices=("synthetic", "lung"))
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--cohort", choices=COHORTS, action="append")
    parser.add_argument("--study", action="append", help="LUAD, LUSC, or any column of numbers")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--arch")
    options = parser.parse_args()
    settings = {"arch": options.arch, "site_folds": 0, "overwrite": True}
    if options.kind == "lung":
        if not options.data:
            parser.error("lung needs DATA")
        rows = (
            measure_lung(options.output, options.data, study, **settings) for study in options.study or LUNG_STUDIES
        )
    else:
        cohorts = [(cohort, seed) for cohort in options.cohort or COHORTS for seed in range(options.seeds)]
        rows = (measure_synthetic(options.output, cohort, seed, **settings) for cohort, seed in cohorts)
    for row in rows:
        print(json.dumps(json.loads(json.dumps(row), parse_float=lambda text: round(float(text), 3))), flush=True)


if __name__ == "__main__":
    main()

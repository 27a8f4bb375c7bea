"""Whether a bundle that is exported for a sensitivity or a specificity gives it on new patients.

    python -m benchmarks.operating_point LABELS FEATURES -o WORK/ [--level 0.95] [--arch NAME] [--members N] [--seed 0]

It trains a model on each four fifths of the patients, exports it for each goal, and scores the other fifth.
"""

import argparse
import csv
import json
from pathlib import Path

import numpy as np
from scipy.stats import binomtest

import cattctl
from benchmarks.trust import FOLDS, write_rows
from cattctl.cohort.folds import stratified_folds


def share(is_right, patients):
    """Return the share that is right, with each patient counting once, and its 95% interval."""
    by_patient = [is_right[patients == patient].mean() for patient in np.unique(patients)]
    interval = binomtest(round(sum(by_patient)), len(by_patient)).proportion_ci()
    return [round(float(figure), 3) for figure in (np.mean(by_patient), *interval)]


def figures(outcomes):
    """Return the figures of some slides, each given as (is positive, is predicted positive, is ok, patient)."""
    is_positive, is_found, is_ok, patients = map(np.array, zip(*outcomes, strict=True))
    is_right = is_positive == is_found
    return {
        "sensitivity": share(is_right[is_positive], patients[is_positive]),
        "specificity": share(is_right[~is_positive], patients[~is_positive]),
        "review": round(float(np.mean(~is_ok)), 3),
        "wrong_among_ok": round(float(np.mean(~is_right[is_ok])), 3),
    }


def measure(labels, features, output, level, arch, members, seed):
    """Yield each fifth's figures beside those on its bundle's card, and then the figures of all the fifths."""
    with labels.open(newline="") as file:
        rows = list(csv.DictReader(file))
    by_slide = {row["slide_id"]: row for row in rows}
    classes = np.array([row["label"] for row in rows])
    patients = np.array([row["patient_id"] for row in rows])
    pooled = {"sensitivity": [], "specificity": []}
    for number, fold in enumerate(stratified_folds(classes, patients, FOLDS, seed)):
        work = output / f"{arch}-{members}-{seed}-{number}"
        known = write_rows(work / "known.csv", rows, fold.training)
        unseen = write_rows(work / "unseen.csv", rows, fold.test)
        if not (work / "run/run.json").exists():
            cattctl.train(known, features=features, arch=arch, members=members, site_folds=0, output=work / "run")
        for goal, everyone in pooled.items():
            model = cattctl.export(work / "run", output=work / f"{goal}.catt", **{goal: level})
            point = cattctl.ModelCard.read(model).to_dict()["operating_point"]
            positive = point["goal"]["positive"]
            outcomes = []
            for name, result in cattctl.evaluate(unseen, features=features, model=model).results.items():
                row = by_slide[name]
                is_found = result.prediction == positive
                outcomes.append((row["label"] == positive, is_found, result.status == "ok", row["patient_id"]))
            everyone += outcomes
            on_card = np.round([point[goal]["value"], *point[goal]["interval"]], 3).tolist()
            yield {"goal": goal, "positive": positive, "part": number, "on_card": on_card, **figures(outcomes)}
    for goal, everyone in pooled.items():
        yield {"goal": goal, "part": "all", **figures(everyone)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("labels", type=Path)
    parser.add_argument("features", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--level", type=float, default=0.95)
    parser.add_argument("--arch", default="dsmil-catt")
    parser.add_argument("--members", type=int)
    parser.add_argument("--seed", type=int, default=0)
    for line in measure(**vars(parser.parse_args())):
        print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main()

"""Whether a bundle's doubts hold on slides that it has not seen.

    python -m benchmarks.trust novelty MODEL.catt LIKE/ FOREIGN...
    python -m benchmarks.trust calibration LABELS FEATURES -o WORK/

`calibration` trains and exports a default model on each four fifths of the patients, and scores the rest.
"""

import argparse
import csv
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
from sklearn.model_selection import StratifiedGroupKFold

from benchmarks.accuracy import cattctl
from cattctl import Engine, metrics, slides_in
from cattctl.csv_files import csv_text
from cattctl.engine.bundle import Bundle, write_bundle


def novelty(model, like, foreign):
    for precision in ("fp32", "int8"):
        with Engine(model, precision=precision) as engine:
            usual = [result.novelty for result in engine.infer_many(slides_in(like))]
            others = {x.slide: [x.novelty, *(reason.code for reason in x.reasons)] for x in engine.infer_many(foreign)}
        yield {"precision": precision, "flagged": np.mean(np.greater(usual, 1)), "largest": max(usual), **others}


def held_out(rows, known, unseen, features, work):
    """The results of the bundle, and of the same without its calibration."""
    work.mkdir(parents=True, exist_ok=True)
    for name, part in (("known", known), ("unseen", unseen)):
        (work / f"{name}.csv").write_text(csv_text([list(rows[0]), *(list(rows[i].values()) for i in part)]))
    if not (model := work / "model.catt").exists():
        cattctl("train", work / "known.csv", "--features", features, "-o", work / "run")
        cattctl("export", work / "run", "-o", model)
    with Bundle(model) as bundle:
        members = {name: bundle.read(name) for name in bundle.manifest.members}
        write_bundle(work / "raw.catt", replace(bundle.manifest, calibration=None), members)
    evaluate = "evaluate", work / "unseen.csv", "--features", features, "--json", "--model"
    return [json.loads(cattctl(*evaluate, path))["results"] for path in (model, work / "raw.catt")]


def figures(results):
    classes = list(results[0]["probabilities"])
    labels = np.array([classes.index(result["label"]) for result in results])
    said = np.array([list(result["probabilities"].values()) for result in results])
    wrong = np.array([result["prediction"] != result["label"] for result in results])
    codes = [{reason["code"] for reason in result["reasons"]} for result in results]
    uncertain = np.array(["uncertain" in own for own in codes])
    return {
        "ece": metrics.calibration_error(labels, said),
        "wrong": wrong.mean(),
        "uncertain": uncertain.mean(),
        "wrong_outside_the_band": wrong[~uncertain].mean(),
        "unlike_training": np.mean(["unlike_training" in own for own in codes]),
    }


def calibration(labels, features, output):
    with labels.open(newline="") as file:
        rows = list(csv.DictReader(file))
    columns = ([row[name] for row in rows] for name in ("label", "patient_id"))
    folds = StratifiedGroupKFold(5, shuffle=True, random_state=0).split(rows, *columns)
    parts = [held_out(rows, *fold, features, output / str(number)) for number, fold in enumerate(folds)]
    for name, each in zip(("calibrated", "raw"), zip(*parts, strict=True), strict=True):
        pooled = figures([result for part in each for result in part])
        yield {"bundle": name, **pooled, "ece_by_fold": [round(figures(part)["ece"], 3) for part in each]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    for measure, paths in ((novelty, ("model", "like")), (calibration, ("labels", "features"))):
        (command := commands.add_parser(measure.__name__)).set_defaults(measure=measure)
        for path in paths:
            command.add_argument(path, type=Path)
    commands.choices["novelty"].add_argument("foreign", type=Path, nargs="+")
    commands.choices["calibration"].add_argument("-o", "--output", type=Path, required=True)
    options = vars(parser.parse_args())
    for line in options.pop("measure")(**options):
        print(json.dumps(line), flush=True)

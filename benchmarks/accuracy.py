"""Train on one cohort of 96 px, 1 mpp mosaics, export, and score another at each precision.

    python -m benchmarks.accuracy TRAIN/ TEST/ -o WORK/

Each folder holds slides and labels.csv (`normal` or `tumour`).
TEST/tumour.csv lists `slide_id,x,y` of each tumour tile.
"""

import argparse
import csv
import json
import subprocess
import sys
from pathlib import Path

import numpy as np


def cattctl(*arguments: object) -> str:
    command = [sys.executable, "-m", "cattctl", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def build(train: Path, work: Path, extractor: str = "resnet18") -> Path:
    encoder = "--extractor", extractor, "--tile-size", 96, "--mpp", 1
    cattctl("train", train / "labels.csv", "--slides", train, *encoder, "-o", work / "run")
    cattctl("export", work / "run", "-o", work / "model.catt")
    return work / "model.catt"


def measure(model: Path, test: Path) -> dict[str, float]:
    evaluate = ("evaluate", test / "labels.csv", "--slides", test, "--model", model, "--json", "--precision")
    reports = {precision: json.loads(cattctl(*evaluate, precision)) for precision in ("fp32", "int8", "auto")}
    exact, quantised, auto = (report["results"] for report in reports.values())
    with (test / "tumour.csv").open() as file:
        tumour = {(row["slide_id"], int(row["x"]), int(row["y"])) for row in csv.DictReader(file)}
    top = [(r["slide_id"], tile["x"], tile["y"]) for r in auto if r["label"] == "tumour" for tile in r["top_tiles"]]
    moves = [a["probabilities"]["tumour"] - b["probabilities"]["tumour"] for a, b in zip(exact, quantised, strict=True)]
    return {
        "auc_fp32": reports["fp32"]["auc"],
        "auc_int8": reports["int8"]["auc"],
        "accuracy_auto": reports["auto"]["accuracy"],
        "largest_int8_move": float(np.abs(moves).max()),
        "auto_agrees": float(np.mean([a["prediction"] == b["prediction"] for a, b in zip(exact, auto, strict=True)])),
        "auto_scored_twice": reports["auto"]["rescored"] / len(auto),
        "unlike_training": reports["auto"]["reasons"].get("unlike_training", 0) / len(auto),
        "top_tiles_in_tumour": float(np.mean([tile in tumour for tile in top])),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--extractor", default="resnet18")
    options = parser.parse_args()
    print(json.dumps(measure(build(options.train, options.output, options.extractor), options.test), indent=1))

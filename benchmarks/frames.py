"""Frames a second from file to score, against the same model in eager PyTorch, and what INT8 does to mAP.

    python -m benchmarks.frames RUN BUNDLE [--rounds 3] [--only SIDE ...]

Each side runs in its own process, and is timed after a few frames. Sides take turns, and the median round counts.
The frames are those that the run's final model neither learned from nor was chosen on, so train with one split.
"""

import argparse
import json
import subprocess
import sys
import time
from functools import cache, partial
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.sides import BATCH, cores, peak_mb

WARM_UP_FRAMES = 8
LIVE_FRAMES = 30

# A side returns two functions: one scores many files, and one a single array. It imports only what it needs, since
# its memory is measured.


def eager(options, workers, batch=BATCH):
    import torch

    from cattctl import runs

    run = runs.load_run(options.run)
    model = runs.load_image_model(options.run, run).folded()
    rule = run.image

    def tensor(image):
        square = image.convert("RGB").resize((rule.resized, rule.resized), Image.Resampling[rule.filter.upper()])
        start = (rule.resized - rule.size) // 2
        return torch.tensor(np.asarray(square)[start : start + rule.size, start : start + rule.size])

    def collate(paths):
        return torch.stack([tensor(Image.open(path)) for path in paths])

    @torch.inference_mode()
    def score_files(paths):
        loader = torch.utils.data.DataLoader(paths, batch, num_workers=cores() if workers else 0, collate_fn=collate)
        logits = torch.cat([model(images)[:, : run.model.labels] for images in loader])
        return {"probabilities": logits.sigmoid().tolist(), "thresholds": run.decision.thresholds}

    @torch.inference_mode()
    def score_array(array):
        return model(tensor(Image.fromarray(array))[None])

    return score_files, score_array


def engine(options, precision):
    from cattctl import Engine

    for_files = Engine(options.bundle, precision=precision)

    @cache
    def for_arrays():
        return Engine(options.bundle, precision=precision, batch_size=1)

    def score_files(paths):
        results = list(for_files.infer_many(paths))
        return {
            "probabilities": [list(result.probabilities.values()) for result in results],
            "thresholds": list(results[0].thresholds.values()),
            "rescored": [result.runtime.rescored for result in results],
        }

    return score_files, lambda array: for_arrays().infer(array)


SIDES = {
    "eager": partial(eager, workers=False),
    "eager_workers": partial(eager, workers=True),
    "eager_small_batches": partial(eager, workers=True, batch=4),
    "fp32": partial(engine, precision="fp32"),
    "int8": partial(engine, precision="int8"),
    "auto": partial(engine, precision="auto"),
}


def time_side(options, paths):
    """Return one side's speed, its time for a single frame, its memory and its scores."""
    score_files, score_array = SIDES[options.side](options)
    score_files(paths[:WARM_UP_FRAMES])
    started = time.perf_counter()
    scores = score_files(paths)
    rate = len(paths) / (time.perf_counter() - started)
    peak = peak_mb()  # before a second engine is loaded for single frames

    latencies = []
    step = max(1, len(paths) // LIVE_FRAMES)
    for path in paths[::step]:
        array = np.asarray(Image.open(path).convert("RGB"))
        started = time.perf_counter()
        score_array(array)
        latencies.append(1000 * (time.perf_counter() - started))
    return {"frames_per_second": rate, "frame_ms": np.median(latencies[1:]), "peak_mb": peak, **scores}


def report(rounds, folder):
    """Print a line of figures for each side. `rounds` holds what `time_side` returned in each round, by side."""
    from cattctl import runs
    from cattctl.evaluation.metrics import mean_average_precision

    run = runs.load_run(folder)
    targets = np.array([np.isin(run.decision.classes, image.labels) for image in run.images if image.test_only])

    rates = {side: np.array([each["frames_per_second"] for each in found]) for side, found in rounds.items()}
    eager_rates = [rate for side, rate in rates.items() if side.startswith("eager")]
    exact = rounds["fp32"][0]
    exact_predictions = np.greater(exact["probabilities"], exact["thresholds"])
    for side, found in rounds.items():
        scores = found[0]
        probabilities = np.array(scores["probabilities"])
        predictions = probabilities > scores["thresholds"]
        figures = {}
        for name in ("frames_per_second", "frame_ms", "peak_mb"):
            figures[name] = np.median([each[name] for each in found])
        if eager_rates:
            figures["ratios"] = rates[side] / np.max(eager_rates, 0)
        figures["changed_predictions"] = (predictions != exact_predictions).sum()
        figures["map"] = mean_average_precision(targets, probabilities)
        if "rescored" in scores:
            figures["rescored"] = np.mean(scores["rescored"])
        print(json.dumps({"side": side} | {name: np.round(value, 3).tolist() for name, value in figures.items()}))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=SIDES, default=SIDES, metavar="SIDE", help="fp32 always runs")
    parser.add_argument("--side", choices=SIDES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        # `cattctl.runs` would import PyTorch.
        images = json.loads((options.run / "run.json").read_text())["images"]
        print(json.dumps(time_side(options, [Path(image["path"]) for image in images if image["test_only"]])))
        return
    rounds = {side: [] for side in (*options.only, "fp32")}
    for _ in range(options.rounds):
        for side in rounds:
            command = [sys.executable, "-m", "benchmarks.frames", options.run, options.bundle, "--side", side]
            rounds[side].append(json.loads(subprocess.check_output(command)))
    report(rounds, options.run)


if __name__ == "__main__":
    main()

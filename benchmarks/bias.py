"""What each remedy gains when a site's stain reverses, and what it costs when there is no bias.

    python -m benchmarks.bias --train TRAIN/... --test TEST/ -o WORK/ [--deconfound REMEDY...]

Each folder holds mosaics of 96 px, 1 mpp tiles, and labels.csv with `slide_id`, `site` and `label`. Each training
cohort gets a seed of its own. Run it with tinted cohorts whose bias reverses in the test, and again with plain ones.
"""

import argparse
import statistics
from pathlib import Path

import cattctl
from benchmarks.accuracy import MOSAIC_TILES

REMEDIES = ("none", "site", "stain", "site,stain")


def auc(train: Path, test: Path, remedy: str, seed: int, work: Path) -> float:
    """Train with a remedy, and return the AUC on the test cohort. Each cohort's features are made only once."""
    run = cattctl.train(
        train / "labels.csv",
        slides=train,
        output=work / "run",
        cache=work / train.name,
        overwrite=True,
        folds=0,
        deconfound=remedy,
        seed=seed,
        **MOSAIC_TILES,
    )
    model = cattctl.export(run, output=work / "model.catt", precision="fp32")
    features = work / test.name / ("normalised" if "stain" in remedy else "as-scanned")
    with cattctl.Engine(model) as engine:
        for result in engine.extract_many(cattctl.slides_in(test), features):
            assert result.succeeded, result
    return cattctl.evaluate(test / "labels.csv", features=features, model=model).metrics["auc"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--train", type=Path, nargs="+", required=True)
    parser.add_argument("--test", type=Path, required=True)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--deconfound", choices=REMEDIES, nargs="+", default=REMEDIES)
    options = parser.parse_args()
    print("| `--deconfound` | Mean AUC | Each seed's |\n|---|---|---|")
    for remedy in options.deconfound:
        aucs = [auc(train, options.test, remedy, seed, options.output) for seed, train in enumerate(options.train)]
        each = ", ".join(f"{value:.3f}" for value in aucs)
        print(f"| `{remedy}` | {statistics.mean(aucs):.3f} | {each} |", flush=True)


if __name__ == "__main__":
    main()

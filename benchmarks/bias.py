"""What each remedy gains when a site's stain reverses, and what it costs when there is no bias.

    python -m benchmarks.bias BIASED_TRAIN/ REVERSED_TEST/ PLAIN_TRAIN/ PLAIN_TEST/ -o WORK/

Each folder holds mosaics of 96 px, 1 mpp tiles, and labels.csv with `slide_id`, `site` and `label`.
"""

import argparse
import json
from pathlib import Path

from benchmarks.accuracy import cattctl

REMEDIES = ("none", "site", "stain", "site,stain")


def auc(train: Path, test: Path, remedy: str, seed: int, work: Path) -> float:
    run, model, features = work / "run", work / "model.catt", work / test.name
    settings = "--tile-size", 96, "--mpp", 1, "--folds", 0, "--deconfound", remedy, "--seed", seed, "--overwrite"
    cattctl("train", train / "labels.csv", "--slides", train, *settings, "--cache", work / train.name, "-o", run)
    cattctl("export", run, "--precision", "fp32", "-o", model)
    cattctl("extract", test, "--model", model, "-o", features)
    return json.loads(cattctl("evaluate", test / "labels.csv", "--features", features, "--model", model, "--json"))[
        "auc"
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cohorts", type=Path, nargs=4)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--deconfound", choices=REMEDIES, action="append")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print("| `--deconfound` | Bias reversed | No bias |\n|---|---|---|")
    for remedy in options.deconfound or REMEDIES:
        pairs = options.cohorts[:2], options.cohorts[2:]
        print(
            f"| `{remedy}` |",
            *(f"{auc(*pair, remedy, options.seed, options.output):.3f} |" for pair in pairs),
            flush=True,
        )

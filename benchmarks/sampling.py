"""Whether a head loses accuracy if each training step takes only a sample of a bag's tiles.

    python -m benchmarks.sampling
    python -m benchmarks.sampling --train TABLE FEATURES/ --test TABLE FEATURES/ --sample-tiles 218

By default the bags are drawn, with 15,000 tiles each. The tumours of training have from 3 to 1,500 tiles, and those of
the test all have 5. Each seed trains three heads: on whole bags, on cattctl's samples, and on even samples.
"""

import argparse
import csv
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

import cattctl
from cattctl import runs
from cattctl.engine.features.other_tools import read_bag
from cattctl.training.bags import feed
from cattctl.training.bags.recipe import DSMIL_SAMPLE_TILES

TILES = 15_000
WIDTH = 32
SHIFT = 4.5  # of a tumour tile, in deviations. The most extreme of a bag's normal tiles is at about 4
TRAINING_TUMOURS = np.geomspace(3, 1500, 20).astype(int).tolist()
TEST_TUMOURS = [5] * 100
DRAWN_RECIPE = {"learning_rate": 0.02, "epochs": 10}  # With so few features, the default rate learns too slowly.


def draw_cohort(folder, tumours, seed):
    """Write a tumour bag for each of these numbers of tumour tiles, and as many normal bags."""
    rng = np.random.default_rng(seed)
    folder.mkdir()
    rows = ["slide_id,label"]
    for number, tumour_tiles in enumerate([*tumours, *[0] * len(tumours)]):
        features = rng.standard_normal((TILES, WIDTH), np.float32)
        features[:tumour_tiles] += SHIFT / np.sqrt(WIDTH)
        np.save(folder / f"s{number}.npy", features)
        rows.append(f"s{number},{'tumour' if tumour_tiles else 'normal'}")
    table = folder.with_suffix(".csv")
    table.write_text("\n".join(rows))
    return table, folder


@torch.inference_mode()
def measure(run, table, folder):
    """Return the AUC and the accuracy on whole bags."""
    head = runs.load_head(run.path, run.record)
    with table.open() as file:
        rows = list(csv.DictReader(file))
    is_tumour = np.array([row["label"] == "tumour" for row in rows])
    bags = (read_bag(next(folder.glob(f"{row['slide_id']}.*"))) for row in rows)
    scores = np.array([float(head(torch.from_numpy(bag.features))[1]) for bag in bags])
    return roc_auc_score(is_tumour, scores), np.mean((scores > 0.5) == is_tumour)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--train", type=Path, nargs=2, help="a table of `normal` and `tumour`, and a folder")
    parser.add_argument("--test", type=Path, nargs=2)
    parser.add_argument("--sample-tiles", type=int, default=DSMIL_SAMPLE_TILES)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--members", type=int, default=1)
    options = parser.parse_args()

    ways = {
        "sampled": (options.sample_tiles, nullcontext()),
        "even": (options.sample_tiles, patch.object(feed, "scoring_directions", return_value=None)),
        "whole": (0, nullcontext()),
    }
    with tempfile.TemporaryDirectory() as temporary:
        table, features = options.train or draw_cohort(Path(temporary, "train"), TRAINING_TUMOURS, seed=0)
        test = options.test or draw_cohort(Path(temporary, "test"), TEST_TUMOURS, seed=1)
        settings = {"features": features, "folds": 0, "members": options.members}
        if not options.train:
            settings |= DRAWN_RECIPE
        for seed in range(options.seeds):
            for name, (sample_tiles, context) in ways.items():
                started = time.process_time()
                with context:
                    output = Path(temporary, f"{name}-{seed}")
                    run = cattctl.train(table, output=output, seed=seed, sample_tiles=sample_tiles, **settings)
                seconds = time.process_time() - started
                auc, accuracy = measure(run, *test)
                print(f"seed {seed} {name:8} AUC {auc:.3f}, accuracy {accuracy:.3f}, {seconds:.0f} CPU s", flush=True)


if __name__ == "__main__":
    main()

"""Whether a head loses accuracy if each training step takes only a sample of a bag's tiles.

    python -m benchmarks.sampling --pcam pcam.zip
    python -m benchmarks.sampling --tiles 3750 --sample-tiles 512 --members 5

Each seed draws a cohort, and trains on it twice: on whole bags, and on samples. With --pcam the tiles are
PatchCamelyon's, and the test takes its own from the other split. Without it they are random numbers.
"""

import argparse
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from scipy import stats
from sklearn.metrics import roc_auc_score

import cattctl
from cattctl import runs
from cattctl.training.bags.recipe import DSMIL_SAMPLE_TILES


class RandomTiles:
    """Tumour tiles that barely stand out from a bag's most extreme normal tile. A test's tumour has only five."""

    width = 32
    learning_rate = 0.02  # With so few features, the default rate learns too slowly.

    def __init__(self, count):
        self.count = count
        self.shift = stats.norm.isf(1 / count) + 0.7
        self.training_tumours = np.geomspace(3, count / 10, 20).astype(int)
        self.test_tumours = np.full(50, 5)

    def bag(self, split, tumour_tiles, rng):
        features = rng.standard_normal((self.count, self.width), np.float32)
        features[:tumour_tiles] += self.shift / np.sqrt(self.width)
        return features


class RealTiles:
    """ResNet-18's features of lymph node tiles. Tumour takes from 0.2% to 30% of a bag."""

    width = 128  # the first of its 512, to save time
    learning_rate = None

    @torch.inference_mode()
    def __init__(self, count, pcam):
        self.count = count
        self.training_tumours = np.geomspace(count // 500, count * 3 // 10, 20).astype(int)
        self.test_tumours = np.geomspace(count // 500, count * 3 // 10, 50).astype(int)
        encoder = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
        transform = timm.data.create_transform(96, crop_pct=1.0)
        self.pools = {}
        with zipfile.ZipFile(pcam) as archive:
            for folder in ("train/0", "train/1", "valid/0", "valid/1"):
                names = [name for name in archive.namelist() if name.startswith(folder) and name.endswith(".jpg")]
                pixels = torch.stack([transform(Image.open(archive.open(name))) for name in names])
                self.pools[folder] = torch.cat([encoder(part) for part in pixels.split(64)])[:, : self.width].numpy()

    def bag(self, split, tumour_tiles, rng):
        normal = self._draw(f"{split}/0", self.count - tumour_tiles, rng)
        tumour = self._draw(f"{split}/1", tumour_tiles, rng)
        return np.concatenate([normal, tumour])

    def _draw(self, folder, count, rng):
        """Draw from a mixture that is this slide's own, with a little noise so that no two tiles are the same."""
        pool = self.pools[folder]
        mixture = rng.dirichlet(np.ones(len(pool)))
        drawn = pool[rng.choice(len(pool), count, p=mixture)]
        return drawn + 0.2 * pool.std(0) * rng.standard_normal(drawn.shape, np.float32)


def draw_bags(tiles, split, tumours, rng):
    """Yield a tumour bag for each of these numbers of tumour tiles, and as many normal bags, with their labels."""
    for tumour_tiles in [*tumours, *[0] * len(tumours)]:
        yield tiles.bag(split, tumour_tiles, rng), "tumour" if tumour_tiles else "normal"


def write_cohort(folder, bags):
    """Write the bags and their table, and return the table."""
    rows = ["slide_id,label"]
    for number, (features, label) in enumerate(bags):
        np.save(folder / f"s{number}.npy", features)
        rows.append(f"s{number},{label}")
    table = folder / "labels.csv"
    table.write_text("\n".join(rows))
    return table


@torch.inference_mode()
def auc_of(run, bags):
    head = runs.load_head(run.path, run.record)
    scored = [(label == "tumour", float(head(torch.from_numpy(features))[1])) for features, label in bags]
    return roc_auc_score(*zip(*scored, strict=True))


def one_seed(tiles, seed, options):
    """Return the AUC on new, whole bags: after training on whole bags, and after training on samples."""
    rng = np.random.default_rng(seed)
    test = list(draw_bags(tiles, "valid", tiles.test_tumours, rng))
    with tempfile.TemporaryDirectory() as temporary:
        features = Path(temporary, "features")
        features.mkdir()
        table = write_cohort(features, draw_bags(tiles, "train", tiles.training_tumours, rng))
        settings = {"features": features, "folds": 0, "members": options.members, "seed": seed}
        settings["learning_rate"] = tiles.learning_rate
        whole = cattctl.train(table, output=Path(temporary, "whole"), sample_tiles=0, **settings)
        sampled = cattctl.train(table, output=Path(temporary, "sampled"), sample_tiles=options.sample_tiles, **settings)
        return auc_of(whole, test), auc_of(sampled, test)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--pcam", type=Path, help="PatchCamelyon's tiles, as train/LABEL/*.jpg and valid/LABEL/*.jpg")
    parser.add_argument("--tiles", type=int, default=15_000, help="in each bag")
    parser.add_argument("--sample-tiles", type=int, default=DSMIL_SAMPLE_TILES)
    parser.add_argument("--seeds", type=int, default=6)
    parser.add_argument("--members", type=int, default=1)
    options = parser.parse_args()

    tiles = RealTiles(options.tiles, options.pcam) if options.pcam else RandomTiles(options.tiles)
    aucs = []
    for seed in range(options.seeds):
        aucs.append(one_seed(tiles, seed, options))
        print("seed {}: whole {:.3f}, sampled {:.3f}".format(seed, *aucs[-1]), flush=True)
    whole, sampled = np.transpose(aucs)
    low, high = stats.ttest_rel(sampled, whole).confidence_interval()
    print(f"mean: whole {whole.mean():.3f}, sampled {sampled.mean():.3f}, difference {low:+.3f} to {high:+.3f} (95%)")


if __name__ == "__main__":
    main()

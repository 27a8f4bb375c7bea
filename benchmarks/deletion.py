"""The deletion test of a `multilevel` model's maps: how far a label's probability falls without what its map marks.

    python -m benchmarks.deletion RUN [--part choosing] [--only METHOD ...]

RUN is a run with a single split. Each label that one of its test images has, and is given, is tested. The patches that
a map ranks highest are blurred away. A better map leaves a lower probability. Every third test image
is for choosing a method, and the others are for reporting on it.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageFilter
from scipy.ndimage import gaussian_filter

from cattctl import runs
from cattctl.engine.images import fitted, read_image

SHARES = (0.1, 0.3)  # of the patches
LAST_BLOCKS = 4


def maps_of(head, states, label, rng):
    """Return each method's value for each patch of one image."""
    scores = head.patches(states)[0] @ head.classifiers()[:, label, :, None]
    scores = scores[..., 0].detach()  # (blocks, patches)
    attention = scores.softmax(-1)
    evidence = attention * scores
    leaf = states.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(head.scores(leaf).logits[0, label], leaf)
    side = head.shape.side
    return {
        "random patches": rng.random(side**2),
        "random blobs": gaussian_filter(rng.random((side, side)), side / 8, mode="wrap").ravel(),
        "the middle": -np.hypot(*(np.indices((side, side)) - (side - 1) / 2)).ravel(),
        "attention": head.scores(states).maps[0, label].numpy(),  # what a bundle gives
        "attention, smoothed": gaussian_filter(attention.mean(0).numpy().reshape(side, side), 1).ravel(),
        "attention of the last blocks": attention[-LAST_BLOCKS:].mean(0).numpy(),
        "attention x score": evidence.mean(0).numpy(),
        "score": scores.mean(0).numpy(),
        "gradient x input": head.patches(gradient * states)[0].sum((0, 2)).numpy(),
    }


def without_the_top(pixels, values, share):
    """Return the image with that share of its patches blurred away, those of the highest values."""
    side = round(len(values) ** 0.5)
    is_deleted = np.zeros(len(values), np.uint8)
    is_deleted[np.argsort(-values, kind="stable")[: round(share * len(values))]] = 255
    image = Image.fromarray(pixels)
    mask = Image.fromarray(is_deleted.reshape(side, side)).resize(image.size, Image.Resampling.NEAREST)
    return np.asarray(Image.composite(image.filter(ImageFilter.GaussianBlur(image.width / 12)), image, mask))


def probabilities_left(model, run, images, methods):
    """Return each tested label's probability, and for each method what is left of it, as (labels, shares)."""
    rng = np.random.default_rng(0)
    before = []
    left = {}
    for image in images:
        pixels = fitted(read_image(Path(image.path)), run.image)
        states = model.backbone(torch.tensor(pixels[None]))
        probabilities = model.head.scores(states).logits[0].sigmoid()
        for label, name in enumerate(run.decision.classes):
            if name not in image.labels or probabilities[label] <= run.decision.thresholds[label]:
                continue
            before.append(float(probabilities[label]))
            maps = maps_of(model.head, states, label, rng)
            for method in methods or maps:
                batch = np.stack([without_the_top(pixels, maps[method], share) for share in SHARES])
                with torch.autocast("cpu", torch.bfloat16):
                    deleted = model.backbone(torch.tensor(batch))
                logits = model.head.scores(deleted.float()).logits
                left.setdefault(method, []).append(logits[:, label].sigmoid().tolist())
    return before, {method: np.array(rows) for method, rows in left.items()}


def print_table(before, left):
    """Print a row for each method. The last column is the paired difference from the first, and its standard error."""
    first, *_ = left
    print(f"{len(before)} labels, whose mean probability is {np.mean(before):.3f}.")
    print(f"| Map | {' | '.join(f'{share:.0%} deleted' for share in SHARES)} | Mean | Against {first} |")
    print("|---" * (len(SHARES) + 3) + "|")
    for method, rows in left.items():
        gains = (rows - left[first]).mean(1)
        error = gains.std(ddof=1) / np.sqrt(len(gains))
        by_share = " | ".join(f"{mean:.3f}" for mean in rows.mean(0))
        print(f"| {method} | {by_share} | {rows.mean():.3f} | {gains.mean():+.3f} ± {error:.3f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("--part", choices=("choosing", "reporting"), default="reporting")
    parser.add_argument("--only", nargs="+", metavar="METHOD")
    options = parser.parse_args()
    run = runs.load_run(options.run)
    model = runs.load_image_model(options.run, run)
    images = [image for image in run.images if image.test_only]
    is_for_choosing = options.part == "choosing"
    part = [image for number, image in enumerate(images) if (number % 3 == 0) == is_for_choosing]
    print_table(*probabilities_left(model, run, part, options.only))


if __name__ == "__main__":
    main()

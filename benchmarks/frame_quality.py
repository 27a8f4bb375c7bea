"""How many good and spoiled endoscopy frames the rules of frame quality flag, and what the rules cost.

    python -m benchmarks.frame_quality IMAGES [--half tested] [--size 224]

In the order of their names, the frames go in tens to two halves. The rules were set on the half `set`.
"""

import argparse
import time
from collections import Counter
from pathlib import Path

import numpy as np

from benchmarks import spoiled_frames
from cattctl.engine.bundle.manifest import ImageRule
from cattctl.engine.frame_quality import find_faults
from cattctl.engine.images import fitted, read_image

HALVES = ("set", "tested")
SPOILERS = {
    "Not spoiled": lambda image, rng: image,
    "Out of focus": spoiled_frames.blurred,
    "Smeared": spoiled_frames.smeared,
    "Darkened": spoiled_frames.darkened,
    "Burnt out": spoiled_frames.burnt_out,
    "With a reflection": spoiled_frames.dazzled,
    "Against the wall": spoiled_frames.against_the_wall,
    "BGR": spoiled_frames.as_bgr,
}
DRESSINGS = {
    "As it is": lambda image, rng, other: image,
    "With text and an inset": lambda image, rng, other: spoiled_frames.with_text(
        spoiled_frames.with_inset(image, rng, other), rng
    ),
    "On a 1080p screen": spoiled_frames.on_screen,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("images", type=Path)
    parser.add_argument("--half", choices=HALVES, default="tested")
    parser.add_argument("--size", type=int, default=224, help="the side of the square that the model sees")
    options = parser.parse_args()
    paths = sorted(options.images.iterdir())
    images = [read_image(path) for number, path in enumerate(paths) if HALVES[number // 10 % 2] == options.half]
    rule = ImageRule(options.size, options.size, "bicubic")
    rng = np.random.default_rng(1)

    print(f"| Of {len(images)} frames | {' | '.join(DRESSINGS)} | Codes |")
    print("|---" * (len(DRESSINGS) + 2) + "|")
    seconds = []
    for name, spoil in SPOILERS.items():
        flagged = Counter()
        codes = Counter()
        for image in images:
            spoiled = spoil(image, rng)
            for dressing, dress in DRESSINGS.items():
                pixels = fitted(dress(spoiled, rng, images[rng.integers(len(images))]), rule)
                started = time.process_time()
                faults = find_faults(pixels)
                seconds.append(time.process_time() - started)
                flagged[dressing] += bool(faults)
                codes.update(fault.code for fault in faults)
        shares = " | ".join(f"{flagged[dressing] / len(images):.1%}" for dressing in DRESSINGS)
        counts = ", ".join(f"{code} {count}" for code, count in codes.most_common())
        print(f"| {name} | {shares} | {counts} |", flush=True)
    print(f"A frame takes {1000 * np.median(seconds):.2f} ms of one core.")


if __name__ == "__main__":
    main()

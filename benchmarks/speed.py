"""Speed and memory against the usual pipeline and LazySlide, all on the same cores in one run. Linux only.

    python -m benchmarks.speed [--slide S.svs] [--large-slide L.svs] [--model MODEL.catt] [--rounds N]

Without slides it draws them. Without a model it runs `cattctl demo`, whose ResNet-18 takes 224 px tiles at 0.5 mpp.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.sides import SIDES
from cattctl.synthetic import GLASS, draw_tissue, write_section, write_svs

SIZE, MPP = (24000, 18000), 0.2527
BASELINES = ("usual", "usual_workers", "lazyslide", "lazyslide_workers")


def draw_slide(path, area=1):
    """A 40x slide, half covered by an ellipse of tissue."""
    size = tuple(round(side * area**0.5) for side in SIZE)
    tissue = Image.fromarray(draw_tissue(np.random.default_rng(0), 2048, crowded=True))
    textures = {down: np.asarray(tissue.resize((4096 // down,) * 2)) for down in (1, 4, 16)}

    def paint(down, x, y, side):
        texture = textures[down]
        top, left = y % len(texture), x % len(texture)
        ys, xs = np.ogrid[y : y + side, x : x + side]
        inside = (ys * down / size[1] - 0.5) ** 2 + (xs * down / size[0] - 0.5) ** 2 < 0.4**2
        return np.where(inside[..., None], texture[top : top + side, left : left + side], np.uint8(GLASS))

    write_svs(path, size, MPP, paint, tuple(textures))
    return path


def run_side(name, *paths):
    command = [sys.executable, "-m", "benchmarks.sides", name, *map(str, paths)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{name} failed:\n{done.stderr}")
    figures = json.loads(done.stdout.splitlines()[-1])
    print(name, figures, file=sys.stderr)
    return figures


def report(rounds, large):
    rate = {name: [found[name]["tiles_per_second"] for found in rounds] for name in SIDES}
    peak = {name: max(found[name]["peak_mb"] for found in rounds) for name in SIDES}
    print("| Side | Tiles | Tiles/s | Range | Peak MB |\n|---|---|---|---|---|")
    for name, rates in rate.items():
        spread = f"{min(rates):.1f} to {max(rates):.1f}"
        print(f"| {name} | {rounds[0][name]['tiles']} | {statistics.median(rates):.1f} | {spread} | {peak[name]:.0f} |")

    def ratio(ours, theirs):
        return statistics.median(rate[ours]) / max(statistics.median(rate[name]) for name in theirs)

    print()
    for precision in ("fp32", "int8"):
        print(f"{precision}: {ratio(precision, BASELINES):.2f}x the fastest baseline,", end=" ")
        print(f"{ratio(precision, [f'encoder_{precision}']):.0%} of the encoder alone")
    print(f"Reading on one thread: {ratio('read_native', ['read_pillow']):.2f}x OpenSlide with Pillow")
    features = (large["tiles"] - rounds[0]["int8"]["tiles"]) * 512 * 4 / 1e6
    print(
        f"The large slide takes {large['peak_mb'] - peak['int8']:.0f} MB more; its features are {features:.0f} MB more"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for option in ("--slide", "--large-slide", "--model"):
        parser.add_argument(option, type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        slide = options.slide or draw_slide(work / "slide.svs")
        large = options.large_slide or draw_slide(work / "large.svs", area=10)
        write_section(warm_up := work / "warm.svs", np.random.default_rng(0), lesion=True)
        if not options.model:
            subprocess.run(
                [sys.executable, "-m", "cattctl", "demo", "-o", work / "demo"], check=True, stdout=sys.stderr
            )
        model = options.model or work / "demo/model.catt"
        # Sides take turns, so that a slow minute of the machine does not fall on one of them.
        rounds = [{name: run_side(name, slide, warm_up, model) for name in SIDES} for _ in range(options.rounds)]
        report(rounds, run_side("int8", large, warm_up, model))


if __name__ == "__main__":
    main()

"""The slides and bundles that the speed benchmark draws and trains. What a folder already holds is used again."""

import subprocess
import sys

import numpy as np
from PIL import Image

from cattctl.files import whole_file
from cattctl.synthetic import GLASS, draw_tissue, write_section, write_svs

SIZE = (24000, 18000)
MPP = 0.2527
SMALL_SIDE = 1100  # pixels, which give about 12 tiles
COHORT = 12  # the fewest slides with which export can set the INT8 ranges and measure its scores, and two to spare

# Each encoder's name for `train`, and the area of its slide. A slower one has less, so that all take about as long.
ENCODERS = {
    "resnet18": ("resnet18", 1),
    "dinov2-small": ("dinov2-small", 1 / 4),
    "vit-base": ("timm:vit_base_patch16_224", 1 / 8),
}


def draw_slide(path, area=1):
    """Write a 40x slide, half covered by an ellipse of tissue. `area` multiplies its usual area."""
    width, height = (round(side * area**0.5) for side in SIZE)
    tissue = Image.fromarray(draw_tissue(np.random.default_rng(0), 2048, crowded=True))
    textures = {down: np.asarray(tissue.resize((4096 // down,) * 2)) for down in (1, 4, 16)}

    def paint(down, x, y, side):
        texture = textures[down]
        top = y % len(texture)
        left = x % len(texture)
        ys, xs = np.ogrid[y : y + side, x : x + side]
        inside = (ys * down / height - 0.5) ** 2 + (xs * down / width - 0.5) ** 2 < 0.4**2
        return np.where(inside[..., None], texture[top : top + side, left : left + side], np.uint8(GLASS))

    write_svs(path, (width, height), MPP, paint, tuple(textures))
    return path


def draw_small_slide(path, seed=0, lesion=True, side=1500):
    write_section(path, np.random.default_rng(seed), lesion=lesion, side=side)
    return path


def kept(path, draw, **settings):
    """Return the path of a slide, and draw it first unless it is there."""
    if not path.exists():
        with whole_file(path) as partial:
            draw(partial, **settings)
    return path


def trained_bundle(folder, encoder):
    """Return the bundle of a default model with one of `ENCODERS`. Unless it is there, train it on drawn slides."""
    bundle = folder / f"{encoder}.catt"
    run = folder / f"{encoder}-run"
    if bundle.exists():
        return bundle
    if not (run / "run.json").exists():
        extractor, _ = ENCODERS[encoder]
        settings = ["--extractor", extractor, "--folds", 2, "--overwrite"]
        if encoder == "vit-base":
            settings += ["--weights", write_vit_base(bundle.with_suffix(".safetensors"))]
        cattctl("train", draw_cohort(folder / "cohort"), "--slides", folder / "cohort", *settings, "-o", run)
    cattctl("export", run, "-o", bundle)
    return bundle


def draw_cohort(folder):
    """Write small slides, half with a lesion, and return their table."""
    rows = ["slide_id,label"]
    for number in range(COHORT):
        lesion = number % 2 == 1
        kept(folder / f"{number}.svs", draw_small_slide, seed=number + 1, lesion=lesion, side=SMALL_SIDE)
        rows.append(f"{number},{'lesion' if lesion else 'normal'}")
    table = folder / "labels.csv"
    table.write_text("\n".join(rows))
    return table


def write_vit_base(path):
    """Write Google's ViT-B weights under timm's names."""
    from safetensors.torch import save_file

    from cattctl.models.encoders.hub import download_weights
    from cattctl.models.multilabel.backbone import VIT_BASE, find_backbone
    from cattctl.models.weights import read_weights

    name, entry = find_backbone(VIT_BASE)
    save_file(entry.layout(read_weights(download_weights(name, entry))), path)
    return path


def cattctl(*arguments):
    """Run a command in a process of its own, so that this one stays small."""
    subprocess.run([sys.executable, "-m", "cattctl", *map(str, arguments)], check=True, stdout=sys.stderr)

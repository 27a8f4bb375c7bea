"""How many foreign pictures, and how many held-out frames, an image model flags as unlike its training images.

    python -m benchmarks.foreign LABELS IMAGES --foreign FOLDER ... -o WORK/

Each fold's reference is fitted without the frames that the fold holds out. It depends only on the frozen backbone, so
no head is trained. Each folder is a kind of foreign picture, and drawings are added.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw

from cattctl.cohort.folds import groups_of, make_image_folds
from cattctl.cohort.reading import read_cohort
from cattctl.engine.frame_quality import find_faults
from cattctl.engine.images import SUFFIXES, fitted, read_image
from cattctl.evaluation.calibrate_labels import fit_image_reference
from cattctl.models.multilabel.backbone import find_backbone
from cattctl.models.multilabel.model import pretrained_model
from cattctl.models.multilabel.spec import ImageSpec
from cattctl.training.images.dataset import load_images
from cattctl.training.images.fit import Fitter, Study
from cattctl.training.images.held_out import used_by
from cattctl.training.images.recipe import FROZEN
from cattctl.training.monitor import Monitor

DRAWINGS = 40
SIDE = 256


def drawing(rng):
    """Return random shapes, lines and words. Half of the drawings have only the colours of mucosa."""
    lowest, highest = ((120, 40, 30), (256, 170, 150)) if rng.random() < 0.5 else (0, 256)

    def colour():
        return tuple(rng.integers(lowest, highest, 3).tolist())

    picture = Image.new("RGB", (SIDE, SIDE), ["white", "black", colour()][rng.integers(3)])
    pen = ImageDraw.Draw(picture)
    for kind in rng.integers(4, size=rng.integers(4, 30)):
        points = rng.integers(SIDE, size=(3, 2))
        if kind == 0:
            pen.ellipse(np.sort(points[:2], 0).ravel().tolist(), colour())
        elif kind == 1:
            pen.polygon(points.ravel().tolist(), colour())
        elif kind == 2:
            pen.line(points.ravel().tolist(), colour(), width=int(rng.integers(1, 8)))
        else:
            pen.text(points[0].tolist(), f"Figure {rng.integers(100)}", colour(), font_size=int(rng.integers(10, 40)))
    return picture


def pictures_in(folder):
    """Return the pictures of a folder."""
    return [read_image(path) for path in sorted(folder.iterdir()) if path.suffix.lower() in SUFFIXES]


@torch.inference_mode()
def pooled_features(model, pixels):
    """Return the backbone's pooled features of each picture."""
    batches = torch.from_numpy(np.stack(pixels)).split(4)
    return torch.cat([model.head.pooled(model.backbone(batch)) for batch in batches]).double().numpy()


def report(name, novelty, pixels, numbers):
    """Print the share of the scores whose novelty is over 1, and the share with that or a fault of quality."""
    is_faulty = np.array([bool(find_faults(picture)) for picture in pixels])[numbers]
    figures = {
        "unlike_training": np.mean(novelty > 1),
        "with_quality_checks": np.mean((novelty > 1) | is_faulty),
        "novelty_least_median_most": np.quantile(novelty, (0, 0.5, 1)),
    }
    rounded = {figure: np.round(value, 3).tolist() for figure, value in figures.items()}
    print(json.dumps({"pictures": name, "count": len(pixels), **rounded}), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("labels", type=Path)
    parser.add_argument("images", type=Path)
    parser.add_argument("--foreign", type=Path, nargs="+", default=[], metavar="FOLDER")
    parser.add_argument("-o", "--output", type=Path, required=True, help="where the backbone's states are kept")
    parser.add_argument("--backbone", default="facebook/dinov2-small")
    options = parser.parse_args()
    data = load_images(read_cohort(options.labels, images=options.images), Monitor())
    backbone, _ = find_backbone(options.backbone)
    spec = ImageSpec("multilevel", backbone, len(data.labels), frozen=True, pooled=True)
    model = pretrained_model(spec, None)
    study = Study(FROZEN, cache=options.output)
    fitter = Fitter(model, study, data, options.output, torch.device("cpu"), Monitor())

    own = fitter.pooled_features(model, np.arange(len(data.cases)))
    groups = groups_of(data.cases)
    folds, _ = make_image_folds(data.cases, study.folds, study.splits, study.seed)
    references = [fit_image_reference(own[used_by(fold)], groups[used_by(fold)]) for fold in folds]
    novelty = [reference.novelty(own[fold.test]) for reference, fold in zip(references, folds, strict=True)]
    frames = [fitted(read_image(path), fitter.rule) for path in data.paths]
    report("held-out frames", np.concatenate(novelty), frames, np.concatenate([fold.test for fold in folds]))

    rng = np.random.default_rng(0)
    kinds = {folder.name: pictures_in(folder) for folder in options.foreign}
    kinds["drawings"] = [drawing(rng) for _ in range(DRAWINGS)]
    for name, pictures in kinds.items():
        pixels = [fitted(picture, fitter.rule) for picture in pictures]
        features = pooled_features(model, pixels)
        novelty = np.concatenate([reference.novelty(features) for reference in references])
        report(name, novelty, pixels, np.tile(np.arange(len(pixels)), len(references)))


if __name__ == "__main__":
    main()

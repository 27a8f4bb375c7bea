"""Cross-validation, the final model, and the run folder that holds them."""

import copy
import json
import logging
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch

from cattctl import metrics
from cattctl.csv_files import csv_text
from cattctl.engine.manifest import Decision, ImageRule
from cattctl.engine.stream import Progress
from cattctl.errors import listed
from cattctl.image_runs import ImageRun, RunImage, save_image_run
from cattctl.models.extractors import weights_sha256
from cattctl.models.multilabel.backbone import find_backbone
from cattctl.models.multilabel.model import ImageModel
from cattctl.models.multilabel.spec import ImageSpec
from cattctl.train.held_out import Summary, summarise
from cattctl.train.images.dataset import ImageSet
from cattctl.train.images.feeds import CachedFeed, Feed
from cattctl.train.images.fit import Fit, Fitter
from cattctl.train.images.folds import leaks, make_folds
from cattctl.train.images.recipe import Recipe
from cattctl.train.images.report import render_report
from cattctl.train.optimise import Workshop
from cattctl.train.resume import Checkpoints, digest
from cattctl.train.splits import Fold, Split

log = logging.getLogger(__name__)

CROP = 224 / 256
CACHE_SUFFIX = ".states"
ALIKE = 0.02  # from an image's lowest probability to its highest


@dataclass(frozen=True)
class Study:
    recipe: Recipe
    folds: int = 5
    splits: tuple[Split, ...] = ()  # in place of `folds`
    seed: int = 0
    cache: Path | None = None  # where a frozen backbone's states outlast the run


class Trainer:
    """Each fit starts from a copy of `start`, with a new head."""

    def __init__(
        self, start: ImageModel, study: Study, data: ImageSet, folder: Path, device: torch.device, progress: Progress
    ) -> None:
        self._start, self._study, self._data, spec = start, study, data, start.spec
        self.rule, self.checkpoints, self._progress = image_rule(spec), Checkpoints(folder), progress
        self.folds, self.whole = make_folds(data, study.folds, study.splits, study.seed)
        backbone = start.backbone
        self._inputs = digest(data.sha256, spec.backbone, weights_sha256(backbone.network), self.rule, backbone.levels)
        self.cache = (study.cache or folder / "features") / f"{self._inputs}{CACHE_SUFFIX}"
        self._feed = (CachedFeed if spec.frozen else Feed)(data.paths, self.rule, study.recipe.flip, device)
        self._epochs_done = 0

    def test(self, fold: Fold) -> Fit:
        """A finished fold keeps its scores, and not its weights."""
        if saved := self.checkpoints.load(done := f"{self._name(fold)}-done"):
            self._on_epochs(self._study.recipe.epochs)
            return Fit(**saved)
        self.checkpoints.save(done, asdict(fit := self.fit(fold)[1]))
        self.checkpoints.drop(self._name(fold))
        return fit

    def fit(self, fold: Fold) -> tuple[ImageModel, Fit]:
        spec, network, study = self._start.spec, self._start.backbone.network, self._study
        feed = self.filled_feed()
        seed = [study.seed, int(fold.training.sum())]  # differs from fold to fold
        torch.manual_seed(np.random.default_rng(seed).integers(2**31))
        model = ImageModel(spec, network if spec.frozen else copy.deepcopy(network))
        workshop = Workshop(feed.device, self.checkpoints, self._on_epochs)
        fit = Fitter(model, feed, self._data.targets, study.recipe, workshop).fit(fold, seed, self._name(fold))
        return model, fit

    def filled_feed(self) -> Feed:
        if isinstance(self._feed, CachedFeed):
            self._feed.fill(self._start.backbone, self.cache, self._progress)
        return self._feed

    def _name(self, fold: Fold) -> str:
        parts = [part.tolist() for part in (fold.training, fold.validation, fold.test)]
        return digest(self._inputs, self._start.spec, self._study.recipe, self._study.seed, self._data.targets, parts)

    def _on_epochs(self, epochs: int) -> None:
        self._epochs_done += epochs
        self._progress("Training", self._epochs_done, (len(self.folds) + 1) * self._study.recipe.epochs)


def image_rule(spec: ImageSpec) -> ImageRule:
    if spec.mode == "released" or spec.frozen:
        return ImageRule(spec.size, spec.size, "bicubic")
    return ImageRule(spec.size, round(spec.size / CROP), "bilinear")


def train(
    start: ImageModel, study: Study, data: ImageSet, folder: Path, device: torch.device, progress: Progress
) -> Summary:
    started, trainer = time.perf_counter(), Trainer(start, study, data, folder, device, progress)
    folds, whole = trainer.folds, trainer.whole
    for warning in (warnings := leaks(data, [*folds, whole]) + _thin_labels(data, folds, whole)):
        log.warning("%s", warning)
    fits = list(map(trainer.test, folds))
    for warning in _alike_labels(data, folds, fits):
        log.warning("%s", warning)
        warnings.append(warning)
    model, final = trainer.fit(whole)
    summary = summarise([figures_of(data, fold, fit) for fold, fit in zip(folds, fits, strict=True)])
    learned = set(whole.training.tolist())
    run = ImageRun(
        start.spec,
        trainer.rule,
        Decision(data.labels, tuple(final.thresholds), "sigmoid", "each"),
        tuple(RunImage(str(path), _present(data, i), i in learned) for i, path in enumerate(data.paths)),
        find_backbone(start.spec.backbone)[1].licence,
        {
            "folds": len(folds),
            "splits": [split.source for split in study.splits],
            "seed": study.seed,
            "recipe": asdict(study.recipe),
            "epoch": final.epoch,
            "device": device.type,
            "seconds": round(time.perf_counter() - started, 1),
            "warnings": warnings,
            "left_out": {name: asdict(reason) for name, reason in data.left_out.items()},
        },
    )
    texts = {
        "predictions.csv": _predictions(data, folds, fits),
        "metrics.json": json.dumps(summary, indent=1) + "\n",
        "report.html": render_report(run, data, folds, [*fits, final], summary),
    }
    save_image_run(folder, run, model.cpu(), texts)
    trainer.checkpoints.clear()
    if not study.cache and trainer.cache.exists():
        trainer.cache.unlink()
        if not any(trainer.cache.parent.iterdir()):
            trainer.cache.parent.rmdir()
    return summary


def figures_of(data: ImageSet, fold: Fold, fit: Fit) -> dict[str, float]:
    probabilities = np.array(fit.probabilities)
    return metrics.measure_labels(data.targets[fold.test], probabilities, probabilities > fit.thresholds, data.labels)


def _thin_labels(data: ImageSet, folds: Sequence[Fold], whole: Fold) -> list[str]:
    def absent(parts: Sequence[metrics.Labels]) -> str:
        return listed(
            [name for i, name in enumerate(data.labels) if any(not data.targets[part, i].any() for part in parts)]
        )

    notes = {
        "Some folds test no positive of {}, so their mAP leaves that out.": absent([fold.test for fold in folds]),
        "No validation image has {}, so that keeps a threshold of 0.5.": absent([whole.validation]),
        "Some fits learn from no positive of {}.": absent([fold.training for fold in (*folds, whole)]),
    }
    return [note.format(names) for note, names in notes.items() if names]


def _alike_labels(data: ImageSet, folds: Sequence[Fold], fits: Sequence[Fit]) -> list[str]:
    """The paper's labels share one readout and start from one token, so they part only after many steps."""
    for fold, fit in zip(folds, fits, strict=True):
        truth = data.targets[fold.test]
        ranges = np.ptp(fit.probabilities, axis=1)[truth.any(1) & ~truth.all(1)]
        if len(ranges) and np.median(ranges) < ALIKE:
            return [
                "The model has not learned to tell the labels apart: it gives them all nearly the same score. "
                "Give more --epochs, or try --freeze-backbone or --arch plain."
            ]
    return []


def _present(data: ImageSet, image: int) -> tuple[str, ...]:
    return tuple(data.labels[number] for number in np.flatnonzero(data.targets[image]))


def _predictions(data: ImageSet, folds: Sequence[Fold], fits: Sequence[Fit]) -> str:
    rows = sorted(
        (image, number, scores)
        for number, (fold, fit) in enumerate(zip(folds, fits, strict=True))
        for image, scores in zip(fold.test.tolist(), fit.probabilities, strict=True)
    )
    lines = ([data.cases[i].slide_id, fold, ";".join(_present(data, i)), *scores] for i, fold, scores in rows)
    return csv_text([["file", "fold", "label", *(f"p_{name}" for name in data.labels)], *lines])

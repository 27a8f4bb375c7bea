"""Fitting an image model to a fold: the head first, and then the backbone too if that is asked for."""

import copy
import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import torch
from sklearn.metrics import precision_recall_curve

from cattctl.aliases import Floats, Labels, Probabilities, Targets
from cattctl.cohort.folds import Fold, Split, groups_of
from cattctl.engine.bundle.manifest import ImageRule
from cattctl.evaluation import metrics
from cattctl.models.encoders.encoder import weights_sha256
from cattctl.models.multilabel.model import ImageModel
from cattctl.models.multilabel.spec import ImageSpec
from cattctl.training.checkpoints import Checkpoints, digest
from cattctl.training.images.dataset import ImageSet
from cattctl.training.images.epochs import EpochLoop, FineTuningLoop
from cattctl.training.images.feeds import CachedFeed, Feed
from cattctl.training.images.recipe import Recipe
from cattctl.training.images.tuning import Verdict, judge
from cattctl.training.monitor import Monitor

CROP = 224 / 256  # the share of an image's side that the paper's recipe keeps
CACHE_SUFFIX = ".states"
STATES_FOLDER = "features"


@dataclass(frozen=True)
class Study:
    """How an image model is to be trained and tested."""

    recipe: Recipe
    folds: int = 5
    splits: tuple[Split, ...] = ()  # in place of `folds`
    seed: int = 0
    cache: Path | None = None  # where a frozen backbone's states outlast the run
    tuning: Recipe | None = None  # goes on from the head that `recipe` trained on the frozen backbone

    @property
    def epochs(self) -> int:
        """The epochs of one fit, with those of fine-tuning."""
        if self.tuning:
            return self.recipe.epochs + self.tuning.epochs
        return self.recipe.epochs


@dataclass(frozen=True)
class Fit:
    """What is known of one fold's model, without its weights. It holds plain values, so that a checkpoint can too."""

    thresholds: list[float]
    validation_maps: list[float]  # after each epoch that counts
    epoch: int  # that was kept, from 1
    test_probabilities: list[list[float]]
    validation_probabilities: list[list[float]]
    tuning: Verdict | None = None  # where fine-tuning was tried

    @property
    def probabilities(self) -> Probabilities:
        """The test images' probabilities, as an array."""
        return np.array(self.test_probabilities)


class Fitter:
    """Fits a model to any fold. Each fit starts from the backbone of `start`, with a new head."""

    def __init__(
        self, start: ImageModel, study: Study, data: ImageSet, folder: Path, device: torch.device, monitor: Monitor
    ) -> None:
        self._start = start
        self._study = study
        self._data = data
        self._monitor = monitor
        self._checkpoints = Checkpoints(folder)
        self.rule = image_rule(start.spec)
        # The cache is named after all that decides the states, so any number of runs may share its folder.
        weights = weights_sha256(start.backbone.network)
        self._states_name = digest(data.sha256, start.spec.backbone, weights, self.rule, start.backbone.levels)
        self._cache = (study.cache or folder / STATES_FOLDER) / (self._states_name + CACHE_SUFFIX)
        feed_type = CachedFeed if start.spec.frozen else Feed
        self._feed = feed_type(data.paths, self.rule, study.recipe.flip, device)

    def fit(self, fold: Fold) -> tuple[ImageModel, Fit]:
        """Fit a model to the fold's training images, and score its other images."""
        spec = self._start.spec
        network = self._start.backbone.network
        feed = self.filled_feed()
        seed = [self._study.seed, int(fold.training.sum())]  # differs from fold to fold
        torch.manual_seed(np.random.default_rng(seed).integers(2**31))
        model = ImageModel(spec, network if spec.frozen else copy.deepcopy(network))
        loop = EpochLoop(model, feed, self._data.targets, self._study.recipe, self._checkpoints, self._monitor)
        fit = self._run(loop, fold, seed, self._checkpoint_name(fold))
        if self._study.tuning:
            return self._fine_tune(model, fit, self._study.tuning, fold, seed)
        return model, fit

    def test(self, fold: Fold) -> Fit:
        """Fit a fold, unless an interrupted run finished it. A finished fold keeps its scores, and not its weights."""
        name = self._checkpoint_name(fold)
        if saved := self._checkpoints.load(f"{name}-scores"):
            self._monitor.count_epochs(self._study.epochs)
            return Fit(**saved)
        _, fit = self.fit(fold)
        self._checkpoints.save(f"{name}-scores", asdict(fit))
        self._checkpoints.drop(name)
        self._checkpoints.drop(f"{name}-tuning")
        return fit

    def measure(self, fold: Fold, fit: Fit) -> dict[str, float]:
        """Return the metrics of the fold's test images."""
        targets = self._data.targets[fold.test]
        predictions = fit.probabilities > fit.thresholds
        return metrics.measure_labels(targets, fit.probabilities, predictions, self._data.labels)

    @torch.no_grad()
    def pooled_features(self, model: ImageModel, images: Labels) -> Floats:
        """Return what the model's own backbone makes of each of these images, as one vector."""
        feed = self.filled_feed()
        if model.backbone.network is not self._start.backbone.network:  # it has learned, so no cache has its states
            feed = Feed(self._data.paths, self.rule, flip=False, device=feed.device)
        model.eval()
        batches = np.array_split(images, math.ceil(len(images) / self._study.recipe.batch))
        pooled = []
        for states in feed.states(model.backbone, batches):
            self._monitor.check_cancelled()
            pooled.append(model.head.pooled(states))
        return torch.cat(pooled).double().cpu().numpy()

    def filled_feed(self) -> Feed:
        """Return the feed. A frozen backbone's states are first made, unless the cache has them."""
        if isinstance(self._feed, CachedFeed):
            self._feed.fill(self._start.backbone, self._cache, self._monitor, self._data.require_unchanged)
        return self._feed

    def clean_up(self, *, keep_states: bool) -> None:
        """Delete the checkpoints, and the backbone's states unless they are to be kept."""
        self._checkpoints.clear()
        if keep_states or not self._cache.exists():
            return
        self._cache.unlink()
        if not any(self._cache.parent.iterdir()):
            self._cache.parent.rmdir()

    def _run(self, loop: EpochLoop, fold: Fold, seed: list[int], name: str) -> Fit:
        """Run an epoch loop, choose the thresholds on the validation images, and score the test images."""
        validation_maps, epoch = loop.run(fold, seed, name)
        validated = loop.score(fold.validation)
        thresholds = choose_thresholds(self._data.targets[fold.validation], validated)
        return Fit(thresholds, validation_maps, epoch, loop.score(fold.test).tolist(), validated.tolist())

    def _fine_tune(
        self, frozen: ImageModel, frozen_fit: Fit, recipe: Recipe, fold: Fold, seed: list[int]
    ) -> tuple[ImageModel, Fit]:
        """Fine-tune a copy of the frozen model, and return whichever of the two the validation images choose."""
        data = self._data
        tuned = copy.deepcopy(frozen)
        feed = Feed(data.paths, self.rule, recipe.flip, self._feed.device)
        loop = FineTuningLoop(tuned, feed, data.targets, recipe, self._checkpoints, self._monitor)
        tuned_fit = self._run(loop, fold, seed, f"{self._checkpoint_name(fold)}-tuning")
        verdict = judge(
            data.targets[fold.validation],
            groups_of(data.cases)[fold.validation],
            np.array(frozen_fit.validation_probabilities),
            np.array(tuned_fit.validation_probabilities),
        )
        maps = frozen_fit.validation_maps + tuned_fit.validation_maps
        if not verdict["kept"]:
            return frozen, replace(frozen_fit, validation_maps=maps, tuning=verdict)
        epoch = self._study.recipe.epochs + tuned_fit.epoch
        return tuned, replace(tuned_fit, validation_maps=maps, epoch=epoch, tuning=verdict)

    def _checkpoint_name(self, fold: Fold) -> str:
        """Return a digest of all that decides the fit."""
        study = self._study
        settings = (self._states_name, self._start.spec, study.recipe, study.tuning, study.seed)
        parts = [fold.training.tolist(), fold.validation.tolist(), fold.test.tolist()]
        return digest(*settings, self._data.targets, parts)


def image_rule(spec: ImageSpec) -> ImageRule:
    """Return how an image is resized for this model. Only the paper's recipe also crops it."""
    if spec.mode == "released" or spec.frozen:
        return ImageRule(spec.size, spec.size, "bicubic")
    return ImageRule(spec.size, round(spec.size / CROP), "bilinear")


def choose_thresholds(targets: Targets, probabilities: Probabilities) -> list[float]:
    """Return each label's threshold: midway between the scores where F1 is highest, or 0.5 if that parts no images."""
    return [_threshold(has_label, scores) for has_label, scores in zip(targets.T, probabilities.T, strict=True)]


def _threshold(has_label: Targets, scores: Probabilities) -> float:
    if has_label.all() or not has_label.any():
        return 0.5
    precision, recall, cuts = precision_recall_curve(has_label, scores)
    half_f1 = precision * recall / np.maximum(precision + recall, 1e-9)
    best = np.argmax(half_f1[:-1])  # the last point of the curve has no cut
    if best == 0:
        return 0.5
    return float(cuts[best] + cuts[best - 1]) / 2

"""Fitting one head. Its standardisation, offsets, dictionary, epoch and thresholds come from the given slides alone."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from sklearn.metrics import roc_curve

from cattctl.aliases import Labels, Probabilities
from cattctl.cohort.folds import Fold, assign_folds, groups_of
from cattctl.engine.bundle.manifest import Decision
from cattctl.errors import CattctlError
from cattctl.evaluation import metrics
from cattctl.evaluation.rates import measure_rates, one_hot
from cattctl.models.head import HeadModule, HeadSpec
from cattctl.training.bags.dataset import TrainingBag
from cattctl.training.bags.members import MemberTrainer, epochs_a_fit, score_whole_bags
from cattctl.training.bags.objective import ClassObjective
from cattctl.training.bags.recipe import Recipe
from cattctl.training.bags.standardise import fit_standardiser
from cattctl.training.checkpoints import Checkpoints
from cattctl.training.losses import class_shares
from cattctl.training.monitor import Monitor

VALIDATION_FOLDS = 5  # one of which is set aside


@dataclass(frozen=True)
class Fit:
    """A trained head, and the thresholds that go with it."""

    head: HeadModule
    decision: Decision
    seconds: float


@dataclass(frozen=True)
class TestedFit(Fit):
    """A fold's head, with its scores of the fold's test slides."""

    probabilities: Probabilities
    predictions: Labels


@dataclass(frozen=True, kw_only=True)
class Fitter:
    """Fits one kind of head to any fold, so that the folds measure what is deployed."""

    bags: Sequence[TrainingBag]
    labels: Labels
    classes: tuple[str, ...]
    spec: HeadSpec
    recipe: Recipe
    site_offset: bool
    seed: int
    device: torch.device
    checkpoints: Checkpoints
    monitor: Monitor

    @property
    def epochs_a_fit(self) -> int:
        """The epochs of all stages of one fit."""
        return epochs_a_fit(self.spec, self.recipe, len(self.bags))

    def fit(self, fold: Fold) -> Fit:
        """Fit a head to the fold's training slides."""
        started = time.perf_counter()
        fold = self._with_validation(fold)
        standardiser = fit_standardiser(self._chosen(fold.training), self.spec.width, self.recipe.standardise)
        trainer = MemberTrainer(
            bags=self.bags,
            spec=self.spec,
            recipe=self.recipe,
            standardiser=standardiser.to(self.device),
            objectives=[self._objective(fold.training)] * self.spec.members,
            seed=self.seed,
            checkpoints=self.checkpoints,
            monitor=self.monitor,
        )
        members, resumed_seconds = trainer.train(fold, self.classes, self.site_offset)
        head = HeadModule(self.spec, members, standardiser).cpu()
        if len(fold.validation):
            thresholds = _best_thresholds(self.labels[fold.validation], self._score(head, fold.validation))
        else:
            thresholds = (1 / len(self.classes),) * len(self.classes)
        seconds = time.perf_counter() - started + resumed_seconds
        assert self.spec.link != "identity"
        return Fit(head, Decision(self.classes, thresholds, self.spec.link), seconds)

    def test(self, fold: Fold) -> TestedFit:
        """Fit a head to the fold's training slides, and score its test slides."""
        fit = self.fit(fold)
        probabilities = self._score(fit.head, fold.test)
        predictions = np.array([fit.decision.predict(row) for row in probabilities])
        return TestedFit(fit.head, fit.decision, fit.seconds, probabilities, predictions)

    def measure(self, fold: Fold, fit: TestedFit) -> dict[str, float]:
        """Return the metrics of the fold's test slides."""
        labels = self.labels[fold.test]
        truth, called = (one_hot(numbers, len(self.classes)) for numbers in (labels, fit.predictions))
        return metrics.measure(labels, fit.probabilities, fit.predictions) | measure_rates(truth, called, self.classes)

    def _chosen(self, numbers: Labels) -> list[TrainingBag]:
        return [self.bags[number] for number in numbers.tolist()]

    def _score(self, head: HeadModule, numbers: Labels) -> Probabilities:
        return score_whole_bags(head, self._chosen(numbers), self.device)

    def _with_validation(self, fold: Fold) -> Fold:
        """Return the slides to learn from, and those that pick the epoch and the thresholds, if the recipe has any."""
        if not self.recipe.validate:
            return Fold(fold.training)
        if self._has_every_class(fold.validation):
            return fold
        labels = self.labels[fold.training]
        groups = groups_of([bag.case for bag in self._chosen(fold.training)])
        fewest_of_a_class = min(len(set(groups[labels == number])) for number in range(len(self.classes)))
        if fewest_of_a_class >= 2:
            count = min(VALIDATION_FOLDS, len(set(groups)))
            part_of = assign_folds(labels, groups, self.classes, count, self.seed)
            for part in range(count):
                validation = fold.training[part_of == part]
                if self._has_every_class(validation):
                    return Fold(fold.training[part_of != part], validation=validation)
        raise CattctlError(
            f"A preset validates within each fit, which needs {VALIDATION_FOLDS} patients of every class."
        )

    def _has_every_class(self, numbers: Labels) -> bool:
        return len(set(self.labels[numbers])) == len(self.classes)

    def _objective(self, training: Labels) -> ClassObjective:
        shares = None
        if self.site_offset or self.recipe.balance:
            sites = [bag.case.site if self.site_offset else None for bag in self.bags]
            training_sites = [sites[number] for number in training]
            shares = class_shares(self.labels[training], training_sites, len(self.classes), sites)
        return ClassObjective(self.labels, shares, self.spec.link)


def _best_thresholds(labels: Labels, probabilities: Probabilities) -> tuple[float, ...]:
    """Return, for each class, the middle of the gap where the true positive rate most exceeds the false one."""
    thresholds = []
    for number, scores in enumerate(probabilities.T):
        false_rates, true_rates, cuts = roc_curve(labels == number, scores, drop_intermediate=False)
        gains = true_rates - false_rates
        best = 1 + int(np.argmax(gains[1:]))  # the first cut is infinity
        thresholds.append(float(cuts[best : best + 2].mean()))
    return tuple(thresholds)

"""What the scores of held-out images say of a model: its calibration, its intervals, and how far it can be trusted."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np

from cattctl.aliases import Floats, Labels, Probabilities, Targets
from cattctl.cohort.folds import Fold, image_folds_within, patients_of
from cattctl.engine.bundle.manifest import Decision, Estimate
from cattctl.engine.bundle.tasks import MultiLabel
from cattctl.evaluation import bootstrap
from cattctl.evaluation.calibrate_labels import calibrated_task
from cattctl.evaluation.label_figures import drawn_label_metrics, measure_trust
from cattctl.evaluation.rates import measure_rates
from cattctl.training.cross_validate import CrossValidation
from cattctl.training.images.dataset import ImageSet
from cattctl.training.images.fit import Fit

INNER_FOLDS = 5
ENOUGH_IMAGES = 500  # to calibrate on. With so many for validation, no inner folds are fitted


def inner_folds(data: ImageSet, folds: Sequence[Fold], whole: Fold, seed: int) -> list[Fold]:
    """Return folds within the training images, if the run's own folds hold out too few of those to calibrate on."""
    if not folds or len(whole.validation) >= ENOUGH_IMAGES or _test_most_of(whole, folds):
        return []
    return image_folds_within(data.cases, used_by(whole), INNER_FOLDS, seed)


def used_by(fold: Fold) -> Labels:
    """Return the images that a fold's model learned from or was chosen on."""
    return np.union1d(fold.training, fold.validation)


def _test_most_of(whole: Fold, folds: Sequence[Fold]) -> bool:
    used = used_by(whole)
    tested = [np.isin(used, fold.test) for fold in folds]
    return bool(tested) and np.any(tested, 0).mean() >= 0.5


@dataclass(frozen=True)
class Calibrator:
    """Calibrates any of a run's models, on scores from models that had not learned the scored image."""

    data: ImageSet
    images: Labels
    raw: Probabilities

    @classmethod
    def of(cls, data: ImageSet, folds: Sequence[Fold], fits: Sequence[Fit], whole: Fold, final: Fit) -> Self:
        """Take the folds' test scores, or else the final model's validation scores. A test set leaves no trace."""
        if not _test_most_of(whole, folds):
            return cls(data, whole.validation, np.array(final.validation_probabilities))
        images = np.concatenate([fold.test for fold in folds])
        raw = np.concatenate([fit.probabilities for fit in fits])
        return cls(data, images, raw).without(np.setdiff1d(images, used_by(whole)))

    def without(self, images: Labels) -> Self:
        """Return a calibrator that knows nothing of these images, and so can be tested on them."""
        kept = ~np.isin(self.images, images)
        return replace(self, images=self.images[kept], raw=self.raw[kept])

    def task_for(self, fit: Fit) -> MultiLabel:
        """Return the calibrated task of a model, with its own thresholds."""
        decision = Decision(self.data.labels, tuple(fit.thresholds), "sigmoid", "each")
        return calibrated_task(decision, self.data.targets[self.images], self.raw)


@dataclass(frozen=True)
class TestedImages:
    """What a bundle would answer for some held-out images, beside the truth. Each array has a row for each."""

    patients: Labels
    targets: Targets
    probabilities: Probabilities
    predictions: Targets
    is_uncertain: Targets

    @classmethod
    def of_fold(cls, calibrator: Calibrator, fold: Fold, fit: Fit) -> Self:
        """Answer a fold's test images, with a calibration and bands that were fitted without them."""
        data = calibrator.data
        task = calibrator.without(fold.test).task_for(fit)
        return cls(
            patients=patients_of(data.cases)[fold.test],
            targets=data.targets[fold.test],
            probabilities=task.calibrated(fit.probabilities),
            predictions=task.is_present(fit.probabilities),
            is_uncertain=task.is_uncertain(fit.probabilities),
        )

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Return the rows of all the parts."""
        return cls(*(np.concatenate([getattr(part, column.name) for part in parts]) for column in fields(cls)))

    def trust(self, labels: int | slice = slice(None)) -> dict[str, float]:
        """Return how far the answers can be trusted: those of one label, or of all."""
        columns = np.s_[:, labels]
        return measure_trust(
            self.targets[columns], self.probabilities[columns], self.predictions[columns], self.is_uncertain[columns]
        )

    def figures(self, names: Sequence[str]) -> dict[str, float]:
        """Return the figures of trust, and each label's sensitivity and other rates."""
        return self.trust() | measure_rates(self.targets, self.predictions, names)


def estimates(data: ImageSet, validation: CrossValidation[Fit]) -> dict[str, Estimate]:
    """Return the mAP and each label's average precision, with their 95% intervals."""
    if not validation.folds:
        return {}
    draws = drawn_metrics(data, validation, bootstrap.draw_weights(patients_of(data.cases)))
    drawn = [name for name in validation.summary if name in draws]
    folds = len(validation.folds)
    return {name: bootstrap.estimate_of(validation.summary[name]["mean"], draws[name], folds) for name in drawn}


def drawn_metrics(data: ImageSet, validation: CrossValidation[Fit], weights: Floats) -> dict[str, Floats]:
    """Return the mAP and each label's average precision in each draw of patients, as means over the folds."""
    by_fold = [
        drawn_label_metrics(data.targets[fold.test], fit.probabilities, weights[:, fold.test], data.labels)
        for fold, fit in zip(validation.folds, validation.fits, strict=True)
    ]
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of a draw with no positive in any fold
        return {name: np.nanmean([figures[name] for figures in by_fold], 0) for name in by_fold[0]}

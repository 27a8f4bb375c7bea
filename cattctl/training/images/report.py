"""An image run's report."""

from collections.abc import Sequence

import numpy as np
from sklearn.calibration import calibration_curve
from sklearn.metrics import precision_recall_curve

from cattctl.aliases import Targets
from cattctl.engine.bundle.manifest import Estimate
from cattctl.engine.bundle.tasks import MultiLabel
from cattctl.runs import ImageRun
from cattctl.training.cross_validate import CrossValidation
from cattctl.training.images.fit import Fit
from cattctl.training.images.held_out import Answers
from cattctl.training.report import Points, plot_points, render

CURVE_BINS = 5


def render_report(
    run: ImageRun,
    targets: Targets,
    validation: CrossValidation[Fit],
    answers: Sequence[Answers],
    estimates: dict[str, Estimate],
    final: Fit,
    epochs: int,
) -> str:
    """Return the report's HTML. `answers` are each fold's, and `epochs` those of one fit, with any of fine-tuning."""
    task = MultiLabel(run.decision, run.calibrations, run.unlearned)
    by_label = [Answers.joined(answers).of_label(number) for number in range(targets.shape[1])] if answers else []
    return render(
        "images/report.html",
        run=run,
        summary=validation.summary,
        estimates=estimates,
        thresholds=task.thresholds,
        bands=task.bands,
        trust=[each.figures() for each in by_label],
        reliability=[_calibration_curve(each) for each in by_label],
        curves=_precision_recall_curves(targets, validation),
        learning=[_learning_curve(fit, epochs) for fit in (*validation.fits, final)],
        epochs=epochs,
        positives=targets.sum(0).tolist(),
    )


def _calibration_curve(answers: Answers) -> Points:
    """Return the share of images that have a label, against the probability that they were given."""
    shares, probabilities = calibration_curve(answers.targets, answers.probabilities, pos_label=True, n_bins=CURVE_BINS)
    return plot_points(probabilities, shares)


def _precision_recall_curves(targets: Targets, validation: CrossValidation[Fit]) -> list[Points]:
    """Return each label's curve, over all folds' test images. A label with no positive there has no points."""
    if not validation.folds:
        return []
    tested = np.concatenate([targets[fold.test] for fold in validation.folds])
    probabilities = np.concatenate([fit.probabilities for fit in validation.fits])
    curves = []
    for has_label, scores in zip(tested.T, probabilities.T, strict=True):
        if has_label.any():
            precision, recall, _ = precision_recall_curve(has_label, scores)
            curves.append(plot_points(recall, precision))
        else:
            curves.append([])
    return curves


def _learning_curve(fit: Fit, epochs: int) -> Points:
    """Return the validation mAP by epoch. The first stage of a head that has two is not measured."""
    first_measured = epochs - len(fit.validation_maps) + 1
    return plot_points(np.arange(first_measured, epochs + 1) / epochs, fit.validation_maps)

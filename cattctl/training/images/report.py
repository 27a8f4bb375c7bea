"""An image run's report."""

from collections.abc import Sequence

import numpy as np

from cattctl.engine.bundle.manifest import Estimate
from cattctl.engine.bundle.tasks import MultiLabel
from cattctl.evaluation.class_exhibits import Answers, class_exhibits
from cattctl.evaluation.exhibits import Axis, Exhibit, Line, Plot, Table, figure_files, with_interval
from cattctl.runs import REPORT, ImageRun
from cattctl.training.cross_validate import CrossValidation
from cattctl.training.images.fit import Fit
from cattctl.training.images.held_out import TestedImages
from cattctl.training.report import render

TRUST = {
    "ece": "Calibration error",
    "uncertain": "Share uncertain",
    "wrong_of_certain": "Share wrong, of the rest",
    "uncertainty_auc": "AUC for finding mistakes",
}


def report_files(
    run: ImageRun,
    validation: CrossValidation[Fit],
    tested: Sequence[TestedImages],
    estimates: dict[str, Estimate],
    final: Fit,
    epochs: int,
) -> dict[str, str]:
    """Return the text of the report and of each plot, by its file's name.

    `tested` are each fold's, and `epochs` those of one fit, with any of fine-tuning.
    """
    labels = run.decision.classes
    shown: list[Exhibit] = [_label_table(run, estimates)]
    if tested:
        pooled = TestedImages.joined(tested)
        answers = Answers(
            labels, pooled.targets, pooled.probabilities, pooled.predictions, pooled.patients, are_labels=True
        )
        shown += [_trust_table(labels, pooled), *class_exhibits(answers)]
    shown.append(_learning_plot(validation.fits, final, epochs))
    page = render("images/report.html", run=run, summary=validation.summary, estimates=estimates, shown=shown)
    return {REPORT: page, **figure_files(shown)}


def _label_table(run: ImageRun, estimates: dict[str, Estimate]) -> Table:
    task = MultiLabel(run.decision, run.calibrations, run.unlearned)
    rows = []
    for name, (low, high) in task.bands.items():
        count = sum(name in image.labels for image in run.images)
        estimate = estimates.get(f"ap_{name}")
        precision = with_interval(estimate.value, estimate.interval) if estimate else with_interval(None, None)
        by_chance = count / len(run.images)
        threshold = task.thresholds[name]
        rows.append([name, count, precision, f"{by_chance:.3f}", f"{threshold:.3f}", f"{low:.3f} to {high:.3f}"])
    chosen_on = sum(not (image.learned or image.test_only) for image in run.images)
    note = (
        "The thresholds and the uncertain bands are the final model's, as the probabilities that a result shows. "
        f"The thresholds were chosen on its {chosen_on} validation images."
    )
    return Table("Labels", ["", "Images", "AP (95% interval)", "By chance", "Threshold", "Uncertain"], rows, note)


def _trust_table(labels: Sequence[str], tested: TestedImages) -> Table:
    by_label = [(name, tested.trust(number)) for number, name in enumerate(labels)]
    rows = [
        [name, *(with_interval(figures.get(key), None) for key in TRUST)]
        for name, figures in [*by_label, ("All labels", tested.trust())]
    ]
    note = (
        "Here and below, all folds are pooled. "
        "Each is scored with a calibration and bands that were fitted without its images."
    )
    return Table("Trust", ["", *TRUST.values()], rows, note)


def _learning_plot(fits: Sequence[Fit], final: Fit, epochs: int) -> Plot:
    """Plot the validation mAP by epoch. The first stage of a head that has two is not measured."""
    named = {f"Fold {number}": fit for number, fit in enumerate(fits) if fit is not final} | {"Final model": final}
    lines = []
    for name, fit in named.items():
        measured = np.arange(epochs - len(fit.validation_maps), epochs) + 1
        lines.append(Line(name, measured, fit.validation_maps, "joined"))
    x_axis = Axis.spanning("Epoch", [0, epochs])
    return Plot("learning", "Learning", x_axis, Axis("Validation mAP"), lines, note="Each keeps its best epoch.")

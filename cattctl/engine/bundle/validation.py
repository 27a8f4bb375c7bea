"""How well a model did on cases that it had not learned from, in the words of a report."""

from dataclasses import dataclass

from cattctl.engine.bundle.manifest import Estimate, Manifest, TrainingSummary
from cattctl.engine.bundle.rules import places_for

# The figures that a report gives, by their names in the model card.
REPORTED = {
    "auc": "AUC",
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "pearson": "Pearson's r",
    "r2": "R\N{SUPERSCRIPT TWO}",
    "mae": "Mean absolute error",
    "c_index": "C-index",
}
# An image model's cf1 and of1 are taken at 0.5, which is not where it draws the line.
REPORTED_OF_IMAGES = {"map": "Mean average precision", "tuned_cf1": "Mean F1"}
NONE_MEASURED = "This model's bundle states no validation figures."
NOT_EXTERNAL = "This is not an external validation, and the model may do worse on another laboratory's {}."


@dataclass(frozen=True)
class Validation:
    """A model's figures by their titles, how they were measured, and what its training warned of."""

    figures: dict[str, str]
    method: str
    warnings: tuple[str, ...]


def validation_of(manifest: Manifest) -> Validation:
    """Return what a bundle states of its model's validation. It may be nothing, which `method` then says."""
    summary = manifest.card
    figures: dict[str, str] = {}
    sentences = []
    if summary and (held_out := _held_out_figures(summary, manifest)):
        figures |= held_out
        sentences += _how_held_out(summary, manifest)
    if point := manifest.operating_point:
        figures["Sensitivity"] = describe_estimate(point.sensitivity)
        figures["Specificity"] = describe_estimate(point.specificity)
        origin = "local" if _is_recalibrated(manifest) else "held-out training"
        sentences.append(
            f"Sensitivity and specificity are those of the {origin} patients on whom the threshold was set: "
            f"{point.positives:,} with {point.goal.positive}, and {point.negatives:,} without."
        )
    return Validation(figures, " ".join(sentences) or NONE_MEASURED, summary.warnings if summary else ())


def describe_estimate(estimate: Estimate) -> str:
    """Return a figure with its interval, if it has one."""
    if not estimate.interval:
        return f"{estimate.value:.3f}"
    low, high = estimate.interval
    return f"{estimate.value:.3f} (95% interval {low:.3f} to {high:.3f})"


def describe_metric(summary: TrainingSummary, name: str) -> str:
    """Return a figure's mean over the folds, with its deviation. One split has none."""
    figure = summary.metrics[name]
    places = places_for([figure["mean"]])
    deviation = "" if summary.folds == 1 else f" ± {figure['std']:.{places}f}"
    return f"{figure['mean']:.{places}f}{deviation}"


def _held_out_figures(summary: TrainingSummary, manifest: Manifest) -> dict[str, str]:
    titles = REPORTED_OF_IMAGES if manifest.image else REPORTED
    figures = {title: describe_metric(summary, name) for name, title in titles.items() if name in summary.metrics}
    if summary.sites_held_out_auc:
        figures["AUC, with whole sites held out"] = describe_estimate(summary.sites_held_out_auc)
    return figures


def _how_held_out(summary: TrainingSummary, manifest: Manifest) -> list[str]:
    if summary.folds == 1:
        sentences = ["Measured on one held-out part of the cohort that the model came from."]
    else:
        folds = f"{summary.folds} folds" if summary.folds else "the folds"
        sentences = [f"Cross-validated on the cohort that the model came from: the mean ± SD over {folds}."]
    sentences.append(NOT_EXTERNAL.format("images" if manifest.image else "slides"))
    if manifest.image:
        sentences.append("The figures are of single images, and not of videos.")
    if _is_recalibrated(manifest):
        sentences.append("These held-out figures date from before the model was recalibrated.")
    elif manifest.operating_point:
        sentences.append("The accuracies are at the thresholds of training, which have since been moved.")
    return sentences


def _is_recalibrated(manifest: Manifest) -> bool:
    return bool(manifest.calibration and manifest.calibration.local)

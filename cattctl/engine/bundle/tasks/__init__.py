"""What a model predicts: a class, a value or a risk for a slide, or several labels for an image."""

from cattctl.engine.bundle.manifest import Manifest
from cattctl.engine.bundle.tasks.base import Numbers, Outputs, Prediction, Task, by_class, rounded
from cattctl.engine.bundle.tasks.classification import LEAST_ODDS, Classification
from cattctl.engine.bundle.tasks.multilabel import MultiLabel
from cattctl.engine.bundle.tasks.numeric import NumericTask, Regression, Survival, numeric_task
from cattctl.engine.bundle.upgrade import unlearned_labels

__all__ = [
    "LEAST_ODDS",
    "Classification",
    "MultiLabel",
    "Numbers",
    "NumericTask",
    "Outputs",
    "Prediction",
    "Regression",
    "Survival",
    "Task",
    "by_class",
    "numeric_task",
    "rounded",
    "task_of",
]


def task_of(manifest: Manifest) -> Task:
    """Return the task of a bundle that has a head."""
    if rule := manifest.numeric_rule:
        return numeric_task(rule)
    assert manifest.decision
    if manifest.decision.rule == "each":
        return MultiLabel(manifest.decision, manifest.label_calibrations, unlearned_labels(manifest))
    return Classification(manifest.decision, manifest.calibration)

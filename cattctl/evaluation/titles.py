"""What the reports call each figure."""

from cattctl.evaluation.outcomes import METRIC_NAMES
from cattctl.evaluation.rates import RATES

# The figures by which a model is first judged, the foremost of each task first.
MAIN_METRICS = ("auc", "accuracy", "map", "pearson", "mae", "c_index")

TITLES = METRIC_NAMES | {
    "auc": "AUC",
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "f1": "F1",
    "map": "mAP",
    "ece": "Calibration error",
    "accuracy_of_ok": "Accuracy, without those for review",
    "uncertain": "Share of predictions that are uncertain",
    "wrong_of_certain": "Share of the others that are wrong",
    "uncertainty_auc": "AUC of the uncertainty for mistakes",
}
for _name in ("cp", "cr", "cf1", "op", "or", "of1"):
    TITLES[_name] = f"{_name.upper()} at 0.5"
    TITLES[f"tuned_{_name}"] = f"{_name.upper()} at the model's thresholds"
OF_ONE_CLASS = RATES | {"ap": "AP"}  # Their names go on with the class's, as in ppv_tumour.


def title_of(metric: str) -> str:
    """Return what a person calls the figure that has this name in JSON."""
    kind, _, name = metric.partition("_")
    if kind in OF_ONE_CLASS:
        return f"{OF_ONE_CLASS[kind]} for {name}"
    return TITLES.get(metric, metric)


def is_rate(metric: str) -> bool:
    """Tell whether it is a class's sensitivity, specificity, PPV or NPV."""
    return metric.partition("_")[0] in RATES

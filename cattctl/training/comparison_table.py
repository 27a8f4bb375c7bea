"""The table of a comparison. Each task's rows have the same columns, under the names of its own figures."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cattctl.aliases import Floats, TaskName
from cattctl.engine.bundle.manifest import Estimate
from cattctl.evaluation import bootstrap
from cattctl.evaluation.outcomes import Outcomes
from cattctl.training.bags.run import Trained
from cattctl.training.outcomes.run import TrainedOnOutcomes

AnyTrained = Trained | TrainedOnOutcomes


@dataclass(frozen=True)
class Row:
    """One setting's line of `comparison.csv`. Its figures are means over the seeds and the folds."""

    setting: str
    auc: float | None
    auc_std: float | None  # over all seeds' folds
    difference: float | None  # from the first setting's AUC
    low: float | None  # with `high`, the 95% interval of the difference
    high: float | None
    accuracy: float
    auc_sites_held_out: float | None
    seconds: float


@dataclass(frozen=True)
class RegressionRow:
    """A `Row` for regression, whose settings are compared by Pearson's r."""

    setting: str
    pearson: float | None
    pearson_std: float | None
    difference: float | None
    low: float | None
    high: float | None
    mae: float
    pearson_sites_held_out: float | None
    seconds: float


@dataclass(frozen=True)
class SurvivalRow:
    """A `Row` for survival, whose settings are compared by the C-index."""

    setting: str
    c_index: float | None
    c_index_std: float | None
    difference: float | None
    low: float | None
    high: float | None
    members_share: float  # of the final head's score. At 0, every architecture is the same linear model
    c_index_sites_held_out: float | None
    seconds: float


AnyRow = Row | RegressionRow | SurvivalRow

# Each task's kind of row, the figure that is compared, and the figure beside it.
TABLES: dict[TaskName, tuple[type[AnyRow], str, str]] = {
    "classification": (Row, "auc", "accuracy"),
    "regression": (RegressionRow, "pearson", "mae"),
    "survival": (SurvivalRow, "c_index", "members_share"),
}


def tabulate(task: TaskName, by_setting: dict[str, list[AnyTrained]], weights: Floats) -> list[AnyRow]:
    """Return a row for each setting. All meet the same draws of patients, so what they share cancels in an interval."""
    new_row, main, second = TABLES[task]
    first, *_ = by_setting.values()
    first_mean = _mean(_of_folds(first, main))
    first_draws = _drawn(first, main, weights) if first_mean is not None else None
    folds = len(_of_folds(first[:1], main))
    rows = []
    for setting, by_seed in by_setting.items():
        figures = _of_folds(by_seed, main)
        mean = _mean(figures)
        difference = low = high = None
        if by_seed is not first and mean is not None and first_mean is not None and first_draws is not None:
            difference = mean - first_mean
            draws = _drawn(by_seed, main, weights) - first_draws
            low, high = bootstrap.interval_of_difference(difference, draws, folds) or (None, None)
        deviation = float(np.std(figures)) if figures else None
        beside = _of_folds(by_seed, second) or [run.run.record.training[second] for run in by_seed]
        at_new_sites = _mean([found.value for found in map(_at_new_sites, by_seed) if found])
        seconds = float(np.mean([run.seconds for run in by_seed]))
        rows.append(
            new_row(setting, mean, deviation, difference, low, high, float(np.mean(beside)), at_new_sites, seconds)
        )
    return rows


def _of_folds(by_seed: Sequence[AnyTrained], name: str) -> list[float]:
    """Return a figure of each seed's folds that have it."""
    by_fold = [fold.figures() for run in by_seed if run.held_out for fold in run.held_out.by_fold()]
    return [figures[name] for figures in by_fold if name in figures]


def _drawn(by_seed: Sequence[AnyTrained], name: str, weights: Floats) -> Floats:
    """Return a figure in each draw of patients, as a mean over the seeds."""
    draws = []
    for run in by_seed:
        if isinstance(run.held_out, Outcomes):
            draws.append(run.held_out.drawn(weights)[name])
        elif run.held_out:
            draws.append(bootstrap.drawn_metrics(run.held_out, weights)[name])
    return np.asarray(np.mean(draws, 0))


def _at_new_sites(run: AnyTrained) -> Estimate | None:
    return run.audit.sites_held_out_auc if isinstance(run, Trained) else run.audit.sites_held_out


def _mean(values: Sequence[float]) -> float | None:
    return float(np.mean(values)) if values else None

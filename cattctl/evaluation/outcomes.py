"""Predicted values and risks beside the true outcomes, and their figures in each draw of a bootstrap."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from scipy.stats import rankdata

from cattctl.aliases import Floats, Labels
from cattctl.cohort.cases import Case
from cattctl.evaluation import survival
from cattctl.results import Result

Draws = dict[str, Floats]  # each figure in each draw. It is NaN where a draw cannot give it

METRIC_NAMES = {
    "pearson": "Pearson's r",
    "spearman": "Spearman's rho",
    "r2": "R\N{SUPERSCRIPT TWO}",
    "mae": "Mean absolute error",
    "rmse": "Root mean square error",
    "coverage": "Share within their interval",
    "c_index": "C-index",
}


@dataclass(frozen=True)
class Outcomes(ABC):
    """A row for each case in each fold that tests it. Cases that one model scored are a single fold."""

    main: ClassVar[str]  # the figure by which models are compared
    chance: ClassVar[float]  # that figure, of a model that knows nothing

    cases: Labels
    folds: Labels

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Return the rows of all the parts, in the order of their cases."""
        whole = cls(*(np.concatenate([getattr(part, column.name) for part in parts]) for column in fields(cls)))
        return whole.rows(np.argsort(whole.cases, kind="stable"))

    def rows(self, chosen: NDArray[Any]) -> Self:
        """Return the rows that a mask or a list of numbers chooses."""
        return type(self)(*(getattr(self, column.name)[chosen] for column in fields(self)))

    def by_fold(self) -> list[Self]:
        """Return the rows of each fold."""
        return [self.rows(self.folds == fold) for fold in np.unique(self.folds)]

    def figures(self) -> dict[str, float]:
        """Return the figures of all the rows together, without those that they cannot give."""
        with np.errstate(all="ignore"):
            draws = self._weighted(np.ones((1, len(self.cases))))
        return {name: float(values[0]) for name, values in draws.items() if np.isfinite(values[0])}

    def drawn(self, weights: Floats) -> Draws:
        """Return each figure in each draw, as a mean over the folds. `weights` has a column for each case."""
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            by_fold = [fold._weighted(weights[:, fold.cases]) for fold in self.by_fold()]
            return {name: np.nanmean([draws[name] for draws in by_fold], 0) for name in by_fold[0]}

    @abstractmethod
    def with_scores(self, scores: Floats) -> Self:
        """Return the rows with another predictor's scores. Only their `main` figure then has a meaning."""

    @abstractmethod
    def columns(self) -> dict[str, list[Any]]:
        """Return the columns that a table of predictions has for this task."""

    @abstractmethod
    def _weighted(self, weights: Floats) -> Draws:
        """Return each figure, for each row of weights. `weights` has a column for each of these rows."""


@dataclass(frozen=True)
class Values(Outcomes):
    """A regression's predictions. The ends of an interval are NaN where there is none."""

    main = "pearson"
    chance = 0.0

    truth: Floats
    values: Floats
    low: Floats
    high: Floats

    @classmethod
    def of_results(cls, cases: Sequence[Case], results: Sequence[Result]) -> Self:
        """Return a bundle's results for these cases."""
        return cls(
            np.arange(len(cases)),
            np.zeros(len(cases), int),
            truth=np.array([case.value for case in cases], float),
            values=np.array([result.value for result in results], float),
            low=np.array([result.interval.low if result.interval else None for result in results], float),
            high=np.array([result.interval.high if result.interval else None for result in results], float),
        )

    def with_scores(self, scores: Floats) -> Self:
        """Return the rows with other values."""
        return replace(self, values=scores)

    def columns(self) -> dict[str, list[Any]]:
        """Return the true value, the predicted one, and the ends of its interval."""
        columns = {"label": self.truth, "value": self.values, "low": self.low, "high": self.high}
        return {name: [None if np.isnan(cell) else cell for cell in cells.tolist()] for name, cells in columns.items()}

    def _weighted(self, weights: Floats) -> Draws:
        shares = weights / weights.sum(1, keepdims=True)
        errors = self.truth - self.values
        is_within = (self.low <= self.truth) & (self.truth <= self.high)
        return {
            "pearson": _correlation(self.truth, self.values, shares),
            "spearman": _correlation(rankdata(self.truth), rankdata(self.values), shares),
            "r2": 1 - shares @ errors**2 / _variance(self.truth, shares),
            "mae": shares @ np.abs(errors),
            "rmse": np.sqrt(shares @ errors**2),
            "coverage": shares @ np.where(np.isnan(self.low), np.nan, is_within),
        }


@dataclass(frozen=True)
class Risks(Outcomes):
    """A survival model's predictions."""

    main = "c_index"
    chance = 0.5

    times: Floats
    events: NDArray[np.bool_]
    risks: Floats
    groups: NDArray[np.str_]

    @classmethod
    def of_results(cls, cases: Sequence[Case], results: Sequence[Result]) -> Self:
        """Return a bundle's results for these cases."""
        return cls(
            np.arange(len(cases)),
            np.zeros(len(cases), int),
            times=np.array([case.time for case in cases], float),
            events=np.array([case.event for case in cases], bool),
            risks=np.array([result.risk for result in results], float),
            groups=np.array([result.risk_group for result in results], str),
        )

    def with_scores(self, scores: Floats) -> Self:
        """Return the rows with other risks."""
        return replace(self, risks=scores)

    def columns(self) -> dict[str, list[Any]]:
        """Return the time, the event as 1 or 0, the risk and its group."""
        columns = {"time": self.times, "event": self.events.astype(int), "risk": self.risks, "risk_group": self.groups}
        return {name: cells.tolist() for name, cells in columns.items()}

    def _weighted(self, weights: Floats) -> Draws:
        return {"c_index": survival.c_index(self.times, self.events, self.risks, weights)}


def _variance(values: Floats, shares: Floats) -> Floats:
    """Return the variance in each draw, or NaN where the drawn values are all the same."""
    centred = values - values.mean()
    squares = shares @ centred**2
    variance = squares - (shares @ centred) ** 2
    return np.where(variance > 1e-12 * squares, variance, np.nan)


def _correlation(first: Floats, second: Floats, shares: Floats) -> Floats:
    first = first - first.mean()
    second = second - second.mean()
    covariance = shares @ (first * second) - (shares @ first) * (shares @ second)
    return np.asarray(covariance / np.sqrt(_variance(first, shares) * _variance(second, shares)))

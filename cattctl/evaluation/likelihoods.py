"""Linear models with a ridge penalty: least squares for a value, and Cox's model for a censored time."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cho_factor, cho_solve

from cattctl.aliases import Floats, Labels

MOST_STEPS = 50
SETTLED = 1e-4  # A Newton step that would gain less log-likelihood than this is not taken.
SHORTEST_STEP = 1e-6
LEAST_VARIANCE = 1e-9  # of residuals, for targets with a variance of about 1


class LinearFit(NamedTuple):
    """A model's coefficients, and how well it explains the targets."""

    coefficients: Floats
    log_likelihood: float
    log_evidence: float  # the marginal likelihood, by which penalties can be compared without holding patients out


class Likelihood(Protocol):
    """Some cases' targets. Each case has a weight, and an offset that is added to its score."""

    @property
    def weights(self) -> Floats:
        """How much each case counts."""

    def rows(self, chosen: Labels) -> Self:
        """Return the likelihood of some of the cases."""

    def fit(self, inputs: Floats, penalties: Floats, start: Floats | None = None) -> LinearFit:
        """Fit a coefficient to each column, under that column's penalty. A constant is free, and is not returned."""


@dataclass(frozen=True)
class Gaussian:
    """Values with normal errors of unknown size."""

    values: Floats
    weights: Floats
    offsets: Floats

    def rows(self, chosen: Labels) -> Self:
        """Return the likelihood of some of the cases."""
        return type(self)(self.values[chosen], self.weights[chosen], self.offsets[chosen])

    def fit(self, inputs: Floats, penalties: Floats, start: Floats | None = None) -> LinearFit:
        """Fit ridge regression, which needs no start."""
        columns = np.column_stack([inputs, self.values - self.offsets])
        columns = (columns - np.average(columns, 0, self.weights)) * np.sqrt(self.weights)[:, None]
        inputs = columns[:, :-1]
        targets = columns[:, -1]
        factor = cho_factor(inputs.T @ inputs + np.diag(penalties))
        coefficients = cho_solve(factor, inputs.T @ targets)
        squares = np.square(targets - inputs @ coefficients).sum()
        count = self.weights.sum()

        def profiled(total: float) -> float:
            return float(-(count - 1) / 2 * np.log(total / count + LEAST_VARIANCE))

        penalised = profiled(squares + penalties @ coefficients**2)
        return LinearFit(coefficients, profiled(squares), penalised - _complexity(factor[0], penalties))


@dataclass(frozen=True)
class Cox:
    """Censored times under proportional hazards. Equal times are treated as Breslow does."""

    times: Floats
    events: NDArray[np.bool_]
    weights: Floats
    offsets: Floats

    def rows(self, chosen: Labels) -> Self:
        """Return the likelihood of some of the cases."""
        return type(self)(self.times[chosen], self.events[chosen], self.weights[chosen], self.offsets[chosen])

    def fit(self, inputs: Floats, penalties: Floats, start: Floats | None = None) -> LinearFit:
        """Maximise the penalised partial likelihood by Newton's method."""
        sets = _RiskSets(self)

        def penalised(coefficients: Floats) -> float:
            return sets.log_likelihood(inputs @ coefficients) - float(penalties @ coefficients**2) / 2

        coefficients = np.zeros(len(penalties)) if start is None else start
        for _ in range(MOST_STEPS):
            slope, curvature = sets.derivatives(inputs, inputs @ coefficients)
            slope -= penalties * coefficients
            factor = cho_factor(curvature + np.diag(penalties))
            step = cho_solve(factor, slope)
            if slope @ step / 2 < SETTLED:
                coefficients = coefficients + step
                break
            before = penalised(coefficients)
            length = 1.0
            while length > SHORTEST_STEP and not penalised(coefficients + length * step) > before:
                length /= 2
            coefficients = coefficients + length * step
        log_evidence = penalised(coefficients) - _complexity(factor[0], penalties)
        return LinearFit(coefficients, sets.log_likelihood(inputs @ coefficients), log_evidence)

    def exposures(self, scores: Floats) -> Floats:
        """Return the events that each case would have had by its time at a score of 0, given all cases' scores."""
        sets = _RiskSets(self)
        return np.asarray(np.exp(sets.log_exposures(sets.log_totals(scores)) + self.offsets))


class _RiskSets:
    """For each event, the cases that were still followed. Sums are kept as logs, so that no score overflows."""

    def __init__(self, cox: Cox) -> None:
        self._cox = cox
        self._latest_first = np.argsort(-cox.times, kind="stable")
        failed = np.flatnonzero(cox.events)
        self._failed = failed[np.argsort(cox.times[failed])]
        event_times = cox.times[self._failed]
        # Each risk set is the start of `_latest_first`, up to this place.
        self._ends = np.searchsorted(-cox.times[self._latest_first], -event_times, side="right") - 1
        self._events_seen = np.searchsorted(event_times, cox.times, side="right")

    def log_totals(self, scores: Floats) -> Floats:
        """Return the log of each risk set's total hazard."""
        return np.asarray(np.logaddexp.accumulate(self._log_hazards(scores)[self._latest_first])[self._ends])

    def log_exposures(self, log_totals: Floats) -> Floats:
        """Return the log of Breslow's cumulative hazard at each case's time."""
        jumps = np.log(self._cox.weights[self._failed]) - log_totals
        return np.asarray(np.logaddexp.accumulate(np.append(-np.inf, jumps))[self._events_seen])

    def log_likelihood(self, scores: Floats) -> float:
        """Return the partial log-likelihood."""
        own = (scores + self._cox.offsets)[self._failed]
        return float(self._cox.weights[self._failed] @ (own - self.log_totals(scores)))

    def derivatives(self, inputs: Floats, scores: Floats) -> tuple[Floats, Floats]:
        """Return the log-likelihood's gradient in the coefficients, and the negative of its Hessian."""
        cox = self._cox
        log_hazards = self._log_hazards(scores)
        expected = np.exp(log_hazards + self.log_exposures(self.log_totals(scores)))
        hazards = np.exp(np.maximum(log_hazards - log_hazards.max(), -700))[self._latest_first, None]
        set_means = np.cumsum(hazards * inputs[self._latest_first], 0)[self._ends] / np.cumsum(hazards, 0)[self._ends]
        set_means *= np.sqrt(cox.weights[self._failed, None])
        spread = inputs * np.sqrt(expected)[:, None]
        return inputs.T @ (cox.weights * cox.events - expected), spread.T @ spread - set_means.T @ set_means

    def _log_hazards(self, scores: Floats) -> Floats:
        return np.asarray(scores + self._cox.offsets + np.log(self._cox.weights))


def _complexity(cholesky: Floats, penalties: Floats) -> float:
    """Return what the marginal likelihood charges for the freedom that the penalties leave."""
    return float(np.log(np.diag(cholesky)).sum() - np.log(penalties).sum() / 2)

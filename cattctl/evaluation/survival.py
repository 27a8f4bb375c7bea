"""The statistics of censored times: Harrell's C-index, the Kaplan-Meier curve and the log-rank test."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.stats import chi2, norm

from cattctl.aliases import Floats

Flags = NDArray[np.bool_]


def c_index(times: Floats, events: Flags, risks: Floats, weights: Floats) -> Floats:
    """Return, for each row of `weights`, the share of pairs in which the patient with the higher risk fails first.

    A pair counts if one patient had the event, and the other was followed for longer, or as long and was censored.
    Equal risks count half. The share is NaN if there is no such pair.
    """
    distinct_risks, ranks = np.unique(risks, return_inverse=True)
    outlasting = _RankSums(len(distinct_risks), len(weights))
    by_patient = np.ascontiguousarray(weights.T)
    concordant = np.zeros(len(weights))
    pairs = np.zeros(len(weights))
    order = np.argsort(-times, kind="stable")
    for tied in np.split(order, np.flatnonzero(np.diff(times[order])) + 1):
        failed = tied[events[tied]]
        for patient in tied[~events[tied]]:
            outlasting.add(ranks[patient], by_patient[patient])
        for patient in failed:
            lower = outlasting.below(ranks[patient])
            lower_or_equal = outlasting.below(ranks[patient] + 1)
            concordant += by_patient[patient] * (lower + lower_or_equal) / 2
            pairs += by_patient[patient] * outlasting.total
        for patient in failed:
            outlasting.add(ranks[patient], by_patient[patient])
    return np.asarray(np.divide(concordant, pairs, out=np.full(len(pairs), np.nan), where=pairs > 0))


class _RankSums:
    """The weight at each rank, for all draws at once. It is a Fenwick tree, so the pairs are never listed."""

    def __init__(self, ranks: int, draws: int) -> None:
        self._nodes = np.zeros((ranks + 1, draws))
        self.total = np.zeros(draws)

    def add(self, rank: int, weights: Floats) -> None:
        """Add the weights at a rank."""
        self.total += weights
        node = int(rank) + 1
        while node < len(self._nodes):
            self._nodes[node] += weights
            node += node & -node

    def below(self, rank: int) -> Floats:
        """Return the weight at all lower ranks."""
        found = np.zeros_like(self.total)
        node = int(rank)
        while node:
            found += self._nodes[node]
            node -= node & -node
        return found


class KaplanMeier(NamedTuple):
    """The share with no event at 0 and at each patient's time, with its 95% interval."""

    times: Floats
    survival: Floats
    low: Floats
    high: Floats

    def at(self, times: ArrayLike) -> Floats:
        """Return the share at these times, which must not be negative."""
        return np.asarray(self.survival[np.searchsorted(self.times, times, side="right") - 1])


def kaplan_meier(times: Floats, events: Flags) -> KaplanMeier:
    """Return the curve of one or more patients. The interval is Greenwood's, on the scale of log(-log)."""
    steps = np.union1d([0.0], times)
    remaining = at_risk(times, steps)
    failed = events_at(times, events, steps)
    survival = np.cumprod(1 - failed / remaining, dtype=np.float64)
    with np.errstate(divide="ignore", invalid="ignore"):  # at 1 and at 0, the interval is the curve itself
        variance = np.cumsum(failed / (remaining * (remaining - failed)))
        reach = norm.ppf(0.975) * np.sqrt(variance) / -np.log(survival)
    reach = np.where((survival > 0) & (survival < 1), reach, 0)
    return KaplanMeier(steps, survival, survival ** np.exp(reach), survival ** np.exp(-reach))


def at_risk(times: Floats, moments: ArrayLike) -> NDArray[np.intp]:
    """Count the patients who were followed until each moment, with no earlier event."""
    return np.asarray(len(times) - np.searchsorted(np.sort(times), moments, side="left"))


def events_at(times: Floats, events: Flags, moments: Floats) -> NDArray[np.intp]:
    """Count the events at each moment."""
    failed = np.sort(times[events])
    return np.searchsorted(failed, moments, side="right") - np.searchsorted(failed, moments, side="left")


def log_rank(times: Floats, events: Flags, in_group: Flags, widening: float = 1) -> float | None:
    """Return the p-value of the group's hazard differing from the others', or None if nothing can show it.

    `widening` multiplies the deviation that the statistic is taken to have by chance.
    """
    moments = np.unique(times[events])
    remaining = at_risk(times, moments)
    failed = events_at(times, events, moments)
    share = at_risk(times[in_group], moments) / remaining
    excess = events[in_group].sum() - (failed * share).sum()
    variance = (failed * share * (1 - share) * (remaining - failed) / np.maximum(remaining - 1, 1)).sum()
    if variance == 0:
        return None
    return float(chi2.sf((excess / widening) ** 2 / variance, 1))

"""How far a head departs from its linear model: only as far as held-out patients show the members to help."""

from typing import NamedTuple

import numpy as np

from cattctl.aliases import Floats
from cattctl.evaluation.likelihoods import Likelihood

LEAST_GAIN = 1.35  # in log-likelihood. Members that know nothing gain this much, with the right sign, one time in 20.
PENALTY = 0.25  # on each standardised score. It only keeps the weights finite in a tiny cohort
FAINTEST = 1e-6  # of a score's deviation


class Blend(NamedTuple):
    """The weights of the linear model's score and of the members' mean score."""

    linear: float = 1.0
    members: float = 0.0

    def of(self, linear: Floats, members: Floats) -> Floats:
        """Return the head's scores."""
        return self.linear * linear + self.members * members

    def members_share(self, linear: Floats, members: Floats) -> float:
        """Return how much of the spread of the head's scores is the members'."""
        of_members = self.members * members.std()
        return float(of_members / (of_members + self.linear * linear.std())) if of_members else 0.0


def choose_blend(likelihood: Likelihood, linear: Floats, members: Floats) -> Blend:
    """Weigh the two scores of the likelihood's cases, neither of which came from a model that had seen its case."""
    scores = np.column_stack([linear, members])
    deviations = np.maximum(scores.std(0), FAINTEST)
    scores /= deviations
    alone = _fit_without_negative_weights(likelihood, scores, [0])
    both = max(_fit_without_negative_weights(likelihood, scores, columns) for columns in ([0], [1], [0, 1]))
    gain = both.log_likelihood - alone.log_likelihood
    if gain <= LEAST_GAIN:
        return Blend()
    trust = 1 - LEAST_GAIN / gain
    linear_weight, members_weight = np.array(both.weights) / deviations
    return Blend(float(1 + trust * (linear_weight - 1)), float(trust * members_weight))


class _Weighed(NamedTuple):
    log_likelihood: float
    weights: list[float]


def _fit_without_negative_weights(likelihood: Likelihood, scores: Floats, columns: list[int]) -> _Weighed:
    """Fit a weight to each of these columns. A score runs the wrong way only by chance, so it then gets none."""
    is_used = np.isin([0, 1], columns)
    fit = likelihood.fit(scores * is_used, np.full(2, PENALTY))
    if (fit.coefficients < 0).any():
        fit = likelihood.fit(np.zeros_like(scores), np.full(2, PENALTY))
    return _Weighed(fit.log_likelihood, fit.coefficients.tolist())

"""The linear model of each bag's mean features, which every regression or survival head holds.

Its penalty is not tuned on held-out patients, of whom a cohort has too few. Many penalties are fitted, and the fits
are averaged by their marginal likelihood.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from cattctl.aliases import CheckCancelled, Floats, Labels
from cattctl.errors import CattctlError
from cattctl.evaluation.likelihoods import Likelihood

# How much of the score a principal component is expected to carry: its variance, to one of these powers.
# 1 is ridge regression, and 2 trusts the leading components more.
POWERS = (1, 2)
SIZES = 2.0 ** np.arange(-4, 7)  # the expected deviation of the scores, as a log hazard or in units of the noise
HOPELESS = 5  # Once the log evidence has fallen this far, no larger size is tried.
FAINTEST = 1e-9  # of a component's variance, as a share of the largest


class Linear(NamedTuple):
    """The score of some means is `(means - centre) @ coefficients`."""

    centre: Floats
    coefficients: Floats
    held_out: Floats  # each case's score from a fit to the other parts

    def scores(self, means: Floats) -> Floats:
        """Return a score for each row."""
        return np.asarray((means - self.centre) @ self.coefficients)


def fit_linear(means: Floats, likelihood: Likelihood, parts: Labels, check_cancelled: CheckCancelled) -> Linear:
    """Fit the model to a row of standardised means for each case. `parts` gives each case's part, for `held_out`."""
    centre = np.average(means, 0, likelihood.weights)
    directions, variances = _principal_components(means - centre)
    components = (means - centre) @ directions

    tried = []
    fits = []
    for power in POWERS:
        shares = variances**power / (variances**power).sum()
        start = None
        best = -np.inf
        for size in SIZES:
            check_cancelled()
            penalties = variances / (size**2 * shares)
            fit = likelihood.fit(components, penalties, start)
            tried.append(penalties)
            fits.append(fit)
            start = fit.coefficients
            best = max(best, fit.log_evidence)
            if fit.log_evidence < best - HOPELESS:
                break
    weights = softmax([fit.log_evidence for fit in fits])
    coefficients = weights @ [fit.coefficients for fit in fits]
    typical_penalties = np.exp(weights @ np.log(tried))
    return Linear(centre, directions @ coefficients, _held_out_scores(components, likelihood, typical_penalties, parts))


def _principal_components(centred: Floats) -> tuple[Floats, Floats]:
    """Return a column for each direction in which the rows vary, and the variance along it."""
    _, lengths, directions = np.linalg.svd(centred, full_matrices=False)
    variances = lengths**2 / len(centred)
    if variances[0] < FAINTEST:
        raise CattctlError("Every bag has the same mean features, so there is nothing to learn from.")
    is_kept = variances > FAINTEST * variances[0]
    return directions[is_kept].T, variances[is_kept]


def _held_out_scores(components: Floats, likelihood: Likelihood, penalties: Floats, parts: Labels) -> Floats:
    scores = np.zeros(len(components))
    for part in np.unique(parts):
        others = np.flatnonzero(parts != part)
        fit = likelihood.rows(others).fit(components[others], penalties)
        centre = np.average(components[others], 0, likelihood.weights[others])
        scores[parts == part] = (components[parts == part] - centre) @ fit.coefficients
    return scores

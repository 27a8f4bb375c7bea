"""Fitting a head's standardiser to its training slides."""

from collections.abc import Sequence

import numpy as np
import torch

from cattctl.models.standardiser import Standardiser
from cattctl.training.bags.dataset import TrainingBag


def fit_standardiser(bags: Sequence[TrainingBag], width: int, standardise: bool) -> Standardiser:
    """Return a standardiser in which each bag counts the same. Without `standardise`, it changes nothing."""
    fitted = Standardiser(width)
    if standardise:
        means = [bag.mean for bag in bags]
        variance = np.var(means, 0) + np.mean([bag.variance for bag in bags], 0)
        # Without the typical variance added, a nearly dead feature would become amplified noise, above all in INT8.
        std = np.sqrt(variance + np.median(variance))
        fitted.mean[:] = torch.from_numpy(np.mean(means, 0))
        fitted.std[:] = torch.from_numpy(np.where(std > 0, std, 1))
    return fitted

"""CATT's global dictionary: K-means centroids of the training slides' mean features."""

import numpy as np
from numpy.typing import NDArray
from sklearn.cluster import KMeans

from cattctl.errors import CattctlError

DEFAULT_SIZE = 32
SLIDES_AN_ENTRY = 3  # with fewer, an entry is hardly more than one patient's slide


def default_size(bag_means: NDArray[np.float64]) -> int:
    return max(1, min(DEFAULT_SIZE, len(np.unique(bag_means, axis=0)) // SLIDES_AN_ENTRY))


def build_dictionary(bag_means: NDArray[np.float64], size: int, seed: int) -> NDArray[np.float64]:
    if size > (distinct := len(np.unique(bag_means, axis=0))):
        raise CattctlError(
            f"A dictionary of {size} needs as many distinct training slides, and a fit has {distinct}. "
            "Lower --dictionary-size."
        )
    centres: NDArray[np.float64] = (
        KMeans(size, n_init=10, max_iter=300, random_state=seed).fit(bag_means).cluster_centers_
    )
    return centres

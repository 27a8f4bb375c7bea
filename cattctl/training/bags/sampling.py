"""Choosing the tiles of a large bag that a training step takes.

An even sample would often miss a lesion of a few tiles. So the sample has the tiles that the members score highest,
and each of its other tiles stands for several in the attention. It would also drown such a lesion's faint trace in the
bag's mean, from which learning starts. So those other tiles are moved a little, to give the sample the bag's own mean.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from cattctl.models.aggregators.aggregator import Aggregator
from cattctl.models.aggregators.dsmil import Dsmil
from cattctl.models.standardiser import Standardiser
from cattctl.training.bags.stored import Features

STRONG_SHARE = 1 / 4  # of a sample, at most

Directions = NDArray[np.float32]  # a column for each member and output, along which raw features score higher


class Sample(NamedTuple):
    """Some of a bag's tiles."""

    features: Features  # in their order
    counts: NDArray[np.float32]  # how many of the bag's tiles each stands for


@torch.no_grad()
def scoring_directions(members: Sequence[Aggregator], standardiser: Standardiser) -> Directions | None:
    """Return a copy of the weights by which the members score each tile, or None if they score no single tiles."""
    layers = [standardiser.linear(member.instance.weight) for member in members if isinstance(member, Dsmil)]
    if not layers:
        return None
    return torch.cat([layer.weight for layer in layers]).T.contiguous().cpu().numpy()


def draw_sample(
    features: Features, mean: NDArray[np.float64], size: int, directions: Directions | None, rng: np.random.Generator
) -> Sample:
    """Return `size` of a larger bag's tiles: the strongest along each direction, and a random choice of the rest."""
    is_strong = np.zeros(len(features), bool)
    if directions is not None:
        each = int(size * STRONG_SHARE) // directions.shape[1]
        scores = torch.from_numpy(features) @ torch.from_numpy(directions)
        is_strong[scores.topk(each, dim=0, sorted=False).indices.numpy()] = True
    strong = np.flatnonzero(is_strong)
    others = np.flatnonzero(~is_strong)
    drawn = rng.choice(others, size - len(strong), replace=False)
    rows = np.sort(np.concatenate([strong, drawn]))
    counts = np.where(is_strong[rows], 1, len(others) / len(drawn))
    taken = features[rows]
    missing = mean * len(features) - np.einsum("i,ij->j", counts, taken)
    taken[~is_strong[rows]] += (missing / len(others)).astype(np.float32)
    return Sample(taken, counts.astype(np.float32))

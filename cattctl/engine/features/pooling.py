"""One bag of all of a case's slides. Training and scoring pool them by the same rule."""

from collections.abc import Sequence

import numpy as np

from cattctl.aliases import Floats
from cattctl.engine.features.bag import Bag

PoolKey = tuple[int, str, list[float]]


def pool_key(tiles: int, content_id: str, mean: Floats) -> PoolKey:
    """Return what a case's slides are sorted by: the one with the most tiles comes first.

    Some heads depend on the order of the tiles, so the order of the slides must follow from their content, and never
    from their names or from how they were listed. The mean features come last, since they change with the precision.
    """
    return -tiles, content_id, mean.tolist()


def pooled(bags: Sequence[Bag]) -> Bag:
    """Return one bag with the rows of all, one after another. It has no positions, so no head sorts it again."""
    features = np.concatenate([bag.features for bag in bags])
    precisions = np.concatenate([np.full(len(bag.features), bag.precision) for bag in bags])
    were_encoded = bags[0].numbers is not None
    numbers = np.arange(len(features)) if were_encoded else None
    return Bag(features, numbers=numbers, precisions=precisions, device=bags[0].device)

"""What an image bundle's graph gives for an image."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float32]


class Row(NamedTuple):
    """Each part's first axis is the labels', after those of any batch."""

    logits: Values
    uncertainty: Values
    maps: Values

    @classmethod
    def unpacked(cls, rows: Values, labels: int) -> Self:
        logits, uncertainty, maps = np.split(rows, (labels, 2 * labels), -1)
        return cls(logits, uncertainty, maps.reshape(*logits.shape, -1))

    @property
    def probabilities(self) -> Values:
        return np.exp(-np.logaddexp(0, -self.logits), dtype=np.float32)

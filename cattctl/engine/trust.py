"""What a bundle knows about when to believe itself. docs/trust.md gives the methods."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Link = Literal["softmax", "sigmoid"]
SUREST = 1e-7  # float32 knows nothing closer to 1


def log_odds(probabilities: ArrayLike) -> Floats:
    clipped = np.asarray(probabilities, float).clip(SUREST, 1 - SUREST)
    return np.asarray(np.log(clipped / (1 - clipped)))


def lead(probabilities: ArrayLike, thresholds: ArrayLike, winner: int) -> float:
    """How clear a call is, in log-odds. With two classes it is the distance from the threshold."""
    margins = log_odds(probabilities) - log_odds(thresholds)
    return float(margins[winner] - np.delete(margins, winner).max()) / 2


@dataclass(frozen=True)
class Calibration:
    """Each logit is multiplied by `scale`, and gets its offset. A call whose lead is under `band` is uncertain."""

    scale: float
    offsets: tuple[float, ...]
    band: float
    slides: int
    local: bool = False  # whether a site's own slides gave it, in place of the training folds
    figures: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.scale <= 0:
            raise ValueError("a calibration's scale must be above 0")

    def apply(self, probabilities: ArrayLike, link: Link) -> Floats:
        if link == "sigmoid":
            return np.asarray((1 + np.tanh((self.scale * log_odds(probabilities) + self.offsets) / 2)) / 2)
        logits = self.scale * np.log(np.maximum(probabilities, SUREST, dtype=float)) + self.offsets
        weights = np.exp(logits - logits.max(-1, keepdims=True))
        return np.asarray(weights / weights.sum(-1, keepdims=True))


@dataclass(frozen=True)
class Reference:
    """Where the mean features of a cohort's slides lie. It holds no one slide's."""

    centre: tuple[float, ...]
    reach: tuple[float, ...]

    def __post_init__(self) -> None:
        if len(self.centre) != len(self.reach) or min(self.reach, default=0) <= 0:
            raise ValueError("a reference needs a reach above 0 for each feature")

    def novelty(self, means: ArrayLike) -> Floats:
        """Above 1, a slide is unlike them."""
        return np.asarray(np.sqrt(np.square(np.subtract(means, self.centre) / self.reach).mean(-1)))


@dataclass(frozen=True)
class Card:
    """What a model learned from, and how it did on what it had not seen."""

    cases: int
    by_class: dict[str, int]
    metrics: dict[str, dict[str, float]]
    folds: int | None = None
    patients: int | None = None
    sites: int | None = None

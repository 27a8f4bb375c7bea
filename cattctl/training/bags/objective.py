"""What a fit's members minimise."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from cattctl.aliases import Floats, Labels
from cattctl.models.aggregators.aggregator import Logits
from cattctl.training.losses import Shares, classification_loss, regression_losses, survival_losses


class Objective(Protocol):
    """A task's loss. It is a mean over bags, so that a batch can be taken in parts."""

    def loss(self, logits: Logits, numbers: list[int]) -> Tensor:
        """Return the mean loss of a member's logits for the bags with these numbers."""


@dataclass(frozen=True)
class ClassObjective:
    """The cross-entropy of each bag's class."""

    labels: Labels
    shares: Shares | None  # what is known of each label without looking at the slide
    link: str

    def loss(self, logits: Logits, numbers: list[int]) -> Tensor:
        shares = None if self.shares is None else self.shares[numbers]
        return classification_loss(logits.streams, self.labels[numbers], shares, self.link)


@dataclass(frozen=True)
class ValueObjective:
    """The error of each bag's value. A bag whose weight is 0 teaches the member nothing."""

    values: Floats
    weights: Floats

    def loss(self, logits: Logits, numbers: list[int]) -> Tensor:
        scores = torch.cat(logits.streams, 1)
        values, weights = _columns_like(scores, numbers, self.values, self.weights)
        return (weights * regression_losses(scores, values)).mean()


@dataclass(frozen=True)
class HazardObjective:
    """The likelihood of each bag's censored time. A bag whose weight is 0 teaches the member nothing."""

    events: Floats
    exposures: Floats
    weights: Floats

    def loss(self, logits: Logits, numbers: list[int]) -> Tensor:
        scores = torch.cat(logits.streams, 1)
        events, exposures, weights = _columns_like(scores, numbers, self.events, self.exposures, self.weights)
        return (weights * survival_losses(scores, events, exposures)).mean()


def _columns_like(scores: Tensor, numbers: list[int], *arrays: Floats) -> list[Tensor]:
    return [torch.from_numpy(array[numbers, None]).to(scores) for array in arrays]

"""What a fit's members minimise."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from cattctl.aliases import Labels
from cattctl.models.aggregators.aggregator import Logits
from cattctl.training.losses import Shares, classification_loss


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

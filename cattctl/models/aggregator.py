"""What every architecture that pools a bag offers, in training and once folded for export."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Graft:
    """The choices that the CATT paper leaves open. docs/models.md explains them."""

    size: int = 32
    combine: Literal["concat", "add", "sub"] = "concat"
    pool: Literal["host", "mean", "critical"] = "host"
    shared: bool = False
    scaled: bool = True
    learn_dictionary: bool = False


class Logits(NamedTuple):
    """(bags, outputs) each. `instance` is the strongest tile's, in an architecture that scores tiles too."""

    bag: Tensor
    instance: Tensor | None = None


class Explained(NamedTuple):
    """One bag's logits, and where they came from."""

    logits: Logits
    evidence: Tensor  # (tiles, outputs): sums to the bag logit, less its bias
    critical: Tensor | None = None  # (outputs,)
    dictionary: Tensor | None = None  # (outputs, entries)


class Aggregator(nn.Module, ABC):
    @abstractmethod
    def forward(self, bags: Tensor, padding: Tensor | None = None) -> Logits:
        """`bags` is (bags, tiles, width). `padding` is (bags, tiles), and True past each bag's end."""

    @abstractmethod
    def fold(self, mean: Tensor, std: Tensor) -> nn.Module:
        """A module from one raw bag to `Explained`, with the standardisation and all constants multiplied out.

        Call it on a float64 copy.
        """


def linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    layer.weight, layer.bias = nn.Parameter(weight.detach().clone()), nn.Parameter(bias.detach().clone())
    return layer


def on_raw_features(weight: Tensor, bias: Tensor | None, mean: Tensor, std: Tensor) -> nn.Linear:
    """The layer that gives on raw features what (weight, bias) gives on standardised ones."""
    scaled = weight / std
    return linear(scaled, (torch.zeros(()) if bias is None else bias) - scaled @ mean)

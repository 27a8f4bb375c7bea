"""The affine map from raw features to the ones that an aggregator sees."""

import copy

import torch
from torch import Tensor, nn


class Standardiser(nn.Module):
    """Standardises, removes the `erased` orthonormal directions, and standardises what is left."""

    mean: Tensor
    std: Tensor
    erased: Tensor
    remaining_std: Tensor

    def __init__(self, width: int, erased: int = 0) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("std", torch.ones(width))
        self.register_buffer("erased", torch.zeros(erased, width))
        self.register_buffer("remaining_std", torch.ones(width))

    def forward(self, features: Tensor) -> Tensor:
        standard = (features - self.mean) / self.std
        return self._erase(standard) / self.remaining_std if len(self.erased) else standard

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
        """The layer that gives on raw features what (weight, bias) gives on standardised ones."""
        raw = self._erase(weight / self.remaining_std) / self.std
        return linear(raw, (0 if bias is None else bias) - raw @ self.mean)

    def before(self, layers: nn.Sequential) -> nn.Sequential:
        """The same for a network whose first layer, if it has any, is linear."""
        folded = copy.deepcopy(layers)
        if len(layers) and isinstance(first := layers[0], nn.Linear):
            folded[0] = self.linear(first.weight, first.bias)
        return folded

    def _erase(self, rows: Tensor) -> Tensor:
        return rows - rows @ self.erased.T @ self.erased


def linear(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=bias is not None, device="meta")
    layer.weight = nn.Parameter(weight.detach().clone())
    if bias is not None:
        layer.bias = nn.Parameter(bias.detach().clone())
    return layer

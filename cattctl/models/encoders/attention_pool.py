"""How CONCH pools a ViT's tokens: one learned query attends to them all."""

import torch
from torch import Tensor, nn

HEADS = 8


class AttentionPool(nn.Module):
    """From tokens of `token_width` to one vector of `width`. CONCH 1.5 is CONCH without this part's biases."""

    def __init__(self, token_width: int, width: int, bias: bool) -> None:
        super().__init__()
        self.query = nn.Parameter(torch.randn(1, width))
        self.query_norm = nn.LayerNorm(width)
        self.token_norm = nn.LayerNorm(token_width)
        self.to_query = nn.Linear(width, width, bias)
        self.to_key = nn.Linear(token_width, width, bias)
        self.to_value = nn.Linear(token_width, width, bias)
        self.out = nn.Linear(width, width, bias)
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens: Tensor) -> Tensor:
        normed = self.token_norm(tokens)
        query = _in_float(self.to_query, self.query_norm(self.query)).reshape(HEADS, 1, -1)
        keys = self.to_key(normed).unflatten(2, (HEADS, -1)).transpose(1, 2)  # (batch, heads, tokens, a head's width)
        values = self.to_value(normed).unflatten(2, (HEADS, -1)).transpose(1, 2)
        attention = (query * query.shape[-1] ** -0.5 @ keys.mT).softmax(-1)
        pooled: Tensor = self.norm(_in_float(self.out, (attention @ values).flatten(1)))
        return pooled


def _in_float(layer: nn.Linear, rows: Tensor) -> Tensor:
    """Apply a layer without calling it, which keeps it out of INT8. With one row a tile, it would gain no speed."""
    return nn.functional.linear(rows, layer.weight, layer.bias)

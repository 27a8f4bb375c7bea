"""DSMIL (Li, Li and Eliceiri, 2021), with or without the CATT branch."""

import torch
from torch import Tensor, nn

from cattctl.models.aggregator import Aggregator, Explained, Graft, Logits, linear, on_raw_features
from cattctl.models.catt import Catt

QUERY = 128
SCALE = QUERY**-0.5


class Dsmil(Aggregator):
    def __init__(self, width: int, outputs: int, graft: Graft | None = None) -> None:
        super().__init__()
        self.instance = nn.Linear(width, outputs)
        self.query_in, self.query_out = nn.Linear(width, QUERY), nn.Linear(QUERY, QUERY)
        self.catt = Catt(graft, width, width) if graft else None
        # Each logit reads every class's row.
        self.classifier = nn.Linear(outputs * width * (2 if graft and graft.combine == "concat" else 1), outputs)

    def query(self, features: Tensor) -> Tensor:
        return torch.tanh(self.query_out(torch.relu(self.query_in(features))))

    def forward(self, bags: Tensor, padding: Tensor | None = None) -> Logits:
        hidden = 0.0 if padding is None else torch.where(padding, -torch.inf, 0.0)[:, None]
        strongest, critical = (self.instance(bags).mT + hidden).max(-1)
        queries = self.query(bags)
        attention = (SCALE * queries.take_along_dim(critical[..., None], 1) @ queries.mT + hidden).softmax(-1)
        pooled = attention @ bags
        if self.catt:
            keys, values = self._keys_and_values(self.catt)
            entries = ((queries if self.catt.graft.shared else bags) @ keys).softmax(-1)
            weights = _tile_weights(self.catt.graft, attention, critical, hidden)
            pooled = self.catt.combine(pooled, weights @ entries @ values)
        return Logits(self.classifier(pooled.flatten(1)), strongest)

    def _keys_and_values(self, catt: Catt) -> tuple[Tensor, Tensor]:
        return (SCALE * self.query(catt.dictionary).T, catt.dictionary) if catt.graft.shared else catt.keys_and_values()

    def fold(self, mean: Tensor, std: Tensor) -> nn.Module:
        return FoldedDsmil(self, mean, std)


class FoldedDsmil(nn.Module):
    """The classifier is applied to each tile before pooling, which gives the same logits and each tile's share."""

    def __init__(self, host: Dsmil, mean: Tensor, std: Tensor) -> None:
        super().__init__()
        outputs = host.classifier.out_features
        self.instance = on_raw_features(host.instance.weight, host.instance.bias, mean, std)
        self.query_in = on_raw_features(host.query_in.weight, host.query_in.bias, mean, std)
        self.query_out = linear(host.query_out.weight, host.query_out.bias)
        self.bias = nn.Parameter(host.classifier.bias.detach().clone())
        self.graft = host.catt.graft if host.catt else None
        local = host.classifier.weight.reshape(outputs * outputs, -1)
        if host.catt:
            local, global_ = host.catt.split(local)
            keys, values = host._keys_and_values(host.catt)
            self.entry_votes = nn.Parameter((values @ global_.T).detach())
            if host.catt.graft.shared:
                self.keys = linear(keys.T, keys.new_zeros(keys.shape[1]))
            else:
                self.keys = on_raw_features(keys.T, None, mean, std)
        self.votes = on_raw_features(local, None, mean, std)

    def forward(self, bag: Tensor) -> Explained:
        instance = self.instance(bag)
        critical = instance.argmax(0)
        queries = torch.tanh(self.query_out(torch.relu(self.query_in(bag))))
        attention = (SCALE * queries.index_select(0, critical) @ queries.T).softmax(-1)
        evidence, dictionary = _shares(self.votes(bag), attention), None
        if self.graft:
            entries = self.keys(queries if self.graft.shared else bag).softmax(-1)
            weights = _tile_weights(self.graft, attention, critical)
            evidence, dictionary = evidence + _shares(entries @ self.entry_votes, weights), weights @ entries
        return Explained(Logits(self.bias + evidence.sum(0), instance.amax(0)), evidence, critical, dictionary)


def _tile_weights(graft: Graft, attention: Tensor, critical: Tensor, hidden: Tensor | float = 0.0) -> Tensor:
    """(..., outputs, tiles): how the global branch pools the tiles."""
    if graft.pool == "mean":
        return (torch.zeros_like(attention) + hidden).softmax(-1)
    if graft.pool == "critical":
        return (torch.arange(attention.shape[-1], device=attention.device) == critical[..., None]).to(attention.dtype)
    return attention


def _shares(votes: Tensor, weights: Tensor) -> Tensor:
    """Votes (tiles, outputs x rows), weighted by (rows, tiles) and summed over the rows."""
    return (votes.reshape(-1, len(weights), len(weights)) * weights.T[:, None]).sum(-1)

"""Gated attention pooling (Ilse, Tomczak and Welling, 2018), which is also what CLAM scores with."""

import copy

from torch import Tensor, nn

from cattctl.models.aggregators.aggregator import Aggregator, Bags, Explained, FoldedReadout, Logits
from cattctl.models.aggregators.causal_branches import CausalBranch
from cattctl.models.standardiser import Standardiser, linear

DROPOUT = 0.25


class Abmil(Aggregator):
    """Attention pooling with `rows` attention maps. CLAM-MB has one for each class.

    `depth` is the number of layers that embed a tile.
    """

    def __init__(
        self,
        width: int,
        outputs: int,
        branch: CausalBranch | None = None,
        embedding: int = 512,
        hidden: int = 256,
        gated: bool = True,
        rows: int = 1,
        depth: int = 1,
    ) -> None:
        super().__init__(width, outputs, branch, embedding, rows)
        self.embed = nn.Sequential(nn.Linear(width, embedding), nn.ReLU(), nn.Dropout(DROPOUT))
        for _ in range(depth - 1):
            self.embed.extend([nn.Linear(embedding, embedding), nn.ReLU(), nn.Dropout(DROPOUT)])
        self.attention = _AttentionScores(embedding, hidden, rows, gated)

    def forward(self, bags: Bags) -> Logits:
        values = self.embed(bags.tiles)
        outside = bags.outside()
        attention = (self.attention(values) + outside).softmax(-1)
        causal = None
        if self.branch and self.catt:
            keys, entries = self.catt.keys_and_values()
            weights = self.branch.tile_weights(attention, outside)
            causal = weights @ (bags.tiles @ keys).softmax(-1) @ entries
        return self.classify(attention @ values, causal)

    def fold(self, standardiser: Standardiser) -> nn.Module:
        return _FoldedAbmil(self, standardiser)


class _AttentionScores(nn.Module):
    """Each tile's score before the softmax: (rows, tiles)."""

    def __init__(self, width: int, hidden: int, rows: int, gated: bool) -> None:
        super().__init__()
        self.content = nn.Sequential(nn.Linear(width, hidden), nn.Tanh(), nn.Dropout(DROPOUT))
        self.gate = nn.Sequential(nn.Linear(width, hidden), nn.Sigmoid(), nn.Dropout(DROPOUT)) if gated else None
        self.score = nn.Linear(hidden, rows)

    def forward(self, values: Tensor) -> Tensor:
        hidden = self.content(values)
        if self.gate:
            hidden = hidden * self.gate(values)
        scores: Tensor = self.score(hidden)
        return scores.T


class _FoldedAbmil(nn.Module):
    def __init__(self, abmil: Abmil, standardiser: Standardiser) -> None:
        super().__init__()
        self.embed = standardiser.before(abmil.embed)
        self.attention = copy.deepcopy(abmil.attention)
        self.keys = None
        entries = None
        if abmil.catt:
            keys, entries = abmil.catt.keys_and_values()
            self.keys = standardiser.linear(keys.T)
        self.readout = FoldedReadout(abmil, linear, entries)

    def forward(self, bag: Tensor) -> Explained:
        values = self.embed(bag)
        attention = self.attention(values).softmax(-1)
        entry_scores = self.keys(bag) if self.keys else None
        return self.readout.forward(values, attention, entry_scores)

"""What every architecture that pools a bag offers, in training and once folded for export."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from cattctl.models.aggregators.causal_branches import Catt, CausalBranch, Ibmil
from cattctl.models.standardiser import Standardiser


class Bags(NamedTuple):
    """Several bags, one after another in `tiles`, so that no work goes to padding."""

    tiles: Tensor
    sizes: list[int]
    counts: Tensor | None = None  # how many tiles each one stands for, in a sample that favours some tiles

    def outside(self) -> Tensor:
        """Return what to add to scores so that each bag sees only its own tiles: (bags, 1, tiles)."""
        numbers = torch.arange(len(self.sizes))
        owners = numbers.repeat_interleave(torch.tensor(self.sizes))
        return torch.where(owners == numbers[:, None, None], 0.0, -torch.inf).to(self.tiles)


class Logits(NamedTuple):
    """What an aggregator gives for some bags."""

    bag: Tensor  # (bags, outputs)
    instance: Tensor | None = None  # the strongest tile's, in an architecture that scores tiles too
    pooled: Tensor | None = None  # (bags, rows, width): the aggregator's own vectors, without the causal branch's

    @property
    def streams(self) -> list[Tensor]:
        """The bag's logits, and the strongest tile's if there are any."""
        if self.instance is None:
            return [self.bag]
        return [self.bag, self.instance]


class Explained(NamedTuple):
    """One bag's logits, and where they came from."""

    logits: Logits
    evidence: Tensor  # (tiles, outputs): each tile's share of the bag's logit
    attention: Tensor  # (tiles,): in proportion to each tile's weight in the pooling
    critical: Tensor | None = None  # (outputs,): the number of the tile that scores highest
    dictionary: Tensor | None = None  # (rows, entries): the bag's attention to CATT's entries


class Aggregator(nn.Module, ABC):
    """A network that pools a bag into `rows` vectors, and classifies them with one linear layer.

    A causal branch gives that layer a second vector for each row.
    """

    ordered: ClassVar[bool] = False  # whether the order of the tiles matters

    def __init__(self, width: int, outputs: int, branch: CausalBranch | None, pooled_width: int, rows: int = 1) -> None:
        super().__init__()
        self.branch = branch
        self.rows = rows
        self.catt = Catt(branch, width, pooled_width) if branch and branch.method == "catt" else None
        self.ibmil = Ibmil(branch.size, pooled_width) if branch and branch.method == "ibmil" else None
        vectors_per_row = 2 if branch and branch.combine == "concat" else 1
        self.classifier = nn.Linear(rows * vectors_per_row * pooled_width, outputs)

    @abstractmethod
    def forward(self, bags: Bags) -> Logits:
        """Return the logits of some bags of standardised features."""

    @abstractmethod
    def fold(self, standardiser: Standardiser) -> nn.Module:
        """Return a module from one raw bag to `Explained`, with all constants multiplied out.

        Call it on a float64 copy, so that folding loses no digits.
        """

    def classify(self, pooled: Tensor, causal: Tensor | None = None, instance: Tensor | None = None) -> Logits:
        """Return the logits of the pooled vectors. `causal` is CATT's vectors; IBMIL's are worked out here."""
        if self.ibmil:
            causal = self.ibmil(pooled)
        joined = pooled
        if self.branch:
            assert causal is not None
            joined = self.branch.join(pooled, causal)
        return Logits(self.classifier(joined.flatten(1)), instance, pooled)

    def classifier_halves(self) -> tuple[Tensor, Tensor]:
        """Return the classifier's weights on the pooled vector and on the causal one: (outputs x rows, width) each."""
        weight = self.classifier.weight.reshape(self.classifier.out_features * self.rows, -1)
        if self.branch:
            return self.branch.split(weight)
        return weight, torch.zeros_like(weight)


class FoldedReadout(nn.Module):
    """The classifier of an aggregator that pools by attention, applied to each tile before the pooling.

    That gives the same logits, and each tile's share of them.

    Args:
        aggregator: The trained aggregator.
        on_values: Makes a layer that reads the values as the folded aggregator gives them.
        entries: The values of CATT's dictionary (U), if it has one.
    """

    def __init__(
        self, aggregator: Aggregator, on_values: Callable[..., nn.Linear], entries: Tensor | None = None
    ) -> None:
        super().__init__()
        pooled_weight, causal_weight = aggregator.classifier_halves()
        self.branch = aggregator.branch
        self.votes = on_values(pooled_weight)
        self.bias = nn.Parameter(aggregator.classifier.bias.detach().clone())
        self.back_door = None
        if aggregator.ibmil:
            self.back_door = on_values(*aggregator.ibmil.scores())
            entries = aggregator.ibmil.dictionary
        if entries is not None:
            self.entry_votes = nn.Parameter((entries @ causal_weight.T).detach())

    def forward(
        self, values: Tensor, attention: Tensor, entry_scores: Tensor | None = None, critical: Tensor | None = None
    ) -> Explained:
        """Explain one bag, given its tiles' values and attention and, for CATT, their scores for each entry."""
        evidence = _shares(self.votes(values), attention)
        dictionary = None
        if self.back_door:
            mix = (attention @ self.back_door(values)).softmax(-1)
            rows, entries = mix.shape
            votes = (self.entry_votes.reshape(entries, -1, rows) * mix.T[:, None]).sum(0)
            evidence = evidence + attention.T @ votes.T
        elif self.branch and entry_scores is not None:
            entry_attention = entry_scores.softmax(-1)
            weights = self.branch.tile_weights(attention, critical=critical)
            evidence = evidence + _shares(entry_attention @ self.entry_votes, weights)
            dictionary = weights @ entry_attention
        logits = Logits(self.bias + evidence.sum(0))
        return Explained(logits, evidence, attention.mean(0), critical, dictionary)


def _shares(votes: Tensor, weights: Tensor) -> Tensor:
    """Multiply votes (tiles, outputs x rows) by weights (rows, tiles), and sum over the rows."""
    rows = weights.shape[0]
    outputs = votes.shape[1] // rows
    return (votes.reshape(-1, outputs, rows) * weights.T[:, None]).sum(-1)

"""The plainest baselines: a linear classifier on the mean, or on each feature's maximum."""

import copy

import torch
from torch import Tensor, nn

from cattctl.models.aggregators.aggregator import Aggregator, Bags, Explained, FoldedReadout, Logits
from cattctl.models.standardiser import Standardiser


class MeanPooling(Aggregator):
    """A linear classifier on the bag's mean."""

    def __init__(self, width: int, outputs: int, branch: None = None) -> None:
        super().__init__(width, outputs, branch, width)

    def forward(self, bags: Bags) -> Logits:
        even_weights = bags.outside().softmax(-1)
        return self.classify(even_weights @ bags.tiles)

    def fold(self, standardiser: Standardiser) -> nn.Module:
        return _FoldedMean(self, standardiser)


class MaxPooling(MeanPooling):
    """A linear classifier on each feature's maximum over the bag."""

    def forward(self, bags: Bags) -> Logits:
        maxima = [bag.amax(0, keepdim=True) for bag in bags.tiles.split(bags.sizes)]
        return self.classify(torch.stack(maxima))

    def fold(self, standardiser: Standardiser) -> nn.Module:
        return _FoldedMax(self, standardiser)


class _FoldedMean(nn.Module):
    def __init__(self, pooling: MeanPooling, standardiser: Standardiser) -> None:
        super().__init__()
        self.readout = FoldedReadout(pooling, standardiser.linear)

    def forward(self, bag: Tensor) -> Explained:
        even_weights = torch.zeros_like(bag[:, :1]).T.softmax(-1)
        return self.readout.forward(bag, even_weights)


class _FoldedMax(nn.Module):
    """A feature's evidence goes to the tile that holds its maximum. Tiles that tie share it."""

    def __init__(self, pooling: MaxPooling, standardiser: Standardiser) -> None:
        super().__init__()
        self.standardiser = standardiser
        self.classifier = copy.deepcopy(pooling.classifier)

    def forward(self, bag: Tensor) -> Explained:
        tiles = self.standardiser(bag)
        maxima = tiles.amax(0)
        holds_maximum = (tiles == maxima).to(bag.dtype)
        shares = self.classifier.weight * maxima / holds_maximum.sum(0)
        evidence = holds_maximum @ shares.T
        return Explained(Logits(self.classifier(maxima)), evidence, attention=holds_maximum.sum(1))

"""The baselines in which each label has a token that questions the image: Q2L, C-Tran, TS-Former and TA-DCL."""

import math

import torch
from torch import Tensor, nn

from cattctl.models.multilabel.parts import (
    Attend,
    ImageHead,
    Layer,
    Readout,
    Scores,
    Shape,
    binary_loss,
    for_each_image,
    layers,
)
from cattctl.models.multilabel.spec import ImageSpec

MOST_REVEALED, CONTRAST = 0.75, 0.7


class _Queried(ImageHead):
    def __init__(self, spec: ImageSpec, shape: Shape) -> None:
        super().__init__(spec, shape)
        self.embeddings = nn.Parameter(torch.randn(spec.labels, shape.width))
        self.norm, self.readout = nn.LayerNorm(shape.width), Readout(spec.labels, shape.width)


class Q2l(_Queried):
    """Query2Label."""

    positions: Tensor

    def __init__(self, spec: ImageSpec, shape: Shape) -> None:
        super().__init__(spec, shape)
        self.encoder, self.decoder = Layer(shape.width, 4 * shape.width), layers(2, shape.width, 4 * shape.width)
        self.register_buffer("positions", _sine_positions(shape.side, shape.width), persistent=False)

    def scores(self, states: Tensor) -> Scores:
        features = self.feature_map(states)
        memory, _ = self.encoder(features, features, self.positions, self.positions)
        labels = for_each_image(torch.zeros_like(self.embeddings), features)
        for layer in self.decoder:
            labels, attention = layer(labels, memory, self.embeddings, self.positions)
        return Scores(self.readout(self.norm(labels)), attention)

    def loss(self, states: Tensor, targets: Tensor) -> Tensor:
        logits = self.scores(states).logits
        return (binary_loss(logits, targets) * (targets + (1 - targets) * logits.sigmoid().square())).mean()


class Ctran(_Queried):
    """The Classification Transformer."""

    def __init__(self, spec: ImageSpec, shape: Shape) -> None:
        super().__init__(spec, shape)
        self.encoder = layers(3, shape.width, shape.width)
        self.negative, self.positive = (nn.Parameter(torch.randn(shape.width)) for _ in range(2))

    def scores(self, states: Tensor, told: Tensor | float = 0.0) -> Scores:
        features, count = self.feature_map(states), self.spec.labels
        tokens = self.norm(torch.cat([for_each_image(self.embeddings, features) + told, features], 1))
        for number, layer in enumerate(self.encoder, 1):  # nothing reads the last layer's image rows
            tokens, attention = layer(tokens[:, :count] if number == len(self.encoder) else tokens, tokens)
        maps = attention[:, :, count:]
        return Scores(self.readout(tokens), maps / (maps.sum(-1, keepdim=True) + 1e-30))

    def loss(self, states: Tensor, targets: Tensor) -> Tensor:
        counts = torch.randint_like(targets[:, :1], int(MOST_REVEALED * self.spec.labels) + 1)
        revealed = torch.rand_like(targets).argsort(1) < counts
        told = revealed[..., None] * torch.where(targets[..., None] > 0, self.positive, self.negative)
        return binary_loss(self.scores(states, told).logits, targets)[~revealed].mean()


class Tsformer(ImageHead):
    """The two-stream transformer, with learned label embeddings."""

    def __init__(self, spec: ImageSpec, shape: Shape) -> None:
        super().__init__(spec, shape)
        self.embeddings = nn.Parameter(torch.randn(spec.labels, shape.width))
        self.stream = nn.ModuleList(_CrossLayer(shape.width) for _ in range(shape.levels))
        self.readout = Readout(spec.labels, shape.width)

    @staticmethod
    def levels(spec: ImageSpec, depth: int) -> int:
        if spec.start_depth >= depth:
            raise ValueError(f"it has {depth} blocks, so the start depth must be under that")
        return depth - spec.start_depth

    def scores(self, states: Tensor) -> Scores:
        labels, maps = for_each_image(self.embeddings, states), []
        for layer, tokens in zip(self.stream, self.patches(states).unbind(1), strict=True):
            labels, attention = layer(labels, tokens)
            maps.append(attention)
        return Scores(self.readout(labels), torch.stack(maps).mean(0))


class _CrossLayer(nn.Module):
    """With one head, the tokens' key and value maps can be applied on the labels' side, where rows are few."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.scale = nn.LayerNorm(width), width**-0.5
        self.ask = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.Linear(width, width, bias=False))
        self.answer = nn.Sequential(nn.Linear(width, width), nn.Linear(width, width))
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, labels: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        tokens = self.norm(tokens)
        attention = (self.ask(labels) @ tokens.mT * self.scale).softmax(-1)
        labels = labels + self.answer(attention @ tokens)
        return labels + self.feed(labels), attention


class Tadcl(_Queried):
    """Triplet attention and dual-pool contrastive learning, with one pool alone."""

    def __init__(self, spec: ImageSpec, shape: Shape) -> None:
        super().__init__(spec, shape)
        width, labels = shape.width, spec.labels
        self.class_maps, self.project = nn.Linear(width, labels), nn.Linear(width, width)
        self.describe = nn.Sequential(
            nn.Linear(shape.side**2, width),
            nn.LayerNorm(width),
            nn.ReLU(),
            nn.Linear(width, width),
            nn.LayerNorm(width),
        )
        self.gate = nn.Sequential(nn.Linear(labels, width), nn.ReLU(), nn.Linear(width, labels), nn.Sigmoid())
        self.encoder, self.decoder = layers(3, width, width), layers(3, width, width)
        self.among_labels = nn.ModuleList(Attend(width) for _ in self.decoder)

    def scores(self, states: Tensor) -> Scores:
        labels, class_maps = self._embed(states)
        return Scores(self.readout(labels), class_maps.softmax(-1))

    def loss(self, states: Tensor, targets: Tensor) -> Tensor:
        labels, class_maps = self._embed(states)
        both = binary_loss(self.readout(labels), targets) + binary_loss(class_maps.mean(-1), targets)
        return both.mean() + CONTRAST * contrast(labels.flatten(0, 1), targets.flatten() == 0)

    def _embed(self, states: Tensor) -> tuple[Tensor, Tensor]:
        features, count = self.feature_map(states), self.spec.labels
        described = self.describe(class_maps := self.class_maps(features).mT)
        gated = described * self.gate(described.mean(-1))[..., None]
        tokens = self.norm(torch.cat([self.embeddings + gated, self.project(features)], 1))
        for layer in self.encoder:
            tokens, _ = layer(tokens, tokens)
        labels = tokens[:, :count] + gated
        for among, layer in zip(self.among_labels, self.decoder, strict=True):
            labels, _ = layer(among(labels, labels)[0], tokens[:, count:])
        return labels, class_maps


def contrast(embeddings: Tensor, negative: Tensor) -> Tensor:
    """Small when negatives are like each other and unlike the rest. Its authors' code has the ratio the other way."""
    directions = nn.functional.normalize(embeddings, dim=-1)
    likeness = (1 + directions @ directions.T) / 2
    distinct, both = ~torch.eye(len(negative), dtype=torch.bool, device=negative.device), negative & negative[:, None]
    within, others = (
        (likeness * pairs).sum() / pairs.sum().clamp(min=1) for pairs in (distinct & both, distinct & ~both)
    )
    return others / (within + others).clamp(min=1e-6)


def _sine_positions(side: int, width: int) -> Tensor:
    """Half of the channels for a position's row, and half for its column."""
    turns = 2 * math.pi * torch.arange(1, side + 1) / side
    angles = turns[:, None] / 10_000 ** (torch.arange(width // 4) / (width // 4))
    axis = torch.stack([angles.sin(), angles.cos()], -1).flatten(1)
    return torch.cat([axis.repeat_interleave(side, 0), axis.repeat(side, 1)], 1)

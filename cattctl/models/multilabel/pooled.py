"""The baselines that pool a feature map: a plain backbone, and the causal IDA and CCD."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from cattctl.models.multilabel.parts import (
    Classifiers,
    ImageHead,
    Reweighting,
    Scores,
    Shape,
    binary_loss,
    sample_paths,
)
from cattctl.models.multilabel.spec import ImageSpec

GROUPS = 4
CCD_SCALE, CCD_FIRST_EPOCHS = 8, 6


class Plain(ImageHead):
    def __init__(self, spec: ImageSpec, shape: Shape) -> None:
        super().__init__(spec, shape)
        self.classifier = nn.Linear(shape.width, spec.labels)

    def scores(self, states: Tensor) -> Scores:
        by_position = self.classifier(self.feature_map(states)).mT
        return Scores(by_position.mean(-1), by_position.softmax(-1))


class Ida(ImageHead):
    """Interventional dual attention: groups of channels stand in for levels."""

    def __init__(self, spec: ImageSpec, shape: Shape) -> None:
        super().__init__(spec, shape)
        narrow = shape.width // GROUPS
        self.classifiers = Classifiers(GROUPS, spec.labels, narrow, normalised=True)
        heavy = (_HeavyLayer(narrow, shape.width) for _ in range(2))
        self.reweight = nn.Sequential(*heavy) if spec.heavy else Reweighting(narrow, residual=True)
        self.merge = nn.Linear(shape.width, shape.width) if spec.heavy else nn.Identity()

    def scores(self, states: Tensor) -> Scores:
        groups, weights = torch.unflatten(self.feature_map(states), 2, (GROUPS, -1)).transpose(1, 2), self.classifiers()
        rows, maps = sample_paths(groups, weights)
        return Scores((self.merge(self.reweight(rows).flatten(2)) * weights.transpose(0, 1).flatten(1)).sum(-1), maps)


class _HeavyLayer(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.attend, self.norm = nn.Sequential(Reweighting(width, True), nn.LayerNorm(width)), nn.LayerNorm(width)
        self.feed = nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, width))

    def forward(self, rows: Tensor) -> Tensor:
        rows = self.attend(rows)
        updated: Tensor = self.norm(rows + self.feed(rows))
        return updated


class Ccd(ImageHead):
    """Causal context debiasing: a remembered context is taken out of the pooled features."""

    memory: Tensor

    def __init__(self, spec: ImageSpec, shape: Shape) -> None:
        super().__init__(spec, shape)
        self.first, self.second = (Classifiers(GROUPS, spec.labels, shape.width // GROUPS, True) for _ in range(2))
        self.gate = nn.Linear(shape.width, shape.width)
        nn.init.zeros_(self.gate.weight)  # the second stage starts where the first ended
        self.register_buffer("memory", torch.zeros(spec.labels, shape.width))

    def scores(self, states: Tensor) -> Scores:
        features = self.feature_map(states)
        strongest, context = features.amax(1), _cosines(features.mean(1), self.first).softmax(-1) @ self.memory
        logits = _cosines(strongest - self.gate(strongest).tanh() * context, self.second)
        return Scores(logits, _cosines(features, self.second).mT.softmax(-1))

    def loss(self, states: Tensor, targets: Tensor) -> Tensor:
        remembers = self.memory.any()
        logits = self.scores(states).logits if remembers else _cosines(self.feature_map(states).mean(1), self.first)
        return ((targets - logits.sigmoid()).abs() * binary_loss(logits, targets)).mean()

    def first_stage(self, epochs: int) -> int:
        return min(CCD_FIRST_EPOCHS, epochs // 3)

    def end_first_stage(self, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
        pairs = [(self.feature_map(states).mean(1), targets) for states, targets in batches]
        means, targets = map(torch.cat, zip(*pairs, strict=True))
        self.memory.copy_(targets.T @ means / targets.sum(0).clamp(min=1)[:, None])
        self.second.load_state_dict(self.first.state_dict())


def _cosines(features: Tensor, classifiers: Classifiers) -> Tensor:
    groups = torch.unflatten(features, -1, (GROUPS, -1))
    directions = groups * ((groups * groups).sum(-1, keepdim=True) + 1e-12).rsqrt()
    logits: Tensor = CCD_SCALE * directions.flatten(-2) @ classifiers().transpose(0, 1).flatten(1).T
    return logits

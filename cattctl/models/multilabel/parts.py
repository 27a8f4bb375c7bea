"""What the heads share."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from cattctl.models.multilabel.spec import ImageSpec

HEADS, DROPOUT = 4, 0.1
NORM_FLOOR = 1 / 32


class Shape(NamedTuple):
    """Of a backbone's states, which are (batch, levels, tokens + rows x columns, width)."""

    levels: int
    tokens: int
    side: int
    width: int


class Scores(NamedTuple):
    logits: Tensor  # (batch, labels)
    maps: Tensor  # (batch, labels, positions), each summing to 1
    uncertainty: Tensor | None = None


class ImageHead(nn.Module):
    def __init__(self, spec: ImageSpec, shape: Shape) -> None:
        super().__init__()
        self.spec, self.shape = spec, shape

    @staticmethod
    def levels(spec: ImageSpec, depth: int) -> int:
        """How many of a transformer's last blocks it reads. With none, it reads any backbone's final feature map."""
        return 0

    def scores(self, states: Tensor) -> Scores:
        raise NotImplementedError

    def loss(self, states: Tensor, targets: Tensor) -> Tensor:
        return binary_loss(self.scores(states).logits, targets).mean()

    def first_stage(self, epochs: int) -> int | None:
        """Return the epochs after which `end_first_stage` is called, if ever. Until then no score is usable."""
        return None

    def end_first_stage(self, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
        raise NotImplementedError

    def patches(self, states: Tensor) -> Tensor:
        return states[:, :, self.shape.tokens :]

    def feature_map(self, states: Tensor) -> Tensor:
        return states[:, -1, self.shape.tokens :]

    def forward(self, states: Tensor) -> Tensor:
        """A row for each image: its logits, its uncertainties, and its maps."""
        logits, maps, uncertainty = self.scores(states)
        if uncertainty is None:  # four times the variance of a coin with that probability
            uncertainty = 4 * logits.sigmoid() * (-logits).sigmoid()
        return torch.cat([logits, uncertainty, maps.flatten(1)], 1)


def binary_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")


class Classifiers(nn.Module):
    """A vector for each label in each level or group, perhaps brought to a length just under 1."""

    def __init__(self, count: int, labels: int, width: int, normalised: bool) -> None:
        super().__init__()
        self.weight, self.normalised = nn.Parameter(torch.randn(count, labels, width) * width**-0.5), normalised
        self.scale = 1

    def forward(self) -> Tensor:
        weight: Tensor = self.weight if self.scale == 1 else self.weight * self.scale
        return weight / (weight.norm(dim=-1, keepdim=True) + NORM_FLOOR) if self.normalised else weight

    def fold(self) -> None:
        self.weight, self.normalised, self.scale = nn.Parameter(self(), requires_grad=False), False, 1


def sample_paths(patches: Tensor, classifiers: Tensor) -> tuple[Tensor, Tensor]:
    """Each label pools each level by its classifier's own scores: (batch, labels, levels, width), and the mean map."""
    attention = (classifiers @ patches.mT).softmax(-1)
    return (attention @ patches).transpose(1, 2), attention.mean(1)


class Reweighting(nn.Module):
    """One head of attention among a label's rows. With no residual path, it starts by leaving each nearly as it is."""

    def __init__(self, width: int, residual: bool) -> None:
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(width, width) for _ in range(3))
        self.out, self.scale = nn.Linear(width, width) if residual else None, width**-0.5
        for layer, factor in () if residual else ((self.query, 0.5), (self.key, 0.5), (self.value, 1)):
            layer.load_state_dict({"weight": factor * torch.eye(width), "bias": torch.zeros(width)})

    def forward(self, rows: Tensor) -> Tensor:
        mixed: Tensor = (self.query(rows) @ self.key(rows).mT * self.scale).softmax(-1) @ self.value(rows)
        return rows + self.out(mixed) if self.out else mixed


class Readout(nn.Module):
    """Each label's logit from its own vector."""

    def __init__(self, labels: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(labels, width).uniform_(-(width**-0.5), width**-0.5))
        self.bias = nn.Parameter(torch.zeros(labels))

    def forward(self, vectors: Tensor) -> Tensor:
        return (vectors * self.weight).sum(-1) + self.bias


class Attend(nn.Module):
    """Multi-head attention, added to its input and then normalised. It also gives the heads' mean attention."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.norm, self.dropout, self.scale = nn.LayerNorm(width), nn.Dropout(DROPOUT), (width // HEADS) ** -0.5

    def forward(
        self, rows: Tensor, memory: Tensor, row_codes: Tensor | float = 0.0, memory_codes: Tensor | float = 0.0
    ) -> tuple[Tensor, Tensor]:
        """The codes go into the queries and the keys, and not the values."""
        projected = self.query(rows + row_codes) * self.scale, self.key(memory + memory_codes), self.value(memory)
        queries, keys, values = (part.unflatten(2, (HEADS, -1)).transpose(1, 2) for part in projected)
        attention = (queries @ keys.mT).softmax(-1)
        mixed = (self.dropout(attention) @ values).transpose(1, 2).flatten(2)
        return self.norm(rows + self.dropout(self.out(mixed))), attention.mean(1)


class Layer(nn.Module):
    """A post-norm transformer layer."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.attend, self.norm = Attend(width), nn.LayerNorm(width)
        self.feed = nn.Sequential(
            nn.Linear(width, hidden), nn.ReLU(), nn.Dropout(DROPOUT), nn.Linear(hidden, width), nn.Dropout(DROPOUT)
        )

    def forward(self, rows: Tensor, memory: Tensor, *codes: Tensor) -> tuple[Tensor, Tensor]:
        rows, attention = self.attend(rows, memory, *codes)
        return self.norm(rows + self.feed(rows)), attention


def layers(count: int, width: int, hidden: int) -> nn.ModuleList:
    return nn.ModuleList(Layer(width, hidden) for _ in range(count))


def for_each_image(rows: Tensor, batch: Tensor) -> Tensor:
    return rows.expand(batch.shape[0], -1, -1)

"""What the multi-label heads share: their base class, and the layers that they are built from."""

from collections.abc import Iterable
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from cattctl.models.multilabel.spec import ImageSpec

ATTENTION_HEADS = 4
DROPOUT = 0.1
NORM_FLOOR = 1 / 32


class Shape(NamedTuple):
    """The shape of a backbone's states, which are (batch, levels, tokens + side x side, width)."""

    levels: int
    tokens: int
    side: int
    width: int


class Scores(NamedTuple):
    """What a head gives for a batch of images."""

    logits: Tensor  # (batch, labels)
    maps: Tensor  # (batch, labels, positions), each summing to 1
    uncertainty: Tensor | None = None  # (batch, labels), in a head that has its own measure


class ImageHeadModule(nn.Module):
    """The base of every multi-label head. A subclass gives `scores`, and may have its own `loss`."""

    reads_blocks: ClassVar[bool] = False  # if not, it reads the final feature map, which any backbone has

    def __init__(self, spec: ImageSpec, shape: Shape) -> None:
        super().__init__()
        self.spec = spec
        self.shape = shape

    @staticmethod
    def levels(spec: ImageSpec, depth: int) -> int:
        """Return how many of a ViT's last blocks are read, in a head that `reads_blocks`."""
        raise NotImplementedError

    def scores(self, states: Tensor) -> Scores:
        """Score a batch of the backbone's states."""
        raise NotImplementedError

    def loss(self, states: Tensor, targets: Tensor) -> Tensor:
        """Return the training loss of a batch."""
        return binary_loss(self.scores(states).logits, targets).mean()

    def first_stage(self, epochs: int) -> int | None:
        """Return the epochs after which `end_first_stage` is called, if ever. Until then no score is usable."""
        return None

    def end_first_stage(self, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Prepare the second stage from the states and targets of all training images."""
        raise NotImplementedError

    def patches(self, states: Tensor) -> Tensor:
        """Return every level without its tokens: (batch, levels, positions, width)."""
        return states[:, :, self.shape.tokens :]

    def feature_map(self, states: Tensor) -> Tensor:
        """Return the last level without its tokens: (batch, positions, width)."""
        return states[:, -1, self.shape.tokens :]

    @property
    def pooled_width(self) -> int:
        """The number of pooled features with which each row ends."""
        return self.shape.width if self.spec.pooled else 0

    def pooled(self, states: Tensor) -> Tensor:
        """Return each image's mean patch over all levels, from which its novelty is measured.

        It has a length of 1, so that it does not outweigh the logits where a graph's rows are compared.
        """
        means = self.patches(states).mean((1, 2))
        return means / (means * means).sum(-1, keepdim=True).sqrt().clamp(min=1e-6)

    def forward(self, states: Tensor) -> Tensor:
        """Return a row for each image: its logits, its variances, its maps, and then any pooled features."""
        logits, maps, uncertainty = self.scores(states)
        if uncertainty is None:
            # This is four times the variance of a coin with that probability, so it runs from 0 to 1.
            uncertainty = 4 * logits.sigmoid() * (-logits).sigmoid()
        parts = [logits, uncertainty, maps.flatten(1)]
        if self.spec.pooled:
            parts.append(self.pooled(states))
        return torch.cat(parts, 1)


def binary_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the cross-entropy of each label of each image."""
    return nn.functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")


class Classifiers(nn.Module):
    """A vector for each label in each level or group. If `normalised`, each is brought to a length just under 1."""

    def __init__(self, count: int, labels: int, width: int, normalised: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(count, labels, width) * width**-0.5)
        self.normalised = normalised
        self.scale = 1

    def forward(self) -> Tensor:
        weight: Tensor = self.weight
        if self.scale != 1:
            weight = weight * self.scale
        if self.normalised:
            weight = weight / (weight.norm(dim=-1, keepdim=True) + NORM_FLOOR)
        return weight

    def fold(self) -> None:
        """Store the vectors as they are used, so that a call has nothing left to work out."""
        self.weight = nn.Parameter(self(), requires_grad=False)
        self.normalised = False
        self.scale = 1


def sample_paths(patches: Tensor, classifiers: Tensor) -> tuple[Tensor, Tensor]:
    """Pool each level for each label, by that label's classifier's own scores.

    Returns:
        The pooled rows, as (batch, labels, levels, width), and each label's mean map over the levels.
    """
    attention = (classifiers @ patches.mT).softmax(-1)
    return (attention @ patches).transpose(1, 2), attention.mean(1)


class Reweighting(nn.Module):
    """One head of attention among a label's rows. With no residual path, it starts by leaving each nearly as it is."""

    def __init__(self, width: int, residual: bool) -> None:
        super().__init__()
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.out = nn.Linear(width, width) if residual else None
        self.scale = width**-0.5
        if not residual:
            for layer, factor in ((self.query, 0.5), (self.key, 0.5), (self.value, 1)):
                layer.load_state_dict({"weight": factor * torch.eye(width), "bias": torch.zeros(width)})

    def forward(self, rows: Tensor) -> Tensor:
        attention = (self.query(rows) @ self.key(rows).mT * self.scale).softmax(-1)
        mixed: Tensor = attention @ self.value(rows)
        return rows + self.out(mixed) if self.out else mixed


class Readout(nn.Module):
    """Each label's logit, from that label's own vector."""

    def __init__(self, labels: int, width: int) -> None:
        super().__init__()
        bound = width**-0.5
        self.weight = nn.Parameter(torch.empty(labels, width).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(labels))

    def forward(self, vectors: Tensor) -> Tensor:
        return (vectors * self.weight).sum(-1) + self.bias


class Attend(nn.Module):
    """Multi-head attention, added to its input and then normalised."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.out = nn.Linear(width, width)
        self.norm = nn.LayerNorm(width)
        self.dropout = nn.Dropout(DROPOUT)
        self.scale = (width // ATTENTION_HEADS) ** -0.5

    def forward(
        self, rows: Tensor, memory: Tensor, row_codes: Tensor | float = 0.0, memory_codes: Tensor | float = 0.0
    ) -> tuple[Tensor, Tensor]:
        """Return the updated rows, and the heads' mean attention. The codes go into queries and keys, but no value."""
        queries = _by_head(self.query(rows + row_codes) * self.scale)
        keys = _by_head(self.key(memory + memory_codes))
        values = _by_head(self.value(memory))
        attention = (queries @ keys.mT).softmax(-1)
        mixed = (self.dropout(attention) @ values).transpose(1, 2).flatten(2)
        updated = self.norm(rows + self.dropout(self.out(mixed)))
        return updated, attention.mean(1)


def _by_head(rows: Tensor) -> Tensor:
    """Turn (batch, rows, width) into (batch, heads, rows, width of a head)."""
    return torch.unflatten(rows, 2, (ATTENTION_HEADS, -1)).transpose(1, 2)


class Layer(nn.Module):
    """A post-norm transformer layer."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.attend = Attend(width)
        self.norm = nn.LayerNorm(width)
        self.feed = nn.Sequential(
            nn.Linear(width, hidden), nn.ReLU(), nn.Dropout(DROPOUT), nn.Linear(hidden, width), nn.Dropout(DROPOUT)
        )

    def forward(self, rows: Tensor, memory: Tensor, *codes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the updated rows, and their mean attention to the memory."""
        rows, attention = self.attend(rows, memory, *codes)
        return self.norm(rows + self.feed(rows)), attention


def layers(count: int, width: int, hidden: int) -> nn.ModuleList:
    """Return so many transformer layers."""
    return nn.ModuleList(Layer(width, hidden) for _ in range(count))


def for_each_image(rows: Tensor, batch: Tensor) -> Tensor:
    """Repeat the same rows for each image of a batch."""
    return rows.expand(batch.shape[0], -1, -1)

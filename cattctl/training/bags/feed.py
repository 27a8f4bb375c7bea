"""Feeding bags to a fit's members. Each bag is read and standardised once, and all members learn from that copy."""

import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cattctl.aliases import Labels
from cattctl.models.aggregators.aggregator import Aggregator, Bags
from cattctl.models.standardiser import Standardiser
from cattctl.training.bags.dataset import TrainingBag
from cattctl.training.bags.read_ahead import read_ahead, reader_count
from cattctl.training.bags.recipe import Recipe
from cattctl.training.bags.sampling import Directions, draw_sample, scoring_directions
from cattctl.training.bags.stored import Features

TILES_AT_ONCE = 4096  # a batch with more is taken in parts


class Part(NamedTuple):
    """Some of a batch's bags, as a member takes them."""

    numbers: list[int]
    bags: Bags
    share: float  # of its batch's bags
    ends_batch: bool


class _Order(NamedTuple):
    """A part that is still to be read."""

    numbers: list[int]
    share: float
    ends_batch: bool
    seed: int | None  # of what is drawn as it is read. None takes the bags whole, as they are


@dataclass(frozen=True)
class Feed:
    """The bags of one fit. A batch is an array of their numbers."""

    bags: Sequence[TrainingBag]
    recipe: Recipe
    standardiser: Standardiser  # on the device that trains

    @property
    def device(self) -> torch.device:
        """The device that trains."""
        return self.standardiser.mean.device

    def epoch(
        self, training: Labels, members: Sequence[Aggregator], rng: np.random.Generator
    ) -> Generator[Part, None, None]:
        """Yield the parts of an epoch's batches, in a random order. Of a large bag they have a sample."""
        orders = []
        for batch in np.array_split(rng.permutation(training), self.recipe.steps_an_epoch(len(training))):
            parts = list(self._split(batch, self.recipe.sample_tiles))
            # Each part has its own random numbers, so it does not matter which thread reads it, or when.
            orders += [
                _Order(part, len(part) / len(batch), part is parts[-1], int(rng.integers(2**63))) for part in parts
            ]
        is_sampled = any(self._is_sampled(number) for number in training.tolist())
        return self._parts(orders, scoring_directions(members, self.standardiser) if is_sampled else None)

    def whole(self, batch: Labels) -> Generator[Part, None, None]:
        """Yield the parts of one batch, in order and with every tile."""
        parts = list(self._split(batch, None))
        return self._parts([_Order(part, len(part) / len(batch), part is parts[-1], None) for part in parts], None)

    def with_dropout(self, bags: Bags, rng: np.random.Generator) -> Bags:
        """Return a copy that lacks some of each bag's tiles, and the same features of all its other tiles.

        Without this, a small cohort is learned by heart. Each member draws its own, which keeps the members apart.
        """
        recipe = self.recipe
        if not (recipe.tile_dropout or recipe.feature_dropout):
            return bags
        sizes = [self._tiles_shown(size) for size in bags.sizes]
        starts = np.cumsum([0, *bags.sizes[:-1]])
        shown = [
            start + np.sort(rng.permutation(size)[:kept])
            for start, size, kept in zip(starts, bags.sizes, sizes, strict=True)
        ]
        rows = torch.from_numpy(np.concatenate(shown)).to(self.device)
        tiles = bags.tiles.index_select(0, rows)
        if recipe.feature_dropout:
            is_kept = rng.random((len(sizes), tiles.shape[1])) >= recipe.feature_dropout
            scales = np.where(is_kept, 1 / (1 - recipe.feature_dropout), 0.0)
            torch._foreach_mul_(tiles.split(sizes), self._tensor(scales).unbind())
        return Bags(tiles, sizes, None if bags.counts is None else bags.counts[rows])

    def _tiles_shown(self, size: int) -> int:
        """Return how many of a bag's tiles dropout leaves. A sample keeps all of its own, and with them its mean."""
        if size == self.recipe.sample_tiles:
            return size
        return math.ceil(size * (1 - self.recipe.tile_dropout))

    def _is_sampled(self, number: int) -> bool:
        return 0 < self.recipe.sample_tiles < self.bags[number].tiles

    def _split(self, batch: Labels, most_of_a_bag: int | None) -> Iterator[list[int]]:
        part: list[int] = []
        tiles = 0
        for number in batch.tolist():
            size = self.bags[number].tiles
            size = min(size, most_of_a_bag or size)
            if part and tiles + size > TILES_AT_ONCE:
                yield part
                part = []
                tiles = 0
            part.append(number)
            tiles += size
        yield part

    def _parts(self, orders: Sequence[_Order], directions: Directions | None) -> Generator[Part, None, None]:
        bags = [self.bags[number] for order in orders for number in order.numbers]
        largest = max(bag.tiles for bag in bags)
        # Handing small bags from one thread to another would take longer than fetching them from memory.
        is_quick = largest <= TILES_AT_ONCE and all(bag.stored.is_held for bag in bags)
        readers = 0 if is_quick else reader_count(largest * self.standardiser.mean.nbytes)
        with closing(read_ahead(lambda order: self._load(order, directions), orders, readers)) as loaded:
            for order, raw in zip(orders, loaded, strict=True):
                counts = None if raw.counts is None else raw.counts.to(self.device)
                standardised = Bags(self.standardiser(raw.tiles.to(self.device)), raw.sizes, counts)
                yield Part(order.numbers, standardised, order.share, order.ends_batch)

    def _load(self, order: _Order, directions: Directions | None) -> Bags:
        """Return a part's raw features in the host's memory. Any thread may call this."""
        rng = None if order.seed is None else np.random.default_rng(order.seed)
        features = []
        counts = []
        is_sampled = False
        for number in order.numbers:
            tiles = self._read(number, rng)
            if rng and self._is_sampled(number):
                sample = draw_sample(tiles, self.bags[number].mean, self.recipe.sample_tiles, directions, rng)
                features.append(sample.features)
                counts.append(sample.counts)
                is_sampled = True
            else:
                features.append(tiles)
                counts.append(np.ones(len(tiles), np.float32))
        sizes = [len(tiles) for tiles in features]
        joined = torch.from_numpy(np.concatenate(features))
        return Bags(joined, sizes, torch.from_numpy(np.concatenate(counts)) if is_sampled else None)

    def _read(self, number: int, rng: np.random.Generator | None) -> Features:
        """Return all of a bag's tiles. `rng` is None unless the members learn from them."""
        return self.bags[number].stored.read()

    def _tensor(self, array: NDArray[np.floating]) -> Tensor:
        return torch.from_numpy(array).to(self.device, torch.float32)

"""Training a head's members, with their dictionaries, for any task."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from cattctl.aliases import Labels
from cattctl.cohort.folds import Fold
from cattctl.models.aggregators.aggregator import Aggregator
from cattctl.models.head import HeadModule, HeadSpec
from cattctl.models.standardiser import Standardiser
from cattctl.training.bags.dataset import TrainingBag
from cattctl.training.bags.dictionary import Vectors, catt_dictionary, ibmil_dictionary
from cattctl.training.bags.epochs import EpochLoop
from cattctl.training.bags.feed import Feed
from cattctl.training.bags.objective import Objective
from cattctl.training.bags.recipe import Recipe
from cattctl.training.checkpoints import Checkpoints, digest
from cattctl.training.monitor import Monitor

# IBMIL first trains plain aggregators, whose pooled vectors make its dictionaries. Every head has the last stage.
PLAIN_STAGE = 0
LAST_STAGE = 1


def epochs_a_fit(spec: HeadSpec, recipe: Recipe, slides: int) -> int:
    """Return the epochs of all stages of one fit."""
    stages = 2 if spec.graft and spec.graft.method == "ibmil" else 1
    return stages * recipe.epochs_for(slides)


@dataclass(frozen=True, kw_only=True)
class MemberTrainer:
    """Trains the members of one fit."""

    bags: Sequence[TrainingBag]
    spec: HeadSpec
    recipe: Recipe
    standardiser: Standardiser  # on the device that trains
    objectives: Sequence[Objective]  # one for each member
    seed: int
    checkpoints: Checkpoints
    monitor: Monitor

    def train(self, fold: Fold, *settings: object) -> tuple[list[Aggregator], float]:
        """Return the trained members, and the seconds that an interrupted run had already spent on them.

        `settings` are those that decided the objectives, so that a checkpoint of other ones is never resumed.
        """
        name = self._checkpoint_name(fold, settings)
        feed = Feed(self.bags, self.recipe, self.standardiser)
        resumed_seconds = []

        def trained(spec: HeadSpec, dictionaries: Sequence[Vectors | None], stage: int) -> list[Aggregator]:
            members = [
                _new_member(spec, self.recipe, dictionary, [self.seed, number, stage])
                for number, dictionary in enumerate(dictionaries)
            ]
            loop = EpochLoop(members, feed, self.objectives, self.checkpoints, self.monitor)
            resumed_seconds.append(loop.run(fold, [self.seed, stage], f"{name}-{stage}"))
            return members

        branch = self.spec.graft
        dictionaries: Sequence[Vectors | None] = [None] * self.spec.members
        if branch and branch.method == "catt":
            means = torch.tensor(np.stack([self.bags[number].mean for number in fold.training.tolist()]))
            standardised = self.standardiser(means.to(feed.device, torch.float32)).cpu().numpy()
            dictionaries = [catt_dictionary(standardised, branch.size, self.seed)] * self.spec.members
        elif branch:
            plain = trained(replace(self.spec, graft=None), dictionaries, PLAIN_STAGE)
            by_member = _pooled(plain, feed, fold.training)
            dictionaries = [ibmil_dictionary(pooled, branch.size, self.seed) for pooled in by_member]
        members = trained(self.spec, dictionaries, LAST_STAGE)
        return members, sum(resumed_seconds)

    def _checkpoint_name(self, fold: Fold, settings: Sequence[object]) -> str:
        """Return a digest of all that decides the members."""
        inputs = [*settings, self.spec, self.recipe, self.seed, len(fold.training)]
        for number in [*fold.training.tolist(), *fold.validation.tolist()]:
            bag = self.bags[number]
            inputs += [bag.case, bag.tiles, bag.mean, bag.variance]
        return digest(*inputs)


@torch.inference_mode()
def score_whole_bags(head: HeadModule, bags: Sequence[TrainingBag], device: torch.device) -> NDArray[np.float32]:
    """Return a row of the head's outputs for each bag."""
    on_device = copy.deepcopy(head).to(device)
    return np.stack([on_device(bag.features().to(device)).cpu().numpy() for bag in bags])


@torch.no_grad()
def _new_member(spec: HeadSpec, recipe: Recipe, dictionary: Vectors | None, seed: list[int]) -> Aggregator:
    torch.manual_seed(np.random.default_rng(seed).integers(2**31))
    member = spec.new_member()
    branch = member.catt or member.ibmil
    if branch and dictionary is not None:
        branch.dictionary.copy_(torch.from_numpy(dictionary))
    for module in member.modules():
        if recipe.orthogonal and isinstance(module, nn.Linear):
            nn.init.orthogonal_(module.weight)
            nn.init.zeros_(module.bias)
    return member


@torch.no_grad()
def _pooled(members: Sequence[Aggregator], feed: Feed, numbers: Labels) -> list[Vectors]:
    """Return, for each member, each vector that it pools from each of these bags."""
    by_member: list[list[Tensor]] = [[] for _ in members]
    for part in feed.whole(numbers):
        for member, vectors in zip(members, by_member, strict=True):
            vectors.append(member(part.bags).pooled.flatten(0, 1))
    return [torch.cat(vectors).cpu().numpy() for vectors in by_member]

"""The epoch loop of a head. Each epoch has its own random numbers, so a resumed run ends with the same weights."""

import copy
import math
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from cattctl.aliases import Labels
from cattctl.cohort.folds import Fold
from cattctl.errors import CattctlError
from cattctl.models.aggregators.aggregator import Aggregator
from cattctl.training.bags.feed import Feed, Part
from cattctl.training.bags.objective import Objective
from cattctl.training.bags.recipe import Recipe
from cattctl.training.checkpoints import Checkpoints
from cattctl.training.monitor import Monitor

LOOKAHEAD_STEPS = 6  # between moves of the slow weights
LOOKAHEAD_SHARE = 0.5  # of their way to the fast weights


@dataclass
class _State:
    """What a checkpoint holds, beside the members' weights and the optimiser's state."""

    epoch: int = 0
    steps: int = 0
    seconds: float = 0.0
    # By the number of each member:
    best_losses: dict[int, float] = field(default_factory=dict)  # on the validation slides
    best: dict[int, dict[str, Tensor]] = field(default_factory=dict)  # the weights that gave it
    slow: list[Tensor] = field(default_factory=list)  # Lookahead's


class EpochLoop:
    """Trains a head's members in place and side by side, so that each bag is read once an epoch.

    If the fold has validation slides, each member is left with the weights of its own best epoch.
    """

    def __init__(
        self,
        members: Sequence[Aggregator],
        feed: Feed,
        objectives: Sequence[Objective],
        checkpoints: Checkpoints,
        monitor: Monitor,
    ) -> None:
        self._members = members
        self._together = nn.ModuleList(members).to(feed.device)
        self._feed = feed
        self._learners = list(zip(members, objectives, strict=True))
        self._recipe = feed.recipe
        self._checkpoints = checkpoints
        self._monitor = monitor
        self._optimiser = _new_optimiser(self._together, feed.recipe)
        self._state = _State()

    def run(self, fold: Fold, seed: list[int], name: str) -> float:
        """Train, going on from the checkpoint `name` if there is one. Return the seconds that had gone into that."""
        self._resume(name)
        state = self._state
        resumed_seconds = state.seconds
        started = time.perf_counter()
        epochs = self._recipe.epochs_for(len(fold.training))
        while state.epoch < epochs:
            self._optimiser.param_groups[0]["lr"] = _cosine_rate(self._recipe, state.epoch, epochs)
            self._run_epoch(fold.training, np.random.default_rng([*seed, state.epoch + 1]))
            if len(fold.validation):
                self._validate(fold.validation)
            state.epoch += 1
            state.seconds = resumed_seconds + time.perf_counter() - started
            if state.epoch == epochs:
                self._finish(name)
            elif self._checkpoints.is_due():
                tensors = {"weights": self._together.state_dict(), "optimiser": self._optimiser.state_dict()}
                self._checkpoints.save(name, vars(state) | tensors)
            self._monitor.count_epochs(1)
        self._together.eval()
        return resumed_seconds

    def _resume(self, name: str) -> None:
        saved = self._checkpoints.load(name)
        if not saved:
            return
        self._together.load_state_dict(saved.pop("weights"))
        if "optimiser" in saved:
            self._optimiser.load_state_dict(saved.pop("optimiser"))
        self._state = _State(**saved)
        self._monitor.count_epochs(self._state.epoch)

    def _finish(self, name: str) -> None:
        """Take each member's best weights, and save them. A finished fit needs no optimiser."""
        state = self._state
        for number, weights in state.best.items():
            self._members[number].load_state_dict(weights)
        finished = {"epoch": state.epoch, "seconds": state.seconds, "weights": self._together.state_dict()}
        self._checkpoints.save(name, finished)

    def _run_epoch(self, training: Labels, rng: np.random.Generator) -> None:
        self._together.train()
        seed = int(rng.integers(2**31))
        if self._feed.device.type == "cpu":
            torch.default_generator.manual_seed(seed)  # seeding every kind of device takes as long as a small step
        else:
            torch.manual_seed(seed)
        if self._recipe.optimiser == "lookahead" and not self._state.slow:
            self._state.slow = [weight.detach().clone() for weight in self._together.parameters()]
        total = torch.zeros((), device=self._feed.device)
        with closing(self._feed.epoch(training, self._members, rng)) as parts:
            for part in parts:
                self._monitor.check_cancelled()
                for member, objective in self._learners:
                    total += self._add_gradients(member, objective, part, rng)
                if part.ends_batch:
                    self._step()
        if not total.isfinite():
            raise CattctlError(
                "Training diverged: the loss is not finite. "
                "Check the scale of the features, or lower learning_rate (--learning-rate)."
            )

    def _add_gradients(self, member: Aggregator, objective: Objective, part: Part, rng: np.random.Generator) -> Tensor:
        """Add a part's share of its batch's gradients to one member, and return its share of the loss."""
        logits = member(self._feed.with_dropout(part.bags, rng))
        loss = objective.loss(logits, part.numbers) * part.share
        loss.backward()
        return loss.detach()

    def _step(self) -> None:
        self._optimiser.step()
        self._optimiser.zero_grad()
        self._state.steps += 1
        if self._state.slow and self._state.steps % LOOKAHEAD_STEPS == 0:
            self._look_ahead()

    def _look_ahead(self) -> None:
        """Move the slow weights towards the members' own, and go on from there."""
        slow = self._state.slow
        for index, fast in enumerate(self._together.parameters()):
            slow[index] = slow[index].to(fast.device).lerp(fast.detach(), LOOKAHEAD_SHARE)
            fast.detach().copy_(slow[index])

    @torch.no_grad()
    def _validate(self, validation: Labels) -> None:
        """Keep a copy of each member's weights, if its loss on the validation slides is its lowest so far."""
        self._together.eval()
        losses = [0.0] * len(self._members)
        for part in self._feed.whole(validation):
            for number, (member, objective) in enumerate(self._learners):
                losses[number] += float(objective.loss(member(part.bags), part.numbers)) * part.share
        for number, loss in enumerate(losses):
            if loss < self._state.best_losses.get(number, math.inf):
                self._state.best_losses[number] = loss
                self._state.best[number] = copy.deepcopy(self._members[number].state_dict())


def _new_optimiser(members: nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    settings = (members.parameters(), recipe.rate, recipe.betas, recipe.epsilon, recipe.decay)
    if recipe.optimiser == "lookahead":
        return torch.optim.RAdam(*settings, decoupled_weight_decay=True)
    if recipe.optimiser == "adamw":
        return torch.optim.AdamW(*settings, fused=True)
    return torch.optim.Adam(*settings, fused=True)


def _cosine_rate(recipe: Recipe, epoch: int, epochs: int) -> float:
    """Return an epoch's learning rate, which falls along half a cosine."""
    share_left = (1 + math.cos(math.pi * epoch / epochs)) / 2
    final_rate = min(recipe.final_rate, recipe.rate)
    return final_rate + (recipe.rate - final_rate) * share_left

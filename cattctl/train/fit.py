"""Fitting one head. Its standardisation, dictionary, epoch and thresholds come from the given slides alone."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from sklearn.metrics import roc_curve
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, one_hot

from cattctl.errors import CattctlError
from cattctl.metrics import Labels, Probabilities
from cattctl.models.aggregator import Aggregator
from cattctl.models.catt import Catt
from cattctl.models.head import Head, HeadSpec
from cattctl.train.dataset import Sample
from cattctl.train.dictionary import build_dictionary
from cattctl.train.recipe import Recipe
from cattctl.train.splits import assign_folds, groups_of

TILES_AT_ONCE = 4096  # padding included; a batch with more is taken in parts
VALIDATION_FOLDS = 5


@dataclass(frozen=True)
class Fit:
    head: Head
    thresholds: tuple[float, ...]


def fit_head(
    samples: Sequence[Sample],
    labels: Labels,
    classes: Sequence[str],
    spec: HeadSpec,
    recipe: Recipe,
    seed: int,
    on_epoch: Callable[[], None] = lambda: None,
) -> Fit:
    held_out = _validation_mask(samples, labels, classes, seed) if recipe.validate else np.zeros(len(samples), bool)
    training, validation = np.flatnonzero(~held_out), np.flatnonzero(held_out)
    learned = [samples[i] for i in training.tolist()]
    mean, std = _standardisation(learned, recipe)
    bag_means = (np.stack([sample.mean for sample in learned]) - mean.numpy()) / std.numpy()
    dictionary = torch.from_numpy(build_dictionary(bag_means, spec.graft.size, seed)) if spec.graft else None
    shares = np.bincount(labels[training], minlength=len(classes)) / len(training)
    offset = torch.tensor(np.log(shares) if recipe.balance else np.zeros(spec.outputs), dtype=torch.float32)

    objective = _Objective(samples, labels, spec, mean, std, offset)
    members = []
    for rng in np.random.default_rng(seed).spawn(spec.members):
        member = _new_member(spec, recipe, dictionary, rng)
        _train_member(member, objective, training, validation, recipe, rng, on_epoch)
        members.append(member)
    head = Head(spec, members).eval().requires_grad_(False)
    head.mean, head.std = mean, std
    if not recipe.validate:
        return Fit(head, (1 / len(classes),) * len(classes))
    return Fit(head, _best_thresholds(labels[validation], predict(head, [samples[i] for i in validation.tolist()])))


def predict(head: Head, samples: Sequence[Sample]) -> Probabilities:
    with torch.inference_mode():
        return np.stack([head(sample.features()).numpy() for sample in samples])


@dataclass(frozen=True)
class _Objective:
    samples: Sequence[Sample]
    labels: Labels
    spec: HeadSpec
    mean: Tensor
    std: Tensor
    offset: Tensor

    def losses(
        self, member: Aggregator, batch: Labels, drop: Callable[[Tensor], Tensor] = lambda bag: bag
    ) -> Iterator[Tensor]:
        """Terms that add up to the batch's mean loss, each over bags of like size."""
        for part in self._parts(batch):
            bags = [drop((self.samples[i].features() - self.mean).div_(self.std)) for i in part]
            padded = nn.utils.rnn.pad_sequence(bags, batch_first=True)
            padding = torch.arange(padded.shape[1]) >= torch.tensor([len(bag) for bag in bags])[:, None]
            streams = [logits + self.offset for logits in member(padded, padding) if logits is not None]
            targets = torch.from_numpy(self.labels[part])
            yield torch.stack([self._loss(logits, targets) for logits in streams]).mean() * len(part) / len(batch)

    def _loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        if self.spec.link == "softmax":
            return cross_entropy(logits, targets)
        wanted = targets[:, None] if self.spec.outputs == 1 else one_hot(targets, self.spec.outputs)
        return binary_cross_entropy_with_logits(logits, wanted.float())

    def _parts(self, batch: Labels) -> Iterator[list[int]]:
        largest_first = sorted(batch.tolist(), key=lambda i: -self.samples[i].tiles)
        while largest_first:
            count = max(1, TILES_AT_ONCE // self.samples[largest_first[0]].tiles)
            yield largest_first[:count]
            del largest_first[:count]


def _new_member(spec: HeadSpec, recipe: Recipe, dictionary: Tensor | None, rng: np.random.Generator) -> Aggregator:
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(rng.integers(2**31))
        member = spec.new_member()
        for module in member.modules():
            if isinstance(module, Catt) and dictionary is not None:
                module.dictionary.copy_(dictionary)
            if isinstance(module, nn.Linear) and recipe.orthogonal:
                nn.init.orthogonal_(module.weight)
                nn.init.zeros_(module.bias)
    return member


def _train_member(
    member: Aggregator,
    objective: _Objective,
    training: Labels,
    validation: Labels,
    recipe: Recipe,
    rng: np.random.Generator,
    on_epoch: Callable[[], None],
) -> None:
    def drop(bag: Tensor) -> Tensor:
        """Hide some tiles, and the same features of all: a small cohort is otherwise learned by heart."""
        tiles = np.sort(rng.permutation(len(bag))[: math.ceil(len(bag) * (1 - recipe.tile_dropout))])
        shown = (rng.random(bag.shape[1]) >= recipe.feature_dropout) / np.float32(1 - recipe.feature_dropout)
        return bag.index_select(0, torch.from_numpy(tiles)).mul_(torch.from_numpy(shown))

    epochs = recipe.epochs_for(len(training))
    adam = torch.optim.AdamW if recipe.optimiser == "adamw" else torch.optim.Adam
    optimiser = adam(member.parameters(), recipe.rate, recipe.betas, recipe.epsilon, recipe.decay, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, epochs, recipe.final_rate)
    best_loss, best_state = math.inf, None
    for _ in range(epochs):
        member.train()
        for batch in np.array_split(rng.permutation(training), recipe.steps_an_epoch(len(training))):
            optimiser.zero_grad()
            for loss in objective.losses(member, batch, drop):
                if not loss.isfinite():
                    raise CattctlError("Training diverged: the loss is not finite. Check the scale of the features.")
                loss.backward()
            optimiser.step()
        schedule.step()
        if len(validation):
            with torch.no_grad():
                validation_loss = float(sum(objective.losses(member.eval(), validation)))
            if validation_loss < best_loss:
                best_loss, best_state = validation_loss, copy.deepcopy(member.state_dict())
        on_epoch()
    optimiser.zero_grad()
    if best_state:
        member.load_state_dict(best_state)


def _standardisation(samples: Sequence[Sample], recipe: Recipe) -> tuple[Tensor, Tensor]:
    """Each feature's mean and deviation over tiles, with every slide counting the same."""
    means = np.stack([sample.mean for sample in samples])
    if not recipe.standardise:
        return torch.zeros(means.shape[1]), torch.ones(means.shape[1])
    variance = means.var(0) + np.mean([sample.variance for sample in samples], 0)
    # Without the typical variance added, a nearly dead feature would become amplified noise, above all in INT8.
    std = np.sqrt(variance + np.median(variance))
    return torch.tensor(means.mean(0)).float(), torch.tensor(np.where(std > 0, std, 1)).float()


def _validation_mask(samples: Sequence[Sample], labels: Labels, classes: Sequence[str], seed: int) -> Labels:
    groups = groups_of([sample.case for sample in samples])
    if min(len(set(groups[labels == number])) for number in range(len(classes))) >= VALIDATION_FOLDS:
        fold_of = assign_folds(labels, groups, classes, VALIDATION_FOLDS, seed)
        for fold in range(VALIDATION_FOLDS):
            if len(set(labels[mask := fold_of == fold])) == len(classes):
                return mask  # type: ignore[no-any-return]
    raise CattctlError(f"A preset validates within each fit, which needs {VALIDATION_FOLDS} patients of every class.")


def _best_thresholds(labels: Labels, probabilities: Probabilities) -> tuple[float, ...]:
    """For each class, the middle of the gap with the largest TPR - FPR."""
    thresholds = []
    for number, scores in enumerate(probabilities.T):
        false, true, cuts = roc_curve(labels == number, scores, drop_intermediate=False)
        best = 1 + int(np.argmax((true - false)[1:]))
        thresholds.append(float(cuts[best : best + 2].mean()))
    return tuple(thresholds)

"""Fitting one regression or survival head, from the given cases alone.

The head is a linear model of the mean features, plus the members. Each member leaves out another fifth of the patients,
so its scores of those are honest. They decide how much the members count, and they set the interval or the curve.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from cattctl.aliases import Floats, Labels
from cattctl.cohort.folds import Fold, groups_of, stratified_folds
from cattctl.cohort.outcomes import require_outcomes, strata_of
from cattctl.engine.bundle.rules import RiskRule, ValueRule
from cattctl.evaluation.outcomes import Outcomes
from cattctl.models.aggregators.aggregator import Aggregator
from cattctl.models.head import HeadModule, HeadSpec
from cattctl.models.standardiser import Standardiser
from cattctl.training.bags.dataset import TrainingBag
from cattctl.training.bags.feed import Feed
from cattctl.training.bags.members import MemberTrainer, score_whole_bags
from cattctl.training.bags.recipe import Recipe
from cattctl.training.bags.standardise import fit_standardiser
from cattctl.training.checkpoints import Checkpoints
from cattctl.training.monitor import Monitor
from cattctl.training.outcomes.blend import Blend, choose_blend
from cattctl.training.outcomes.linear import Linear, fit_linear
from cattctl.training.outcomes.targets import Targets

PARTS = 5


@dataclass(frozen=True)
class Fit:
    """A trained head, and what its output means."""

    head: HeadModule
    rule: ValueRule | RiskRule
    members_share: float  # of the spread of its scores. The rest is the linear model's
    validated: Outcomes  # its training cases, as the parts of it that left each out predict them
    seconds: float


@dataclass(frozen=True, kw_only=True)
class Fitter:
    """Fits one kind of head to any fold, so that the folds measure what is deployed."""

    bags: Sequence[TrainingBag]
    targets: Targets[Any, Any]
    spec: HeadSpec
    recipe: Recipe
    site_offset: bool
    seed: int
    device: torch.device
    checkpoints: Checkpoints
    monitor: Monitor

    def fit(self, training: Labels) -> Fit:
        """Fit a head to the cases with these numbers."""
        started = time.perf_counter()
        targets = self.targets
        bags = [self.bags[number] for number in training.tolist()]
        require_outcomes([bag.case for bag in bags], targets.name)
        offsets = targets.site_offsets(training) if self.site_offset else np.zeros(len(self.bags))
        likelihood = targets.likelihood(training, offsets)
        parts = self._parts(training)
        standardiser = fit_standardiser(bags, self.spec.width, self.recipe.standardise)

        means = standardiser(torch.from_numpy(np.stack([bag.mean for bag in bags])).float()).double().numpy()
        linear = fit_linear(means, likelihood, parts, self.monitor.check_cancelled)

        # A row for each case, and a column for each member.
        is_left_out = parts[:, None] == np.arange(self.spec.members) % (parts.max() + 1)
        trainer = MemberTrainer(
            bags=self.bags,
            spec=self.spec,
            recipe=self.recipe,
            standardiser=standardiser.to(self.device),
            objectives=[
                targets.objective(training, offsets, linear.held_out, np.where(column, 0, likelihood.weights))
                for column in is_left_out.T
            ],
            seed=self.seed,
            checkpoints=self.checkpoints,
            monitor=self.monitor,
        )
        members, resumed_seconds = trainer.train(Fold(training), self.site_offset)
        by_member = self._member_scores(members, standardiser, training)
        member_centres = np.average(by_member, 0, likelihood.weights)
        by_member -= member_centres

        validated = np.flatnonzero(is_left_out.any(1))  # with fewer members than parts, not every case
        of_members = np.average(by_member[validated], 1, is_left_out[validated])
        blend = choose_blend(likelihood.rows(validated), linear.held_out[validated], of_members)
        if blend.members:
            held_out = blend.of(linear.held_out[validated], of_members)
        else:
            validated = np.arange(len(training))
            held_out = linear.held_out

        in_training = linear.scores(means), by_member.mean(1)
        rule = targets.first_rule(training, blend.of(*in_training))
        predictions = replace(targets.predictions(rule, training[validated], held_out), folds=parts[validated])
        return Fit(
            _blended_head(HeadModule(self.spec, members, standardiser).cpu(), linear, member_centres, blend),
            targets.finished_rule(rule, training, predictions),
            members_share=blend.members_share(*in_training),
            validated=predictions,
            seconds=time.perf_counter() - started + resumed_seconds,
        )

    def cross_validate(self, folds: Sequence[Fold]) -> tuple[list[Fit], Outcomes | None]:
        """Return a fit for each fold, and their predictions of the cases that they test, if there are folds."""
        fits = [self.fit(fold.training) for fold in folds]
        parts = []
        for number, (fold, fit) in enumerate(zip(folds, fits, strict=True)):
            predictions = self.targets.predictions(fit.rule, fold.test, self._scores(fit.head, fold.test))
            parts.append(replace(predictions, folds=np.full(len(fold.test), number)))
        return fits, type(parts[0]).joined(parts) if parts else None

    def _scores(self, head: HeadModule, numbers: Labels) -> Floats:
        bags = [self.bags[number] for number in numbers.tolist()]
        return score_whole_bags(head, bags, self.device)[:, 0].astype(float)

    @torch.no_grad()
    def _member_scores(self, members: Sequence[Aggregator], standardiser: Standardiser, numbers: Labels) -> Floats:
        """Return a row for each case, with each member's score of its whole bag."""
        rows = []
        for part in Feed(self.bags, self.recipe, standardiser).whole(numbers):
            self.monitor.check_cancelled()
            rows.append(torch.cat([member(part.bags).bag for member in members], 1))
        return torch.cat(rows).cpu().double().numpy()

    def _parts(self, training: Labels) -> Labels:
        """Return the number of each training case's part. A part has whole patients, and whole groups if it can."""
        cases = [self.bags[number].case for number in training.tolist()]
        groups = groups_of(cases)
        if len(set(groups)) < PARTS:
            groups = self.targets.patients[training]
        strata = strata_of(cases)
        if np.bincount(strata).max() < PARTS:
            strata = np.zeros_like(strata)
        tests = [fold.test for fold in stratified_folds(strata, groups, PARTS, self.seed) if len(fold.test)]
        parts = np.zeros(len(training), int)
        for number, test in enumerate(tests):
            parts[test] = number
        return parts


@torch.no_grad()
def _blended_head(head: HeadModule, linear: Linear, member_centres: Floats, blend: Blend) -> HeadModule:
    """Write the linear model and the blend into the head's weights, and return the head."""
    assert head.linear
    head.linear.classifier.weight.copy_(torch.from_numpy(blend.linear * linear.coefficients))
    head.linear.classifier.bias.fill_(-blend.linear * float(linear.centre @ linear.coefficients))
    for member, centre in zip(head.members, member_centres, strict=True):
        assert isinstance(member, Aggregator)
        member.classifier.weight.mul_(blend.members)
        member.classifier.bias.sub_(centre).mul_(blend.members)
    return head

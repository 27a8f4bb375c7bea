"""A head takes a bag's features, and gives class probabilities and each tile's evidence. It averages its members.

For regression and survival, its link is the identity, and it gives one unbounded score in place of the probabilities.
A linear model of the bag's mean features is then added to every member's score.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn

from cattctl.models.aggregators.abmil import Abmil
from cattctl.models.aggregators.aggregator import Aggregator, Bags, Explained, Logits
from cattctl.models.aggregators.causal_branches import CausalBranch
from cattctl.models.aggregators.dsmil import Dsmil
from cattctl.models.aggregators.pooling import MaxPooling, MeanPooling
from cattctl.models.aggregators.transmil import Transmil
from cattctl.models.standardiser import Standardiser

AGGREGATORS: dict[str, Any] = {
    "mean": MeanPooling,
    "max": MaxPooling,
    "abmil": Abmil,
    "dsmil": Dsmil,
    "transmil": Transmil,
}


@dataclass(frozen=True)
class HeadSpec:
    """All that decides a head's shape. Runs and bundles store these fields by name."""

    host: str  # the aggregator, as AGGREGATORS names it
    width: int
    outputs: int  # one for each class, or a single sigmoid for the second of two
    graft: CausalBranch | None = None  # the causal branch
    members: int = 1
    link: Literal["softmax", "sigmoid", "identity"] = "softmax"
    average: bool = False  # whether the strongest tile's probabilities count as much as the bag's
    erased: int = 0  # directions that are removed from the features. Only stored runs have any
    variant: dict[str, Any] = field(default_factory=dict)  # the aggregator's own arguments, for an imported checkpoint

    def __post_init__(self) -> None:
        if self.host not in AGGREGATORS:
            raise ValueError(f"there is no aggregator {self.host!r}")
        if self.link == "identity" and (self.outputs != 1 or self.average):
            raise ValueError("a head that gives a score has one output, which is the bag's")

    @property
    def architecture(self) -> str:
        """The name that `--arch` takes, such as dsmil-catt."""
        return f"{self.host}-{self.graft.method}" if self.graft else self.host

    @property
    def ordered(self) -> bool:
        """Whether the order of the tiles changes the score."""
        return bool(AGGREGATORS[self.host].ordered)

    @property
    def has_two_streams(self) -> bool:
        """Whether half of the score is the strongest tile's."""
        return self.average and self.host == "dsmil"

    def new_member(self) -> Aggregator:
        """Return an untrained aggregator of this shape."""
        member: Aggregator = AGGREGATORS[self.host](self.width, self.outputs, self.graft, **self.variant)
        return member

    def probabilities(self, logits: Logits) -> Tensor:
        """Turn logits into a probability for each class or, under the identity link, into the one score."""
        if self.link == "identity":
            return logits.bag
        streams = torch.stack(logits.streams if self.average else [logits.bag])
        by_stream = streams.softmax(-1) if self.link == "softmax" else streams.sigmoid()
        probabilities = by_stream.mean(0)
        if self.outputs == 1:
            return torch.cat([1 - probabilities, probabilities], -1)
        return probabilities


class HeadModule(nn.Module):
    """A head as it is trained and stored: a standardiser, and the members that read its output."""

    def __init__(
        self, spec: HeadSpec, members: list[Aggregator] | None = None, standardiser: Standardiser | None = None
    ) -> None:
        super().__init__()
        self.spec = spec
        self.standardiser = standardiser or Standardiser(spec.width, spec.erased)
        self.members = nn.ModuleList(members or [spec.new_member() for _ in range(spec.members)])
        self.linear = MeanPooling(spec.width, 1) if spec.link == "identity" else None
        self.eval().requires_grad_(requires_grad=False)

    def member_logits(self, bag: Tensor) -> list[Logits]:
        """Return each member's logits for one bag of raw features."""
        bags = Bags(self.standardiser(bag), [len(bag)])
        by_member: list[Logits] = [member(bags) for member in self.members]
        if not self.linear:
            return by_member
        shared = self.linear(bags).bag
        return [logits._replace(bag=logits.bag + shared) for logits in by_member]

    def forward(self, bag: Tensor) -> Tensor:
        """Return the members' mean probabilities for one bag of raw features."""
        by_member = [self.spec.probabilities(logits) for logits in self.member_logits(bag)]
        return torch.cat(by_member).mean(0)


class FoldedHead(nn.Module):
    """A head as it is exported. Every architecture has the outputs that docs/contributor/formats.md lists."""

    def __init__(self, head: HeadModule) -> None:
        super().__init__()
        self.spec = head.spec
        exact = copy.deepcopy(head).double()
        members = [member for member in exact.members if isinstance(member, Aggregator)]
        self.members = nn.ModuleList(member.fold(exact.standardiser) for member in members)
        self.linear = exact.linear.fold(exact.standardiser) if exact.linear else None
        self.float().eval().requires_grad_(requires_grad=False)

    def explain(self, features: Tensor) -> Explained:
        """Return what all members give for one bag, stacked along a new first axis."""
        members: list[Explained] = [member(features) for member in self.members]
        logits = Logits(
            bag=torch.stack([member.logits.bag for member in members]),
            instance=_stack_if_given([member.logits.instance for member in members]),
        )
        return Explained(
            logits,
            evidence=torch.stack([member.evidence for member in members]),
            attention=torch.stack([member.attention for member in members]),
            critical=_stack_if_given([member.critical for member in members]),
            dictionary=_stack_if_given([member.dictionary for member in members]),
        )

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        """Return the graph's outputs for one bag of raw features, by name."""
        members = self.explain(features)
        logits = members.logits
        evidence = members.evidence.mean(0)
        if self.linear:
            shared: Explained = self.linear(features)
            logits = Logits(logits.bag + shared.logits.bag)
            evidence = evidence + shared.evidence
        if self.spec.link == "sigmoid" and self.spec.outputs == 1:
            evidence = torch.cat([-evidence, evidence], 1)
        elif self.spec.link == "softmax":
            # What raises every logit alike speaks for no class.
            evidence = evidence - evidence.mean(1, keepdim=True)
        answer = "score" if self.spec.link == "identity" else "probabilities"
        outputs = {
            answer: self.spec.probabilities(logits).mean(0),
            "evidence": evidence,
            "attention": members.attention.mean(0),
            "logits": logits.bag,
            "total": features.sum(0),  # shows a NaN among features that never leave a GPU, where a ReLU can hide it
        }
        if members.critical is not None:
            outputs["critical"] = members.critical
        if members.dictionary is not None:
            outputs["dictionary"] = members.dictionary.mean(0).expand(evidence.shape[1], -1)
        return outputs


def _stack_if_given(parts: Sequence[Tensor | None]) -> Tensor | None:
    """Stack an output of all members, or return None if their architecture has no such output."""
    given = [part for part in parts if part is not None]
    return torch.stack(given) if given else None

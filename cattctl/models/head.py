"""A head: features in; class probabilities and each tile's evidence out. It averages its members."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from cattctl.models.aggregator import Aggregator, Graft, Logits
from cattctl.models.dsmil import Dsmil

HOSTS: dict[str, Callable[[int, int, Graft | None], Aggregator]] = {"dsmil": Dsmil}


@dataclass(frozen=True)
class HeadSpec:
    host: str
    width: int
    outputs: int  # one a class, or a single sigmoid for the second of two
    graft: Graft | None = None
    members: int = 1
    link: Literal["softmax", "sigmoid"] = "softmax"
    average: bool = False  # whether the strongest tile's probabilities count as much as the bag's

    @property
    def architecture(self) -> str:
        return f"{self.host}-catt" if self.graft else self.host

    def new_member(self) -> Aggregator:
        return HOSTS[self.host](self.width, self.outputs, self.graft)

    def probabilities(self, logits: Logits) -> Tensor:
        streams = [logits.bag, logits.instance] if self.average and logits.instance is not None else [logits.bag]
        stacked = torch.stack(streams)
        linked = (stacked.softmax(-1) if self.link == "softmax" else stacked.sigmoid()).mean(0)
        return torch.cat([1 - linked, linked], -1) if self.outputs == 1 else linked


class Head(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, spec: HeadSpec, members: list[Aggregator] | None = None) -> None:
        super().__init__()
        self.spec = spec
        self.members = nn.ModuleList(members or [spec.new_member() for _ in range(spec.members)])
        self.register_buffer("mean", torch.zeros(spec.width))
        self.register_buffer("std", torch.ones(spec.width))

    def member_logits(self, bag: Tensor) -> list[Logits]:
        standard = ((bag - self.mean) / self.std)[None]
        return [member(standard) for member in self.members]

    def forward(self, bag: Tensor) -> Tensor:
        return torch.cat([self.spec.probabilities(logits) for logits in self.member_logits(bag)]).mean(0)


class FoldedHead(nn.Module):
    """The head as it is exported. Its outputs are the same for every architecture; see docs/formats.md."""

    def __init__(self, head: Head) -> None:
        super().__init__()
        self.spec, exact = head.spec, copy.deepcopy(head).double()
        members = [member for member in exact.members if isinstance(member, Aggregator)]
        self.members = nn.ModuleList(member.fold(exact.mean, exact.std) for member in members)
        self.float().eval().requires_grad_(False)

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        parts = [member(features) for member in self.members]
        evidence = torch.stack([part.evidence for part in parts]).mean(0)
        if self.spec.outputs == 1:
            evidence = torch.cat([-evidence, evidence], 1)
        elif self.spec.link == "softmax":  # what raises every logit alike speaks for no class
            evidence = evidence - evidence.mean(1, keepdim=True)
        outputs = {
            "probabilities": torch.stack([self.spec.probabilities(part.logits) for part in parts]).mean(0),
            "evidence": evidence,
            "logits": torch.stack([part.logits.bag for part in parts]),
        }
        if parts[0].critical is not None:
            outputs["critical"] = torch.stack([part.critical for part in parts])
        if parts[0].dictionary is not None:
            outputs["dictionary"] = (
                torch.stack([part.dictionary for part in parts]).mean(0).expand(evidence.shape[1], -1)
            )
        return outputs

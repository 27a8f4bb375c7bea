"""A folded head whose pooling runs in Triton kernels. It gives what `FoldedHead` does."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cattctl.kernels import blocks, causal_attention, entry_attention
from cattctl.kernels.causal_attention import Dictionary
from cattctl.models.aggregators.aggregator import Explained, Logits
from cattctl.models.aggregators.dsmil import SCALE
from cattctl.models.aggregators.transmil import EntryAttention
from cattctl.models.head import FoldedHead, HeadModule, HeadSpec


def has_kernel(spec: HeadSpec) -> bool:
    """Say whether the kernels can run a head of this architecture and size."""
    if not spec.graft:
        return spec.host in ("abmil", "dsmil") and blocks.fits(spec.outputs, 0)
    return spec.graft.method == "catt" and blocks.fits(spec.outputs, spec.graft.size)


class FusedHead(FoldedHead):
    """A folded head with its pooling in the kernels."""

    def __init__(self, head: HeadModule) -> None:
        super().__init__(head)
        self.pooling: nn.Module | None = None
        if self.spec.host == "transmil":
            for member in self.members:
                member.entries = _FusedEntries(member.get_submodule("entries"))
        else:
            pooling = _Dsmil if self.spec.host == "dsmil" else _Abmil
            self.pooling = pooling(list(self.members))
            self.members = nn.ModuleList()

    def explain(self, features: Tensor) -> Explained:
        """Return what all members make of a bag, along a new first axis."""
        return self.pooling(features) if self.pooling else super().explain(features)


class _FusedEntries(nn.Module):
    def __init__(self, plain: nn.Module) -> None:
        super().__init__()
        assert isinstance(plain, EntryAttention)
        self.plain = plain

    def forward(self, source: Tensor) -> tuple[Tensor, Tensor]:
        keys = self.plain.keys
        bias = keys.weight.new_zeros(keys.out_features) if keys.bias is None else keys.bias
        grouped = (tensor.unflatten(0, (-1, self.plain.size)) for tensor in (keys.weight, bias, self.plain.votes))
        mix, shares = entry_attention.fused(source, *grouped)
        return mix.flatten(), shares


class _Stacked(nn.Module):
    """One linear layer of every member: (tiles, width), or (members, tiles, width), to (members, tiles, outputs)."""

    def __init__(self, layers: Sequence[nn.Linear]) -> None:
        super().__init__()
        self.weight = _stacked([layer.weight for layer in layers])
        self.bias = _stacked([torch.zeros(len(x.weight)) if x.bias is None else x.bias for x in layers])

    def forward(self, tiles: Tensor) -> Tensor:
        if tiles.ndim == 3:
            return torch.baddbmm(self.bias[:, None], tiles, self.weight.mT)
        together = nn.functional.linear(tiles, self.weight.flatten(0, 1), self.bias.flatten())
        return torch.unflatten(together, 1, self.bias.shape).transpose(0, 1)


def _stacked(tensors: Sequence[Tensor]) -> nn.Parameter:
    return nn.Parameter(torch.stack(list(tensors)), requires_grad=False)


def _together(members: Sequence[nn.Module], name: str) -> nn.Module:
    """Return one module that runs the named part of every member. Only its linear layers differ among them."""
    parts: list[Any] = [member.get_submodule(name) for member in members]
    if isinstance(parts[0], nn.Sequential):
        return nn.Sequential(*(_together(parts, child) for child, _ in parts[0].named_children()))
    return _Stacked(parts) if isinstance(parts[0], nn.Linear) else parts[0]


class _Pooling(nn.Module):
    def __init__(self, members: Sequence[Any]) -> None:
        super().__init__()
        self.branch = members[0].readout.branch
        self.embed = _together(members, "embed")
        self.votes = _together(members, "readout.votes")
        self.bias = _stacked([member.readout.bias for member in members])
        if self.branch:
            self.keys = _together(members, "keys")
            self.entry_votes = _stacked([member.readout.entry_votes for member in members])

    def pool(
        self, queries: Tensor, probes: Tensor, values: Tensor, source: Tensor, critical: Tensor | None
    ) -> Explained:
        """Pool the bag in the kernel. `source` is what attends to the dictionary."""
        dictionary = (
            Dictionary(self.keys(source), self.entry_votes, self.branch.pool, critical) if self.branch else None
        )
        logits, evidence, mix = causal_attention.fused(queries, probes, self.votes(values), dictionary)
        attention = (probes @ queries.mT).softmax(-1).mean(1)  # which the kernel does not keep
        return Explained(Logits(logits + self.bias), evidence, attention, critical, mix if self.branch else None)


class _Dsmil(_Pooling):
    def __init__(self, members: Sequence[Any]) -> None:
        super().__init__(members)
        self.instance, self.query, self.value = (_together(members, name) for name in ("instance", "query", "value"))
        self.shared = members[0].shared

    def forward(self, bag: Tensor) -> Explained:
        strongest, critical = self.instance(bag).max(1)
        embedded = self.embed(bag)
        queries = self.query(embedded)
        probes = SCALE * queries.take_along_dim(critical[..., None], 1)
        found = self.pool(queries, probes, self.value(embedded), queries if self.shared else bag, critical)
        return found._replace(logits=Logits(found.logits.bag, strongest))


class _Abmil(_Pooling):
    def __init__(self, members: Sequence[Any]) -> None:
        super().__init__(members)
        self.content = _together(members, "attention.content")
        self.gate = _together(members, "attention.gate") if members[0].attention.gate else None
        self.probes = _stacked([member.attention.score.weight for member in members])  # a softmax ignores the bias

    def forward(self, bag: Tensor) -> Explained:
        values = self.embed(bag)
        queries = self.content(values) * self.gate(values) if self.gate else self.content(values)
        return self.pool(queries, self.probes, values, bag, None)

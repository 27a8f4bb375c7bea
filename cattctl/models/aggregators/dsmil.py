"""DSMIL (Li, Li and Eliceiri, 2021): attention to the tile that scores highest, which it calls critical."""

import copy
from typing import Literal

from torch import Tensor, nn

from cattctl.models.aggregators.aggregator import Aggregator, Bags, Explained, FoldedReadout, Logits
from cattctl.models.aggregators.causal_branches import Catt, CausalBranch
from cattctl.models.standardiser import Standardiser, linear

QUERY = 128
SCALE = QUERY**-0.5
IBMIL_DROPOUT = 0.1

QueryForm = Literal["mlp", "tanh", "linear"]
ValueForm = Literal["identity", "linear", "relu"]


class Dsmil(Aggregator):
    """DSMIL in each form that its authors have released, which `embedded`, `query` and `value` choose between."""

    def __init__(
        self,
        width: int,
        outputs: int,
        branch: CausalBranch | None = None,
        embedded: bool = False,
        query: QueryForm = "mlp",
        value: ValueForm = "identity",
    ) -> None:
        super().__init__(width, outputs, branch, width, rows=outputs)
        self.instance = nn.Linear(width, outputs)
        self.embed = nn.Sequential(nn.Linear(width, width), nn.ReLU()) if embedded else nn.Sequential()
        self.query = _query_layers(width, query)
        self.value = _value_layers(width, value)
        if self.ibmil:
            self.ibmil.dropout.p = IBMIL_DROPOUT

    def forward(self, bags: Bags) -> Logits:
        outside = bags.outside()
        embedded = self.embed(bags.tiles)
        strongest, critical = (self.instance(bags.tiles).T + outside).max(-1)
        queries = self.query(embedded)
        critical_queries = nn.functional.embedding(critical, queries)
        prior = outside if bags.counts is None else outside + bags.counts.log()
        attention = (SCALE * critical_queries @ queries.T + prior).softmax(-1)
        causal = None
        if self.branch and self.catt:
            keys, entries = self.keys_and_values(self.branch, self.catt)
            weights = self.branch.tile_weights(attention, prior, critical)
            attending = queries if self.branch.shared else bags.tiles
            causal = weights @ (attending @ keys).softmax(-1) @ entries
        return self.classify(attention @ self.value(embedded), causal, strongest)

    def keys_and_values(self, branch: CausalBranch, catt: Catt) -> tuple[Tensor, Tensor]:
        """Return the keys and values of CATT's entries. A shared branch takes them from DSMIL's own layers."""
        if not branch.shared:
            return catt.keys_and_values()
        entries = self.embed(catt.dictionary)
        return SCALE * self.query(entries).T, self.value(entries)

    def fold(self, standardiser: Standardiser) -> nn.Module:
        return _FoldedDsmil(self, standardiser)


def _query_layers(width: int, form: QueryForm) -> nn.Sequential:
    if form == "mlp":
        return nn.Sequential(nn.Linear(width, QUERY), nn.ReLU(), nn.Linear(QUERY, QUERY), nn.Tanh())
    if form == "linear":
        return nn.Sequential(nn.Linear(width, QUERY))
    return nn.Sequential(nn.Linear(width, QUERY), nn.Tanh())


def _value_layers(width: int, form: ValueForm) -> nn.Sequential:
    if form == "identity":
        return nn.Sequential()
    if form == "relu":
        return nn.Sequential(nn.Linear(width, width), nn.ReLU())
    return nn.Sequential(nn.Linear(width, width))


class _FoldedDsmil(nn.Module):
    def __init__(self, dsmil: Dsmil, standardiser: Standardiser) -> None:
        super().__init__()
        # The standardiser goes into each layer that is the first to read the raw features.
        self.instance = standardiser.linear(dsmil.instance.weight, dsmil.instance.bias)
        self.embed = standardiser.before(dsmil.embed)
        if dsmil.embed:
            self.query = copy.deepcopy(dsmil.query)
            self.value = copy.deepcopy(dsmil.value)
        else:
            self.query = standardiser.before(dsmil.query)
            self.value = standardiser.before(dsmil.value)

        self.shared = bool(dsmil.branch and dsmil.branch.shared)
        self.keys = None
        entries = None
        if dsmil.branch and dsmil.catt:
            keys, entries = dsmil.keys_and_values(dsmil.branch, dsmil.catt)
            self.keys = linear(keys.T) if self.shared else standardiser.linear(keys.T)

        values_are_raw = not (dsmil.embed or dsmil.value)
        self.readout = FoldedReadout(dsmil, standardiser.linear if values_are_raw else linear, entries)

    def forward(self, bag: Tensor) -> Explained:
        instance = self.instance(bag)
        embedded = self.embed(bag)
        critical = instance.argmax(0)
        queries = self.query(embedded)
        attention = (SCALE * queries.index_select(0, critical) @ queries.T).softmax(-1)
        entry_scores = None
        if self.keys:
            entry_scores = self.keys(queries if self.shared else bag)
        explained = self.readout.forward(self.value(embedded), attention, entry_scores, critical)
        return explained._replace(logits=Logits(explained.logits.bag, instance.amax(0)))

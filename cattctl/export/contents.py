"""The graphs of a bundle in the making. Each is compared with PyTorch before it is added."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cattctl.engine.backends import Buffer, Runner, open_backend, usable_cores
from cattctl.engine.bundle import array_bytes, expected_member, graph_member, input_member, weights_member
from cattctl.engine.graphs import TESTED_OUTPUT
from cattctl.engine.manifest import Graph
from cattctl.engine.slides.base import Pixels
from cattctl.errors import CattctlError
from cattctl.export import convert, parity, vit
from cattctl.export.convert import Onnx
from cattctl.export.quantise import quantise
from cattctl.export.quantise_linear import is_transformer, with_int8_linears
from cattctl.export.score_check import ScoreCheck
from cattctl.export.winograd import with_winograd
from cattctl.models.extractors import Extractor
from cattctl.models.head import Head

REAL_PARITY_TILES = 16


class Contents:
    def __init__(self) -> None:
        self.backend = open_backend("cpu", "cpu", usable_cores())
        self.graphs: list[Graph] = []
        self.members: dict[str, Buffer] = {}
        self.head: tuple[Runner, Head] | None = None

    def add_head(self, head: Head) -> None:
        exported = convert.head_graph(head)
        self.head = (runner := exported.load(self.backend)), head
        figures = parity.head_parity(runner, head)
        parity.require_parity("fp32 head", figures)
        self.add(Graph("head", "fp32", figures), exported, runner, parity.probe_bag(head, 7))

    def add(self, graph: Graph, exported: Onnx, runner: Runner, test_input: NDArray[Any]) -> None:
        self.graphs.append(graph)
        self.members[graph_member(graph)] = exported.model.SerializeToString()
        if exported.weights is not None:
            self.members[weights_member(graph)] = exported.weights
        self.members[input_member(graph)] = array_bytes(test_input)
        self.members[expected_member(graph)] = array_bytes(runner(test_input)[TESTED_OUTPUT[graph.role]])


class Encoders:
    """An extractor's graphs. Making this adds the float one; `real` are tiles of the user's slides."""

    def __init__(self, contents: Contents, extractor: Extractor, real: Pixels | None) -> None:
        self._contents, self._extractor, self._real = contents, extractor, real
        self._probes = probes = parity.probe_tiles(extractor.tile_size)
        self._tiles = probes if real is None else np.concatenate([probes[:2], real[:REAL_PARITY_TILES]])
        self._expected = parity.reference_features(extractor, self._tiles)
        self._plain = plain = convert.encoder_graph(vit.lean(extractor))
        exported = Onnx(with_winograd(plain.model)) if plain.weights is None else plain
        self.exact = exported.load(contents.backend)
        parity.require_parity("fp32 encoder", figures := self._parity(self.exact))
        contents.add(Graph("encoder", "fp32", figures), exported, self.exact, probes)

    def quantised(self) -> tuple[Onnx, Runner]:
        assert self._real is not None
        if is_transformer(self._extractor):
            exported = convert.encoder_graph(with_int8_linears(self._extractor, self._real))
        elif self._plain.weights is None:
            exported = Onnx(quantise(self._plain.model, self._real))
        else:
            raise CattctlError("A convolutional encoder of over 1.5 GiB cannot be quantised. Give --precision fp32.")
        return exported, exported.load(self._contents.backend)

    def add_int8(self, exported: Onnx, runner: Runner, check: ScoreCheck) -> None:
        figures = self._parity(runner) | check.figures
        graph = Graph("encoder", "int8", figures, score_error=check.score_error, doubt=check.doubt)
        self._contents.add(graph, exported, runner, self._probes)

    def _parity(self, runner: Runner) -> dict[str, float]:
        figures = parity.feature_parity(found := parity.encode(runner, self._tiles), self._expected)
        if self._contents.head:
            graph, head = self._contents.head
            figures["probability_error"] = parity.score_parity(graph, found, head, self._expected)["probability_error"]
        return figures

"""An encoder that is taken from an existing bundle byte for byte, so that the two bundles can share a pass."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

from cattctl.aliases import Pixels, Precision
from cattctl.engine.backends import Runner, open_backend
from cattctl.engine.backends.graphs import Graphs
from cattctl.engine.bundle.archive import Bundle
from cattctl.engine.bundle.manifest import Target
from cattctl.errors import CattctlError
from cattctl.exporting import bf16, parity
from cattctl.exporting.candidates import Candidate, for_tensorrt, for_torch
from cattctl.exporting.convert import Onnx
from cattctl.exporting.encoders import recorded_encoder
from cattctl.exporting.options import TARGET_PRECISIONS, Options
from cattctl.exporting.own_encoder import ARCHITECTURE

FEATURE_FIGURES = ("feature_error", "min_cosine")  # those of a graph's figures that do not depend on the head


class BorrowedEncoder:
    """The encoder's graphs of an open bundle. It offers what `ConvertedEncoder` does, and needs no PyTorch weights.

    The bundle's float32 graph stands in for PyTorch, with which it was compared at its own export.

    Args:
        bundle: It must hold an encoder of tiles.
        weights: Where the run may keep the same encoder's weights.
    """

    def __init__(self, bundle: Bundle, weights: Path) -> None:
        manifest = bundle.manifest
        if manifest.kind not in ("slide", "encoder"):
            scored = "images" if manifest.image else "feature files"
            raise CattctlError(f"{bundle.path} scores only {scored}, so it has no encoder of tiles to take.")
        assert manifest.fingerprint
        self.fingerprint = manifest.fingerprint
        self.tile_size = manifest.input_size
        self.licences = manifest.licences
        self.name = f"The encoder of {bundle.path}"
        self._bundle = bundle
        self._weights = weights
        self._graphs = {(each.precision, each.target): each for each in manifest.graphs if each.role == "encoder"}
        self._exact = Graphs(bundle, open_backend("cpu")).runner("encoder", "fp32")  # which tests it

    def fit(self, options: Options) -> Options:
        """Return the options for all the export targets that the bundle has. Refuse those that ask for more."""
        has = {*(precision for precision, _ in self._graphs), *self._bundle.manifest.targets}
        for wanted in (*options.precisions, *options.targets):
            if wanted not in has:
                raise CattctlError(f"{self.name} has no graph for {wanted}. Export that bundle again with one.")
        targets = tuple(target for target in TARGET_PRECISIONS if target in has)
        return replace(options, targets=targets, borrowed=frozenset(self._graphs))

    def reference_features(self, tiles: Pixels) -> parity.Features:
        """Return the features that the other graphs are compared with."""
        return parity.encode(self._exact, tiles)

    def earlier_figures(self, target: Target) -> dict[str, float]:
        """Return how a float32 graph's features compared with PyTorch's, at the export that made it."""
        figures = self._graphs["fp32", target].parity
        return {name: figures[name] for name in FEATURE_FIGURES if name in figures}

    def in_fp32(self, target: Target) -> Candidate | None:
        """Return a target's float32 graph, or None if the CPU's serves it as well."""
        if target == "cpu":
            return Candidate("cpu", *self._stored("fp32", "cpu"), self._exact)
        return self._candidate("fp32", target) if ("fp32", target) in self._graphs else None

    def in_fp16(self, target: Target) -> Candidate:
        """Return a target's float16 graph."""
        return self._candidate("fp16", target)

    def quantised(self, target: Target, _tiles: Pixels) -> Candidate:
        """Return a target's INT8 graph, which keeps the ranges that it has."""
        return self._candidate("int8", target)

    def graph_for_bf16(self) -> bytes | None:
        """Return the graph to run in bfloat16, or None if that is the CPU's float32 graph."""
        return None if self._graphs["bf16", "cpu"].shares_fp32 else self._stored("bf16", "cpu")[0]

    def imitate_bf16(self) -> Runner | None:
        """Return a runner that rounds as bfloat16 does, or None if the run lacks the weights to make one."""
        if self.fingerprint.architecture == ARCHITECTURE or not self._weights.exists():
            return None
        return bf16.simulated(recorded_encoder(self.fingerprint, self._weights))

    def _stored(self, precision: Precision, target: Target) -> tuple[bytes, Any]:
        return self._bundle.graph_and_weights(self._graphs[precision, target])

    def _candidate(self, precision: Precision, target: Target) -> Candidate:
        graph, weights = self._stored(precision, target)
        if target == "torch":
            return for_torch(graph, weights)
        if target == "tensorrt":
            return for_tensorrt(Onnx(onnx.load_from_string(graph), weights))._replace(graph=graph)
        return Candidate("cpu", graph, weights, open_backend("cpu").load(graph, weights))

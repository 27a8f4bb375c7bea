"""A bundle's graphs on one backend. Each is loaded on first use, and used only if it reproduces its test output."""

import threading
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cattctl.aliases import MEASURED_PRECISIONS, PRECISIONS_BY_EXACTNESS
from cattctl.engine.backends.base import Backend, Runner, on_host
from cattctl.engine.bundle.archive import Bundle, alternative_member, expected_member, input_member
from cattctl.engine.bundle.manifest import Graph, Role
from cattctl.engine.bundle.margins import with_scaled_margin
from cattctl.errors import CattctlError

PRECISIONS = ("auto", *PRECISIONS_BY_EXACTNESS)
TESTED_OUTPUT = {"encoder": "features", "head": "logits"}
# In INT8, roundings that fall the other way spread to about 0.03 through ResNet-18; saturation gives 0.4 or more.
# bf16 has three bits fewer than fp16.
TOLERANCE = {"fp32": 1e-3, "fp16": 1e-2, "bf16": 8e-2, "int8": 8e-2}
SAME_ARITHMETIC = 1e-5  # an error this small shows that export measured this very runtime
BAG_REPEATS = 100  # enough for several blocks and splits of the kernels


class Tested(NamedTuple):
    """A loaded graph, and what it gave for the bundle's test input."""

    runner: Runner
    outputs: NDArray[Any]  # an encoder's may go round the test tiles several times


class Graphs:
    """The graphs of one bundle that one backend can run.

    `lenders` are those of other bundles, which outlive these. An encoder that one of them has is not loaded again.
    """

    def __init__(
        self, bundle: Bundle, backend: Backend, batch_size: int | None = None, lenders: Sequence["Graphs"] = ()
    ) -> None:
        self.bundle = bundle
        self.backend = backend
        self.batch_size = batch_size or backend.batch_size(bundle.manifest.input_size)
        self._lenders = lenders
        self._loaded: dict[str, Tested] = {}
        self._as_run: dict[str, Graph] = {}
        self._lock = threading.Lock()

    def find(self, role: Role, precision: str) -> Graph | None:
        """Return the graph that serves this backend best, or None if the bundle has none."""
        for target in self.backend.runs.get(precision, ()):
            if graph := self.bundle.manifest.graph(role, precision, target):
                return graph
        return None

    def graph(self, role: Role, precision: str) -> Graph:
        """Return what `find` does, or raise an error that says how to get that graph."""
        name = self.backend.name
        if precision not in self.backend.runs:
            raise CattctlError(
                f"The {name} backend does not run {precision} on this machine. Choose another precision or backend."
            )
        if graph := self.find(role, precision):
            return graph
        target = self.backend.runs[precision][0]
        raise CattctlError(
            f"{self.bundle.path} holds no {precision} {role} for the {name} backend. Export it again with "
            f"that target and precision (--target {target} --precision {precision})."
        )

    def encoder_key(self, precision: str) -> Hashable:
        """Return all that decides the features of a tile in this precision, or None if there is no such encoder."""
        graph = self.find("encoder", precision)
        if not graph:
            return None
        backend = self.backend
        digest = self.bundle.digest(graph)
        return backend.runtime(precision), backend.device, backend.lanes, self.batch_size, precision, digest

    def runner(self, role: Role, precision: str) -> Runner:
        """Return a graph's runner, loading and testing it the first time."""
        return self._load_once(self.graph(role, precision)).runner

    def encoder_as_run(self, precision: str) -> Graph:
        """Return the encoder's graph, with the `score_error` that holds for this backend on this machine."""
        graph = self.graph("encoder", precision)
        if precision not in MEASURED_PRECISIONS:
            return graph
        if precision not in self._as_run:
            self._as_run[precision] = self.as_run(graph, self._load_once(graph))
        return self._as_run[precision]

    def as_run(self, graph: Graph, tested: Tested) -> Graph:
        """Return the graph with a wider `score_error` if its test shows other arithmetic than export measured."""
        manifest = self.bundle.manifest
        if manifest.kind == "encoder" or graph.precision not in MEASURED_PRECISIONS:
            return graph
        exact = self.bundle.array(expected_member(self.graph("encoder", "fp32")))
        factor = error_factor(tested.outputs, self._expected(graph), exact)
        return graph if factor == 1 else with_scaled_margin(graph, manifest.decision, factor)

    def load_tested(self, graph: Graph) -> Tested:
        """Load a graph afresh, and raise unless it reproduces its test outputs."""
        return self._require_passed(graph, self.test(graph))

    def test(self, graph: Graph) -> Tested:
        """Load a graph afresh, and run it on the bundle's test input."""
        given = self.bundle.array(input_member(graph))
        if graph.role == "head":
            head = self.backend.load(*self.bundle.graph_and_weights(graph), precision=graph.precision)
            return Tested(head, self._test_head(head, given))
        # A GPU runs other code for a full batch than for a few tiles.
        batch = max(self.batch_size, len(given)) if self.backend.is_on_gpu else self.batch_size
        is_spare = self.bundle.manifest.kind == "image" and graph.precision == "fp32" and bool(self._loaded)
        load = self.backend.load_spare if is_spare else self.backend.load_encoder
        encoder = load(self.bundle, graph, batch)
        return Tested(encoder, _test_encoder(encoder, given, batch if self.backend.is_on_gpu else len(given)))

    def error(self, graph: Graph, tested: Tested) -> float:
        """Return how far the test's outputs are from those at export."""
        expected = self._expected(graph)
        if graph.role == "encoder":
            expected = _repeated(expected, len(tested.outputs))
        return relative_error(tested.outputs, expected)

    def close(self) -> None:
        """Close the backend too."""
        self._loaded.clear()
        self.backend.close()

    def _load_once(self, graph: Graph) -> Tested:
        with self._lock:
            if graph.name not in self._loaded:
                self._loaded[graph.name] = self._borrow(graph) or self.load_tested(graph)
            return self._loaded[graph.name]

    def _borrow(self, graph: Graph) -> Tested | None:
        """Return a lender's encoder if it is the same. This bundle may have been exported on another machine."""
        for lender in self._lenders:
            if graph.role == "encoder" and lender.encoder_key(graph.precision) == self.encoder_key(graph.precision):
                runner, outputs = lender._load_once(lender.graph("encoder", graph.precision))
                given = self.bundle.array(input_member(graph))
                if not np.array_equal(given, lender.bundle.array(input_member(graph))):
                    outputs = _test_encoder(runner, given, len(outputs))
                return self._require_passed(graph, Tested(runner, outputs))
        return None

    def _require_passed(self, graph: Graph, tested: Tested) -> Tested:
        error = self.error(graph, tested)
        limit = TOLERANCE[graph.precision]
        if not error <= limit:  # written so that NaN fails
            raise CattctlError(
                f"The {graph.precision} {graph.role} does not reproduce its test outputs on this machine "
                f"(error {error:.2g}, limit {limit:g})."
            )
        return tested

    def _expected(self, graph: Graph) -> NDArray[Any]:
        """Return the graph's test outputs at export: on this backend if it was measured there, or else the usual."""
        own = alternative_member(graph, self.backend.name)
        return self.bundle.array(own if own in self.bundle.manifest.members else expected_member(graph))

    def _test_head(self, head: Runner, bag: NDArray[Any]) -> NDArray[Any]:
        # A GPU runs other code for a large bag. Repeating a bag changes no score, unless its order matters.
        if self.backend.is_on_gpu and not self.bundle.manifest.order:
            bag = np.tile(bag, (BAG_REPEATS, 1))
        return on_host(head(bag)[TESTED_OUTPUT["head"]])


def _test_encoder(encoder: Runner, tiles: NDArray[Any], rows: int) -> NDArray[Any]:
    """Encode the tiles, repeated to a batch of `rows`, or to as many as the device has memory for."""
    while True:
        try:
            return on_host(encoder(_repeated(tiles, rows))[TESTED_OUTPUT["encoder"]])
        except MemoryError:
            if rows == 1:
                raise
            rows //= 2


def _repeated(array: NDArray[Any], rows: int) -> NDArray[Any]:
    return array[np.arange(rows) % len(array)]


def error_factor(found: NDArray[Any], measured: NDArray[Any], exact: NDArray[Any]) -> float:
    """Return how many times as far this runtime may move a score as one that export measured.

    The arrays hold the test tiles' features here, in that runtime, and in fp32. This runtime's error is at most the
    measured one's plus the distance between the two. That distance counts as no less than the measured error, since
    the test tiles are drawn: they can lie outside the INT8 ranges, which inflates their error and not the distance.
    """
    measured = _repeated(measured, len(found))
    if relative_error(found, measured) <= SAME_ARITHMETIC:
        return 1.0
    distance = np.linalg.norm(found - measured, axis=-1)
    error = np.linalg.norm(measured - _repeated(exact, len(found)), axis=-1)
    ratio = np.max(distance / np.maximum(error, np.finfo(np.float32).eps))
    return 1 + max(1.0, float(ratio))


def relative_error(found: NDArray[Any], expected: NDArray[Any]) -> float:
    """Return the largest distance between two rows, over the expected row's length, or over 1 if that is shorter."""
    if found.shape != expected.shape:
        return float("inf")
    distance = np.linalg.norm(found.astype(float) - expected, axis=-1)
    length = np.linalg.norm(expected, axis=-1)
    return float(np.max(distance / np.maximum(length, 1)))

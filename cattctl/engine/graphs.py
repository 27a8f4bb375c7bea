"""A bundle's graphs, loaded on first use and only once they reproduce their test outputs."""

import logging
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cattctl.engine.backends import Backend, Runner
from cattctl.engine.bundle import Bundle, expected_member, graph_member, input_member, weights_member
from cattctl.engine.manifest import Graph, Role
from cattctl.errors import CattctlError

log = logging.getLogger(__name__)

PRECISIONS = ("auto", "fp32", "fp16", "int8")
TESTED_OUTPUT = {"encoder": "features", "head": "logits"}
# In INT8, roundings that fall the other way spread to about 0.03 through ResNet-18; saturation gives 0.4 or more.
TOLERANCE = {"fp32": 1e-3, "fp16": 1e-2, "int8": 8e-2}


class Graphs:
    def __init__(self, bundle: Bundle, backend: Backend) -> None:
        self._bundle, self._backend = bundle, backend
        self._runners: dict[str, Runner] = {}
        self._lock = threading.Lock()

    def runner(self, role: Role, precision: str) -> Runner:
        graph = self._bundle.manifest.graph(role, precision)
        if graph is None:
            raise CattctlError(
                f"{self._bundle.path} holds no {precision} {role}. Choose another precision, or export one."
            )
        with self._lock:
            if graph.name not in self._runners:
                self._runners[graph.name] = self._load(graph)
            return self._runners[graph.name]

    def choose_encoder(self, precision: str) -> str:
        """Load the encoder that was named or, for `auto`, the fastest that can be trusted here."""
        manifest = self._bundle.manifest
        if precision == "auto":
            int8 = manifest.graph("encoder", "int8")
            if int8 and int8.doubt is None:
                try:
                    return self.choose_encoder("int8")
                except CattctlError as error:
                    log.warning("%s Using fp32.", error)
            precision = "fp32"
        if manifest.kind != "features" or precision != "fp32":
            self.runner("encoder", precision)
        return precision

    def release(self) -> None:
        self._runners.clear()

    def _load(self, graph: Graph) -> Runner:
        apart = weights_member(graph) in self._bundle.manifest.members
        weights = self._bundle.read(weights_member(graph)) if apart else None
        runner = self._backend.load(self._bundle.read(graph_member(graph)), weights)
        found = runner(self._bundle.array(input_member(graph)))[TESTED_OUTPUT[graph.role]]
        error = relative_error(found, self._bundle.array(expected_member(graph)))
        if not error <= TOLERANCE[graph.precision]:
            raise CattctlError(
                f"The {graph.precision} {graph.role} does not reproduce its test outputs on this machine "
                f"(error {error:.2g}, limit {TOLERANCE[graph.precision]:g})."
            )
        return runner


def relative_error(found: NDArray[Any], expected: NDArray[Any]) -> float:
    """The largest distance between two rows, over the expected row's length, or over 1 if that is shorter."""
    if found.shape != expected.shape:
        return float("inf")
    distance = np.linalg.norm(found.astype(float) - expected, axis=-1)
    return float(np.max(distance / np.maximum(np.linalg.norm(expected, axis=-1), 1)))

"""Checks a machine, by comparing each of its backends with a bundle's test outputs and with the CPU's scores."""

import logging
import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, get_args

import numpy as np

from cattctl.aliases import MEASURED_PRECISIONS, Progress
from cattctl.engine.backends import Backend, open_backend, verdicts
from cattctl.engine.backends.devices import Device
from cattctl.engine.backends.graphs import TOLERANCE, Graphs
from cattctl.engine.backends.selection import backends_to_verify
from cattctl.engine.bundle.archive import Bundle
from cattctl.engine.bundle.manifest import Graph, Manifest, Role
from cattctl.engine.bundle.margins import margin_needed
from cattctl.engine.bundle.tasks import MultiLabel, task_of
from cattctl.engine.engine import Engine
from cattctl.engine.search import requests_for
from cattctl.errors import CattctlError, refuse_settings
from cattctl.results import Request, Result

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Comparison:
    """How far one graph, or its scores, are from what they should be. With a `problem`, that could not be measured."""

    backend: str
    device: str
    precision: str
    subject: str  # backend, encoder, head or scores
    error: float | None = None
    limit: float | None = None
    problem: str | None = None

    @property
    def passed(self) -> bool:
        """Whether the error was measured, and is within the limit."""
        return self.error is not None and self.limit is not None and self.error <= self.limit

    def to_dict(self) -> dict[str, Any]:
        """Return it as `cattctl verify --json` prints it."""
        fields = asdict(self) | {"passed": self.passed}
        if self.error is not None and not math.isfinite(self.error):
            fields["error"] = None  # JSON has no infinity
        return fields


def verify(
    model: Path,
    *,
    slides: Path | None = None,
    slide_mpp: float | None = None,
    backend: str = "auto",
    device: str = "auto",
    progress: Progress | None = None,
) -> list[Comparison]:
    """Run the bundle's test inputs on each backend and device, and return how far each graph is from its outputs.

    "auto" stands for all that are present. With a folder of `slides`, or of whatever the bundle scores, each graph's
    scores are also compared with the CPU's in fp32. Whether they passed is saved in the cache, where an engine reads
    it when it chooses the "auto" precision.
    """
    if not slides:
        refuse_settings("without --slides", slide_mpp=slide_mpp)
    with Bundle(model) as bundle:
        kind = bundle.manifest.kind
        to_verify = backends_to_verify(bundle, backend, device)
        exact = {}
        if slides:
            requests = requests_for([slides], features=kind == "features", images=kind == "image", slide_mpp=slide_mpp)
            exact = _exact_scores(bundle, requests, progress)
        comparisons: list[Comparison] = []
        for name, on_device in to_verify:
            comparisons += _verify_backend(bundle, name, on_device, exact, progress)
        return comparisons


def _verify_backend(
    bundle: Bundle, name: str, device: Device, exact: dict[Request, Result], progress: Progress | None
) -> Iterator[Comparison]:
    try:
        backend = open_backend(name, device)
    except CattctlError as error:
        yield Comparison(name, str(device), "", "backend", problem=str(error))
        return
    with closing(Graphs(bundle, backend)) as graphs:
        found = [graphs.find(role, precision) for precision in backend.runs for role in get_args(Role)]
        runnable = [graph for graph in found if graph]
        taking_inputs = [graph for graph in runnable if graph.role == bundle.manifest.first_role]
        if not taking_inputs:
            problem = f"Export the bundle with --target {backend.runs['fp32'][0]}."
            yield Comparison(name, str(device), "", "backend", problem=problem)
        as_run = []
        for graph in runnable:
            comparison, with_its_error = _test_graph(graphs, graph)
            yield comparison
            if graph in taking_inputs:
                as_run.append(with_its_error)

    if not exact:
        return
    reference = next(iter(exact.values())).runtime
    for graph in as_run:
        if graph.doubt or (name, graph.precision) == (reference.backend, "fp32"):
            continue
        comparison = _compare_scores(bundle, backend, graph, exact, progress)
        if not comparison.problem:  # a failure to run, such as a lack of memory, says nothing about accuracy
            verdicts.write(bundle.sha256, backend, graph.precision, comparison.passed)
        yield comparison


def _test_graph(graphs: Graphs, graph: Graph) -> tuple[Comparison, Graph]:
    """Compare the graph's test outputs with those at export. Also return it with the score error that it has here."""
    comparison = partial(Comparison, graphs.backend.name, str(graphs.backend.device), graph.precision, graph.role)
    try:
        tested = graphs.test(graph)
    except CattctlError as failure:
        return comparison(problem=str(failure)), graph
    tried = comparison(graphs.error(graph, tested), TOLERANCE[graph.precision])
    return tried, graphs.as_run(graph, tested) if tried.passed else graph


def _exact_scores(bundle: Bundle, requests: list[Request], progress: Progress | None) -> dict[Request, Result]:
    """Score the inputs on the cpu backend in fp32. Each that cannot be scored gets a notice."""
    scored = {}
    with Engine(bundle.path, backend="cpu", precision="fp32") as engine:
        for request, result in zip(requests, engine.infer_many(requests, progress=progress), strict=True):
            if result.succeeded:
                scored[request] = result
            else:
                log.warning("Not verifying on %s: %s", request.path, result.reasons[0].message)
    if not scored:
        raise CattctlError("None of the slides can be scored, so there is nothing to compare.")
    return scored


def _compare_scores(
    bundle: Bundle, backend: Backend, graph: Graph, exact: dict[Request, Result], progress: Progress | None
) -> Comparison:
    """Measure the largest move of a score. INT8 and bf16 must keep within the error that `auto` counts on."""
    device = str(backend.device)
    comparison = partial(Comparison, backend.name, device, graph.precision, f"scores of {len(exact)}")
    moves = []
    try:
        with Engine(bundle.path, backend=backend.name, device=device, precision=graph.precision) as engine:
            for found, expected in zip(engine.infer_many(exact, progress=progress), exact.values(), strict=True):
                if not found.succeeded:
                    return comparison(problem=f"{found.slide}: {found.reasons[-1].message}")
                moves.append(_raw_move(found, expected, bundle.manifest, graph))
    except CattctlError as error:
        return comparison(problem=str(error))
    if graph.precision in MEASURED_PRECISIONS:
        return comparison(max(moves), max(graph.parity.get("move_limit", 0), graph.score_error))
    return comparison(max(moves), TOLERANCE[graph.precision])


def _raw_move(found: Result, expected: Result, manifest: Manifest, graph: Graph) -> float:
    """Return how far apart the head's own outputs are, in the terms of the graph's limit."""
    if rule := manifest.numeric_rule:
        return float(np.ptp([getattr(result, rule.gives) for result in (found, expected)])) / rule.scale
    assert found.probabilities and expected.probabilities
    pair = np.array([list(found.probabilities.values()), list(expected.probabilities.values())])
    if manifest.calibration and manifest.decision:
        pair = manifest.calibration.undo(pair, manifest.decision.link)
    if isinstance(task := task_of(manifest), MultiLabel):
        pair = task.uncalibrated(pair)
    if manifest.decision and graph.precision in MEASURED_PRECISIONS:
        return margin_needed(pair, manifest.decision)
    return float(np.ptp(pair, axis=0).max())

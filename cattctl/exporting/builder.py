"""The graphs of a bundle in the making. Each is compared with PyTorch before it is added."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cattctl.aliases import Buffer, Pixels
from cattctl.engine.backends import Runner, open_backend
from cattctl.engine.backends.graphs import TESTED_OUTPUT
from cattctl.engine.backends.table import BackendEntry, cpu_backends
from cattctl.engine.bundle.archive import (
    alternative_member,
    array_bytes,
    expected_member,
    graph_member,
    input_member,
    weights_member,
)
from cattctl.engine.bundle.manifest import Graph, Rule, Target
from cattctl.errors import CattctlError
from cattctl.exporting import bf16, convert, fp16, parity
from cattctl.exporting.borrowed import BorrowedEncoder
from cattctl.exporting.candidates import Candidate, for_cpu, for_tensorrt, for_torch
from cattctl.exporting.converted import ConvertedEncoder
from cattctl.exporting.int8.score_check import ScoreCheck, check_of_shift
from cattctl.limits import usable_cores
from cattctl.models import portable
from cattctl.models.encoders.encoder import EncoderModule
from cattctl.models.head import HeadModule
from cattctl.models.multilabel.model import ImageModel

log = logging.getLogger(__name__)

REAL_PARITY_TILES = 16
TEST_BAG_TILES = 7  # of the bag that a bundle keeps to test its head


class Builder:
    """Collects a bundle's graphs, and the members that hold them and their test arrays."""

    def __init__(self) -> None:
        self.graphs: list[Graph] = []
        self.members: dict[str, Buffer] = {}
        self.head: tuple[Runner, HeadModule] | None = None  # the CPU's graph, and the module that it came from

    def add_head(self, head: HeadModule, with_weights: bool = False, with_fp16: bool = False) -> None:
        """Add a head's float32 graph, which serves every backend that reads ONNX.

        `with_weights` adds the head for PyTorch and the Triton kernels, and `with_fp16` a graph for TensorRT.
        """
        exported = convert.head_graph(head)
        test_bag = parity.probe_bag(head, TEST_BAG_TILES)
        candidates = [for_cpu(exported)]
        if with_weights:
            candidates.append(for_torch(portable.describe(head), portable.pack_weights(head)))
        for candidate in candidates:
            figures = parity.head_parity(candidate.runner, head)
            parity.require_parity("fp32 head", figures)
            self.add(Graph("head", "fp32", figures, candidate.target), candidate, test_bag)
        self.head = (candidates[0].runner, head)

        half = fp16.half_head(exported) if with_fp16 else None
        if not half:
            return
        candidate = for_tensorrt(half)
        figures = parity.head_parity(candidate.runner, head)
        if shortfall := parity.shortfall(figures, parity.HALF_LIMIT):
            log.warning("The head stays in fp32: in fp16 %s.", shortfall)
            return
        graph = Graph("head", "fp16", figures, candidate.target, parity.half_score_error(figures))
        self.add(graph, candidate, test_bag)

    def add(self, graph: Graph, candidate: Candidate, test_input: NDArray[Any]) -> None:
        """Add a graph, with an input and the output that it must reproduce wherever it is loaded."""
        self.graphs.append(graph)
        self.members[graph_member(graph)] = candidate.graph
        if candidate.weights is not None:
            self.members[weights_member(graph)] = candidate.weights
        output = TESTED_OUTPUT[graph.role]
        self.members[input_member(graph)] = array_bytes(test_input)
        self.members[expected_member(graph)] = array_bytes(candidate.runner(test_input)[output])
        for backend, runner in candidate.alternatives.items():
            self.members[alternative_member(graph, backend)] = array_bytes(runner(test_input)[output])


class EncoderBuilder:
    """Adds the graphs that take pixels to a builder. Making it adds the CPU's float32 graph, which `exact` runs.

    Args:
        builder: The bundle's builder. Its head, if there is one, must be added first.
        model: An encoder, a whole image model, or the encoder of another bundle.
        real_pixels: Some of the user's own tiles or images. INT8 needs them.
    """

    def __init__(
        self, builder: Builder, model: EncoderModule | ImageModel | BorrowedEncoder, real_pixels: Pixels | None
    ) -> None:
        self._builder = builder
        self._model = model
        self._real_pixels = real_pixels
        self._source = model if isinstance(model, BorrowedEncoder) else ConvertedEncoder(model)

        self._test_tiles = parity.probe_tiles(self._source.tile_size)
        self._parity_tiles = self._test_tiles
        if real_pixels is not None:
            drawn_tissue = self._test_tiles[:2]
            self._parity_tiles = np.concatenate([drawn_tissue, real_pixels[:REAL_PARITY_TILES]])
        self._expected = self._source.reference_features(self._parity_tiles)

        in_fp32 = self._source.in_fp32("cpu")
        assert in_fp32
        self._in_fp32 = in_fp32
        self.exact = self._add_fp32(self._in_fp32)

    def add_fp32(self, target: Target) -> None:
        """Add a target's float32 graph, unless the CPU's serves it as well."""
        if target != "cpu" and (candidate := self._source.in_fp32(target)):
            self._add_fp32(candidate)

    def add_fp16(self, target: Target, named: bool) -> None:
        """Add a target's float16 graph, after its float32 one, if it passes or if the caller `named` fp16."""
        candidate = self._source.in_fp16(target)
        figures = self._parity(candidate.runner, with_moves=True)
        if _overflows("fp16", target, figures, named):
            return
        shortfall = parity.shortfall(figures, parity.HALF_LIMIT)
        if is_kept("fp16", target, shortfall, named):
            graph = Graph("encoder", "fp16", figures, target, parity.half_score_error(figures), shortfall)
            self._builder.add(graph, candidate, self._test_tiles)

    def in_bf16(self) -> Candidate | None:
        """Return a float32 graph that is run in bfloat16, or None if nothing here can run it so.

        If this machine has no runtime for bfloat16, PyTorch imitates one.
        """
        candidate = self._in_fp32._replace(graph=self._source.graph_for_bf16() or self._in_fp32.graph)
        runners = list(self._load_in(cpu_backends("bf16"), candidate, "bf16").values())
        runner = runners[0] if runners else self._source.imitate_bf16()
        return candidate._replace(runner=runner) if runner else None

    def add_bf16(self, candidate: Candidate, check: ScoreCheck | None, rule: Rule | None, named: bool) -> None:
        """Add what `in_bf16` gave, if it passes or if the caller `named` bf16.

        Unless the `check` measured its scores, their error is bounded by that of single tiles.
        """
        found = parity.encode(candidate.runner, self._parity_tiles)
        figures = self._figures(found)
        if check and check.is_measured:
            figures |= check.figures
        elif rule:
            figures["logit_move"] = self._bf16_shift(candidate.runner, found)
            check = check_of_shift(bf16.MARGIN * figures["logit_move"], rule)
        else:  # an encoder alone gives no scores
            check = ScoreCheck({}, score_error=0.0)
        if _overflows("bf16", "cpu", figures, named):
            return
        shortfall = check.doubt or parity.shortfall(figures, bf16.LIMIT)
        if is_kept("bf16", "cpu", shortfall, named):
            shares_fp32 = candidate.graph is self._in_fp32.graph
            graph = Graph("encoder", "bf16", figures, "cpu", check.score_error, shortfall, shares_fp32)
            self._builder.add(graph, candidate, self._test_tiles)

    def with_other_runtimes(self, candidate: Candidate) -> Candidate:
        """Return an INT8 candidate that also runs in each further runtime that this machine has for it."""
        if candidate.target != "cpu":
            return candidate
        _, *others = cpu_backends("int8")  # the first is the candidate's own
        return candidate._replace(alternatives=self._load_in(others, candidate, "int8"))

    def quantised(self, target: Target) -> Candidate:
        """Return a target's INT8 graph."""
        assert self._real_pixels is not None
        return self._source.quantised(target, self._real_pixels)

    def add_int8(self, candidate: Candidate, check: ScoreCheck, named: bool = False) -> None:
        """Add a graph that `quantised` gave, with the measured error of its scores."""
        figures = self._parity(candidate.runner)
        if not _overflows("INT8", candidate.target, figures, named):
            graph = Graph("encoder", "int8", figures | check.figures, candidate.target, check.score_error, check.doubt)
            self._builder.add(graph, candidate, self._test_tiles)

    def _load_in(self, entries: Sequence[BackendEntry], candidate: Candidate, precision: str) -> dict[str, Runner]:
        """Load a graph in those of the backends that are installed, and can run it in this precision here."""
        runners = {}
        for entry in entries:
            if entry.missing():
                continue
            try:
                backend = open_backend(entry.name, threads=usable_cores())
                if precision in backend.runs:
                    batch = backend.batch_size(self._source.tile_size)
                    runners[entry.name] = backend.load(candidate.graph, candidate.weights, batch, precision)
            except CattctlError as error:
                log.warning("Not measuring %s on the %s backend. %s", precision, entry.name, error)
        return runners

    def _bf16_shift(self, runner: Runner, found: parity.Features) -> float:
        """Return the largest shift of the outputs. `found` is what the runner gave for the parity tiles."""
        expected = self._expected
        if len(found) < bf16.DRAWN_TILES:
            drawn = bf16.drawn_tiles(self._source.tile_size)
            found = np.concatenate([found, parity.encode(runner, drawn)])
            expected = np.concatenate([expected, parity.encode(self.exact, drawn)])
        if isinstance(self._model, ImageModel):
            return bf16.image_shift(found, expected, self._model.spec.labels)
        assert self._builder.head
        return bf16.bag_shift(self._builder.head[0], found, expected)

    def _add_fp32(self, candidate: Candidate) -> Runner:
        figures = self._parity(candidate.runner)
        if isinstance(self._source, BorrowedEncoder):
            figures |= self._source.earlier_figures(candidate.target)
        parity.require_parity("fp32 encoder", figures)
        self._builder.add(Graph("encoder", "fp32", figures, candidate.target), candidate, self._test_tiles)
        return candidate.runner

    def _parity(self, runner: Runner, with_moves: bool = False) -> dict[str, float]:
        """Compare a graph's features with PyTorch's, and also the scores that follow from them."""
        return self._figures(parity.encode(runner, self._parity_tiles), with_moves)

    def _figures(self, found: parity.Features, with_moves: bool = False) -> dict[str, float]:
        figures = parity.feature_parity(found, self._expected)
        if isinstance(self._model, ImageModel):
            figures |= parity.label_parity(found, self._expected, self._model.spec.labels)
        elif self._builder.head:
            head_graph, head = self._builder.head
            scores = parity.score_parity(head_graph, found, head, self._expected)
            kept = ["probability_error", "output_error"]
            if with_moves:
                kept += ["logit_move", "output_move"]
            figures |= {name: scores[name] for name in kept if name in scores}
        return figures


def _overflows(precision: str, target: Target, figures: dict[str, float], named: bool) -> bool:
    """Return whether a graph gave NaN or infinity, and say so. It is an error if the caller named the precision."""
    if np.isfinite(list(figures.values())).all():
        return False
    if named:
        raise CattctlError(
            f"This encoder overflows in {precision} for {target}. "
            f"Leave {precision.lower()} out of precision (--precision)."
        )
    log.warning("The bundle has no %s graph for %s: the encoder overflows.", precision, target)
    return True


def is_kept(precision: str, target: Target, shortfall: str | None, named: bool) -> bool:
    """Return whether a graph goes into the bundle. One that falls short does only if the caller named its precision."""
    if not shortfall:
        return True
    if named:
        log.warning("`auto` will not use %s for %s, and forcing it gives `review`: %s.", precision, target, shortfall)
    else:
        remedy = f"To keep it, give {precision.lower()} as precision (--precision)"
        log.warning("The bundle has no %s graph for %s: %s. %s.", precision, target, shortfall, remedy)
    return named

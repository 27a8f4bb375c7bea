"""ONNX Runtime on the CPU."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnxruntime

from cattctl.aliases import Array, Buffer
from cattctl.engine.backends.base import Backend, Runner, Setup
from cattctl.engine.bundle.archive import Bundle, weights_member
from cattctl.engine.bundle.manifest import Graph
from cattctl.engine.bundle.onnx_guard import WEIGHTS_FILE
from cattctl.errors import CattctlError

PIXELS_A_BATCH = 4 * 224 * 224
VERSION = f"onnxruntime {onnxruntime.__version__}"
PROVIDERS = ["CPUExecutionProvider"]
FATAL_ONLY = 4  # ONNX Runtime's log level. Its errors reach us as exceptions


class CpuBackend(Backend):
    """Each core encodes a batch of its own. Splitting one batch would make all wait for the core that also reads."""

    version = VERSION

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.lanes = 1 if setup.together else setup.threads
        self._threads_a_batch = setup.threads // self.lanes

    def batch_size(self, tile_size: int) -> int:
        """Return a batch whose work stays in a core's cache."""
        return max(1, PIXELS_A_BATCH // tile_size**2)

    def load(
        self, graph: bytes, weights: Buffer | None = None, batch: int | None = None, precision: str = "fp32"
    ) -> Runner:
        """Load an ONNX graph."""
        return runner_of(open_session(graph, weights, PROVIDERS, threads=self._threads_a_batch))

    def load_spare(self, bundle: Bundle, graph: Graph, batch: int) -> Runner:
        """Run the graph on a single copy of its weights, if the bundle keeps them apart, and on one image at a time.

        That is about a tenth slower. The usual ways of loading hold three or four copies for a moment.
        """
        if weights_member(graph) not in bundle.manifest.members:
            return self.load_encoder(bundle, graph, batch)
        content, weights = bundle.graph_and_weights(graph)
        run = runner_of(open_session(content, weights, PROVIDERS, threads=self._threads_a_batch, in_place=True))
        return lambda images: {"features": np.concatenate([run(image[None])["features"] for image in images])}


def open_session(
    graph: bytes,
    weights: Buffer | None,
    providers: Sequence[object],
    *,
    as_written: bool = False,
    threads: int = 1,
    in_place: bool = False,
) -> Any:
    """Load a graph in ONNX Runtime. With `as_written`, it is not optimised. With `in_place`, no weight is copied."""
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Its threads spin between the layers of one run, but not while they wait for the next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.log_severity_level = FATAL_ONLY
    if as_written:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if weights is not None:
        options.add_external_initializers_from_files_in_memory([WEIGHTS_FILE], [weights], [len(weights)])
    if in_place:
        options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
        options.add_session_config_entry("session.disable_prepacking", "1")
    try:
        session = onnxruntime.InferenceSession(graph, options, providers, enable_fallback=False)
    except Exception as error:  # its errors share no base class
        raise CattctlError(f"ONNX Runtime {onnxruntime.__version__} cannot load the graph: {error}") from error
    session._model_bytes = None  # a second copy of the weights, kept only to change providers
    session.borrowed_weights = weights if in_place else None  # They must live as long as it does.
    return session


def runner_of(session: Any) -> Runner:
    """Return a function that runs a session on arrays in the host's memory."""
    input_name = session.get_inputs()[0].name
    output_names = [output.name for output in session.get_outputs()]

    def run(array: Array) -> dict[str, Array]:
        outputs = session.run(output_names, {input_name: array})
        return dict(zip(output_names, outputs, strict=True))

    return run

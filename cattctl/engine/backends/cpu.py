"""ONNX Runtime on the CPU."""

from collections.abc import Sequence
from typing import Any

import onnxruntime

from cattctl.engine.backends import WEIGHTS_FILE, Array, Backend, Buffer, Runner
from cattctl.errors import CattctlError

PIXELS_A_BATCH = 4 * 224 * 224


class CpuBackend(Backend):
    """Each core encodes a batch of its own. Splitting one batch would make all wait for the core that also reads."""

    name = "cpu"
    version = f"onnxruntime {onnxruntime.__version__}"

    def __init__(self, threads: int, together: bool = False) -> None:
        self.lanes, self._threads_a_batch = (1, threads) if together else (threads, 1)
        self.runs = {"int8": ("cpu",), "fp32": ("cpu",), "fp16": ("tensorrt",)}

    def batch_size(self, tile_size: int) -> int:
        return max(1, PIXELS_A_BATCH // tile_size**2)

    def load(self, graph: bytes, weights: Buffer | None = None, batch: int | None = None) -> Runner:
        return runner_of(open_session(graph, weights, ["CPUExecutionProvider"], threads=self._threads_a_batch))


def open_session(
    graph: bytes, weights: Buffer | None, providers: Sequence[object], as_written: bool = False, threads: int = 1
) -> Any:
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    if as_written:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if weights is not None:
        options.add_external_initializers_from_files_in_memory([WEIGHTS_FILE], [weights], [len(weights)])
    try:
        session = onnxruntime.InferenceSession(graph, options, providers, enable_fallback=False)
    except Exception as error:  # its errors share no base class
        raise CattctlError(f"ONNX Runtime {onnxruntime.__version__} cannot load the graph: {error}") from error
    session._model_bytes = None  # a second copy of the weights, kept only to change providers
    return session


def runner_of(session: Any) -> Runner:
    source, outputs = session.get_inputs()[0].name, [output.name for output in session.get_outputs()]

    def run(array: Array) -> dict[str, Array]:
        return dict(zip(outputs, session.run(outputs, {source: array}), strict=True))

    return run

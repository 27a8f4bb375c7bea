"""ONNX Runtime on the CPU."""

from typing import Any

import onnxruntime
from numpy.typing import NDArray

from cattctl.engine.backends import WEIGHTS_FILE, Buffer, Runner
from cattctl.errors import CattctlError

PIXELS_A_BATCH = 4 * 224 * 224


class CpuBackend:
    """Each core encodes a batch of its own. Splitting one batch would make all wait for the core that also reads."""

    name = "cpu"

    def __init__(self, threads: int) -> None:
        self.lanes = threads
        onnxruntime.disable_telemetry_events()

    def batch_size(self, tile_size: int) -> int:
        return max(1, PIXELS_A_BATCH // tile_size**2)

    def load(self, graph: bytes, weights: Buffer | None = None) -> Runner:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4
        if weights is not None:
            options.add_external_initializers_from_files_in_memory([WEIGHTS_FILE], [weights], [len(weights)])
        try:
            session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"], enable_fallback=False)
        except Exception as error:  # its errors share no base class
            raise CattctlError(f"ONNX Runtime {onnxruntime.__version__} cannot load the graph: {error}") from error
        session._model_bytes = None  # a second copy of the weights, kept only to change providers
        source, outputs = session.get_inputs()[0].name, [output.name for output in session.get_outputs()]

        def run(array: NDArray[Any]) -> dict[str, NDArray[Any]]:
            return dict(zip(outputs, session.run(outputs, {source: array}), strict=True))

        return run

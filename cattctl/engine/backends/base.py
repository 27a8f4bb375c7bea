"""What every backend offers."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cattctl.aliases import Array, Buffer, Pixels
from cattctl.engine.backends.devices import CPU, Device, Handles
from cattctl.engine.bundle.archive import Bundle
from cattctl.engine.bundle.manifest import Graph, Target
from cattctl.errors import GpuError, OutOfGpuMemory

GPU_PIXELS_A_BATCH = 128 * 224 * 224
GPU_LANES = 3  # one batch is copied, one runs, and one is queued behind it
OUT_OF_MEMORY = re.compile("failed to allocate|out.?of.?memory|alloc_failed|is smaller than requested", re.IGNORECASE)
PROBE_SIDE = 4

# A loaded graph: its one input in, its outputs by name out. Any thread may call it. It raises MemoryError if the
# device is full, and it has finished with its input when it returns or raises.
Runner = Callable[[Array], dict[str, Array]]


@dataclass(frozen=True)
class Setup:
    """What a backend is opened with."""

    name: str
    runs: Mapping[str, tuple[Target, ...]]  # from its row of the table
    device: Device
    threads: int
    handles: Handles | None
    together: bool  # a CPU's threads share each batch, for the least latency


class Backend(ABC):
    """One runtime on one device. Unless it says otherwise, its arrays are in the host's memory."""

    version: str  # the runtime's name and version
    lanes = 1  # how many batches it encodes at once

    def __init__(self, setup: Setup) -> None:
        self.name = setup.name
        self.runs = setup.runs
        self.device = setup.device

    @property
    def is_on_gpu(self) -> bool:
        """Say whether the device is a GPU."""
        return self.device != CPU

    @abstractmethod
    def load(
        self, graph: bytes, weights: Buffer | None = None, batch: int | None = None, precision: str = "fp32"
    ) -> Runner:
        """Load a graph. `batch` is the most tiles that an encoder will be given, and is None for a head."""

    def load_encoder(self, bundle: Bundle, graph: Graph, batch: int) -> Runner:
        """Load one of a bundle's encoders. A backend that has kept it compiled need not read it."""
        return self.load(*bundle.graph_and_weights(graph), batch, graph.precision)

    def load_spare(self, bundle: Bundle, graph: Graph, batch: int) -> Runner:
        """Load an fp32 encoder that only settles a faster one's close calls, so that memory counts more than speed."""
        return self.load_encoder(bundle, graph, batch)

    def runtime(self, precision: str) -> str:
        """Name its arithmetic in a reduced precision. Features that differ in this are never mixed."""
        return self.name

    def fuses(self, head: bytes, weights: Buffer | None) -> bool:
        """Say whether it would run this head's graph in the Triton kernels."""
        return False

    def batch_size(self, tile_size: int) -> int:
        """Return the number of tiles that it encodes fastest at once."""
        return gpu_batch_size(tile_size)

    def staging(self, shape: tuple[int, ...]) -> Pixels:
        """Return memory for readers to decode a batch into."""
        return np.empty(shape, np.uint8)

    def bag(self, tiles: int, width: int) -> Array:
        """Return room on the device for a slide's features."""
        return np.empty((tiles, width), np.float32)

    def put(self, bag: Array, numbers: NDArray[np.intp], features: Array) -> None:
        """Write a batch's features to these rows of a bag."""
        bag[numbers] = features

    def probe(self) -> None:
        """Run one small convolution, and raise if it fails. Some libraries are loaded only when one is run."""
        graph = files(__package__).joinpath("probe.onnx").read_bytes()
        tile = np.ones((1, PROBE_SIDE, PROBE_SIDE, 3), np.uint8)
        total = on_host(self.load(graph, batch=1)(tile)["features"]).item()
        if total != tile.size:
            raise GpuError(f"A test convolution gave {total:g} in place of {tile.size}.")

    def close(self) -> None:  # noqa: B027
        """Free the device. The backend's runners and arrays are of no use afterwards."""


def gpu_error(message: str) -> GpuError:
    """Return the error for a library's message. Each has its own words for a full GPU, and few have a class for it."""
    if OUT_OF_MEMORY.search(message):
        return OutOfGpuMemory(message)
    return GpuError(message)


def on_host(array: Array) -> NDArray[Any]:
    """Return any backend's array as NumPy's."""
    if isinstance(array, np.ndarray):
        return array
    return np.asarray(array.cpu())


def gpu_batch_size(tile_size: int) -> int:
    """Return the number of tiles in a GPU's batch."""
    return min(1024, max(1, GPU_PIXELS_A_BATCH // tile_size**2))

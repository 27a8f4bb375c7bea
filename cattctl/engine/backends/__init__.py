"""What runs a bundle's graphs. A backend is imported when it is chosen."""

import mmap
import os
from collections.abc import Callable
from typing import Any, Protocol

from numpy.typing import NDArray

from cattctl.errors import CattctlError

BACKENDS = ("auto", "cpu")
WEIGHTS_FILE = "weights"  # what a graph calls its external data

Buffer = bytes | mmap.mmap

# A loaded graph: its one input in, its outputs by name out. Any thread may call it.
Runner = Callable[[NDArray[Any]], dict[str, NDArray[Any]]]


class Backend(Protocol):
    name: str
    lanes: int  # how many batches it encodes at once

    def batch_size(self, tile_size: int) -> int:
        """The batch that it encodes fastest."""

    def load(self, graph: bytes, weights: Buffer | None = None) -> Runner: ...


def open_backend(name: str, device: str, threads: int) -> Backend:
    if name not in BACKENDS or device not in BACKENDS:
        raise CattctlError(
            f"This release runs on the CPU only, so it cannot use backend {name!r} on device {device!r}."
        )
    from cattctl.engine.backends.cpu import CpuBackend

    return CpuBackend(threads)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

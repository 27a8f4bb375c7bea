"""The process that decodes one input at a time, with a thread for each of the engine's that asks."""

import os
import pkgutil
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import astuple
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cattctl.aliases import Pixels
from cattctl.engine.slides.formats import open_slide
from cattctl.engine.slides.isolation.channel import receive, send
from cattctl.errors import Rejected


class Worker:
    """Answers requests. A request names a method, from `open` to `fetch`, and gives its arguments."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._unfetched: dict[str, NDArray[Any]] = {}
        self._generator: Iterator[tuple[Any, dict[str, NDArray[Any]]]] = iter(())

    def open(self, path: str) -> dict[str, Any]:
        """Open a slide, and return its attributes."""
        slide = open_slide(Path(path))
        self._slide = slide
        self._filler = lru_cache(1)(slide.tile_filler)
        return {
            "reader": slide.reader,
            "levels": [astuple(level) for level in slide.levels],
            "bounds": slide.bounds,
            "lost_area": slide.lost_area,
            "stated_mpp": slide.stated_mpp,
            "magnification": slide.magnification,
            "band": slide.band,
        }

    def fill(self, settings: list[Any], origins: list[list[int]], size: int) -> Pixels:
        """Read tiles of the open slide. `settings` are the arguments of its `tile_filler`."""
        with self._lock:
            fill = self._filler(*settings)
        batch = np.empty((len(origins), size, size, 3), np.uint8)
        fill(np.array(origins, np.int64), batch)
        return batch

    def close(self) -> None:
        """Close the slide, and free its decoded tiles."""
        self._slide.close()
        del self._slide, self._filler

    def run(self, function: str, arguments: list[Any]) -> dict[str, Any]:
        """Call the function named "module:name". Return its facts, and describe its arrays for `fetch`."""
        return self._described(*pkgutil.resolve_name(function)(*arguments))

    def start(self, function: str, arguments: list[Any]) -> None:
        """Call the generator named "module:name", for `advance` and `stop`."""
        self._generator = pkgutil.resolve_name(function)(*arguments)

    def advance(self) -> dict[str, Any] | None:
        """Answer as `run` does with what the generator yields next, or with None if it has ended."""
        piece = next(self._generator, None)
        return self._described(*piece) if piece else None

    def stop(self) -> None:
        """Let go of the generator, which closes it."""
        self._generator = iter(())

    def fetch(self, name: str) -> NDArray[Any]:
        """Hand over one array of the last `run` or `advance`."""
        return np.ascontiguousarray(self._unfetched.pop(name))

    def serve(self, channel: socket.socket) -> None:
        """Answer one channel's requests until it closes."""
        with channel, suppress(EOFError, OSError):
            while True:
                self._answer(channel, *receive(channel))

    def _described(self, facts: object, arrays: dict[str, NDArray[Any]]) -> dict[str, Any]:
        self._unfetched = arrays
        return {"facts": facts, "arrays": {name: [array.dtype.str, array.shape] for name, array in arrays.items()}}

    def _answer(self, channel: socket.socket, method: str, *arguments: object) -> None:
        try:
            answer = getattr(self, method)(*arguments)
        except Exception as error:
            send(channel, _failure(error))
            return
        if isinstance(answer, np.ndarray):
            send(channel, {"answer": None})
            channel.sendall(answer.data)
        else:
            send(channel, {"answer": answer})


def _failure(error: Exception) -> dict[str, Any]:
    """Return the reply that tells the engine what to raise."""
    if isinstance(error, Rejected):
        return {"rejected": error.args}
    kind = "system" if isinstance(error, OSError | MemoryError) else "internal"
    return {kind: str(error) or type(error).__name__}


def main() -> None:
    """Serve each channel that arrives on standard input, which ends when the engine does, however it ends."""
    worker = Worker()
    control = socket.socket(fileno=sys.stdin.fileno())
    while True:
        _, descriptors, _, _ = socket.recv_fds(control, bufsize=1, maxfds=1)
        if not descriptors:
            os._exit(0)  # without waiting for the threads, since one may hang in a decoder
        channel = socket.socket(fileno=descriptors[0])
        channel.settimeout(None)
        threading.Thread(target=worker.serve, args=[channel]).start()

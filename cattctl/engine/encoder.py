"""Step 2: from tiles to a bag of features.

Reading threads decode tiles straight into a batch, and each device's threads encode it. Only a fixed number of
batches is under way at once, so memory does not grow with the slide.
"""

import logging
import math
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from cattctl.aliases import Array, Pixels
from cattctl.engine.backends import Backend, Runner
from cattctl.engine.features.bag import Bag
from cattctl.engine.pipeline import Clock, Turn
from cattctl.engine.tiling.positions import TilePositions
from cattctl.errors import GpuError
from cattctl.limits import require_bag_fits

log = logging.getLogger(__name__)

# Readers share a batch in pieces of this many tiles. So they work close together, and one cache serves them all.
PIECE = 16
# A lane is a thread that encodes one batch at a time. This many batches are read ahead for each lane.
BATCHES_PER_LANE = 3

Numbers = NDArray[np.intp]


class Encodable(Protocol):
    """What the encoder needs of a slide's `Tiles`, or of an `ImageBatch`."""

    size: int

    def __len__(self) -> int: ...

    def order(self, numbers: Numbers) -> Numbers:
        """Return the numbers in the order that is quickest to read."""

    def fill(self, numbers: Numbers, into: Pixels) -> None:
        """Decode those tiles into the array. Many threads call this at once."""

    def finish(self, numbers: Numbers) -> tuple[NDArray[np.bool_], TilePositions | None]:
        """Return which of the tiles were intact, and where those lie."""


class Encode(Protocol):
    """`Encoder.encode`, for one open slide. Models may share the bags that it returns, so never change one."""

    def __call__(self, numbers: Sequence[int] | Numbers | None = None, precision: str = "auto") -> Bag: ...


class Encoder:
    """Owns the encoder's graphs, the batches and the devices. It knows no class or threshold.

    `runners` takes a precision, loads that graph, and returns a function that runs it for each of the `backends`.
    `precision` is the one that "auto" stands for.
    """

    def __init__(
        self,
        backends: Sequence[Backend],
        runners: Callable[[str], Sequence[Runner]],
        *,
        width: int,
        batch_size: int,
        threads: int,
        precision: str = "fp32",
    ) -> None:
        self.backends = backends
        self.precision = precision
        self.batch_size = batch_size
        self.read_at_once = threads * min(PIECE, batch_size)  # tiles
        # Enough batches to keep every reader busy, and a few more for each lane.
        self.window = math.ceil(self.read_at_once / batch_size) + BATCHES_PER_LANE * backends[0].lanes
        self._runners = runners
        self._width = width
        self._readers = ThreadPoolExecutor(threads, "cattctl-read")
        self._workers = [_DeviceWorker(backend, batch_size) for backend in backends]

    def encode(
        self,
        tiles: Encodable,
        numbers: Sequence[int] | Numbers | None = None,
        precision: str = "auto",
        turn: Turn | None = None,
    ) -> Bag:
        """Encode the tiles with those numbers, or all of them, and return the intact ones' rows in the tiles' order.

        The features stay on the device that made them. Raises `Rejected` if the slide proves too damaged or blurred.
        """
        turn = turn or Turn()
        if precision == "auto":
            precision = self.precision
        chosen = np.arange(len(tiles)) if numbers is None else np.unique(numbers)
        require_bag_fits(len(chosen), len(chosen) * self._width)
        turn.tiles = len(tiles)
        try:
            features = self._read_and_encode(tiles, chosen, self._runners(precision), turn)
        except GpuError as error:
            # A broken GPU fails at once and is free again, so it would take and fail most of the slides.
            # One that is only out of memory may have room again soon.
            if not isinstance(error, MemoryError) and turn.retire_device():
                log.warning("%s failed, so other GPUs take the remaining slides.", self.backends[turn.device].device)
            raise
        intact, positions = tiles.finish(chosen)
        if not intact.all():
            features = features[np.flatnonzero(intact)]
        return Bag.encoded(features, positions, chosen[intact], precision, device=turn.device)

    def inspect(self, tiles: Encodable, turn: Turn) -> None:
        """Read every tile without encoding it, so that `tiles` learns which are damaged or blurred."""
        turn.tiles = len(tiles)
        order = tiles.order(np.arange(len(tiles)))

        def read(numbers: Numbers) -> None:
            with turn.clock.timing("read"):
                tiles.fill(numbers, np.empty((len(numbers), tiles.size, tiles.size, 3), np.uint8))

        # Only a few pieces wait at a time, so another slide's batches are not kept from the readers.
        reading = deque[Future[None]]()
        size = min(PIECE, self.batch_size)
        try:
            for start in range(0, len(order), size):
                turn.check_cancelled()
                if len(reading) * size >= 2 * self.read_at_once:
                    reading.popleft().result()
                reading.append(self._readers.submit(read, order[start : start + size]))
            for piece in reading:
                piece.result()
        finally:
            wait([piece for piece in reading if not piece.cancel()])  # so that no slide is closed under a reader

    def close(self) -> None:
        """Stop the threads."""
        for worker in self._workers:
            worker.lanes.shutdown()
        self._readers.shutdown()

    def _read_and_encode(self, tiles: Encodable, chosen: Numbers, runners: Sequence[Runner], turn: Turn) -> Array:
        """Return a row of features for each of the chosen tiles."""
        order = tiles.order(chosen)
        rows = np.searchsorted(chosen, order)
        batches = _Batches(turn, len(order))
        try:
            # The device is given back while the last batches are still under way, so the next slide leaves no gap.
            with turn.holding_device() as device:
                worker = self._workers[device]
                worker.grow_batch()
                features = worker.backend.bag(len(order), self._width)
                start = 0
                while start < len(order):
                    batches.wait_until_fewer_than(self.window)
                    size = worker.batch_size
                    part = slice(start, start + size)
                    # Even a short batch asks for a full buffer, so that the backend can reuse its pinned memory.
                    pixels = worker.backend.staging((size, tiles.size, tiles.size, 3))[: len(order[part])]
                    reading = self._start_reading(tiles, order[part], pixels, turn.clock)
                    arguments = (runners[device], reading, pixels, features, rows[part], turn.clock)
                    batches.add(_Batch(reading, worker.lanes.submit(worker.encode, *arguments), len(pixels)))
                    start += size
            batches.wait_until_fewer_than(1)
        finally:
            batches.stop()
        return features

    def _start_reading(self, tiles: Encodable, numbers: Numbers, pixels: Pixels, clock: Clock) -> list[Future[None]]:
        def read(piece: slice) -> None:
            with clock.timing("read"):
                tiles.fill(numbers[piece], pixels[piece])

        return [self._readers.submit(read, slice(start, start + PIECE)) for start in range(0, len(numbers), PIECE)]


class _Batch(NamedTuple):
    reading: list[Future[None]]
    encoding: Future[None]
    tiles: int


class _Batches:
    """One slide's batches that are under way, the oldest first."""

    def __init__(self, turn: Turn, total: int) -> None:
        self._turn = turn
        self._total = total
        self._done = 0
        self._batches = deque[_Batch]()

    def add(self, batch: _Batch) -> None:
        self._batches.append(batch)

    def wait_until_fewer_than(self, count: int) -> None:
        """Wait for the oldest batches, and report them. What their reading or encoding raised is raised here."""
        self._turn.check_cancelled()
        while len(self._batches) >= count:
            self._batches[0].encoding.result()
            self._done += self._batches.popleft().tiles
            self._turn.report(self._done, self._total)
            self._turn.check_cancelled()

    def stop(self) -> None:
        """Cancel what has not started and wait for the rest, so that no slide is closed under a reader."""
        wait([batch.encoding for batch in self._batches if not batch.encoding.cancel()])
        wait([piece for batch in self._batches for piece in batch.reading if not piece.cancel()])


class _DeviceWorker:
    """One device's backend, and the threads that encode on it."""

    def __init__(self, backend: Backend, batch_size: int) -> None:
        self.backend = backend
        self.batch_size = batch_size
        self.lanes = ThreadPoolExecutor(backend.lanes, "cattctl-encode")
        self._wanted_size = batch_size
        self._smallest_reported = batch_size

    def grow_batch(self) -> None:
        """Double a batch size that was halved. Each new slide tries this, since what filled the device may be gone."""
        self.batch_size = min(self._wanted_size, 2 * self.batch_size)

    def encode(
        self, runner: Runner, reading: list[Future[None]], pixels: Pixels, features: Array, rows: Numbers, clock: Clock
    ) -> None:
        """Wait until the batch is read, then encode it into those rows of `features`."""
        for piece in reading:
            piece.result()
        with clock.timing("encode"):
            start = 0
            while start < len(rows):
                part = slice(start, min(len(rows), start + self.batch_size))
                try:
                    self.backend.put(features, rows[part], runner(pixels[part])["features"])
                    start = part.stop
                except MemoryError:
                    if part.stop - start == 1:
                        self.batch_size = self._wanted_size
                        raise
                    self._shrink_batch((part.stop - start) // 2)

    def _shrink_batch(self, size: int) -> None:
        """Make the slide's later batches no larger than `size`."""
        self.batch_size = min(self.batch_size, size)
        if size < self._smallest_reported:
            self._smallest_reported = size
            log.warning("%s is out of memory. Going on with batches of %d.", self.backend.device, size)

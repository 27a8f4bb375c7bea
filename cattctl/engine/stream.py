"""The pipeline: reading threads feed encoding threads through a window of fixed size, slide after slide."""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cattctl.engine.backends import Runner
from cattctl.engine.bags import Bag
from cattctl.engine.slides.base import Pixels
from cattctl.engine.tiles import Tiles
from cattctl.errors import Cancelled

# Called with a slide's name, its tiles encoded so far, and its tiles in all.
Progress = Callable[[str, int, int], None]
Checkpoint = Callable[[], None]


@dataclass
class Job:
    """One input on its way through. It leaves with a `bag` or an `error`."""

    name: str
    # Gives tiles to encode, or features that need no encoding. Long work calls the checkpoint now and then.
    open: Callable[[Checkpoint], Tiles | Bag]
    bag: Bag | None = field(default=None, init=False)
    error: BaseException | None = field(default=None, init=False)
    started: float = field(default=0, init=False)
    tiles: Tiles | None = field(default=None, init=False)
    encoded: int = field(default=0, init=False)

    def outcome(self) -> Bag:
        if self.error:
            raise self.error
        assert self.bag
        return self.bag

    def close(self) -> None:
        if self.tiles is not None:
            self.tiles.close()
            self.tiles = None


class Batch(NamedTuple):
    numbers: NDArray[np.intp]
    reading: Future[Pixels]
    encoding: Future[NDArray[np.float32]]


class Stream:
    """The threads that every pass shares."""

    def __init__(self, readers: int, lanes: int, batch_size: int, width: int) -> None:
        self.readers = ThreadPoolExecutor(readers, "cattctl-read")
        self.encoders = ThreadPoolExecutor(lanes, "cattctl-encode")
        self.batch_size, self.width = batch_size, width
        self.window = readers + 3 * lanes

    def run(
        self,
        jobs: Iterable[Job],
        encoder: Runner | None,
        progress: Progress | None = None,
        cancel: threading.Event | None = None,
    ) -> Generator[Job]:
        """Yield each job, in order, once it is finished. One job's failure leaves the others alone."""
        current = _Pass(self, encoder, progress, cancel)
        try:
            for job in jobs:
                yield from current.add(job)
            yield from current.drain(lambda: True)
        finally:
            current.abandon()

    def close(self) -> None:
        self.encoders.shutdown()
        self.readers.shutdown()


class _Pass:
    """One call's work. `_pending` holds batches in order; an entry without a batch ends its job."""

    def __init__(
        self, stream: Stream, encoder: Runner | None, progress: Progress | None, cancel: threading.Event | None
    ) -> None:
        self._stream, self._encoder, self._progress, self._cancel = stream, encoder, progress, cancel
        self._pending: deque[tuple[Job, Batch | None]] = deque()
        self._newest: tuple[Job, Future[None]] | None = None
        self._abandoned = False

    def add(self, job: Job) -> Iterator[Job]:
        self._checkpoint()
        opening = self._stream.readers.submit(self._open, job)
        self._newest = job, opening
        yield from self.drain(lambda: not opening.done())
        job.error = opening.exception()
        if (tiles := job.tiles) is not None:
            for numbers in tiles.batches(self._stream.batch_size):
                yield from self.drain(self._is_full)
                if job.error:
                    break
                reading = self._stream.readers.submit(tiles.read, numbers)
                self._pending.append(
                    (job, Batch(numbers, reading, self._stream.encoders.submit(self._encode, reading)))
                )
        self._pending.append((job, None))
        yield from self.drain(lambda: self._is_full() or self._pending[0][1] is None)

    def drain(self, needed: Callable[[], bool]) -> Iterator[Job]:
        while self._pending and needed():
            job, batch = self._pending[0]
            if batch:
                self._collect(job, batch)
            self._checkpoint()
            self._pending.popleft()
            if not batch:
                job.close()
                yield job

    def abandon(self) -> None:
        """Stop what has not started and wait for the rest, so that no slide is closed under a reader."""
        self._abandoned = True
        batches = [batch for _, batch in self._pending if batch]
        wait([batch.encoding for batch in batches if not batch.encoding.cancel()])
        wait([batch.reading for batch in batches if not batch.reading.cancel()])
        if self._newest:
            wait([self._newest[1]])
            self._newest[0].close()
        for job, _ in self._pending:
            job.close()

    def _is_full(self) -> bool:
        return len(self._pending) >= self._stream.window

    def _checkpoint(self) -> None:
        if self._abandoned or (self._cancel and self._cancel.is_set()):
            raise Cancelled("The work was cancelled.")

    def _open(self, job: Job) -> None:
        job.started = time.perf_counter()
        opened = job.open(self._checkpoint)
        if isinstance(opened, Bag):
            job.bag = opened
        else:
            job.tiles = opened
            job.bag = Bag(np.empty((len(opened), self._stream.width), np.float32), opened.layout)

    def _encode(self, reading: Future[Pixels]) -> NDArray[np.float32]:
        assert self._encoder
        return self._encoder(reading.result())["features"]

    def _collect(self, job: Job, batch: Batch) -> None:
        error = batch.encoding.exception()
        job.error = job.error or error
        if job.bag and not job.error:
            job.bag.features[batch.numbers] = batch.encoding.result()
            job.encoded += len(batch.numbers)
            if self._progress:
                self._progress(job.name, job.encoded, len(job.bag.features))

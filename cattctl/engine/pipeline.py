"""The threads that let one slide open while another is encoded.

Each slide, or group of images, is scored by one ordinary blocking call, on a thread of its own. `Pipeline.run` keeps
two such calls going for each device, and yields what they return, in order. A call reaches the devices and the caller
through its `Turn`.
"""

import itertools
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

from cattctl.aliases import CheckCancelled, Progress
from cattctl.engine.device_queue import DeviceQueue, Ticket
from cattctl.errors import CattctlError, check_cancelled

CALLS_PER_DEVICE = 2

# A signal can land on another thread, and Python acts on it only once the main thread wakes.
# So the caller's thread never sleeps for longer than this many seconds.
WAKE_INTERVAL = 0.1

T = TypeVar("T")


@dataclass(frozen=True)
class Stage:
    """The time that an engine has spent in one stage of its work. The busiest stage holds up the rest."""

    seconds: float  # summed over its threads
    threads: int
    busy: float  # the share of its threads' time


class Clock:
    """Adds up the time in each stage. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._seconds: dict[str, float] = {}
        self._threads_at_work = 0
        self._last_change = 0.0
        self._elapsed = 0.0

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        """Add the time that the block takes to the stage."""
        with self._lock:
            started = self._count(+1)
        try:
            yield
        finally:
            with self._lock:
                seconds = self._count(-1) - started
                self._seconds[stage] = self._seconds.get(stage, 0.0) + seconds

    def stages(self, threads: Mapping[str, int]) -> dict[str, Stage]:
        """Return the time so far in each stage, given how many threads each has."""
        stages = {}
        with self._lock:
            self._count(0)
            for name, count in threads.items():
                seconds = self._seconds.get(name, 0.0)
                stages[name] = Stage(seconds, count, busy=seconds / count / (self._elapsed or 1))
        return stages

    def _count(self, change: int) -> float:
        """Note that a thread starts or ends its work, and return the time."""
        now = time.perf_counter()
        # Time in which no thread works is left out, so that an engine that waits for slides does not look idle.
        if self._threads_at_work:
            self._elapsed += now - self._last_change
        self._threads_at_work += change
        self._last_change = now
        return now


class Turn:
    """What one call needs from the pipeline: a device, the clock, and a way to report and to be cancelled.

    `Turn()` serves for encoding outside a pipeline, on the first device.
    """

    def __init__(
        self,
        check_cancelled: CheckCancelled = lambda: None,
        clock: Clock | None = None,
        ticket: Ticket | None = None,
        devices: int = 1,
        previous: "Turn | None" = None,
    ) -> None:
        self.check_cancelled = check_cancelled
        self.clock = clock or Clock()
        self._ticket = ticket or DeviceQueue().ticket()
        self._devices = devices
        self.device = 0
        self.tiles = 0  # the input's number of tiles, once known, so that a failed result can report it
        self._started = time.perf_counter()
        self._served: threading.Event = threading.Event()  # set once this call has a device, or needs none
        self._previous_served = previous._served if previous else None
        self._downloaded: threading.Event = threading.Event()  # set once no later download can hold this call up
        earlier = [*previous._earlier_downloads, previous._downloaded] if previous else []
        self._earlier_downloads: list[threading.Event] = [event for event in earlier if not event.is_set()]
        self._progress = SimpleQueue[tuple[int, int] | None]()  # None ends it
        self._awaited = threading.Event()  # set once the caller asks for this call's result, or stops

    @property
    def seconds(self) -> float:
        """The time since the call began, without its downloads and its wait for a device."""
        return time.perf_counter() - self._started

    @contextmanager
    def holding_device(self) -> Iterator[int]:
        """Wait until the earlier calls have their devices, then hold whichever device is free and give its number.

        A slide that is encoded again in fp32 does not wait a second time. It shares the device that it had before.
        """
        if self._served.is_set():
            yield self.device
            return
        waiting_since = time.perf_counter()
        if self._previous_served:
            self._previous_served.wait()
        self.device = self._ticket._take(self._devices, self.check_cancelled)
        self._started += time.perf_counter() - waiting_since
        self._served.set()
        self.end_downloads()
        try:
            yield self.device
        finally:
            self._ticket._give_back(self.device)

    def retire_device(self) -> bool:
        """Keep later slides from this call's device, unless it is the last one. Return whether this call did so."""
        return self._ticket._retire(self.device)

    @contextmanager
    def downloading(self) -> Iterator[None]:
        """Wait until the earlier calls have their downloads, then time the block.

        A call keeps its download until it has written, which is after the earlier calls. So it must not take the
        room on the disk that they still need.
        """
        since = time.perf_counter()
        for downloaded in self._earlier_downloads:
            downloaded.wait()
        try:
            with self.clock.timing("open"):
                yield
        finally:
            self._started += time.perf_counter() - since

    def end_downloads(self) -> None:
        """Let the next call start its download."""
        self._downloaded.set()

    def part(self) -> "Turn":
        """Return a turn for a part of this call's work, which shares its device and whose progress goes nowhere."""
        part = Turn(self.check_cancelled, self.clock, self._ticket, self._devices)
        part.device = self.device
        part._served.set()
        return part

    def report(self, done: int, total: int) -> None:
        """Pass the count of encoded tiles to the caller's thread."""
        self._progress.put((done, total))

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Wait until the caller asks for this result, then time the block.

        So files are written one input at a time and in order, and none is written for a caller who has stopped.
        """
        self._end_progress()
        self._awaited.wait()
        self.check_cancelled()
        with self.clock.timing("write"):
            yield

    def _end_progress(self) -> None:
        self._served.set()
        self.end_downloads()
        self._progress.put(None)

    def _next_progress(self) -> tuple[int, int] | None:
        while True:
            with suppress(Empty):
                return self._progress.get(timeout=WAKE_INTERVAL)


class Pipeline:
    """Runs calls on threads, a few at a time. Several threads may each have a `run` going."""

    def __init__(self, devices: int, clock: Clock) -> None:
        self._devices = devices
        self._clock = clock
        self._run_numbers = itertools.count()
        self._runs: set[_Run[Any]] = set()
        # This also runs when the program exits, so that no thread is cut off in the middle of a library.
        self._stop_runs = weakref.finalize(self, _stop_all, self._runs)

    def run(
        self,
        calls: Iterable[tuple[str, Callable[[Turn], T]]],
        progress: Progress | None = None,
        cancel: threading.Event | None = None,
        ticket: Ticket | None = None,
    ) -> Generator[T]:
        """Yield what each call returns, in order. Each call comes with the name that `progress` is given for it.

        `calls` is read, and `progress` is called, on the caller's thread. What a call raises is raised here.
        """
        if not self._stop_runs.alive:
            raise CattctlError("The engine is closed.")
        # Runs that share no queue at least start on different devices.
        ticket = ticket or DeviceQueue(self._devices, first=next(self._run_numbers)).ticket()
        run = _Run[T](ticket, self._devices, self._clock, progress, cancel)
        self._runs.add(run)
        try:
            with ticket._in_line():
                for name, call in calls:
                    run.start(name, call)
                    if len(run.pending) >= CALLS_PER_DEVICE * self._devices:
                        yield run.finish_oldest()
                while run.pending:
                    yield run.finish_oldest()
        finally:
            run.stop()
            self._runs.discard(run)

    def close(self) -> None:
        """Cancel the calls that are under way, and wait for them to end."""
        self._stop_runs()


class _Run(Generic[T]):
    """The calls that one `Pipeline.run` has under way."""

    def __init__(
        self, ticket: Ticket, devices: int, clock: Clock, progress: Progress | None, cancel: threading.Event | None
    ) -> None:
        self._ticket = ticket
        self._devices = devices
        self._clock = clock
        self._progress = progress
        self._cancel = cancel
        self._stopped = threading.Event()
        self.pending = deque[tuple[str, Turn, Future[T]]]()

    def start(self, name: str, call: Callable[[Turn], T]) -> None:
        """Start the call on a thread of its own."""
        self._check_cancelled()
        previous = self.pending[-1][1] if self.pending else None
        turn = Turn(self._check_cancelled, self._clock, self._ticket, self._devices, previous)
        future = Future[T]()
        # A daemon, because a program may exit while this call still waits to be asked for its result.
        thread = threading.Thread(target=_make_call, args=(call, turn, future), name="cattctl-input", daemon=True)
        self.pending.append((name, turn, future))
        thread.start()

    def finish_oldest(self) -> T:
        """Report the oldest call's progress as it comes, let it write, and return what it returns."""
        name, turn, future = self.pending[0]
        while (counts := turn._next_progress()) is not None:
            if self._progress:
                self._progress(name, *counts)
            self._check_cancelled()
        self._check_cancelled()
        turn._awaited.set()
        while not future.done():
            wait([future], timeout=WAKE_INTERVAL)
        self.pending.popleft()
        return future.result()

    def stop(self) -> None:
        """Cancel the calls that are under way, and wait until they have closed their slides."""
        self._stopped.set()
        pending = list(self.pending)
        for _, turn, _ in pending:
            turn._awaited.set()
        wait([future for _, _, future in pending if not future.cancel()])

    def _check_cancelled(self) -> None:
        check_cancelled(self._stopped)
        check_cancelled(self._cancel)


def _make_call(call: Callable[[Turn], T], turn: Turn, future: Future[T]) -> None:
    try:
        if future.set_running_or_notify_cancel():
            future.set_result(call(turn))
    except BaseException as error:
        future.set_exception(error)
    finally:
        turn._end_progress()


def _stop_all(runs: set[_Run[Any]]) -> None:
    for run in list(runs):
        run.stop()

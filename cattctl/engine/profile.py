"""Where an engine's time goes."""

import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(frozen=True)
class Stage:
    seconds: float  # summed over its threads
    threads: int
    busy: float  # the share of its threads' time. The busiest stage holds up the rest


class Clock:
    def __init__(self, threads: Mapping[str, int]) -> None:
        self._threads, self._seconds, self._lock = threads, dict.fromkeys(threads, 0.0), threading.Lock()
        self._active, self._since, self._elapsed = 0, 0.0, 0.0

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        with self._lock:
            started = self._count(+1)
        try:
            yield
        finally:
            with self._lock:
                self._seconds[stage] += self._count(-1) - started

    def stages(self) -> dict[str, Stage]:
        with self._lock:
            self._count(0)
            return {
                name: Stage(seconds, self._threads[name], seconds / self._threads[name] / (self._elapsed or 1))
                for name, seconds in self._seconds.items()
            }

    def _count(self, change: int) -> float:
        """Time in which no stage works is not counted, so an engine that waits for slides does not look idle."""
        now = time.perf_counter()
        self._elapsed += now - self._since if self._active else 0
        self._active, self._since = self._active + change, now
        return now

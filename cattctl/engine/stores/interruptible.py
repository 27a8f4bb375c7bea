"""Reading a download on a thread of its own, so that a silent store does not hold up a cancellation."""

import threading
from collections.abc import Generator
from contextlib import closing, suppress
from queue import Empty, Queue

from cattctl.aliases import CheckCancelled

WAKE_INTERVAL = 0.1  # seconds

Arrival = bytes | Exception | None  # None is the end


def interruptible(blocks: Generator[bytes], check_cancelled: CheckCancelled) -> Generator[bytes]:
    """Yield the same blocks, and check between them and while waiting. An abandoned read ends at its own time limit."""
    arrivals = Queue[Arrival](maxsize=1)
    abandoned = threading.Event()
    threading.Thread(target=_read, args=(blocks, arrivals, abandoned), name="cattctl-download", daemon=True).start()
    try:
        while (arrival := _next(arrivals, check_cancelled)) is not None:
            if isinstance(arrival, Exception):
                raise arrival
            yield arrival
    finally:
        abandoned.set()
        with suppress(Empty):
            arrivals.get_nowait()  # so that the reader has room for its last block


def _next(arrivals: Queue[Arrival], check_cancelled: CheckCancelled) -> Arrival:
    while True:
        check_cancelled()
        with suppress(Empty):
            return arrivals.get(timeout=WAKE_INTERVAL)


def _read(blocks: Generator[bytes], arrivals: Queue[Arrival], abandoned: threading.Event) -> None:
    try:
        with closing(blocks):
            for block in blocks:
                arrivals.put(block)
                if abandoned.is_set():
                    return
        arrivals.put(None)
    except Exception as error:
        arrivals.put(error)

"""Reading on other threads, while the caller works on what was read before."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from cattctl.limits import usable_cores
from cattctl.training.bags.memory import usable_memory

MOST_READERS = 8
MEMORY_SHARE = 1 / 4  # for all the readers together
COPIES = 3  # of its bag, that a reader may have at once

Item = TypeVar("Item")
Read = TypeVar("Read")


def reader_count(largest_bytes: int) -> int:
    """Return how many threads may read at once, if the largest bag has so many bytes."""
    affordable = int(usable_memory() * MEMORY_SHARE) // (COPIES * max(1, largest_bytes))
    return max(1, min(MOST_READERS, usable_cores(), affordable))


def read_ahead(read: Callable[[Item], Read], items: Iterable[Item], readers: int) -> Generator[Read, None, None]:
    """Yield `read` of each item, in order. Each reader keeps one item ahead, and with none the caller reads."""
    if not readers:
        yield from map(read, items)
        return
    waiting = deque[Future[Read]]()
    with ThreadPoolExecutor(readers, "cattctl-bags") as pool:
        for item in items:
            waiting.append(pool.submit(read, item))
            if len(waiting) > readers:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()

"""The line in which slides wait for a device."""

import itertools
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from cattctl.aliases import CheckCancelled

CHECK_INTERVAL = 0.1  # seconds between a waiting slide's checks that it is still wanted


class DeviceQueue:
    """Hands out the devices, each to one slide at a time. Calls on several threads share it through their tickets.

    Without one, such calls do not wait for each other, and may all encode on one GPU while another is idle.

    Args:
        devices: How many devices there are. For several engines, it is the most that any of them has.
        first: The number of the device that is handed out first.

    Example:
        queue = DeviceQueue(len(engine.devices))
        (result,) = engine.infer_many(["frozen.svs"], ticket=queue.ticket())  # on any thread
    """

    def __init__(self, devices: int = 1, first: int = 0) -> None:
        self._count = devices
        self._free = [(first + offset) % devices for offset in range(devices)]  # the longest idle first
        self._retired: set[int] = set()
        self._line: set[Ticket] = set()
        self._numbers = itertools.count()
        self._changed = threading.Condition()

    @property
    def working(self) -> int:
        """How many devices are still handed out. One that fails is not, unless it is the last."""
        return self._count - len(self._retired)

    def ticket(self) -> "Ticket":
        """Return a ticket for one call. The oldest ticket is served first."""
        return Ticket(self, next(self._numbers))

    def _device_for(self, ticket: "Ticket", devices: int) -> int | None:
        """Return a free device among the first few, if one is left over once the tickets ahead have theirs."""
        usable = set(range(devices)) - self._retired or {0}
        free = [device for device in self._free if device in usable]
        ahead = sum(other._number < ticket._number for other in self._line)
        return free[0] if len(free) > ahead else None


class Ticket:
    """One call's place in a `DeviceQueue`.

    It holds its place from the moment that the call's work begins, so a slide that opens sooner does not pass it.
    """

    def __init__(self, queue: DeviceQueue, number: int) -> None:
        self._queue = queue
        self._number = number

    @contextmanager
    def _in_line(self) -> Iterator[None]:
        """Keep a place in the line, until it is served or the block ends."""
        queue = self._queue
        with queue._changed:
            queue._line.add(self)
        try:
            yield
        finally:
            with queue._changed:
                queue._line.discard(self)
                queue._changed.notify_all()

    def _take(self, devices: int, check_cancelled: CheckCancelled) -> int:
        """Wait for one of the first `devices` devices, and return its number."""
        queue = self._queue
        with queue._changed, self._in_line():
            while (device := queue._device_for(self, devices)) is None:
                check_cancelled()
                queue._changed.wait(CHECK_INTERVAL)
            queue._free.remove(device)
            return device

    def _give_back(self, device: int) -> None:
        """Let the next slide take the device."""
        with self._queue._changed:
            self._queue._free.append(device)
            self._queue._changed.notify_all()

    def _retire(self, device: int) -> bool:
        """Stop handing out a device, unless it is the last one. Return whether this call retired it."""
        queue = self._queue
        with queue._changed:
            if device in queue._retired or queue.working == 1:
                return False
            queue._retired.add(device)
            return True

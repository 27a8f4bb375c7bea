"""A background thread that outlives its own failures."""

import logging
import threading
from collections.abc import Callable
from typing import Self

log = logging.getLogger(__name__)


class Loop(threading.Thread):
    """Repeats `step`. When that finds nothing to do, or fails, it rests until woken or for `rest` seconds."""

    def __init__(self, name: str, step: Callable[[], bool | None], rest: float = 1) -> None:
        super().__init__(name=name, daemon=True)
        self._step, self._rest, self._woken, self._stopping = step, rest, threading.Event(), False
        self.fault: str | None = None

    def run(self) -> None:
        while not self._stopping:
            try:
                busy, self.fault = self._step(), None
            except Exception as error:  # such as a full disk, which may be mended
                if self.fault != repr(error):
                    log.error("%s failed, and will keep trying: %r", self.name, error)
                    log.debug("The traceback:", exc_info=error)
                busy, self.fault = False, repr(error)
            if not busy:
                self._woken.wait(self._rest)
                self._woken.clear()

    def wake(self) -> None:
        self._woken.set()

    def stop(self, patience: float) -> None:
        """Waits that long for the current step."""
        self._stopping = True
        self.wake()
        if self.is_alive():
            self.join(patience)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop(patience=5)

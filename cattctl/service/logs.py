"""Keeping a log small when strangers decide how often a line is written."""

import logging
import threading

log = logging.getLogger(__name__)

MOST_LINES = 20
PERIOD = 60.0  # seconds


class FloodLimit(logging.Filter):
    """Lets a logger write `MOST_LINES` lines in a period, and at its end logs how many more there were."""

    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.Lock()
        self._count = 0

    def filter(self, record: logging.LogRecord) -> bool:
        return self.allows(record.name)

    def allows(self, topic: str) -> bool:
        """Count a line about this topic, and tell whether it may be written."""
        with self._lock:
            self._count += 1
            if self._count == 1:
                timer = threading.Timer(PERIOD, self._end_period, [topic])
                timer.daemon = True
                timer.start()
            return self._count <= MOST_LINES

    def _end_period(self, topic: str) -> None:
        with self._lock:
            left_out = self._count - MOST_LINES
            self._count = 0
        if left_out > 0:
            log.warning("%d more lines about %s were left out in the last %g s.", left_out, topic, PERIOD)

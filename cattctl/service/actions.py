"""The audit log's second file: a line of JSON for each thing that a caller does. It takes no text that they chose."""

import json
import logging
import threading
import time
from pathlib import Path
from typing import Literal

from cattctl.service import audit
from cattctl.service.job import iso_time

log = logging.getLogger(__name__)

Action = Literal["submitted", "prioritised", "cancelled", "deleted", "linked", "revoked_links", "opened", "signed_in"]
Via = Literal["token", "session", "link", "local", "mllp", "server"]

REPEAT_SECONDS = 60


class Actions:
    """Appends to the file. Threads may share it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._opened: dict[tuple[str | None, ...], float] = {}

    def record(self, action: Action, job_id: str | None, by: str | None, via: Via) -> None:
        """Add a line. If the file cannot be written, the line goes to the server's log, since the deed is done."""
        entry = {"action": action, "job": job_id, "by": by, "via": via}
        with self._lock:
            if action == "opened" and self._is_repeat((job_id, by, via)):
                return
            line = json.dumps({"format": audit.FORMAT, "time": iso_time(time.time()), **entry})
            try:
                audit.append(self._path, line)
            except OSError as error:
                log.error("%s cannot be written (%s), so it lacks: %s", self._path.name, error.strerror, line)

    def _is_repeat(self, opening: tuple[str | None, ...]) -> bool:
        """Tell whether this was recorded just now. Otherwise anyone with a link could fill the disk."""
        now = time.monotonic()
        self._opened = {each: when for each, when in self._opened.items() if now - when < REPEAT_SECONDS}
        if opening in self._opened:
            return True
        self._opened[opening] = now
        return False

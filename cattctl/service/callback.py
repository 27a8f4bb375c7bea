"""Posting results to the one configured URL, until it takes them."""

import http.client
import json
import logging
import re
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any
from urllib.parse import urlsplit, urlunsplit

from cattctl import UsageError
from cattctl.service.database import CALLBACK
from cattctl.service.job import Job
from cattctl.service.store import Store

log = logging.getLogger(__name__)

# In seconds.
TIMEOUT = 10
LONGEST_PAUSE = 600
GIVE_UP = 7 * 24 * 3600

CONNECTIONS: dict[str, type[http.client.HTTPConnection]] = {
    "http": http.client.HTTPConnection,
    "https": http.client.HTTPSConnection,
}


class Callback:
    """The address that results are posted to. It may be secret, and is never logged.

    This uses http.client, which follows no redirect and no proxy setting.
    """

    def __init__(self, url: str, token: str | None = None) -> None:
        try:
            parts = urlsplit(url)
            self._connect = CONNECTIONS[parts.scheme]
            self._port = parts.port or self._connect.default_port
        except (KeyError, ValueError):
            raise UsageError("The callback must be an http:// or https:// URL.") from None
        if not parts.hostname:
            raise UsageError("The callback's URL must name a host.")
        if not re.fullmatch(r"[!-~]+", url + (token or "")):
            raise UsageError("The callback's URL and token must be in ASCII, with no spaces.")
        if "@" in parts.netloc:
            raise UsageError("The callback's URL cannot hold a password. Set CATTCTL_CALLBACK_TOKEN.")
        self._host = parts.hostname
        self._target = urlunsplit(("", "", parts.path or "/", parts.query, ""))
        self._headers = {"Content-Type": "application/json"}
        if token:
            self._headers["Authorization"] = f"Bearer {token}"

    def deliver_next(self, store: Store, describe: Callable[[Job], dict[str, Any]]) -> bool:
        """Post the result that is due next, and return whether there was one. The pause doubles with each failure."""
        run = store.database.run
        due = "SELECT job, failures FROM deliveries WHERE destination = ? AND due <= ? ORDER BY due LIMIT 1"
        job_id, failures = next(iter(run(due, CALLBACK, time.time())), (None, 0))
        job = store.latest(id=job_id)
        if job is None:
            return False
        this = "WHERE job = ? AND destination = ?"
        problem = self._post(job.id, describe(job))
        if problem is None:
            run(f"DELETE FROM deliveries {this}", job.id, CALLBACK)
        elif time.time() - (job.finished or 0) > GIVE_UP:
            log.error("The callback for job %s failed (%s), and is given up.", job.id, problem)
            run(f"DELETE FROM deliveries {this}", job.id, CALLBACK)
        else:
            pause = min(2**failures, LONGEST_PAUSE)
            log.warning("The callback for job %s failed (%s). Trying again in %d s.", job.id, problem, pause)
            run(f"UPDATE deliveries SET failures = failures + 1, due = ? {this}", time.time() + pause, job.id, CALLBACK)
        return True

    def _post(self, key: str, body: dict[str, Any]) -> str | None:
        """Post a body, and return what went wrong, or None if it was taken."""
        headers = self._headers | {"Idempotency-Key": key}
        try:
            with closing(self._connect(self._host, self._port, timeout=TIMEOUT)) as connection:
                connection.request("POST", self._target, json.dumps(body), headers)
                status = connection.getresponse().status
        except (OSError, UnicodeError, http.client.HTTPException) as error:
            return repr(error)
        return None if 200 <= status < 300 else f"status {status}"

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

from cattctl import CattctlError
from cattctl.service.job import Job
from cattctl.service.store import Store

log = logging.getLogger(__name__)

TIMEOUT, LONGEST_PAUSE, GIVE_UP = 10, 600, 7 * 24 * 3600  # seconds
CONNECTIONS: dict[str, type[http.client.HTTPConnection]] = {
    "http": http.client.HTTPConnection,
    "https": http.client.HTTPSConnection,
}


class Callback:
    """It uses http.client, which follows no redirect and no proxy setting. The URL may be secret, and is not logged."""

    def __init__(self, url: str, token: str | None = None) -> None:
        try:
            parts = urlsplit(url)
            self._connect = CONNECTIONS[parts.scheme]
            self._address = parts.hostname or "", parts.port or self._connect.default_port
        except (KeyError, ValueError):
            raise CattctlError("The callback must be an http:// or https:// URL.") from None
        if not parts.hostname or not re.fullmatch(r"[!-~]+", url + (token or "")):
            raise CattctlError("The callback needs a host, and neither it nor its token may have spaces or non-ASCII.")
        if "@" in parts.netloc:
            raise CattctlError("The callback's URL cannot hold a password. Set CATTCTL_CALLBACK_TOKEN.")
        self._target = urlunsplit(("", "", parts.path or "/", parts.query, ""))
        self._headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {token}"} if token else {})

    def deliver_next(self, store: Store, describe: Callable[[Job], dict[str, Any]]) -> bool:
        if not (job := store.next_call()):
            return False
        problem, again = self._post(job.id, describe(job)), None
        if problem and time.time() - (job.finished or 0) > GIVE_UP:
            log.error("The callback for job %s failed (%s), and is given up.", job.id, problem)
        elif problem:
            again = time.time() + (pause := min(2**job.calls, LONGEST_PAUSE))
            log.warning("The callback for job %s failed (%s). Trying again in %d s.", job.id, problem, pause)
        store.called(job, again)
        return True

    def _post(self, key: str, body: dict[str, Any]) -> str | None:
        try:
            with closing(self._connect(*self._address, timeout=TIMEOUT)) as connection:
                connection.request("POST", self._target, json.dumps(body), self._headers | {"Idempotency-Key": key})
                status = connection.getresponse().status
        except (OSError, UnicodeError, http.client.HTTPException) as error:
            return repr(error)
        return None if 200 <= status < 300 else f"status {status}"

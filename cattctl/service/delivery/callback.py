"""Posting results to the one configured URL."""

import http.client
import json
import re
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit, urlunsplit

from cattctl import UsageError
from cattctl.service.database import CALLBACK
from cattctl.service.delivery.destination import Parcel, http_failure, no_answer
from cattctl.service.job import Job

TIMEOUT = 10  # seconds

CONNECTIONS: dict[str, type[http.client.HTTPConnection]] = {
    "http": http.client.HTTPConnection,
    "https": http.client.HTTPSConnection,
}


class Callback:
    """The address that results are posted to. It may be secret, and is never logged.

    This uses http.client, which follows no redirect and no proxy setting.
    """

    name = CALLBACK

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

    def wants(self, job: Job, folder: Path) -> bool:
        """Take every job that is done."""
        return job.state == "done"

    def send(self, parcel: Parcel) -> None:
        """Post the job as JSON."""
        headers = self._headers | {"Idempotency-Key": parcel.job.id}
        try:
            with closing(self._connect(self._host, self._port, timeout=TIMEOUT)) as connection:
                connection.request("POST", self._target, json.dumps(parcel.description), headers)
                status = connection.getresponse().status
        except (OSError, UnicodeError, http.client.HTTPException) as error:
            raise no_answer(error) from error
        if not 200 <= status < 300:
            raise http_failure(status)

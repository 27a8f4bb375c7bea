"""What a place that takes results must offer, and the three ways in which a delivery fails."""

import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from cattctl.service.job import Job

# The HTTP statuses that any result would get: the credentials are wrong, or the server is busy or gone.
GENERAL_STATUSES = (401, 403, 407, 429, 502, 503, 504)


@dataclass(frozen=True)
class Parcel:
    """A job that has ended, with all that a destination may send of it."""

    job: Job
    folder: Path  # of its result
    description: dict[str, Any]  # what a client is told of the job


class Destination(Protocol):
    """A place that takes results. One thread sends to it, a result at a time."""

    name: str  # stored with each delivery, so it must be the same after a restart

    def wants(self, job: Job, folder: Path) -> bool:
        """Tell whether a job that is done or cancelled should be sent here. `folder` holds its result, if any."""

    def send(self, parcel: Parcel) -> None:
        """Send a result, and raise `NotTaken` unless all of it was taken. It may have been sent before."""


class NotTaken(Exception):
    """A delivery failed. The message is logged and shown to clients, so it quotes no address and no peer's words."""


class Unavailable(NotTaken):
    """The destination would take no result now, so there is no point in trying the others."""


class Deferred(NotTaken):
    """The destination did not take this result, but may take others, or this one later."""


class Refused(NotTaken):
    """This result can never be delivered."""


def no_answer(error: BaseException) -> Unavailable:
    """Describe a failed connection by its first cause. A library's own message may quote the address."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    if isinstance(error, TimeoutError):
        return Unavailable("no answer in time")
    if isinstance(error, ssl.SSLError):
        return Unavailable(f"the TLS handshake failed: {error.reason}")
    return Unavailable(f"no answer: {getattr(error, 'strerror', None) or type(error).__name__}")


def http_failure(status: int) -> NotTaken:
    """Describe an HTTP answer that is not a success. A redirect is never followed."""
    is_general = status in GENERAL_STATUSES or 300 <= status < 400
    return Unavailable(f"status {status}") if is_general else Deferred(f"status {status}")

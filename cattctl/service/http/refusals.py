"""The log of refused requests. It holds nothing that the client chose, since a URL may name a patient or be a link."""

import ipaddress
import logging
from collections.abc import Callable, Iterable
from functools import cached_property
from http import HTTPMethod
from re import Pattern

from starlette.routing import compile_path
from starlette.types import Scope

from cattctl.service.http.access import Caller
from cattctl.service.logs import FloodLimit

log = logging.getLogger(__name__)


class Refusals:
    """Logs refused requests. `patterns` lists the routes, such as "/v1/jobs/{id}", once they have all been added."""

    def __init__(self, patterns: Callable[[], Iterable[str]]) -> None:
        self._patterns = patterns
        # Strangers have a limit of their own, so that their flood hides no refusal of a known client.
        self._of_strangers = FloodLimit()
        self._of_callers = FloodLimit()

    def record(self, scope: Scope, status: int) -> None:
        """Log a request that was answered with this status."""
        caller = scope["state"].get("caller")
        limit = self._of_callers if caller and caller.via != "link" else self._of_strangers
        if not limit.allows("refused requests"):
            return
        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "(unknown method)"
        log.warning(
            "Refused %s %s with %d, from %s, %s.", method, self._route(scope), status, _client(scope), _who(caller)
        )

    def _route(self, scope: Scope) -> str:
        matching = (pattern for pattern, regex in self._regexes.items() if regex.match(scope["path"]))
        return next(matching, "(unknown route)")

    @cached_property
    def _regexes(self) -> dict[str, Pattern[str]]:
        return {pattern: compile_path(pattern.replace("{name}", "{name:path}"))[0] for pattern in self._patterns()}


def _who(caller: Caller | None) -> str:
    if caller is None:
        return "not identified"
    if caller.via == "link":
        return "with a link"
    return f"token {caller.name}" if caller.name else "a local program"


def _client(scope: Scope) -> str:
    """Return the client's address. Behind a proxy it comes from a header, so it may be any text."""
    host, _ = scope.get("client") or ("", 0)
    try:
        return str(ipaddress.ip_address(host.partition("%")[0]))
    except ValueError:
        return "an unknown address"

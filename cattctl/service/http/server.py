"""Running the service on a socket."""

import logging
import socket
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI

from cattctl import UsageError
from cattctl.service import state
from cattctl.service.http.access import Access
from cattctl.service.http.guard import is_loopback
from cattctl.service.http.routes import create_app
from cattctl.service.http.service import Service, Settings
from cattctl.service.logs import FloodLimit
from cattctl.service.scorer import load_engines
from cattctl.service.store import Store

log = logging.getLogger(__name__)

REQUESTS_GRACE = 5  # seconds that a stop gives open requests

# Another way in for jobs, such as HL7's port. It is open for as long as its block lasts.
Door = Callable[[Service, Store], AbstractContextManager[object]]


def serve(
    models: Sequence[Path],
    settings: Settings,
    access: Access,
    *,
    host: str,
    port: int,
    max_upload: int,
    doors: Sequence[Door] = (),
    **runtime: Any,
) -> None:
    """Load the bundles and answer requests until SIGINT or SIGTERM, which is then raised again.

    `max_upload` is in bytes, and `runtime` holds the settings of each `Engine`.
    """
    if access.tokens is None and not is_loopback(host):
        raise UsageError(f"Other machines could reach {host!r}, so a token is needed. Leave out --no-token.")
    bundles = {path.stem: path for path in models}
    if len(bundles) < len(models):
        raise UsageError("Two bundles have the same file name, so clients could not choose. Rename one.")
    with ExitStack() as cleanup:
        store = cleanup.enter_context(closing(Store(settings.state / state.SERVICE_DATABASE)))
        access.prepare()
        engines = cleanup.enter_context(load_engines(bundles, **runtime))
        listener = cleanup.enter_context(listen(host, port))
        service = Service(store, engines, settings)
        cleanup.enter_context(service.working())
        logging.getLogger("cattctl.engine").setLevel(logging.ERROR)  # its notices name slides
        for door in doors:
            cleanup.enter_context(door(service, store))
        run(create_app(service, access, max_upload), listener)


def listen(host: str, port: int) -> socket.socket:
    """Open the socket that requests arrive on."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio sets it only on sockets that it made
    return listener


def run(app: FastAPI, listener: socket.socket) -> None:
    """Answer requests until a signal comes. There is no access log, since a URL may name a patient."""
    host, port = listener.getsockname()[:2]
    host_in_url = f"[{host}]" if ":" in host else host
    log.info("Listening on http://%s:%d", host_in_url, port)
    logging.getLogger("uvicorn.error").addFilter(FloodLimit())  # it warns of each request that is not HTTP
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="warning",
        access_log=False,
        timeout_graceful_shutdown=REQUESTS_GRACE,
    )
    uvicorn.Server(config).run([listener])

"""The app on a socket."""

import logging
import socket

import uvicorn
from fastapi import FastAPI

log = logging.getLogger(__name__)

REQUESTS_GRACE = 5  # seconds that a stop gives open requests


def listen(host: str, port: int) -> socket.socket:
    listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio sets it only on sockets that it made
    return listener


def run(app: FastAPI, listener: socket.socket) -> None:
    """Until SIGINT or SIGTERM, which is then raised again. There is no access log, since a URL may name a patient."""
    host, port = listener.getsockname()[:2]
    log.info("Listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)
    config = uvicorn.Config(
        app, lifespan="off", ws="none", log_level="warning", access_log=False, timeout_graceful_shutdown=REQUESTS_GRACE
    )
    uvicorn.Server(config).run([listener])

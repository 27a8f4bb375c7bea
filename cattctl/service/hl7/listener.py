"""The port that orders arrive on."""

import logging
import socket
import socketserver
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from cattctl import CattctlError
from cattctl.service.hl7 import mllp
from cattctl.service.hl7.intake import Intake, refused
from cattctl.service.hl7.refusals import Condition, Refusal
from cattctl.service.hl7.settings import Dialect, Listening
from cattctl.service.http.service import Service
from cattctl.service.store import Store

log = logging.getLogger(__name__)

MOST_CONNECTIONS = 32
LINGER = 1  # seconds for which a refused sender's bytes are still read. Closing on them would discard our answer.
STOP_CHECK = 0.1  # seconds
GRACE = 5  # seconds that a stop gives the messages that are being answered


class Listener(socketserver.ThreadingTCPServer):
    """Gives each connection a thread, which answers its messages in turn.

    A laboratory keeps its connection open for days, so none is closed for being idle. When there are too many, the one
    that has gone longest without a message makes room.
    """

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, listening: Listening, intake: Intake) -> None:
        self._listening = listening
        self._intake = intake
        self._lock = threading.Condition()
        self._waiting: list[socket.socket] = []  # for a message, or for the rest of one. The longest is first.
        self._answering: set[socket.socket] = set()
        self.address_family = socket.AF_INET6 if ":" in listening.host else socket.AF_INET
        super().__init__((listening.host, listening.port), socketserver.BaseRequestHandler)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        """Tell whether a connection may stay, and make room for it."""
        peer = client_address[0]
        if not self._listening.allows(peer):
            refused.warning("Refused HL7 from %s: --hl7-allow does not name this address.", peer)
            return False
        with self._lock:
            if len(self._answering) >= MOST_CONNECTIONS:
                refused.warning("Refused HL7 from %s: all %d connections are busy.", peer, MOST_CONNECTIONS)
                return False
            if len(self._waiting) + len(self._answering) >= MOST_CONNECTIONS:
                refused.warning("Closed the most idle of %d HL7 connections, for one from %s.", MOST_CONNECTIONS, peer)
                _hang_up(self._waiting.pop(0))
            self._waiting.append(request)
        return True

    def finish_request(self, request: Any, client_address: Any) -> None:
        """Answer a connection's messages until it closes."""
        try:
            with suppress(OSError):  # The sender has gone, and will repeat what was not acknowledged.
                self._converse(request, client_address[0])
        finally:
            with self._lock, suppress(ValueError):
                self._waiting.remove(request)

    def close_connections(self, patience: float) -> None:
        """Let the messages that are being answered finish, and close every connection."""
        with self._lock:
            self._lock.wait_for(lambda: not self._answering, patience)
            while self._waiting:
                _hang_up(self._waiting.pop())

    def _converse(self, connection: socket.socket, peer: str) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        reader = mllp.Reader(connection)
        try:
            while (data := reader.read()) is not None:
                with self._turn(connection):
                    _send(connection, self._intake.answer(data, peer))
        except mllp.BadFrame as error:
            _send(connection, self._intake.refuse(error.start, Refusal(Condition.DATA_TYPE_ERROR, str(error)), peer))
            _linger(connection)

    @contextmanager
    def _turn(self, connection: socket.socket) -> Iterator[None]:
        """Keep a connection from being closed while its message is answered."""
        with self._lock:
            if connection not in self._waiting:
                raise ConnectionAbortedError
            self._waiting.remove(connection)
            self._answering.add(connection)
        try:
            yield
        finally:
            with self._lock:
                self._answering.remove(connection)
                self._waiting.append(connection)
                self._lock.notify_all()


@contextmanager
def taking_orders(listening: Listening, dialect: Dialect, service: Service, store: Store) -> Iterator[int]:
    """Take orders for as long as the block lasts, and yield the port."""
    try:
        listener = Listener(listening, Intake(service, store, dialect))
    except OSError as error:
        raise CattctlError(f"Cannot listen for HL7 on {listening.host}:{listening.port}: {error.strerror}.") from error
    with listener:
        port = listener.server_address[1]
        threading.Thread(target=listener.serve_forever, args=[STOP_CHECK], name="HL7", daemon=True).start()
        try:
            log.info("Taking HL7 orders on %s, port %d", listening.host, port)
            if not service.settings.roots:
                log.warning("There is no --root, so an HL7 order is refused unless its slide is in a --store.")
            yield port
        finally:
            listener.shutdown()
            listener.close_connections(GRACE)


def _send(connection: socket.socket, messages: list[bytes]) -> None:
    connection.settimeout(mllp.MESSAGE_SECONDS)
    for message in messages:
        connection.sendall(mllp.frame(message))


def _linger(connection: socket.socket) -> None:
    connection.shutdown(socket.SHUT_WR)
    connection.settimeout(LINGER)
    deadline = time.monotonic() + LINGER
    while time.monotonic() < deadline and connection.recv(mllp.READ_AT_ONCE):
        pass


def _hang_up(connection: socket.socket) -> None:
    """End a connection, which wakes the thread that is reading it."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)

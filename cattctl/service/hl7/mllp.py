"""MLLP, which frames messages on a TCP connection.

hl7apy's server has no limit on a message's size or its total time, and closes the connection after one message.
python-hl7's has no limit on time, and discards an oversized message's header, which the refusal needs.
"""

import socket
import time

START = b"\x0b"
END = b"\x1c\r"
COMMITTED = b"\x06"  # in MLLP's release 2, the whole answer of a receiver that has stored a message

LARGEST_MESSAGE = 1_000_000  # bytes
MESSAGE_SECONDS = 10  # from a message's first byte to its last
READ_AT_ONCE = 65_536  # bytes


class BadFrame(Exception):
    """The peer broke MLLP or a limit, so the connection cannot be used further. `start` is what came of the message."""

    def __init__(self, cause: str, start: bytes = b"") -> None:
        super().__init__(cause)
        self.start = start


def frame(message: bytes) -> bytes:
    """Return a message as it is sent."""
    return START + message + END


class Reader:
    """Reads one connection's messages in turn."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._buffer = bytearray()

    def read(self, patience: float | None = None) -> bytes | None:
        """Return the next message, or None if the peer has closed the connection.

        Raises TimeoutError if no message begins within `patience` seconds, and `BadFrame` if one does not end well.
        """
        if not self._await_start(patience):
            return None
        deadline = time.monotonic() + MESSAGE_SECONDS
        searched = 0
        while (end := self._buffer.find(END, searched, LARGEST_MESSAGE + len(END))) < 0:
            if len(self._buffer) >= LARGEST_MESSAGE + len(END):
                raise self._bad_frame(f"The message is over the limit of {LARGEST_MESSAGE:,} bytes.")
            searched = max(0, len(self._buffer) - 1)  # the two bytes of END may come apart
            try:
                is_open = self._receive(deadline)
            except TimeoutError:
                raise self._bad_frame(f"The message did not end with 0x1C 0x0D within {MESSAGE_SECONDS} s.") from None
            if not is_open:
                raise self._bad_frame("The connection was closed before the message had ended.")
        message = bytes(self._buffer[:end])
        del self._buffer[: end + len(END)]
        return message

    def _await_start(self, patience: float | None) -> bool:
        """Skip the line ends that some senders put between messages, and then START. Return whether it came."""
        deadline = None if patience is None else time.monotonic() + patience
        skipped = 0
        while not (rest := self._buffer.lstrip(b"\r\n \0")):
            skipped += len(self._buffer)
            if skipped > LARGEST_MESSAGE:
                raise BadFrame("Only blank lines were sent.")
            self._buffer.clear()
            if not self._receive(deadline):
                return False
        if not rest.startswith(START):
            raise BadFrame("This is not MLLP: a message must begin with the byte 0x0B.", bytes(rest))
        self._buffer = rest[len(START) :]
        return True

    def _receive(self, deadline: float | None) -> bool:
        """Add the peer's next bytes to the buffer, and return whether there were any."""
        seconds = None if deadline is None else deadline - time.monotonic()
        if seconds is not None and seconds <= 0:
            raise TimeoutError
        self._connection.settimeout(seconds)
        received = self._connection.recv(READ_AT_ONCE)
        self._buffer += received
        return bool(received)

    def _bad_frame(self, cause: str) -> BadFrame:
        return BadFrame(cause, bytes(self._buffer[:READ_AT_ONCE]))

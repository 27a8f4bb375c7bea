"""What the tests of HL7 share."""

import socket
from dataclasses import dataclass

from hypothesis import strategies as st

from cattctl.service.hl7 import mllp
from cattctl.service.http.service import Service
from cattctl.service.listing import Filter
from cattctl.service.store import Store
from tests.service.parts import until

NAME = "a|b^c~d\\e&f\\F\\\r\nMSH|\x0b\x1c\r<b>Łü 王"
PIECES = [*"|^~\\&\r\n\x0b\x1c\x00", "\\F\\", "\\X41\\", "\\.br\\", "<b>", "ü", "王", "\u2028", "\nOBX|"]
AWKWARD = st.lists(st.sampled_from(PIECES) | st.integers(0, 0xD7FF).map(chr), max_size=12).map("".join)


@dataclass
class Server:
    service: Service
    store: Store
    port: int

    def jobs(self):
        return self.service.list_jobs(Filter()).jobs[::-1]

    def ended(self):
        """Wait for the newest job to end, and return it."""
        return until(lambda: (job := self.jobs()[-1]).finished and job)

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), 60)

    def ask(self, message):
        """Send a message on a new connection, and return its MSA."""
        with self.connect() as connection:
            connection.sendall(mllp.frame(message.encode()))
            return answer_on(connection)


def answer_on(connection):
    return mllp.Reader(connection).read(60).decode().split("\r")[1]


def results_of(laboratory, count):
    return until(lambda: len(results := laboratory.results()) >= count and results)


def with_header(message, fields):
    """Return the message with these fields of MSH set, by their numbers."""
    header, rest = message.split("\r", 1)
    values = header.split("|") + [""] * 8
    for number, value in fields.items():
        values[number - 1] = value
    return "|".join(values).rstrip("|") + "\r" + rest

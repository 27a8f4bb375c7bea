"""Sending results to the laboratory's system, as one of the delivery queue's destinations."""

import re
import socket
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from cattctl.service.delivery.destination import Deferred, Parcel, no_answer
from cattctl.service.delivery.dispatch import HL7
from cattctl.service.hl7 import mllp
from cattctl.service.hl7.results import control_id_of, result_message
from cattctl.service.job import Job

CONNECT_SECONDS = 10
ANSWER_SECONDS = 30
TAKEN = ("AA", "CA")
# MSA-1 and MSA-2, with any field separator. The rest is not read, since receivers get it wrong or leave it out.
MSA = re.compile(r"(?:^|[\r\n])MSA(\W)(?P<code>[AC][AER])(?:\1(?P<id>.*?))?(?:\1|[\r\n]|$)")


@dataclass
class Laboratory:
    """The laboratory system's port for results. `link_to` gives a report's address by a job's id, if there is one."""

    host: str
    port: int
    kind: str = "ORU^R01"
    link_to: Callable[[str], str | None] = lambda _: None
    name: str = HL7

    def wants(self, job: Job, folder: Path) -> bool:
        """Tell whether a job came as an order. Each is answered, however it ended."""
        return job.order is not None

    def send(self, parcel: Parcel) -> None:
        """Send a result on a connection of its own, and return only once that very message is acknowledged."""
        job = parcel.job
        try:
            connection = socket.create_connection((self.host, self.port), CONNECT_SECONDS)
        except (OSError, UnicodeError) as error:
            raise no_answer(error) from None
        # From here on, the cause may be this one message, which must not hold up the others.
        with connection:
            message = result_message(job, self.kind, self.link_to(job.id) if job.result else None)
            try:
                connection.sendall(mllp.frame(message))
                _await_ack(mllp.Reader(connection), control_id_of(job))
            except (OSError, mllp.BadFrame) as error:
                raise Deferred(f"no acknowledgement ({type(error).__name__})") from None


def _await_ack(reader: mllp.Reader, control_id: str) -> None:
    answer = reader.read(patience=ANSWER_SECONDS)
    if answer is None:
        raise Deferred("the connection was closed with no acknowledgement")
    if answer == mllp.COMMITTED:
        return
    msa = MSA.search(answer.decode("latin-1"))  # Its two fields are ASCII in every character set.
    if msa is None:
        raise Deferred("an answer that is no acknowledgement")
    if msa["code"] not in TAKEN:
        raise Deferred(f"answer {msa['code']}")
    # An answer that names no message can only mean the one that this connection has carried.
    if (msa["id"] or "").strip() not in ("", control_id):
        raise Deferred("an acknowledgement of another message (MSA-2)")

"""Acknowledging a message in the mode that its sender asks for."""

import secrets
import time

from cattctl.service.hl7.escapes import escape
from cattctl.service.hl7.message import Segment
from cattctl.service.hl7.refusals import Condition, Refusal
from cattctl.service.hl7.writing import Envelope, components, segment, write

UNSUPPORTED = (
    Condition.UNSUPPORTED_MESSAGE_TYPE,
    Condition.UNSUPPORTED_PROCESSING_ID,
    Condition.UNSUPPORTED_VERSION_ID,
)
LONGEST_NOTE = 80  # characters in MSA-3
FIRST_WITHOUT_NOTE = "2.7"  # the version that withdrew MSA-3


def accept(header: Segment, note: str) -> list[bytes]:
    """Return the acknowledgements of a message whose orders are on the disk."""
    if not _is_enhanced(header):
        return [_ack(header, "AA", note)]
    conditions = {"CA": header.text(15), "AA": header.text(16)}
    return [_ack(header, code, note) for code, when in conditions.items() if when not in ("", "NE", "ER")]


def refuse(header: Segment, refusal: Refusal) -> list[bytes]:
    """Return the acknowledgement of a refused message, unless its sender wants none."""
    code = _code_of(header, refusal.condition)
    if code is None:
        return []
    name = refusal.condition.name.replace("_", " ").capitalize()
    error = segment(
        "ERR",
        hl7_error_code=components(str(refusal.condition.value), name, "HL70357"),
        severity="E",
        user_message=escape(str(refusal)),
    )
    return [_ack(header, code, str(refusal), error)]


def _code_of(header: Segment, condition: Condition) -> str | None:
    """Return MSA-1 for a refusal. AE means that the message is at fault, and AR that it may be sound."""
    if header.text(9) == "ACK":  # To answer one could start an endless exchange.
        return None
    is_unsupported = condition in UNSUPPORTED
    unwanted = ("", "NE", "SU")
    if header.text(15) not in unwanted:
        return "CR" if is_unsupported else "CE"
    if _is_enhanced(header) and header.text(16) in unwanted:
        return None
    return "AR" if is_unsupported or condition is Condition.APPLICATION_INTERNAL_ERROR else "AE"


def _is_enhanced(header: Segment) -> bool:
    return bool(header.text(15) or header.text(16))


def _ack(header: Segment, code: str, note: str, *errors: str) -> bytes:
    envelope = Envelope.of(header)
    if envelope.version >= FIRST_WITHOUT_NOTE:
        note = ""
    if len(note) > LONGEST_NOTE:
        note = note[: LONGEST_NOTE - 3] + "..."
    answer = segment("MSA", acknowledgment_code=code, message_control_id=header.copy(10), text_message=escape(note))
    kind = components("ACK", header.text(9, 2), "ACK")
    return write(envelope, kind, secrets.token_hex(10), time.time(), [answer, *errors])

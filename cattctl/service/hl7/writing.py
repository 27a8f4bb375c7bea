"""Putting a message together. hl7apy knows where each named field goes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Self

from hl7apy import core
from hl7apy.base_datatypes import ST

from cattctl.service.hl7 import message
from cattctl.service.hl7.charsets import CODECS, UTF_8
from cattctl.service.hl7.escapes import escape

VERSION = "2.5.1"  # of the layout. The fields that we write have the same places in every later version.
ANSWERED_VERSIONS = re.compile(r"2\.[5-9](\.\d)?")  # An older one has no SPM, and another ERR.


@dataclass(frozen=True, kw_only=True)
class Envelope:
    """What an answer takes from the MSH of the message that it answers. Each field is as we write it."""

    application: str = ""  # the laboratory's
    facility: str = ""
    our_application: str = ""
    our_facility: str = ""
    processing_id: str = "P"
    version: str = VERSION
    charset: str = UTF_8
    names_charset: bool = False  # whether the laboratory fills in MSH-18

    @classmethod
    def of(cls, header: message.Segment) -> Self:
        """Return the envelope for answers to a message."""
        named = header.whole(18).upper()
        assumed = next(charset for charset, codec in CODECS.items() if codec == header.codec)
        return cls(
            application=header.copy(3),
            facility=header.copy(4),
            our_application=header.copy(5),
            our_facility=header.copy(6),
            processing_id=escape(header.text(11)) or "P",
            version=header.text(12) if ANSWERED_VERSIONS.fullmatch(header.text(12)) else VERSION,
            charset=named if named in CODECS else assumed,
            names_charset=named in CODECS,
        )


class _Written(ST):  # type: ignore[misc]
    """A value that is escaped already, which hl7apy must leave alone."""

    classname = "ST"

    def to_er7(self, encoding_chars: object = None) -> str:
        return str(self.value)


def segment(name: str, **fields: str) -> str:
    """Return a segment. Each keyword is a field's name in the standard, and its value is escaped already."""
    built = core.Segment(name, version=VERSION)
    for long_name, value in fields.items():
        if value:
            field = core.Field(built.structure_by_longname[long_name.upper()]["name"], "ST", version=VERSION)
            field.value = _Written(value)
            built.add(field)
    return str(built.to_er7())


def components(*texts: str) -> str:
    """Return a field that has these texts as its components."""
    return "^".join(map(escape, texts))


def timestamp(seconds: float) -> str:
    """Write a Unix time as HL7 does, in UTC."""
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y%m%d%H%M%S%z")


def write(envelope: Envelope, kind: str, control_id: str, when: float, body: Sequence[str]) -> bytes:
    """Return a message, in the laboratory's character set. If that lacks a letter, it is in UTF-8, and says so."""

    def text_in(charset: str) -> str:
        header = segment(
            "MSH",
            field_separator="|",
            encoding_characters="^~\\&",
            sending_application=envelope.our_application or "CATTCTL",
            sending_facility=envelope.our_facility,
            receiving_application=envelope.application,
            receiving_facility=envelope.facility,
            date_time_of_message=timestamp(when),
            message_type=kind,
            message_control_id=control_id,
            processing_id=envelope.processing_id,
            version_id=envelope.version,
            character_set=charset,
        )
        return "".join(f"{line}\r" for line in [header, *body])

    if not envelope.names_charset and (plain := text_in("")).isascii():
        return plain.encode()
    try:
        return text_in(envelope.charset).encode(CODECS[envelope.charset])
    except UnicodeEncodeError:
        return text_in(UTF_8).encode(errors="replace")  # A reason may quote a file's name that is not valid Unicode.

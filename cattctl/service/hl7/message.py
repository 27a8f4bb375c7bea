"""From a message's bytes to the text of its fields.

hl7apy reads the delimiters. Its parser is not used for the rest: it takes over 0.1 ms for each part, which is a minute
for the largest message, and it rewrites values that must go back unchanged, such as a hexadecimal escape.
python-hl7's parser takes seconds for that message, and reads one whose lines end in LF as a single segment.
"""

import re
from dataclasses import astuple, dataclass
from functools import cached_property

from hl7apy.exceptions import HL7apyException
from hl7apy.parser import get_message_info

from cattctl.service.hl7 import mllp
from cattctl.service.hl7.charsets import CODECS
from cattctl.service.hl7.escapes import Delimiters, escape, unescape
from cattctl.service.hl7.refusals import Condition, Refusal

LONGEST_FIELD = 4096  # characters, of MSH as a whole and of any other field that is read
MOST_SEGMENTS = 2000
SEGMENT_NAME = "[A-Z][A-Z0-9]{2}"
NULL = '""'
PADDING = b"\xef\xbb\xbf\r\n "  # a byte order mark or a blank line, which a pasted file may start with


@dataclass(frozen=True)
class Segment:
    """One line of a message. Fields and components count from 1, and one that is absent is empty."""

    line: str
    delimiters: Delimiters
    codec: str

    @property
    def name(self) -> str:
        """Return the three letters that it begins with."""
        return self.line[:3]

    def text(self, field: int, component: int = 1) -> str:
        """Return the text of a component, in the field's first repetition."""
        return self._plain(self._component(field, component)).strip(" ")

    def identifier(self, field: int, component: int = 1) -> str:
        """Return the text of a component's first subcomponent, which leaves out the authority that gave an id."""
        first, _, _ = self._component(field, component).partition(self.delimiters.subcomponent)
        return self._plain(first).strip(" ")

    def identifiers(self, field: int) -> list[str]:
        """Return the first component of each of a field's repetitions, apart from those that are empty."""
        repetitions = self._written(field).split(self.delimiters.repetition)
        found = (self._plain(each.split(self.delimiters.component)[0]).strip(" ") for each in repetitions)
        return [identifier for identifier in found if identifier]

    def whole(self, field: int) -> str:
        """Return a field as one text, in which a delimiter that was not escaped stands for itself, as in `H&E`."""
        return self._plain(self._written(field)).strip(" ")

    def repeats(self, field: int) -> bool:
        """Tell whether a field has several values."""
        return self.delimiters.repetition in self._written(field).rstrip(self.delimiters.repetition)

    def copy(self, field: int) -> str:
        """Return a field with all its parts, as it is written in a message of ours."""
        repetitions = []
        for repetition in self._written(field).split(self.delimiters.repetition):
            repetitions.append("^".join(map(self._copy_component, repetition.split(self.delimiters.component))))
        return "~".join(repetitions)

    @cached_property
    def _fields(self) -> list[str]:
        fields = self.line.split(self.delimiters.field)
        if self.name == "MSH":  # whose first field is the separator itself
            fields.insert(1, self.delimiters.field)
        return fields

    def _written(self, field: int) -> str:
        written = self._fields[field] if field < len(self._fields) else ""
        if len(written) > LONGEST_FIELD:
            cause = f"{self.name}-{field} is over the limit of {LONGEST_FIELD:,} characters."
            raise Refusal(Condition.DATA_TYPE_ERROR, cause)
        return written

    def _component(self, field: int, component: int) -> str:
        first, _, _ = self._written(field).partition(self.delimiters.repetition)
        components = first.split(self.delimiters.component, component)
        return components[component - 1] if component <= len(components) else ""

    def _copy_component(self, written: str) -> str:
        return "&".join(escape(self._plain(part)) for part in written.split(self.delimiters.subcomponent))

    def _plain(self, written: str) -> str:
        return "" if written == NULL else unescape(written, self.delimiters, self.codec)


def read_header(data: bytes, default_charset: str) -> Segment:
    """Return a message's MSH, even if the rest is cut off or in a wrong character set, so that it can be answered."""
    first_line = re.split(b"[\r\n]", data.lstrip(PADDING)[: LONGEST_FIELD + 1])[0]
    if len(first_line) > LONGEST_FIELD:
        raise Refusal(Condition.DATA_TYPE_ERROR, f"MSH is over the limit of {LONGEST_FIELD:,} bytes.")
    delimiters = _delimiters_of(first_line.decode("latin-1"))
    for charset, codec in CODECS.items():  # Each is tried, since a byte of a Chinese letter may look like a delimiter.
        header = Segment(first_line.decode(codec, "replace"), delimiters, codec)
        if header.whole(18).upper() == charset:
            return header
    codec = CODECS[default_charset]
    return Segment(first_line.decode(codec, "replace"), delimiters, codec)


def read_segments(data: bytes, default_charset: str) -> list[Segment]:
    """Return all the segments of a message, starting with MSH."""
    header = read_header(data, default_charset)
    if mllp.START in data:
        raise Refusal(Condition.DATA_TYPE_ERROR, "The message holds the byte 0x0B, so another began before it ended.")
    charset = header.whole(18).upper() or default_charset
    return _split_segments(_decode(data.lstrip(PADDING), charset), header)


def _split_segments(text: str, header: Segment) -> list[Segment]:
    segment_start = SEGMENT_NAME + f"(?:{re.escape(header.delimiters.field)}|$)"
    # A line feed ends a segment only if another follows. Otherwise it is part of a field.
    ends = re.sub(f"\n(?={segment_start})", "\r", text)
    lines = [stripped for line in ends.split("\r") if (stripped := line.strip("\n "))]
    if len(lines) > MOST_SEGMENTS:
        raise Refusal(Condition.SEGMENT_SEQUENCE_ERROR, f"The message is over the limit of {MOST_SEGMENTS:,} segments.")
    for number, line in enumerate(lines, 1):
        if not re.match(segment_start, line):
            cause = f"Line {number} is not a segment. Write a carriage return within a field as a hexadecimal escape."
            raise Refusal(Condition.SEGMENT_SEQUENCE_ERROR, cause)
    return [Segment(line, header.delimiters, header.codec) for line in lines]


def _delimiters_of(first_line: str) -> Delimiters:
    cause = "The message must begin with MSH and five different delimiters. Batches are not taken."
    try:
        found, _, _ = get_message_info(first_line)
    except (HL7apyException, IndexError):
        raise Refusal(Condition.SEGMENT_SEQUENCE_ERROR, cause) from None
    delimiters = Delimiters(*(found[name] for name in ("FIELD", "COMPONENT", "REPETITION", "ESCAPE", "SUBCOMPONENT")))
    if any(each.isalnum() or not each.isascii() for each in astuple(delimiters)):
        raise Refusal(Condition.SEGMENT_SEQUENCE_ERROR, cause)
    return delimiters


def _decode(data: bytes, charset: str) -> str:
    if charset not in CODECS:
        raise Refusal(Condition.TABLE_VALUE_NOT_FOUND, f"Set MSH-18 to one of: {', '.join(CODECS)}.")
    try:
        return data.decode(CODECS[charset])
    except UnicodeDecodeError:
        cause = f"The message is not in {charset}. Name its character set in MSH-18, or with --hl7-charset."
        raise Refusal(Condition.DATA_TYPE_ERROR, cause) from None

r"""Text within a field.

hl7apy does not undo escapes. When it writes, it lets line ends and MLLP's bytes through, and takes the text `\F\` for
an escape. python-hl7 writes a line feed as `\X a\`, garbles letters beyond Latin-1, and reads `C:\scans\a.svs` as
`C:a.svs`, with the whole field in its log. So both directions are done here.
"""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Delimiters:
    """The characters that a message names in MSH-1 and MSH-2. What we write always has these defaults."""

    field: str = "|"
    component: str = "^"
    repetition: str = "~"
    escape: str = "\\"
    subcomponent: str = "&"

    def by_escape(self) -> dict[str, str]:
        """Return each delimiter by the letter that stands for it."""
        return {"F": self.field, "S": self.component, "R": self.repetition, "E": self.escape, "T": self.subcomponent}


STANDARD = Delimiters()
HEX = re.compile("X(?:[0-9A-Fa-f]{2})+")
ESCAPES = {code: f"\\X{code:02X}\\" for code in [*range(0x20), 0x7F]}
ESCAPES |= {ord(delimiter): f"\\{letter}\\" for letter, delimiter in STANDARD.by_escape().items()}


def escape(text: str) -> str:
    """Return the text with its delimiters and control characters escaped."""
    return text.translate(ESCAPES)


def unescape(written: str, delimiters: Delimiters, codec: str) -> str:
    r"""Return the text that was meant.

    Text with an escape that HL7 lacks, such as `C:\scans\a.svs`, was not escaped at all, and is returned as it is.
    """
    pieces = written.split(delimiters.escape)
    if len(pieces) == 1 or len(pieces) % 2 == 0:
        return written
    known = delimiters.by_escape() | {".br": "\n"}
    text = pieces[0]
    run = b""  # one character's bytes may lie in several escapes
    for sequence, following in zip(pieces[1::2], pieces[2::2], strict=True):
        if HEX.fullmatch(sequence):
            run += bytes.fromhex(sequence[1:])
        elif sequence in known:
            text += _decode(run, codec) + known[sequence]
            run = b""
        else:
            return written
        if following:
            text += _decode(run, codec) + following
            run = b""
    return text + _decode(run, codec)


def _decode(escaped: bytes, codec: str) -> str:
    try:
        return escaped.decode(codec)
    except UnicodeDecodeError:
        return escaped.decode("latin-1")  # Some senders write a letter's code point, whatever the character set.

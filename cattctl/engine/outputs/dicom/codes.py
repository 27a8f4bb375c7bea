"""Names as DICOM's codes and strings, which limit their length and their characters."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cattctl.errors import CattctlError, listed

# A private scheme's name starts with 99. Classes have their own, since one may be called "review".
OWN_SCHEME = "99CATTCTL"
CLASS_SCHEME = "99CATTCTL_CLASS"
SHORT = 16  # bytes in a short string (SH)
LONG = 64  # bytes in a long string (LO)


class Code(NamedTuple):
    """A term of a coding scheme, such as ("108369006", "SCT", "Neoplasm")."""

    value: str
    scheme: str
    meaning: str


def as_text(words: str) -> str:
    """Return the words without the bytes of a file's name that are not UTF-8, or any control but a line break."""
    cleaned = re.sub(r"[\x00-\x09\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff]", "\ufffd", words).strip()
    return cleaned or "\ufffd"  # A text may not be empty.


def as_line(words: str, most: int = LONG) -> str:
    """Return the words as one line of at most `most` bytes, with no backslash, which would part it in two."""
    line = re.sub(r"[\r\n]+", " ", as_text(words))
    encoded = line.replace("\\", "/").encode()
    if len(encoded) <= most:
        return encoded.decode()
    return encoded[: most - 3].decode(errors="ignore") + "..."


def class_codes(classes: Sequence[str], given: Mapping[str, Sequence[str]]) -> dict[str, Code]:
    """Return each class's code: the one that is given, or else a private one."""
    unknown = [repr(name) for name in given if name not in classes]
    if unknown:
        raise CattctlError(f"There is a code for {listed(unknown)}, but the classes are {listed(classes) or 'none'}.")
    codes = {name: _checked_code(name, given[name]) if name in given else _private_code(name) for name in classes}
    distinct = {(code.value, code.scheme) for code in codes.values()}
    if len(distinct) < len(codes):
        raise CattctlError("Two classes have the same code, so a report could not tell them apart.")
    return codes


def _private_code(name: str) -> Code:
    is_plain = re.fullmatch(r"[\w.+-]{1,16}", name, re.ASCII)
    value = name if is_plain else hashlib.sha256(ascii(name).encode()).hexdigest()[:SHORT]
    return Code(value, CLASS_SCHEME, as_line(name))


def _checked_code(name: str, parts: Sequence[str]) -> Code:
    if isinstance(parts, str) or len(parts) != 3 or not all(isinstance(part, str) for part in parts):
        raise CattctlError(f"The code for {name!r} must be three strings: its value, scheme and meaning.")
    for field, part, most in zip(Code._fields, parts, (LONG, SHORT, LONG), strict=True):
        if part != as_line(part, most):
            raise CattctlError(f"The {field} of the code for {name!r} must be 1 to {most} bytes of plain text.")
    return Code(*parts)

"""The tokens that clients may send, each with a name."""

import hmac
import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from cattctl import UsageError

log = logging.getLogger(__name__)

SHORTEST_TOKEN = 16
TOKEN_PATTERN = rf"[!-~]{{{SHORTEST_TOKEN},}}"  # what a header can carry
NAME_PATTERN = r"[\w.@-]{1,64}"
UNNAMED = "default"
HL7 = "hl7"  # what the logs call the sender of an HL7 order
FORM = (
    f"Write each as NAME TOKEN. A token must be at least {SHORTEST_TOKEN} ASCII characters, with no spaces, "
    "and a name at most 64 letters, digits or any of _ . @ -"
)


@dataclass(frozen=True)
class Token:
    """A secret, and the name that the logs give whoever sends it."""

    name: str
    secret: str = field(repr=False)


class Tokens:
    """The tokens that are valid now. A file of them is read at each use, so a change needs no restart."""

    def __init__(self) -> None:
        self.is_loaded = False
        self._file: Path | None = None
        self._owners: set[int] = set()
        self._latest: tuple[str | None, list[Token]] = (None, [])  # the text, and its tokens

    def load(self, text: str, source: str) -> None:
        """Take the tokens in a text, and refuse it if any line is wrong. `source` says where it was found."""
        is_one_word = len(text.split()) == 1  # a token alone may start with #, as it could in release 0.1.0
        tokens, faults = parse(f"{UNNAMED} {text.strip()}" if is_one_word else text)
        if faults or not tokens:
            raise UsageError(f"The tokens in {source} cannot be used: {(faults or ['there are none'])[0]}. {FORM}")
        self._latest = (text, tokens)
        self.is_loaded = True

    def follow(self, file: Path) -> None:
        """Take the tokens in a file, now and whenever it changes. A pipe is read once."""
        self.load(_read(file), str(file))
        if file.is_file():
            self._file = file.absolute()
            self._owners = {file.stat().st_uid, os.geteuid(), 0}

    def current(self) -> list[Token]:
        """Return the tokens. This raises OSError if their file is there but cannot be read."""
        known_text, tokens = self._latest
        if self._file is None:
            return tokens
        text = self._read_again(self._file)
        if text == known_text:
            return tokens
        if text is None:
            log.warning("%s is gone, or is now another user's. Its last tokens stay valid.", self._file)
        else:
            tokens, faults = parse(text)  # a slip in one line must not keep a withdrawn token alive
            for fault in faults:
                log.warning("In %s, %s, so it is ignored.", self._file, fault)
            log.info("%s has changed. Valid tokens: %d.", self._file, len(tokens))
        self._latest = (text, tokens)
        return tokens

    def find(self, secret: str) -> Token | None:
        """Return the token that has this secret."""
        given = secret.encode(errors="replace")
        return next((token for token in self.current() if hmac.compare_digest(given, token.secret.encode())), None)

    def _read_again(self, file: Path) -> str | None:
        try:
            # In a shared folder, anyone could put a file of their own in the place of a deleted one.
            is_ours = {file.lstat().st_uid, file.stat().st_uid} <= self._owners
            return _read(file) if is_ours else None
        except FileNotFoundError:
            return None


def parse(text: str) -> tuple[list[Token], list[str]]:
    """Return the tokens in a text, and what is wrong with its other lines. No fault quotes the text."""
    tokens: dict[str, Token] = {}
    faults = []
    for place, (number, words) in enumerate(_lines(text)):
        name = " ".join(words[:-1]) or UNNAMED
        secret = words[-1]
        if not re.fullmatch(TOKEN_PATTERN, secret):
            faults.append(f"line {number} does not end in a valid token")
        elif place > 0 and len(words) == 1:  # or a long name whose token was left out would itself be a token
            faults.append(f"line {number} lacks a name or a token")
        elif not re.fullmatch(NAME_PATTERN, name):
            faults.append(f"line {number} does not start with a valid name")
        elif name == HL7:
            faults.append(f"line {number} has the name {HL7}, which is kept for HL7 orders")
        elif secret in tokens:
            faults.append(f"line {number} repeats an earlier token")
        else:
            tokens[secret] = Token(name, secret)
    return list(tokens.values()), faults


def _lines(text: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the number and the words of each line that is not blank or a comment."""
    for number, line in enumerate(text.splitlines(), 1):
        words = line.split()
        if words and not words[0].startswith("#"):
            yield number, words


def _read(file: Path) -> str:
    return file.read_text("utf-8-sig", errors="replace")

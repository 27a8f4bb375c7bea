"""Signed passes, which stand in for a token for a time. A link holds one, and so does a browser's cookie."""

import errno
import hashlib
import hmac
import json
import os
import threading
import time
from pathlib import Path
from typing import NamedTuple

from itsdangerous import Signer

from cattctl.service import state
from cattctl.service.http.tokens import Token

LONGEST_DAYS = 365  # that a pass may last
NO_TOKEN = "0"


class Pass(NamedTuple):
    """What a pass says of itself."""

    made: int  # in milliseconds of Unix time
    expires: int  # in seconds of Unix time
    token: str  # the fingerprint of the token that it was made with, or NO_TOKEN

    @property
    def has_expired(self) -> bool:
        return time.time() >= self.expires


class Passes:
    """Signs and checks passes with the state folder's key. Each is good for one subject, such as a job's id.

    The key is read at each use, so deleting it ends every pass at once.
    """

    def __init__(self, folder: Path) -> None:
        self._key_file = folder / state.SIGNING_KEY
        self._revoked_file = folder / state.REVOKED
        self._lock = threading.Lock()

    def make(self, subject: str, seconds: float, token: Token | None) -> tuple[str, Pass]:
        """Return a new pass as text that is safe in a URL or a cookie, with what it says."""
        now = time.time()
        made = max(int(1000 * now), self._revoked_at(subject) + 1)
        new = Pass(made, int(now + seconds), self.fingerprint(token.secret) if token else NO_TOKEN)
        return self._signer(subject).sign(f"{new.made:x}-{new.expires:x}-{new.token}").decode(), new

    def read(self, subject: str, text: str) -> Pass | None:
        """Return what a pass says, or None if this server did not make it for this subject."""
        payload = text.rpartition(".")[0]
        # The whole text is compared, since base64 has several spellings of one signature.
        if not text.isascii() or not hmac.compare_digest(self._signer(subject).sign(payload), text.encode()):
            return None
        made, expires, token = payload.split("-")
        return Pass(int(made, 16), int(expires, 16), token)

    def fingerprint(self, secret: str) -> str:
        """Return a short text that tells secrets apart, and is of no help in guessing one."""
        return _fingerprint(self._key(), secret)

    def token_of(self, given: Pass, tokens: list[Token]) -> Token | None:
        """Return the token that a pass was made with, if it is among these."""
        key = self._key()
        return next((token for token in tokens if _fingerprint(key, token.secret) == given.token), None)

    def revoke(self, subject: str, seconds: float) -> None:
        """End the passes that have been made for a subject so far. None of them would last longer than `seconds`."""
        now = time.time()
        draft = self._revoked_file.with_name(f"{state.REVOKED}.new")
        with self._lock:
            revoked = {each: entry for each, entry in self._revoked().items() if entry["keep_until"] > now}
            when = max(int(1000 * now), self._revoked_at(subject) + 1)
            revoked[subject] = {"at": when, "keep_until": int(now + seconds) + 1}
            with open(draft, "w", opener=state.private_opener) as file:
                json.dump(revoked, file)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._revoked_file)

    def is_revoked(self, subject: str, given: Pass) -> bool:
        return given.made <= self._revoked_at(subject)

    def _revoked_at(self, subject: str) -> int:
        """Return when a subject's passes were last revoked, in milliseconds, or else 0."""
        return self._revoked().get(subject, {}).get("at", 0)

    def _revoked(self) -> dict[str, dict[str, int]]:
        try:
            return dict(json.loads(self._revoked_file.read_bytes()))
        except FileNotFoundError:
            return {}
        except (ValueError, TypeError):
            raise OSError(errno.EINVAL, f"{state.REVOKED} is damaged. Delete it, and {state.SIGNING_KEY} too") from None

    def _signer(self, subject: str) -> Signer:
        return Signer(self._key(), salt=subject, key_derivation="hmac", digest_method=hashlib.sha256)

    def _key(self) -> bytes:
        with self._lock:  # or two requests could each make one
            return state.own_secret(self._key_file).encode()


def _fingerprint(key: bytes, secret: str) -> str:
    return hmac.new(key, f"fingerprint {secret}".encode(), hashlib.sha256).hexdigest()[:12]

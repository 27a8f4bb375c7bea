"""The state folder: it names patients and holds the token, so only its owner may look into it."""

import os
import secrets
import stat
import tempfile
from pathlib import Path

# What the folder holds.
SERVICE_DATABASE = "jobs.sqlite"
WATCHER_DATABASE = "watch.sqlite"
AUDIT_LOG = "audit.jsonl"
ACTIONS_LOG = "actions.jsonl"
LOCK = "lock"
TOKEN = "token"
SIGNING_KEY = "signing-key"
REVOKED = "revoked.json"
UPLOADS = Path("uploads")
RESULTS = Path("results")
DOWNLOADS = Path("downloads")
SECRETS = (TOKEN, SIGNING_KEY)
OWN_ENTRIES = (
    *(f"{name}*" for name in (SERVICE_DATABASE, WATCHER_DATABASE, AUDIT_LOG, ACTIONS_LOG, REVOKED)),
    *(LOCK, *SECRETS, str(UPLOADS), str(RESULTS), str(DOWNLOADS)),
)

# Permissions.
PRIVATE_FILE = 0o600
PRIVATE_FOLDER = 0o700
OTHERS = stat.S_IRWXG | stat.S_IRWXO


def make_private(folder: Path) -> None:
    """Make the folder, or close an existing one to other users.

    A folder that also holds other things, such as a home folder, stays as it is, and only our entries are closed.
    """
    folder.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
    ours = {path for pattern in OWN_ENTRIES for path in folder.glob(pattern)}
    is_sticky = folder.stat().st_mode & stat.S_ISVTX  # as /tmp is
    if not is_sticky and ours.issuperset(folder.iterdir()):
        ours.add(folder)
    for path in ours:
        found = path.lstat()
        is_open = found.st_mode & OTHERS and found.st_uid == os.geteuid()
        if is_open and not path.is_symlink() and path.name not in SECRETS:  # an open secret is replaced
            path.chmod(stat.S_IMODE(found.st_mode) & ~OTHERS)


def private_opener(path: str, flags: int) -> int:
    """Open a file for `open`, so that a new one is its owner's alone from the start."""
    return os.open(path, flags, PRIVATE_FILE)


def own_secret(path: Path) -> str:
    """Return the secret in a file. A new one is made unless there is one that no other user can have seen."""
    secret = path.read_text(errors="replace").strip() if _is_private_file(path) else ""
    if secret:
        return secret
    secret = secrets.token_urlsafe(32)
    path.unlink(missing_ok=True)
    with open(path, "x", opener=private_opener) as file:
        file.write(f"{secret}\n")
        file.flush()
        os.fsync(file.fileno())
    return secret


def require_writable(folder: Path) -> None:
    """Raise OSError unless a job's upload, files and audit line could be written now."""
    for name in (UPLOADS, RESULTS):
        (folder / name).mkdir(PRIVATE_FOLDER, exist_ok=True)
    for place in (folder, folder / UPLOADS, folder / RESULTS):
        with tempfile.TemporaryFile(dir=place) as probe:
            probe.write(b"\n")  # a full disk still takes an empty file
    open(folder / AUDIT_LOG, "ab", opener=private_opener).close()


def _is_private_file(path: Path) -> bool:
    try:
        found = path.lstat()
    except FileNotFoundError:
        return False
    return stat.S_ISREG(found.st_mode) and found.st_uid == os.geteuid() and not found.st_mode & OTHERS

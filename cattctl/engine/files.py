"""Naming files, and writing them whole or not at all."""

import hashlib
import os
import re
import secrets
import socket
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

from cattctl.engine import tree

HOST = f"{zlib.crc32(socket.gethostname().encode()):08x}"
LAUNCH = secrets.token_hex(4)  # a container's next process may get the same id
DAY = 24 * 3600


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """A temporary name to write to. It becomes `path` only if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _sweep(path.parent.absolute())
    partial = path.with_name(f".{HOST}-{os.getpid()}-{LAUNCH}-{secrets.token_hex(4)}.partial")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@lru_cache(1024)  # or filling a folder would take the square of its size
def _sweep(folder: Path) -> None:
    """Remove what a killed process left. Whether another machine's is alive cannot be asked, so it gets a day."""
    for partial in folder.glob(".*.partial"):
        writer = re.fullmatch(rf"\.{HOST}-(\d{{1,9}})-(\w+)-\w+\.partial", partial.name)
        with suppress(OSError):
            if (writer and not _is_running(int(writer[1]), writer[2])) or partial.stat().st_mtime < time.time() - DAY:
                partial.unlink()


def _is_running(process: int, launch: str) -> bool:
    try:
        os.kill(process, 0)
    except ProcessLookupError:
        return False
    return process != os.getpid() or launch == LAUNCH


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_text(path: Path, text: str) -> None:
    with whole_file(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="")


def cache_folder() -> Path:
    """For what holds on this machine alone, and can be made again."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "cattctl")  # noqa: PTH111
    return Path(os.environ.get("CATTCTL_CACHE") or usual)


def files_in(folder: Path, suffixes: frozenset[str], recursive: bool = False) -> list[Path]:
    """Return the files with one of the suffixes. A search of subfolders follows links, and logs what it passes over."""
    if not recursive:
        return [path for path in sorted(folder.glob("[!.]*")) if path.suffix.lower() in suffixes and not path.is_dir()]
    files, hidden = [], []
    for listing in tree.walk(folder):
        files += [path for path in listing.files if path.suffix.lower() in suffixes]
        hidden += tree.hidden_files(listing, suffixes)
    tree.pass_over("hidden files and folders, which are taken only when named", hidden, folder)
    return sorted(files)


class Names:
    """Gives each input a name of its own: the one that it wants, then "name (2)" and so on."""

    def __init__(self) -> None:
        self._taken = {"index.html", "results.csv"}  # which stand beside the folders
        self._repeats: dict[str, int] = {}

    def claim(self, wanted: str) -> str:
        # A name becomes a folder. The stem of "...svs" is "..", and a key of an .npz may hold a slash.
        name = stem = re.sub(r"^\.*$|[/\\]", "_", wanted)
        while name.casefold() in self._taken:
            self._repeats[stem] = self._repeats.get(stem, 1) + 1
            name = f"{stem} ({self._repeats[stem]})"
        self._taken.add(name.casefold())
        return name

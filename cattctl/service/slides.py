"""What a slide is called, where its files lie, whether it has changed, and its hash."""

import hashlib
import json
import os
import re
import threading
from collections.abc import Sequence
from pathlib import Path

from cattctl import Cancelled, Request, files_of, named

NOT_IN_A_NAME = re.compile(r"^\.*$|[/\\\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def name_of(path: Path, is_folder: bool = False) -> str:
    """The engine's name for it, made fit for a folder and for one line of a log."""
    name = NOT_IN_A_NAME.sub("_", path.name if is_folder or path.suffix[1:].isdigit() else path.stem)
    return str(named([Request(path, name=name)])[0].name)


def digest_of(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()


def stamp_of(files: list[Path]) -> str:
    """It changes if a file is written, added, removed or swapped for a link, but not if their folder is moved."""
    found = [(file, Path(os.path.realpath(file)), file.stat()) for file in sorted(files)]
    return digest_of(*((file.name if real == file else real, x.st_size, x.st_mtime_ns) for file, real, x in found))


def version_of(files: list[Path]) -> str:
    """Return a digest that changes even if a file is replaced by one of the same size and modification time.

    It also changes with a file's permissions, and when a folder is copied.
    """
    return digest_of(*((found.st_ctime_ns, found.st_ino) for found in map(Path.stat, sorted(files))))


def leads_inside(path: Path, roots: Sequence[Path]) -> bool:
    """Return whether the path lies under a root, once `..` and links are followed."""
    real = Path(os.path.realpath(path))
    # realpath stops following links at a loop, and then only tidies the rest of the text. So it must be a fixed point.
    return str(real) == os.path.realpath(real) and any(map(real.is_relative_to, roots))


def stays_inside(slide: Path, roots: Sequence[Path]) -> bool:
    """Return whether every file that reading the slide could open lies under a root."""
    return leads_inside(slide, roots) and all(leads_inside(file, roots) for file in files_of(slide, reachable=True))


def sha256_of(slide: Path, cancel: threading.Event) -> str | None:
    """Of its file. For several files, it is the hash of their sorted hashes, each on a line."""
    try:
        hashes = sorted(_hash(file, cancel) for file in files_of(slide) if file.is_file())
    except (OSError, Cancelled):
        return None
    if len(hashes) < 2:
        return next(iter(hashes), None)
    return hashlib.sha256("".join(f"{one}\n" for one in hashes).encode()).hexdigest()


def _hash(path: Path, cancel: threading.Event) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            if cancel.is_set():
                raise Cancelled
            digest.update(block)
    return digest.hexdigest()

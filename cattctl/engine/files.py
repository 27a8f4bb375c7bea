"""Naming files, and writing them whole or not at all."""

import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """A temporary name to write to. It becomes `path` only if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with whole_file(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="")


def cache_folder() -> Path:
    """For what holds on this machine alone, and can be made again."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "cattctl")  # noqa: PTH111
    return Path(os.environ.get("CATTCTL_CACHE") or usual)


def files_in(folder: Path, suffixes: frozenset[str], pattern: str = "*") -> list[Path]:
    return sorted(
        path
        for path in folder.glob(pattern)
        if path.suffix.lower() in suffixes and not path.name.startswith(".") and not path.is_dir()
    )


class Names:
    """Gives each input a name of its own: the one that it wants, then "name (2)" and so on."""

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._repeats: dict[str, int] = {}

    def claim(self, wanted: str) -> str:
        # A name becomes a folder. The stem of "...svs" is "..", and a key of an .npz may hold a slash.
        name = stem = re.sub(r"^\.*$|[/\\]", "_", wanted)
        while name.casefold() in self._taken:
            self._repeats[stem] = self._repeats.get(stem, 1) + 1
            name = f"{stem} ({self._repeats[stem]})"
        self._taken.add(name.casefold())
        return name

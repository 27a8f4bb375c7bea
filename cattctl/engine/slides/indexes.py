"""The files that a MIRAX, VMS or VMU slide's index names, and that OpenSlide would open."""

import os
import re
from pathlib import Path

LONGEST_INDEX = 1 << 22  # bytes. OpenSlide's own limit is lower
BYTE_ORDER_MARK = b"\xef\xbb\xbf"
HAMAMATSU_GROUP = b"Virtual Microscope Specimen]"
HAMAMATSU_KEYS = re.compile(rb"ImageFile|MapFile|OptimisationFile|MacroImage")
MIRAX_KEYS = re.compile(rb"INDEXFILE|FILE_\d")
ESCAPES = {b"s": b" ", b"n": b"\n", b"t": b"\t", b"r": b"\r", b"\\": b"\\"}


def is_hamamatsu_index(path: Path, start: bytes) -> bool:
    """Tell whether a file is a VMS or VMU index. OpenSlide knows one by its text, under any name."""
    first_character = start.removeprefix(BYTE_ORDER_MARK).lstrip()[:1]
    return first_character in (b"[", b"#", b"") and HAMAMATSU_GROUP in _read_index(path)


def hamamatsu_files(path: Path) -> list[Path]:
    """Return the files that a VMS or VMU index names."""
    return named_files(_read_index(path), HAMAMATSU_KEYS, path.parent)


def mirax_files(path: Path) -> list[Path]:
    """Return a MIRAX slide's index, and the files that it names."""
    folder = path.with_suffix("")
    index = folder / "Slidedat.ini"
    named = named_files(_read_index(index), MIRAX_KEYS, folder)
    if not named:  # the index may be being copied, so any file of the folder may be the slide's
        named = list(folder.glob("*"))
    return [index, *named]


def _read_index(index: Path) -> bytes:
    """Return the index's text, or nothing if it cannot be read."""
    try:
        if not index.is_file():
            return b""
        with index.open("rb") as file:
            return file.read(LONGEST_INDEX)
    except OSError:
        return b""


def named_files(text: bytes, keys: re.Pattern[bytes], folder: Path) -> list[Path]:
    """Return every file that a line of the index could be taken to name.

    The syntax is GLib's. configparser reads it differently: it would take an indented line for part of the one above.
    """
    files = []
    for line in text.split(b"\n"):
        key, _, rest = line.partition(b"=")
        if not keys.match(key.lstrip()):
            continue
        value, _, _ = rest.removesuffix(b"\r").partition(b"\0")
        value = value.lstrip()
        spellings = {value, _unescaped(value)} - {b""}
        for name in map(os.fsdecode, spellings):
            files.append(folder / name)
            files.append(folder / name.lstrip("/"))  # GLib joins even an absolute name to the folder
    return files


def _unescaped(value: bytes) -> bytes:
    return re.sub(rb"\\(.)", lambda escape: ESCAPES.get(escape[1], escape[0]), value)

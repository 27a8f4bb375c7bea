"""The files that a MIRAX, VMS or VMU slide's index names, and that OpenSlide would open."""

import os
import re
from pathlib import Path

LONGEST_INDEX = 1 << 22  # bytes. OpenSlide refuses a shorter one already
BYTE_ORDER_MARK = b"\xef\xbb\xbf"
HAMAMATSU_GROUP = b"Virtual Microscope Specimen]"
HAMAMATSU_KEYS = re.compile(rb"ImageFile|MapFile|OptimisationFile|MacroImage")
MIRAX_KEYS = re.compile(rb"INDEXFILE|FILE_\d")
ESCAPES = {b"s": b" ", b"n": b"\n", b"t": b"\t", b"r": b"\r", b"\\": b"\\"}


def hamamatsu_files(path: Path, start: bytes) -> list[Path]:
    """Return what the file names if it is a VMS or VMU index. OpenSlide knows one by its text, under any name."""
    if start.removeprefix(BYTE_ORDER_MARK).lstrip()[:1] not in (b"[", b"#", b""):
        return []
    text = _read(path)
    return _named_files(text, HAMAMATSU_KEYS, path.parent) if HAMAMATSU_GROUP in text else []


def mirax_files(path: Path) -> list[Path]:
    """Return the index and what it names. While it names nothing, as when it is being copied, the whole folder."""
    folder = path.with_suffix("")
    index = folder / "Slidedat.ini"
    return [index, *(_named_files(_read(index), MIRAX_KEYS, folder) or folder.glob("*"))]


def _read(index: Path) -> bytes:
    """Return the index's text, or nothing if it cannot be read."""
    try:
        if not index.is_file():
            return b""
        with index.open("rb") as file:
            return file.read(LONGEST_INDEX)
    except OSError:
        return b""


def _named_files(text: bytes, keys: re.Pattern[bytes], folder: Path) -> list[Path]:
    """Return every file that a line of the index could be taken to name.

    The syntax is GLib's. configparser reads it differently: it would take an indented line for part of the one above.
    """
    files = []
    for line in text.split(b"\n"):
        key, _, value = line.partition(b"=")
        if not keys.match(key.lstrip()):
            continue
        value = value.removesuffix(b"\r").partition(b"\0")[0].lstrip()
        unescaped = re.sub(rb"\\(.)", lambda escape: ESCAPES.get(escape[1], escape[0]), value)
        for name in map(os.fsdecode, {value, unescaped} - {b""}):
            files += [folder / name, folder / name.lstrip("/")]  # GLib joins even an absolute name to the folder
    return files

"""Knowing a slide by its bytes, whatever its name, place or time."""

import hashlib
import os
from pathlib import Path

from cattctl.engine.slides.parts import files_of

BLOCKS, BLOCK_BYTES = 64, 1 << 14


def content_id(slide: str | os.PathLike[str]) -> str:
    """Return a digest that copies of a slide or image share. It samples a large file, so it takes milliseconds."""
    digests = sorted(_sampled_digest(file) for file in files_of(slide))
    return hashlib.sha256(b"".join(digests)).hexdigest()[:32]


def _sampled_digest(path: Path) -> bytes:
    """Hash the file's size, and blocks spread evenly from its start to its end. A small file is hashed whole."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        digest = hashlib.sha256(str(size).encode())
        last_start = max(0, size - BLOCK_BYTES)
        for start in sorted({last_start * block // (BLOCKS - 1) for block in range(BLOCKS)}):
            file.seek(start)
            digest.update(file.read(BLOCK_BYTES))
    return digest.digest()

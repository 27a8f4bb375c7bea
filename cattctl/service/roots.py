"""The folders that a client may name a slide in."""

import os
from collections.abc import Sequence
from pathlib import Path

from fastapi import HTTPException

from cattctl import files_of
from cattctl.service.slides import stamp_of


def locate(given: str, roots: Sequence[Path]) -> tuple[Path, str]:
    """A slide's real path and its stamp. A path outside gets the same answer whether or not anything is there."""
    if not roots:
        raise HTTPException(403, "This server takes no paths. Upload the slide, or start the server with --root.")
    try:
        path = _inside(roots[0] / given, roots)
        if not (path.is_file() or path.is_dir()):
            raise HTTPException(422, "There is no slide at that path.")
        files = files_of(path)
        for file in files:
            _inside(file, roots)
        return path, stamp_of(files)
    except (OSError, ValueError) as error:
        raise HTTPException(422, "That path cannot be read.") from error


def _inside(path: Path, roots: Sequence[Path]) -> Path:
    # realpath stops following links at a loop, and then only tidies the rest of the text. So it must be a fixed point.
    real = Path(os.path.realpath(path))
    if str(real) != os.path.realpath(real) or not any(map(real.is_relative_to, roots)):
        raise HTTPException(403, "That path is outside the allowed roots.")
    return real

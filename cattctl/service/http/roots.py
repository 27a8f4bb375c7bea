"""The folders and the stores that a client may name a slide in."""

import os
from collections.abc import Sequence
from pathlib import Path

from fastapi import HTTPException

from cattctl import RemoteSlide, StoreError, Stores, files_of
from cattctl.service.slides import leads_inside, stamp_of, stays_inside, version_of

OUTSIDE = "That path, or a file of its slide, is outside the allowed roots."


def locate(given: str, roots: Sequence[Path]) -> tuple[Path, str, str]:
    """Return a slide's real path, stamp and version. A path outside gets one answer, whether or not it exists."""
    if not roots:
        raise HTTPException(403, "This server takes no paths. Upload the slide, or start the server with --root.")
    asked = roots[0] / given  # which is `given` itself if that is absolute
    try:
        if not leads_inside(asked, roots):
            raise HTTPException(403, OUTSIDE)
        path = Path(os.path.realpath(asked))
        if not (path.is_file() or path.is_dir()):
            raise HTTPException(422, "There is no slide at that path.")
        if not stays_inside(path, roots):
            raise HTTPException(403, OUTSIDE)
        files = files_of(path)
        return path, stamp_of(files), version_of(files)
    except (OSError, ValueError) as error:
        raise HTTPException(422, "That path cannot be read.") from error


def locate_in_store(url: str, stores: Stores) -> RemoteSlide:
    """Return the slide at a URL. Its store is not asked, so a job is taken while that is down."""
    try:
        return stores.slide(url)
    except StoreError as error:
        raise HTTPException(403 if error.code == "store_not_named" else 422, error.message) from None

"""Slide readers behind one interface. The choice follows the content, and each is imported when a slide needs it."""

from pathlib import Path

from cattctl.engine.slides.base import Slide, unreadable
from cattctl.engine.slides.compiled import core
from cattctl.engine.slides.formats import SUFFIXES
from cattctl.engine.slides.parts import is_dicom, start_of
from cattctl.engine.slides.stored import StoredSlide
from cattctl.errors import Rejected

__all__ = ["SUFFIXES", "open_slide", "require_file"]

TIFF, PICTURE = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"), (b"\x89PNG", b"\xff\xd8\xff", b"BM")


def open_slide(path: Path) -> Slide:
    if not path.is_dir():
        require_file(path)
    stored = _open_stored(path)
    if stored and (core or not stored.has_jpegs):
        return stored
    if not stored and start_of(path).startswith(PICTURE) and path.suffix.lower() != ".mrxs":  # which is a JPEG too
        from cattctl.engine.slides.picture import PictureSlide

        return PictureSlide(path)
    from cattctl.engine.slides.openslide import OpenSlideSlide

    try:
        slide = OpenSlideSlide(path)  # with no C core, it is the one that notices a damaged JPEG
    except Rejected:
        if stored:
            return stored
        raise
    if stored:
        stored.close()
    return slide


def require_file(path: Path) -> None:
    try:
        if not path.is_file():
            raise unreadable("it is not a file" if path.exists() else "there is no such file")
        with path.open("rb") as file:
            if not file.read(1):
                raise unreadable("the file is empty")
    except PermissionError as error:
        raise unreadable("this user may not read it") from error


def _open_stored(path: Path) -> StoredSlide | None:
    """None unless it is a plain grid of compressed tiles."""
    if path.is_dir() or is_dicom(path):  # first, since a DICOM file may start as a TIFF does
        from cattctl.engine.slides.dicom import open_dicom

        return open_dicom(path)
    if start_of(path).startswith(TIFF):
        from cattctl.engine.slides.tiff import open_tiff

        return open_tiff(path)
    return None

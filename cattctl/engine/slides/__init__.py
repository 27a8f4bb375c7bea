"""Slide readers behind one interface. The choice follows the content, and each is imported when a slide needs it."""

from pathlib import Path

from cattctl.engine.slides.base import Slide, unreadable, unsupported
from cattctl.engine.slides.compiled import core
from cattctl.engine.slides.formats import SUFFIXES, foreign_format
from cattctl.engine.slides.parts import is_dicom, start_of
from cattctl.engine.slides.stored_slide import StoredSlide
from cattctl.errors import Rejected

__all__ = ["SUFFIXES", "open_slide", "require_file"]

TIFF, PICTURE = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"), (b"\x89PNG", b"\xff\xd8\xff", b"BM")


def open_slide(path: Path) -> Slide:
    if not path.is_dir():
        require_file(path)
    if name := foreign_format(path, start_of(path)):
        raise unsupported(f"in the {name} format")
    stored = _open_stored(path)
    if stored:
        return stored if core or not stored.suits_openslide else _in_openslide_if_alike(path, stored)
    if start_of(path).startswith(PICTURE) and path.suffix.lower() != ".mrxs":  # which is a JPEG too
        from cattctl.engine.slides.picture import PictureSlide

        return PictureSlide(path)
    from cattctl.engine.slides.openslide import OpenSlideSlide

    return OpenSlideSlide(path)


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


def _in_openslide_if_alike(path: Path, stored: StoredSlide) -> Slide:
    """Let OpenSlide stand in for the C core, unless it refuses the file or takes other images for its levels."""
    from cattctl.engine.slides.openslide import OpenSlideSlide

    try:
        slide = OpenSlideSlide(path)
    except Rejected:
        return stored
    if slide.levels[0] != stored.levels[0] or not set(slide.levels) <= set(stored.levels):
        slide.close()
        return stored
    slide.stated_mpp = stored.stated_mpp  # OpenSlide does not read OME's
    stored.close()
    return slide

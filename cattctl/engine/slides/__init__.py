"""Slide readers behind one interface. Each is imported when a slide needs it."""

from pathlib import Path

from cattctl.engine.slides.base import Slide, unreadable
from cattctl.engine.slides.compiled import core

SUFFIXES = frozenset(
    {".svs", ".tif", ".tiff", ".ndpi", ".mrxs", ".scn", ".bif", ".dcm", ".czi", ".vms", ".vmu", ".svslide"}
)


def open_slide(path: Path) -> Slide:
    """Open a slide with the C core if it can read it, and otherwise with OpenSlide."""
    require_file(path)
    if core:
        from cattctl.engine.slides.native import open_native

        if slide := open_native(path):
            return slide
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

"""The slides in a folder, each once, however many files it has."""

import os
from pathlib import Path

from cattctl.engine.files import files_in
from cattctl.engine.slides import SUFFIXES
from cattctl.engine.slides.parts import series_in


def slides_in(folder: str | os.PathLike[str], recursive: bool = False) -> list[Path]:
    """A DICOM series stands as its folder if it has one to itself, and else as its first file."""
    folder = Path(folder)
    inner = [path for path in folder.glob("**/[!.]*" if recursive else "[!.]*") if path.is_dir()]
    found, parts = [], set[Path]()
    for place in (folder, *inner):
        series = series_in(place)
        parts.update(*series)
        is_named = len(series) == 1 and (len(series[0]) > 1 or (place != folder and not recursive))
        found += [place] if is_named else [files[0] for files in series]
    files = files_in(folder, SUFFIXES, "**/*" if recursive else "*")
    return sorted(found + [path for path in files if path not in parts])

"""Slides that are several files: a DICOM series, MIRAX with its folder, and Hamamatsu's VMS and VMU."""

import glob
import logging
import os
from collections import defaultdict
from functools import lru_cache
from pathlib import Path

log = logging.getLogger(__name__)

DICOM_MARK = slice(128, 132)


def start_of(path: Path) -> bytes:
    """Empty if it cannot be read."""
    try:
        with path.open("rb") as file:
            return file.read(DICOM_MARK.stop)
    except OSError:
        return b""


def is_dicom(path: Path) -> bool:
    return path.is_file() and start_of(path)[DICOM_MARK] == b"DICM"


def series_in(folder: Path) -> list[list[Path]]:
    """The folder's own DICOM files, whatever their names, by series."""
    series = defaultdict(list)
    for path in sorted(folder.glob("[!.]*")):
        if path.is_file() and path.name != "DICOMDIR" and (uid := _series_of(path)):
            series[uid].append(path)
    return list(series.values())


def files_of(slide: str | os.PathLike[str]) -> list[Path]:
    """All whose change can change the slide, its own file first."""
    if (path := Path(slide)).is_dir():
        return [file for series in series_in(path) for file in series]
    if is_dicom(path):
        others = next((series for series in series_in(path.parent) if path in series), [])
    else:
        stem = glob.escape(path.stem)
        pattern = {".mrxs": f"{stem}/*", ".vms": f"{stem}*", ".vmu": f"{stem}*"}.get(path.suffix.lower())
        others = sorted(filter(Path.is_file, path.parent.glob(pattern))) if pattern else []
    return [path, *(other for other in others if other != path)]


def name_of(path: Path) -> str:
    """Only an extension is stripped. The last number of a DICOM UID is none."""
    return path.resolve().name if path.is_dir() else path.name if path.suffix[1:].isdigit() else path.stem


def _series_of(path: Path) -> str | None:
    stat = path.stat()
    try:
        return _read_series(path.absolute(), stat.st_size, stat.st_mtime_ns)
    except OSError as error:  # which is not remembered, since it may pass
        _say_once(f"{path} cannot be read, and may be part of a slide: {error.strerror}.")
        return None


@lru_cache(1024)
def _say_once(notice: str) -> None:
    log.warning("%s", notice)


@lru_cache(1 << 16)  # or a folder of many slides would take the square of their number
def _read_series(path: Path, *_version: int) -> str | None:
    with path.open("rb") as file:
        if file.read(DICOM_MARK.stop)[DICOM_MARK] != b"DICM":
            return None
    from pydicom.filereader import read_partial

    try:
        with path.open("rb") as file:
            return str(read_partial(file, lambda tag, *_: tag > 0x0020000E).SeriesInstanceUID)
    except Exception:  # a damaged header can make the parser raise anything. It then stands alone, and is refused
        return str(path)

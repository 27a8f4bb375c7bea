"""Which files make up a DICOM series. This imports pydicom only when it meets a DICOM file."""

import logging
from collections import defaultdict
from functools import lru_cache
from pathlib import Path
from typing import Any

from cattctl.engine.slides.paths import START_BYTES, file_version, first_bytes

log = logging.getLogger(__name__)

SERIES_INSTANCE_UID = 0x0020000E


def has_dicom_mark(start: bytes) -> bool:
    """Tell whether these are the first bytes of a DICOM file."""
    return start[128:132] == b"DICM"


def is_dicom(path: Path) -> bool:
    """Tell whether the path is a DICOM file, whatever its name."""
    return has_dicom_mark(first_bytes(path))


def series_in(folder: Path) -> list[list[Path]]:
    """Return the folder's own DICOM files, whatever their names, grouped by series."""
    series = defaultdict(list)
    for path in sorted(folder.glob("[!.]*")):
        if not path.is_file() or path.name == "DICOMDIR":
            continue
        uid = _series_of(path)
        if uid:
            series[uid].append(path)
    return list(series.values())


def series_files(path: Path) -> list[Path]:
    """Return the files of a DICOM file's series, or all the DICOM files of a folder."""
    if path.is_dir():
        return [file for series in series_in(path) for file in series]
    if _is_alone(path):  # as an upload is, which only the isolated process may parse
        return [path]
    return next((series for series in series_in(path.parent) if path in series), [path])


def hidden_dicom_files(path: Path) -> list[Path]:
    """Return the files that we pass over, but that OpenSlide looks into for the rest of a series."""
    folder = path if path.is_dir() else path.parent
    return [file for file in (*folder.glob(".*"), folder / "DICOMDIR") if is_dicom(file)]


def read_header(path: Path, last_tag: int) -> Any:
    """Return the start of a DICOM file's header. A damaged one can make this raise anything."""
    from pydicom.filereader import read_file_meta_info, read_partial
    from pydicom.uid import DeflatedExplicitVRLittleEndian

    # pydicom would inflate all of such a file in memory, and this runs outside the isolated process.
    if read_file_meta_info(path).get("TransferSyntaxUID") == DeflatedExplicitVRLittleEndian:
        raise ValueError("The file is deflated.")
    with path.open("rb") as file:
        return read_partial(file, stop_when=lambda tag, *_: tag > last_tag)


def _is_alone(path: Path) -> bool:
    return all(other.name == path.name for other in path.parent.glob("*"))


def _series_of(path: Path) -> str | None:
    version = file_version(path)
    try:
        return _read_series(path.absolute(), version)
    except OSError as error:  # which is not remembered, since it may pass
        _warn_once(f"{path} cannot be read, and may be part of a slide: {error.strerror}.")
        return None


@lru_cache(1024)
def _warn_once(notice: str) -> None:
    log.warning("%s", notice)


@lru_cache(1 << 16)  # or a folder of many slides would take the square of their number
def _read_series(path: Path, version: tuple[int, ...]) -> str | None:
    """Return what names the file's series, or None if it is not DICOM. `version` only keys the cache."""
    with path.open("rb") as file:
        if not has_dicom_mark(file.read(START_BYTES)):
            return None
    try:
        return str(read_header(path, last_tag=SERIES_INSTANCE_UID).SeriesInstanceUID)
    except Exception:  # a damaged header can make the parser raise anything. It then stands alone, and is refused
        return str(path)

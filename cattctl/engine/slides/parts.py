"""Inputs that are several files: a DICOM series, MIRAX, Hamamatsu's VMS and VMU, and CLAM's features."""

import logging
import os
from collections import defaultdict
from functools import lru_cache
from pathlib import Path

from cattctl.engine.slides.indexes import hamamatsu_files, mirax_files

log = logging.getLogger(__name__)

DICOM_MARK = slice(128, 132)
CLAM_FOLDERS = {"h5_files": ["patches"], "pt_files": ["h5_files", "patches"]}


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


def files_of(slide: str | os.PathLike[str], reachable: bool = False) -> list[Path]:
    """Return the files that make up a slide, its own first.

    With `reachable`, return every path that reading it could open, to check where they lead. That adds those that
    are missing or hidden, and those that CLAM keeps beside a feature file.
    """
    path = Path(slide)
    if path.is_dir():
        files = [file for series in series_in(path) for file in series]
        return files + _hidden_dicom_files(path) if reachable else files
    others = _indexed_files(path)
    if is_dicom(path) and not _is_alone(path):  # as an upload is, which only the isolated process may parse
        others += next((series for series in series_in(path.parent) if path in series), [])
        others += _hidden_dicom_files(path.parent) if reachable else []
    others = others + clam_files(path) if reachable else list(filter(os.path.isfile, others))
    return [path, *sorted(set(others) - {path})]


def clam_files(path: Path) -> list[Path]:
    """Return where CLAM would keep a feature file's coordinates and tile size, the best place first."""
    return [path.parent.parent / folder / f"{path.stem}.h5" for folder in CLAM_FOLDERS.get(path.parent.name, [])]


def version_of(path: Path) -> tuple[int, ...]:
    """Return numbers that change with the file. A copy may keep a file's size and mtime, but not its ctime."""
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino


def name_of(path: Path) -> str:
    """Only an extension is stripped. The last number of a DICOM UID is none."""
    return path.resolve().name if path.is_dir() else path.name if path.suffix[1:].isdigit() else path.stem


def _indexed_files(path: Path) -> list[Path]:
    files = hamamatsu_files(path, start_of(path)) if os.path.isfile(path) else []  # noqa: PTH113  It never raises.
    return files + mirax_files(path) if path.suffix.lower() == ".mrxs" else files


def _is_alone(path: Path) -> bool:
    return all(other.name == path.name for other in path.parent.glob("*"))


def _hidden_dicom_files(folder: Path) -> list[Path]:
    """OpenSlide looks at these too for the rest of a series."""
    return [path for path in (*folder.glob(".*"), folder / "DICOMDIR") if is_dicom(path)]


def _series_of(path: Path) -> str | None:
    version = version_of(path)
    try:
        return _read_series(path.absolute(), *version)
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
    from pydicom.filereader import read_file_meta_info, read_partial
    from pydicom.uid import DeflatedExplicitVRLittleEndian

    try:
        # pydicom would inflate all of such a file in memory, and this runs outside the isolated process.
        if read_file_meta_info(path).get("TransferSyntaxUID") == DeflatedExplicitVRLittleEndian:
            return str(path)
        with path.open("rb") as file:
            return str(read_partial(file, lambda tag, *_: tag > 0x0020000E).SeriesInstanceUID)
    except Exception:  # a damaged header can make the parser raise anything. It then stands alone, and is refused
        return str(path)

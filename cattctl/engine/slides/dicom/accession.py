"""A DICOM slide's accession number and patient id. This imports pydicom only when it meets a DICOM file."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from cattctl.aliases import PathLike
from cattctl.engine.slides.dicom.series import is_dicom, read_header, series_files

ACCESSION_NUMBER = 0x00080050
PATIENT_ID = 0x00100020
LONGEST = 200  # characters. DICOM allows 16, which many laboratories' numbers exceed


def accession_of(slide: PathLike) -> str | None:
    """Return the accession number of a DICOM slide, which is given as its folder or as one of its files.

    Returns None for a slide of another format, and for one whose files state no number, disagree or cannot be read.
    """
    return _stated_by_series(Path(slide), ACCESSION_NUMBER)


def patient_id_of(slide: PathLike) -> str | None:
    """Return the patient id of a DICOM slide, or None in the same cases as `accession_of`."""
    return _stated_by_series(Path(slide), PATIENT_ID)


def agreed(stated: Iterable[str]) -> str | None:
    """Return the number that a series' files state, if all that state one agree."""
    numbers = set(stated) - {""}
    if len(numbers) != 1:
        return None
    (number,) = numbers
    return number if len(number) <= LONGEST else None


def stated_accession(header: Any) -> str:
    """Return the accession number in a header that has just been read, or an empty text."""
    return _stated(header, ACCESSION_NUMBER)


def _stated_by_series(path: Path, tag: int) -> str | None:
    try:
        if not (path.is_dir() or is_dicom(path)):
            return None
        return agreed([_stated(read_header(file, tag), tag) for file in series_files(path)])
    except Exception:  # a damaged header can make the parser raise anything
        return None


def _stated(header: Any, tag: int) -> str:
    from pydicom.charset import convert_encodings, decode_bytes
    from pydicom.valuerep import TEXT_VR_DELIMS

    # The raw bytes are taken, since pydicom would split the value at a backslash, and warn of a long one.
    element = header.get_item(tag)
    if element is None or not element.value:
        return ""
    if len(element.value) != element.length:
        raise ValueError("The file ends within an identifier.")
    encodings = convert_encodings(header.get("SpecificCharacterSet"))
    return decode_bytes(element.value, encodings, TEXT_VR_DELIMS).strip(" \0")

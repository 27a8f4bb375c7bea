"""What the two ways to a DICOM archive share: which objects are sent, and what the archive's statuses mean."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path

import pydicom

from cattctl.service.delivery.destination import Deferred, Parcel, Refused
from cattctl.service.job import Job

log = logging.getLogger(__name__)

# In a result's folder.
RESULT = "result.json"
FOLDER = "dicom"
NOT_WRITTEN = "dicom/not_written.txt"
OBJECTS = ("report.dcm", "viewer_map.dcm")  # not heatmap.dcm, which a viewer would list and then fail to show
SCORED = ("ok", "review")

# Statuses of C-STORE (PS3.4, table B.2-1, and PS3.7, annex C), which STOW-RS also gives as its reasons.
SUCCESS = 0x0000
WARNINGS = range(0xB000, 0xC000)  # It was stored, perhaps with a patient's details corrected.
DUPLICATE = 0x0111  # The UIDs follow from the content, so the archive already holds this very object.
CLASS_NOT_SUPPORTED = 0x0122
SYNTAX_NOT_SUPPORTED = 0xC122
OUT_OF_RESOURCES = range(0xA700, 0xA800)
DOES_NOT_MATCH_CLASS = range(0xA900, 0xAA00)
NOT_UNDERSTOOD = range(0xC000, 0xD000)


class Archive:
    """A destination for DICOM objects."""

    name: str

    def wants(self, job: Job, folder: Path) -> bool:
        """Take each DICOM slide that was scored. If its objects could not be written, its delivery will say so."""
        if job.outcome not in SCORED:
            return False
        is_dicom = (folder / FOLDER / OBJECTS[0]).exists() or (folder / NOT_WRITTEN).exists()
        if not is_dicom:
            log.warning("Job %s is not sent to %s, since its input is not a DICOM slide.", job.id, self.name)
        return is_dicom


def read_objects(parcel: Parcel) -> dict[str, pydicom.Dataset]:
    """Return a result's DICOM objects, by their files' names."""
    folder = parcel.folder
    try:
        _require_not_replaced(parcel)
        return {name: pydicom.dcmread(folder / FOLDER / name) for name in OBJECTS}
    except OSError as error:
        if (folder / NOT_WRITTEN).exists():
            raise Refused(f"no DICOM objects could be made: see {NOT_WRITTEN}") from error
        raise Deferred(f"the result's files cannot be read: {error.strerror}") from error  # A share may come back.


def require_stored(statuses: Mapping[str, int | None]) -> None:
    """Raise `NotTaken` unless the archive holds every object. One that it said nothing about has the status None."""
    failed = {name: status for name, status in statuses.items() if not _is_stored(status)}
    if not failed:
        return
    problem = "; ".join(f"{name}: {_meaning(status)}" for name, status in failed.items())
    if all(_is_final(status) for status in failed.values()):
        raise Refused(problem)
    raise Deferred(problem)


def _require_not_replaced(parcel: Parcel) -> None:
    """Refuse a job whose folder now holds another slide's result, or no score. A watched slide keeps its folder."""
    assert parcel.job.result
    stored = json.loads((parcel.folder / RESULT).read_bytes())
    if stored["status"] not in SCORED or stored["content_id"] != parcel.job.result["content_id"]:
        raise Refused("a later result has replaced its files")


def _is_stored(status: int | None) -> bool:
    return status is not None and (status in (SUCCESS, DUPLICATE) or status in WARNINGS)


def _is_final(status: int | None) -> bool:
    """Tell whether the archive objects to the content itself. Its settings and its free space can be mended."""
    if status is None or status == SYNTAX_NOT_SUPPORTED:
        return False
    return status in DOES_NOT_MATCH_CLASS or status in NOT_UNDERSTOOD


def _meaning(status: int | None) -> str:
    if status is None:
        return "the archive did not confirm it"
    if status == CLASS_NOT_SUPPORTED:
        return "the archive does not take its SOP class"
    if status == SYNTAX_NOT_SUPPORTED:
        return "the archive does not take its transfer syntax"
    if status in OUT_OF_RESOURCES:
        return f"the archive is out of resources (0x{status:04X})"
    return f"status 0x{status:04X}"

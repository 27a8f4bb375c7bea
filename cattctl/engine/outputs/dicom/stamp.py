"""What the DICOM objects say of themselves. No clock or chance is used, so a rerun gives the same bytes."""

import hashlib
import io
import uuid
from typing import Any

import highdicom as hd
import pydicom

from cattctl.engine.head import Score
from cattctl.engine.outputs.dicom import LAYOUT
from cattctl.engine.outputs.dicom.codes import CLASS_SCHEME, OWN_SCHEME, Code, as_line
from cattctl.engine.outputs.dicom.series import Series
from cattctl.engine.tiling.positions import TilePositions
from cattctl.results import Result
from cattctl.version import VERSION

SCHEMES = {OWN_SCHEME: "cattctl's terms", CLASS_SCHEME: "The classes of a cattctl model"}


def uid_of(name: str) -> str:
    """Return the UID that this name always has."""
    return f"2.25.{uuid.uuid5(uuid.NAMESPACE_OID, f'cattctl {name}').int}"


def region_notice(result: Result) -> str | None:
    """Return what a reader must know of a result for a region of interest, or else None."""
    if not (result.quality and result.quality.in_roi):
        return None
    return "Only a region of interest was scored. The result says nothing of the rest of the slide."


class Stamp:
    """Gives one result's objects their UIDs and their maker's details.

    An archive keeps one object for each UID, so whatever changes the content must change the UIDs.
    """

    def __init__(
        self, series: Series, positions: TilePositions, score: Score, result: Result, codes: dict[str, Code]
    ) -> None:
        self._series = series
        self._result = result
        said = (
            result.slide,
            result.external_id,
            result.status,
            result.reasons,
            result.probabilities,
            result.prediction,
            score.numbers,
            region_notice(result),
        )
        made_by = (VERSION, LAYOUT, hd.__version__, result.model, result.runtime.precision, codes, score.thresholds)
        digest = hashlib.sha256(ascii([said, made_by, series.filed_under()]).encode())
        digest.update(positions.coords.tobytes())
        digest.update(score.evidence.tobytes())
        self._digest = digest.hexdigest()

    def uid(self, role: str) -> str:
        """Return the UID of one part of this result."""
        return uid_of(f"{self._digest} {role}")

    def fraction(self) -> float:
        """Return a number from 0 to 1 that differs from one result to another."""
        return int(self._digest[:8], 16) / 16**8

    def arguments(self, role: str, series_number: int) -> dict[str, Any]:
        """Return the arguments that both of highdicom's constructors take."""
        base = self._series.base
        result = self._result
        state = f"{result.status}, region only" if region_notice(result) else result.status
        return {
            "series_instance_uid": self.uid(f"{role} series"),
            "series_number": series_number,
            # A study's list shows the description, so the status comes early in it.
            "series_description": as_line(f"cattctl {role} ({state}): {result.model.name}"),
            "sop_instance_uid": self.uid(role),
            "instance_number": 1,
            "manufacturer": "cattctl",
            "manufacturer_model_name": as_line(result.model.name),
            "device_serial_number": result.model.sha256,
            "software_versions": VERSION,
            "content_date": base.get("ContentDate") or "19700101",
            "content_time": base.get("ContentTime") or "000000",
            "specific_character_set": "ISO_IR 192",  # UTF-8
            "transfer_syntax_uid": pydicom.uid.ExplicitVRLittleEndian,
            "coding_schemes": [hd.coding_schemes.CodingSchemeIdentificationItem(*pair) for pair in SCHEMES.items()],
        }

    def encode(self, dataset: pydicom.Dataset) -> bytes:
        """Return the object as a file, with the patient's identity and without the times that highdicom added."""
        dataset.update(self._series.identity)
        del dataset.InstanceCreationDate
        del dataset.InstanceCreationTime
        del dataset.ContributingEquipmentSequence[-1].ContributionDateTime
        file = io.BytesIO()
        dataset.save_as(file, enforce_file_format=True)
        return file.getvalue()

"""The DICOM instances that a result refers to, and where their pixels lie on the glass."""

from pathlib import Path

import highdicom as hd
import numpy as np
import pydicom
from numpy.typing import ArrayLike

from cattctl.aliases import Floats
from cattctl.engine.slides import files_of
from cattctl.engine.slides.dicom.reader import is_level

NEEDED = ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID", "FrameOfReferenceUID", "ImageOrientationSlide")
# highdicom refuses these if they are absent or odd, and prints a name that it doubts.
# So it is shown them empty, and they are put into the objects that it has made.
IDENTITY = (
    "PatientName",
    "PatientID",
    "PatientBirthDate",
    "PatientSex",
    "ReferringPhysicianName",
    "AccessionNumber",
    "StudyID",
    "StudyDate",
    "StudyTime",
)
# An archive can correct these too, and keep the instances' UIDs.
FILED_BY = ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID", "IssuerOfPatientID", "ContainerIdentifier")
OFFSETS = ("XOffsetInSlideCoordinateSystem", "YOffsetInSlideCoordinateSystem", "ZOffsetInSlideCoordinateSystem")
NO_ORIGIN = "The image does not state its place on the glass, so positions count from its first pixel."


class Series:
    """The headers of a DICOM slide's levels, the finest first.

    Positions follow the resolution that the file states even if the caller gave another, since a viewer goes by it.
    """

    def __init__(self, slide: Path) -> None:
        headers = (pydicom.dcmread(file, stop_before_pixels=True) for file in sorted(files_of(slide)))
        self.levels = sorted(filter(is_level, headers), key=lambda level: -level.TotalPixelMatrixColumns)
        base = self.levels[0]
        self.base = base

        shared = _first_item(base, "SharedFunctionalGroupsSequence")
        measures = _first_item(shared, "PixelMeasuresSequence")
        _require_whole_header(base, measures)
        self.spacing = np.array(measures.PixelSpacing, float)
        self.thickness = measures.get("SliceThickness")

        base.pop("PerFrameFunctionalGroupsSequence", None)  # It can be huge.
        base.decode()  # What is copied from it will be written as UTF-8.
        self.identity = _take_identity(base)

        origin = _first_item(base, "TotalPixelMatrixOriginSequence")
        has_x_and_y = all(origin.get(name) is not None for name in OFFSETS[:2])
        self.caveat = None if has_x_and_y else NO_ORIGIN
        position = [float(origin.get(name) or 0) for name in OFFSETS]
        for name, offset in zip(OFFSETS, position, strict=True):
            setattr(origin, name, offset)
        base.TotalPixelMatrixOriginSequence = [origin]
        self._transform = hd.spatial.ImageToReferenceTransformer(
            position, base.ImageOrientationSlide, measures.PixelSpacing
        )

    def filed_under(self) -> list[str]:
        """Return all that says which instances these are, and of which patient, study, glass and specimens."""
        specimens = self.base.get("SpecimenDescriptionSequence") or []
        values = [
            *(level.SOPInstanceUID for level in self.levels),
            *(element.value for element in self.identity),
            *(self.base.get(name) for name in FILED_BY),
            *(specimen.get(name) for specimen in specimens for name in ("SpecimenUID", "SpecimenIdentifier")),
        ]
        return list(map(str, values))

    def millimetres(self, points: ArrayLike) -> Floats:
        """Return the slide coordinates (x, y, z) of level-0 (x, y), which count from the first pixel's outer corner."""
        return self._transform(np.asarray(points, float))


def text_of(dataset: pydicom.Dataset, name: str) -> str:
    """Return an attribute as it was written, or "". pydicom parts a string at each backslash."""
    value = dataset.get(name) or ""
    return value if isinstance(value, str) else "\\".join(value)


def _require_whole_header(base: pydicom.Dataset, measures: pydicom.Dataset) -> None:
    missing = [name for name in NEEDED if not base.get(name)]
    if not measures.get("PixelSpacing"):
        missing.append("PixelSpacing")
    if missing:
        raise ValueError(f"the slide's files lack {', '.join(missing)}. Export them again with a whole header.")


def _take_identity(base: pydicom.Dataset) -> pydicom.Dataset:
    """Return the header's fields that name the patient and the study, and leave them empty in it."""
    identity = pydicom.Dataset()
    for name in IDENTITY:
        if name in base:
            identity.add(base[name])
            del base[name]
        setattr(base, name, None)
    return identity


def _first_item(dataset: pydicom.Dataset, sequence: str) -> pydicom.Dataset:
    """Return the first item of a sequence, or an empty one if there is none."""
    items = dataset.get(sequence)
    return items[0] if items else pydicom.Dataset()

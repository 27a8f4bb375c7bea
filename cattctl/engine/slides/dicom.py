"""A DICOM series, from any of its files or from its folder. pydicom parses it."""

import math
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pydicom
from pydicom import uid

from cattctl.engine.slides.base import parsing, unreadable, unsupported
from cattctl.engine.slides.dicom_frames import Instance, UnusualLayout, planes_of, stated
from cattctl.engine.slides.parts import files_of, series_in
from cattctl.engine.slides.pyramid import Candidate, build_pyramid, several_scans, stated_downsample
from cattctl.engine.slides.stored_slide import StoredSlide
from cattctl.errors import Rejected

PHOTOGRAPHS = {"LABEL", "OVERVIEW", "THUMBNAIL", "LOCALIZER"}
SAME_PLACE = 0.1  # millimetres between origins
COARSEST_SCAN = 8  # microns per pixel


def open_dicom(path: Path) -> StoredSlide | None:
    """Open a series, or return None if its layout is left to OpenSlide."""
    if path.is_dir() and (count := len(series_in(path))) != 1:
        raise unreadable(f"it is a folder with {count} DICOM series, not one" if count else "the folder has no slide")
    with ExitStack() as cleanup, parsing("DICOM file"):
        images = _images(path, cleanup)
        base = max((parts[0].header for parts in images), key=lambda header: math.prod(_size(header)))
        if any(_size(parts[0].header) == _size(base) and _lies_apart(parts[0].header, base) for parts in images):
            raise several_scans()
        try:
            candidates = [candidate for parts in images for candidate in _candidates(parts, base)]
        except UnusualLayout:
            if any(parts[0].header is not base and _may_be_scan(parts[0].header, base) for parts in images):
                raise unsupported("a DICOM series of several scans or planes, with frames off the grid") from None
            return None
        candidates.sort(key=lambda candidate: candidate.depth or 0)
        pyramid = build_pyramid(candidates, 8 if base.BitsAllocated == 8 else max(9, base.get("BitsStored") or 16))
        mpp, profile = _stated_mpp(base), stated(base, "OpticalPathSequence", "ICCProfile")
        slide = StoredSlide("pydicom", pyramid, cleanup)
    slide.stated_mpp, slide.icc_profile = mpp, profile
    return slide


def is_level(header: Any) -> bool:
    """Tell whether an instance may be a level: it is not the label, an overview or another kind of object."""
    if header.SOPClassUID != uid.VLWholeSlideMicroscopyImageStorage:
        return False
    kinds = _image_type(header)
    return "VOLUME" in kinds or not (kinds & PHOTOGRAPHS or header.get("SpecimenLabelInImage") == "YES")


def _image_type(header: Any) -> set[str]:
    """Return the words of ImageType. Some converters leave it out, and the frames' type may still say."""
    frame_type = "SharedFunctionalGroupsSequence", "WholeSlideMicroscopyImageFrameTypeSequence", "FrameType"
    words = header.get("ImageType") or stated(header, *frame_type) or ()
    return {words} if isinstance(words, str) else set(words)


def _images(path: Path, cleanup: ExitStack) -> list[list[Instance]]:
    """List the series' images, each as one instance or as the parts of a concatenation."""
    images = defaultdict[object, dict[int, Instance]](dict)
    for part in sorted(files_of(path)):
        file = cleanup.enter_context(part.open("rb"))
        header = pydicom.dcmread(file, stop_before_pixels=True)
        if is_level(header):
            name = header.get("ConcatenationUID") or part
            first_frame = int(header.get("ConcatenationFrameOffsetNumber") or 0)
            # A second copy of a part replaces the first.
            images[name, _size(header)][header.get("InConcatenationNumber") or first_frame] = Instance(header, file)
    if not images:
        raise Rejected("wrong_input", "This DICOM series holds no whole-slide image. Give all of a slide's files.")
    ordered = [[parts[number] for number in sorted(parts)] for parts in images.values()]
    for parts in ordered:
        _require_every_part([part.header for part in parts])
    return ordered


def _require_every_part(headers: list[Any]) -> None:
    if not headers[0].get("ConcatenationUID"):
        return
    total = headers[0].get("InConcatenationTotalNumber") or max(2, headers[-1].get("InConcatenationNumber") or 0)
    frames_before = 0
    is_unbroken = True
    for header in headers:
        is_unbroken &= header.get("ConcatenationFrameOffsetNumber", frames_before) == frames_before
        frames_before += int(header.get("NumberOfFrames", 1))
    if len(headers) < total or not is_unbroken:
        raise unreadable("a level is split over several files (a concatenation), and one or more of them is missing")


def _candidates(parts: list[Instance], base: Any) -> list[Candidate]:
    header = parts[0].header
    downsample, may_be_scan = _downsample(header, base), _may_be_scan(header, base)
    return [Candidate(plane.image, downsample, plane.depth, may_be_scan) for plane in planes_of(parts)]


def _downsample(header: Any, base: Any) -> float | None:
    return stated_downsample(_stated_mpp(header), _stated_mpp(base), _size(base)[0])


def _may_be_scan(header: Any, base: Any) -> bool:
    if not _image_type(header) and int(header.get("NumberOfFrames", 1)) == 1:  # as a label is stored
        return False
    mpp = _stated_mpp(header)
    if mpp and _downsample(header, base):
        return mpp[0] < COARSEST_SCAN and _lies_apart(header, base)
    return "RESAMPLED" not in _image_type(header) or _lies_apart(header, base)


def _lies_apart(header: Any, base: Any) -> bool:
    for axis in "XY":
        path = "TotalPixelMatrixOriginSequence", f"{axis}OffsetInSlideCoordinateSystem"
        own, other = stated(header, *path), stated(base, *path)
        if own is not None and other is not None and abs(own - other) > SAME_PLACE:
            return True
    return False


def _size(header: Any) -> tuple[int, int]:
    return header.TotalPixelMatrixColumns, header.TotalPixelMatrixRows


def _stated_mpp(header: Any) -> tuple[float, float] | None:
    try:
        down, across = stated(header, "SharedFunctionalGroupsSequence", "PixelMeasuresSequence", "PixelSpacing")
        return round(1000 * float(across), 9), round(1000 * float(down), 9)
    except (TypeError, ValueError):
        return None

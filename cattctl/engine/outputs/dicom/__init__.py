"""A DICOM slide's result as DICOM. The modules that need highdicom are imported only when a result is written."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from cattctl.engine.head import Score
from cattctl.engine.outputs.contents import File
from cattctl.engine.outputs.dicom.codes import class_codes
from cattctl.engine.slides.dicom.series import is_dicom
from cattctl.engine.tiling.positions import TilePositions
from cattctl.errors import CattctlError, require_extra
from cattctl.results import Result

log = logging.getLogger(__name__)

LAYOUT = 2  # of the files. A rerun does not keep those of an earlier one, which an archive's viewer cannot show.


class DicomOutputs:
    """Makes the structured report and the evidence maps of each DICOM slide, if the dicom extra is installed.

    `given_codes` has a (value, scheme, meaning) for any of the classes. The others get private codes.
    """

    def __init__(self, classes: Sequence[str], given_codes: Mapping[str, Sequence[str]]) -> None:
        self._codes = class_codes(classes, given_codes)
        self._missing_extra: str | None = None  # what to tell the user, if it is missing
        self._has_warned = False
        try:
            require_extra("dicom", "Writing a result as DICOM")
        except CattctlError as error:
            if given_codes:
                raise CattctlError(f"The codes for the classes would go unused. {error}") from None
            self._missing_extra = str(error)

    def key(self, slide: Path) -> object:
        """Return what a rerun must find unchanged to keep this slide's result."""
        if self._missing_extra or not _is_dicom_slide(slide):
            return None
        return [self._codes, LAYOUT]

    def files(self, slide: Path, positions: TilePositions, score: Score, result: Result) -> Iterator[File]:
        """Yield the slide's DICOM files, if it is DICOM itself.

        They have a folder of their own, or they would join the slide's files when the output is the slides' folder.
        """
        if not _is_dicom_slide(slide):
            return
        if self._missing_extra:
            if not self._has_warned:
                self._has_warned = True
                log.warning("%s", self._missing_extra)
            return
        try:
            contents = self._encode(slide, positions, score, result)
        except Exception as error:  # A header can make highdicom raise anything, and the score stands without it.
            log.debug("The DICOM outputs failed.", exc_info=error)
            cause = " ".join(str(error).split()) or type(error).__name__
            note = f"No DICOM report or map could be made: {cause}"
            log.warning("%s: %s", result.slide, note)
            contents = {"not_written.txt": f"{note}\n".encode(errors="replace")}
        for name, content in contents.items():
            yield f"dicom/{name}", partial(Path.write_bytes, data=content)

    def _encode(self, slide: Path, positions: TilePositions, score: Score, result: Result) -> dict[str, bytes]:
        from cattctl.engine.outputs.dicom.evidence_map import evidence_map, viewer_map
        from cattctl.engine.outputs.dicom.report import structured_report
        from cattctl.engine.outputs.dicom.series import Series
        from cattctl.engine.outputs.dicom.stamp import Stamp

        series = Series(slide)
        if series.caveat:
            log.warning("%s: %s", result.slide, series.caveat)
        stamp = Stamp(series, positions, score, result, self._codes)
        return {
            "report.dcm": stamp.encode(structured_report(series, stamp, positions, score, result, self._codes)),
            "heatmap.dcm": stamp.encode(evidence_map(series, stamp, positions, score, result)),
            "viewer_map.dcm": stamp.encode(viewer_map(series, stamp, positions, score, result)),
        }


def _is_dicom_slide(slide: Path) -> bool:
    # No other slide is a folder.
    return slide.is_dir() or is_dicom(slide)

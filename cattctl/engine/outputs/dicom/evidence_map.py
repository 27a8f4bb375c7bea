"""The heatmap as Parametric Maps, with one pixel for each tile of the grid."""

from typing import Any, NamedTuple

import highdicom as hd
import numpy as np
from numpy.typing import NDArray
from pydicom.sr.codedict import codes

from cattctl.engine.head import Score
from cattctl.engine.outputs.colours import positive_class, score_heat
from cattctl.engine.outputs.dicom.codes import OWN_SCHEME, SHORT, as_line
from cattctl.engine.outputs.dicom.series import Series
from cattctl.engine.outputs.dicom.stamp import Stamp, region_notice
from cattctl.engine.outputs.drawing import NOTICE, early_stop_notice
from cattctl.engine.tiling.positions import TilePositions
from cattctl.results import Result

EVIDENCE = hd.sr.CodedConcept("evidence", OWN_SCHEME, "Share of a class's logit")
EVIDENCE_OF_NUMBER = hd.sr.CodedConcept("share", OWN_SCHEME, "Share of the predicted value or risk")
STRENGTH = hd.sr.CodedConcept("strength", OWN_SCHEME, "Evidence, from -1 to 1 of the model's scale")

# The stored values of the viewers' map.
NOT_SCORED = 0
STEPS = 1000  # on each side of no evidence
NO_EVIDENCE = STEPS + 1


class Kind(NamedTuple):
    """What tells the two maps apart in an archive."""

    role: str
    series_number: int
    label: str


EXACT = Kind("heatmap", 9002, "EVIDENCE")
FOR_VIEWERS = Kind("map", 9003, "HEATMAP")  # Earlier versions of Slim pass over any other label.


def evidence_term(score: Score) -> hd.sr.CodedConcept:
    """Return the term for what a tile's evidence is a share of."""
    return EVIDENCE_OF_NUMBER if score.numbers else EVIDENCE


def evidence_map(
    series: Series, stamp: Stamp, positions: TilePositions, score: Score, result: Result
) -> hd.pm.ParametricMap:
    """Return the map of each tile's exact evidence for the predicted class, for programs."""
    evidence = score.evidence_for(score.predicted_class)
    limit = float(np.abs(evidence).max()) or 1.0
    mapping = hd.pm.RealWorldValueMapping(
        "evidence",
        as_line(f"Evidence for {score.predicted_class}"),
        codes.UCUM.NoUnits,
        (-limit, limit),
        slope=1,
        intercept=0,
        quantity_definition=evidence_term(score),
    )
    window = hd.VOILUTTransformation(0.0, 2 * _full_colour(score), voi_lut_function="LINEAR_EXACT")
    pixels = _on_the_grid(evidence, np.nan, positions, series)
    dataset = _parametric_map(EXACT, pixels, mapping, window, series, stamp, positions, result)
    dataset.FloatPixelPaddingValue = np.nan
    dataset.FloatPixelPaddingRangeLimit = np.nan
    return dataset


def viewer_map(
    series: Series, stamp: Stamp, positions: TilePositions, score: Score, result: Result
) -> hd.pm.ParametricMap:
    """Return the map in whole numbers, which stand for -1 to 1 of the model's scale.

    Orthanc serves no frame of floats. Slim rounds a window to whole numbers, and knows no padding value.
    """
    # A colour must mean the same on every slide, whatever was predicted.
    shown_class = positive_class(score.classes) or score.predicted_class
    strength = np.clip(score.evidence_for(shown_class) / _full_colour(score), -1, 1)
    needs_review = "NEEDS REVIEW. " if result.status == "review" else ""
    mapping = hd.pm.RealWorldValueMapping(
        as_line(f"for {shown_class}", SHORT),  # Slim's legend shows this beside its colours.
        as_line(f"{needs_review}Evidence for {shown_class}"),
        codes.UCUM.NoUnits,
        (NOT_SCORED, NO_EVIDENCE + STEPS),
        slope=1 / STEPS,
        intercept=-NO_EVIDENCE / STEPS,
        quantity_definition=STRENGTH,
    )
    window = hd.VOILUTTransformation(NO_EVIDENCE, 2 * STEPS, voi_lut_function="LINEAR_EXACT")
    levels = NO_EVIDENCE + np.rint(STEPS * strength)
    pixels = _on_the_grid(levels.astype(np.uint16), NOT_SCORED, positions, series)
    dataset = _parametric_map(FOR_VIEWERS, pixels, mapping, window, series, stamp, positions, result)
    dataset.add_new("PixelPaddingValue", "US", NOT_SCORED)
    return dataset


def _full_colour(score: Score) -> float:
    """Return the evidence at which a tile gets the full colour."""
    return score_heat(score).scale / len(score.evidence)


def _parametric_map(
    kind: Kind,
    pixels: NDArray[Any],
    mapping: hd.pm.RealWorldValueMapping,
    window: hd.VOILUTTransformation,
    series: Series,
    stamp: Stamp,
    positions: TilePositions,
    result: Result,
) -> hd.pm.ParametricMap:
    pitch = positions.pitch
    assert pitch
    (centre,) = series.millimetres([[pitch / 2, pitch / 2]])  # DICOM places an image by its first pixel's centre.
    dataset = hd.pm.ParametricMap(
        source_images=[series.base],
        further_source_images=series.levels[1:],
        pixel_array=pixels,
        contains_recognizable_visual_features=False,
        real_world_value_mappings=[mapping],
        voi_lut_transformations=[window],
        pixel_measures=hd.PixelMeasuresSequence((series.spacing * pitch).tolist(), series.thickness),
        plane_positions=[hd.PlanePositionSequence("SLIDE", centre.tolist(), pixel_matrix_position=(1, 1))],
        tile_pixel_array=True,
        tile_size=pixels.shape,
        dimension_organization_type="TILED_SPARSE",  # The frame then states its place, which dciodvfy requires.
        content_label=kind.label,
        content_description=mapping.LUTExplanation,
        **stamp.arguments(kind.role, kind.series_number),
    )

    if "SpecimenDescriptionSequence" not in dataset:
        dataset.Laterality = None  # What is not a specimen must have one, if only as unknown.
    comments = (NOTICE, series.caveat, region_notice(result), early_stop_notice(result))
    dataset.ImageComments = " ".join(comment for comment in comments if comment)
    for item in (*dataset.DimensionOrganizationSequence, *dataset.DimensionIndexSequence):
        item.DimensionOrganizationUID = stamp.uid(f"{kind.role} dimensions")
    return dataset


def _on_the_grid(values: NDArray[Any], padding: float, positions: TilePositions, series: Series) -> NDArray[Any]:
    """Return a pixel for each tile of the whole image, which is `padding` where no tile was scored."""
    assert positions.pitch
    cells = np.rint(positions.coords[:, ::-1] / positions.pitch).astype(int)  # each tile's row and column
    whole_tiles = np.array([series.base.TotalPixelMatrixRows, series.base.TotalPixelMatrixColumns]) // positions.pitch
    shape = np.maximum(whole_tiles, cells.max(0) + 1).astype(int)
    pixels = np.full(shape, padding, values.dtype)
    rows, columns = cells.T
    pixels[rows, columns] = values
    return pixels

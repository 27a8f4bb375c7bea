"""The heatmap as a Parametric Map, with one pixel for each tile of the grid."""

import highdicom as hd
import numpy as np
from numpy.typing import NDArray
from pydicom.sr.codedict import codes

from cattctl.engine.head import Score
from cattctl.engine.outputs.colours import positive_class, score_heat
from cattctl.engine.outputs.dicom.codes import OWN_SCHEME, as_line
from cattctl.engine.outputs.dicom.series import Series
from cattctl.engine.outputs.dicom.stamp import Stamp
from cattctl.engine.outputs.drawing import NOTICE, early_stop_notice
from cattctl.engine.tiling.positions import TilePositions
from cattctl.results import Result

EVIDENCE = hd.sr.CodedConcept("evidence", OWN_SCHEME, "Share of a class's logit")
EVIDENCE_OF_NUMBER = hd.sr.CodedConcept("share", OWN_SCHEME, "Share of the predicted value or risk")
SERIES_NUMBER = 9002


def evidence_term(score: Score) -> hd.sr.CodedConcept:
    """Return the term for what a tile's evidence is a share of."""
    return EVIDENCE_OF_NUMBER if score.numbers else EVIDENCE


def evidence_map(
    series: Series, stamp: Stamp, positions: TilePositions, score: Score, result: Result
) -> hd.pm.ParametricMap:
    """Return the map of the evidence for the positive class, or with more than two classes, for the predicted one.

    For regression and survival, it is the evidence for a higher value or risk.
    """
    pitch = positions.pitch
    assert pitch
    shown_class = positive_class(score.classes) or score.predicted_class
    evidence = score.evidence_for(shown_class)
    pixels = _on_the_grid(evidence, positions, series)

    meaning = as_line(f"Evidence for {shown_class}")
    limit = float(np.abs(evidence).max()) or 1.0
    quantity = evidence_term(score)
    mapping = hd.pm.RealWorldValueMapping(
        "evidence", meaning, codes.UCUM.NoUnits, (-limit, limit), slope=1, intercept=0, quantity_definition=quantity
    )
    window_width = 2 * score_heat(score).scale / len(evidence)  # A viewer then shows it on the heatmap's scale.
    (centre,) = series.millimetres([[pitch / 2, pitch / 2]])  # DICOM places an image by its first pixel's centre.
    dataset = hd.pm.ParametricMap(
        source_images=[series.base],
        further_source_images=series.levels[1:],
        pixel_array=pixels,
        contains_recognizable_visual_features=False,
        real_world_value_mappings=[mapping],
        voi_lut_transformations=[hd.VOILUTTransformation(0.0, window_width, voi_lut_function="LINEAR_EXACT")],
        pixel_measures=hd.PixelMeasuresSequence((series.spacing * pitch).tolist(), series.thickness),
        plane_positions=[hd.PlanePositionSequence("SLIDE", centre.tolist(), pixel_matrix_position=(1, 1))],
        tile_pixel_array=True,
        tile_size=pixels.shape,
        dimension_organization_type="TILED_SPARSE",  # The frame then states its place, which dciodvfy requires.
        content_label="EVIDENCE",
        content_description=meaning,
        **stamp.arguments("heatmap", SERIES_NUMBER),
    )

    dataset.FloatPixelPaddingValue = np.nan
    dataset.FloatPixelPaddingRangeLimit = np.nan
    if "SpecimenDescriptionSequence" not in dataset:
        dataset.Laterality = None  # What is not a specimen must have one, if only as unknown.
    comments = (NOTICE, series.caveat, early_stop_notice(result))
    dataset.ImageComments = " ".join(comment for comment in comments if comment)
    for item in (*dataset.DimensionOrganizationSequence, *dataset.DimensionIndexSequence):
        item.DimensionOrganizationUID = stamp.uid("dimensions")
    return dataset


def _on_the_grid(evidence: NDArray[np.float32], positions: TilePositions, series: Series) -> NDArray[np.float32]:
    """Return a pixel for each tile of the whole image, which is NaN where no tile was scored."""
    assert positions.pitch
    cells = np.rint(positions.coords[:, ::-1] / positions.pitch).astype(int)  # each tile's row and column
    whole_tiles = np.array([series.base.TotalPixelMatrixRows, series.base.TotalPixelMatrixColumns]) // positions.pitch
    shape = np.maximum(whole_tiles, cells.max(0) + 1).astype(int)
    pixels = np.full(shape, np.nan, np.float32)
    rows, columns = cells.T
    pixels[rows, columns] = evidence
    return pixels

"""What the viewer Slim and its library ask of a report and a map, beyond the standard."""

import json
from dataclasses import replace

import highdicom as hd
import numpy as np
import pydicom
import pytest

from cattctl import Engine
from cattctl.engine.review import CHECKS
from tests.engine.outputs.test_dicom import errors, write_scan
from tests.formats import item
from tests.helpers import TILE, glass, reseal, tissue
from tests.service.parts import MODEL

GROUP, MEASUREMENTS, TRACKING_UID, FINDING, REGION, ALGORITHM = (
    "125007",
    "126010",
    "112040",
    "121071",
    "111030",
    "111001",
)
SUBJECT_CLASS, SPECIMEN, SPECIMEN_UID, SPECIMEN_NAME, CONTAINER = "121024", "121027", "121039", "121041", "111700"
TWO_SPECIMENS = [item(SpecimenIdentifier=name, SpecimenUID=f"2.25.{len(name)}") for name in ("A", "B\\1")]


@pytest.fixture(scope="module")
def engine():
    with Engine(MODEL, precision="fp32", threads=1) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    pixels = glass(10 * TILE, 8 * TILE)
    pixels[TILE : 5 * TILE, 2 * TILE : 8 * TILE] = tissue(6 * TILE, 4 * TILE)
    return write_scan(tmp_path_factory.mktemp("slim") / "scan", pixels)


@pytest.fixture(scope="module")
def folder(engine, scan):
    return written(engine, scan, scan.parent / "out")


def written(engine, scan, output, **request):
    return output / engine.infer(scan, output=output, **request).slide / "dicom"


def named(parent, code):
    """Return the children with this concept name. Slim looks no deeper, and reads only a short code value."""
    return [child for child in parent.ContentSequence if child.ConceptNameCodeSequence[0].CodeValue == code]


def groups(folder):
    (measurements,) = named(pydicom.dcmread(folder / "report.dcm"), MEASUREMENTS)
    return named(measurements, GROUP)


def outline(group):
    (region,) = named(group, REGION)
    assert (region.ValueType, region.GraphicType) == ("SCOORD3D", "POLYGON")
    return np.reshape(region.GraphicData, (-1, 3))


def test_every_group_has_a_uid_a_finding_a_region_and_an_algorithm(folder, scan):
    frame_of_reference = pydicom.dcmread(scan / "IM0001").FrameOfReferenceUID
    slide, *tiles = groups(folder)
    assert tiles
    for group in (slide, *tiles):
        assert [len(named(group, code)) for code in (TRACKING_UID, FINDING, REGION, ALGORITHM)] == [1] * 4
        assert named(group, REGION)[0].ReferencedFrameOfReferenceUID == frame_of_reference
        assert all(
            child.ConceptCodeSequence[0].CodeValue for child in group.ContentSequence if child.ValueType == "CODE"
        )
    assert "NEEDS REVIEW" in named(slide, FINDING)[0].ConceptCodeSequence[0].CodeMeaning


def test_each_reason_that_a_slide_can_get_fits_a_short_code_value():
    assert {check.code for check in CHECKS if len(check.code) > 16} == {"unverified_features"}


def test_the_slides_region_surrounds_the_tissue_and_is_no_other_results(engine, scan, folder, tmp_path):
    points = outline(groups(folder)[0])
    pixels = (np.array([50, 20]) - points[:, 1::-1]) / 0.0005 + 0.5  # The image's x and y run against y and x.
    assert [*pixels.min(0), *pixels.max(0)] == pytest.approx([2 * TILE, TILE, 8 * TILE, 5 * TILE], abs=0.1)
    other = outline(groups(written(engine, scan, tmp_path, external_id="another"))[0])
    assert [f"{x:.6g}" for x in other.flat] != [f"{x:.6g}" for x in points.flat]  # as Slim compares them


@pytest.mark.parametrize(
    ("fields", "specimen", "container"),
    [
        ({}, "Größe 1", "glass 1"),
        ({"SpecimenDescriptionSequence": TWO_SPECIMENS}, "A, B\\1", "glass 1"),
        ({"SpecimenDescriptionSequence": None, "ContainerIdentifier": None}, "Not stated", "Not stated"),
    ],
)
def test_the_subject_is_always_a_specimen_in_a_container(engine, tmp_path, fields, specimen, container):
    folder = written(engine, write_scan(tmp_path / "scan", tissue(128, 128), **fields), tmp_path / "out")
    report = pydicom.dcmread(folder / "report.dcm")
    assert (report.Modality, report.ContentTemplateSequence[0].TemplateIdentifier) == ("SR", "1500")
    assert named(report, SUBJECT_CLASS)[0].ConceptCodeSequence[0].CodeValue == SPECIMEN
    assert [named(report, code)[0].TextValue for code in (SPECIMEN_NAME, CONTAINER)] == [specimen, container]
    assert (named(report, SPECIMEN_UID)[0].UID == "2.25.7") == (not fields)
    assert not errors(folder / "report.dcm")


def test_the_map_is_found_beside_its_slide_and_has_a_whole_window(folder, scan):
    shown, slide = pydicom.dcmread(folder / "viewer_map.dcm"), pydicom.dcmread(scan / "IM0001")
    assert (shown.Modality, shown.ContentLabel) == ("OT", "HEATMAP")
    assert (shown.FrameOfReferenceUID, shown.ContainerIdentifier) == (slide.FrameOfReferenceUID, "glass 1")
    assert shown.PerFrameFunctionalGroupsSequence[0].PlanePositionSlideSequence
    (shared,) = shown.SharedFunctionalGroupsSequence
    (window,), (mapping,) = shared.FrameVOILUTSequence, shared.RealWorldValueMappingSequence
    ends = window.WindowCenter + np.array([-0.5, 0.5]) * window.WindowWidth
    assert np.array_equal(ends, np.rint(ends))
    assert ends * mapping.RealWorldValueSlope + mapping.RealWorldValueIntercept == pytest.approx([-1, 1])
    assert (mapping.LUTLabel, mapping.LUTExplanation) == ("for tumour", "NEEDS REVIEW. Evidence for tumour")


def measurements(folder):
    return [
        tile["properties"]["measurements"] for tile in json.loads((folder / "tiles.geojson").read_text())["features"]
    ]


def test_the_exact_map_is_for_the_predicted_class_as_the_release_promised(scan, tmp_path):
    def swapped(manifest):
        return replace(manifest, decision=replace(manifest.decision, classes=("tumour", "normal")))

    with Engine(reseal(MODEL, tmp_path / "m.catt", swapped), precision="fp32", threads=1) as engine:
        folder = written(engine, scan, tmp_path)
    exact, shown = (hd.imread(folder / name) for name in ("heatmap.dcm", "viewer_map.dcm"))
    assert exact.ContentDescription == "Evidence for normal" and shown.ContentDescription.endswith("for tumour")
    evidence = exact.get_total_pixel_matrix()
    assert evidence[~np.isnan(evidence)] == pytest.approx([tile["evidence"] for tile in measurements(folder.parent)])


def test_a_result_for_a_region_does_not_pass_for_the_slides(engine, scan, folder, tmp_path):
    corners = [[0, 0], [5 * TILE, 0], [5 * TILE, 8 * TILE], [0, 8 * TILE], [0, 0]]
    (tmp_path / "left.geojson").write_text(json.dumps({"type": "Polygon", "coordinates": [corners]}))
    engine.infer(scan, roi=tmp_path / "left.geojson", output=tmp_path)
    for objects, is_region in ((tmp_path / "scan/dicom", True), (folder, False)):
        report, shown = (pydicom.dcmread(objects / name) for name in ("report.dcm", "viewer_map.dcm"))
        (group,) = hd.sr.srread(objects / "report.dcm").content.get_image_measurement_groups()
        for words in (report.SeriesDescription, shown.SeriesDescription, group.finding_type.meaning):
            assert ("region only" in words) == is_region
        assert ("Only a region" in shown.ImageComments, "region_only" in str(report)) == (is_region, is_region)


@pytest.mark.parametrize(
    "correction", [{"StudyInstanceUID": "2.25.1"}, {"ContainerIdentifier": "glass 2"}, {"IssuerOfPatientID": "North"}]
)
def test_a_slide_that_was_filed_again_gets_new_objects(engine, scan, folder, tmp_path, correction):
    """Or the archive would call them duplicates, and keep the old ones under the wrong study or glass."""
    (tmp_path / "scan").mkdir()
    for file in scan.iterdir():
        instance = pydicom.dcmread(file)
        instance.update(correction)
        instance.save_as(tmp_path / "scan" / file.name)
    engine.infer(tmp_path / "scan", output=tmp_path / "out")
    before, after = (pydicom.dcmread(each / "report.dcm") for each in (folder, tmp_path / "out/scan/dicom"))
    assert after.SOPInstanceUID != before.SOPInstanceUID


def test_the_map_shows_the_exact_evidence_on_the_models_scale_with_no_nan(folder):
    exact, shown = (hd.imread(folder / name) for name in ("heatmap.dcm", "viewer_map.dcm"))
    evidence = exact.get_total_pixel_matrix()
    is_scored = ~np.isnan(evidence)
    assert is_scored.sum() == 24 and np.array_equal(shown.pixel_array != shown.PixelPaddingValue, is_scored)
    scale = exact.SharedFunctionalGroupsSequence[0].FrameVOILUTSequence[0].WindowWidth / 2
    of_tumour = [tile["evidence for tumour"] for tile in measurements(folder.parent)]
    expected = np.clip(np.array(of_tumour) / scale, -1, 1)
    assert np.ptp(expected) > 0.01 and shown.get_total_pixel_matrix()[is_scored] == pytest.approx(expected, abs=6e-4)

"""The structured report and the Parametric Map, read back by highdicom and judged by dciodvfy."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import highdicom as hd
import numpy as np
import pydicom
import pytest

from cattctl import CattctlError, Engine, Request
from tests.formats import item, write_dicom
from tests.helpers import TILE, cattctl, codes, glass, reseal, retiled, tissue, with_stop_rule

NEOPLASM = "108369006", "SCT", "Neoplasm"
SPECIMEN = {"SpecimenIdentifier": "Größe 1", "SpecimenUID": "2.25.7"}
EMPTY = ["IssuerOfTheSpecimenIdentifierSequence", "SpecimenPreparationSequence"]


def write_scan(folder, pixels=None, mpp=0.5, **fields):
    """Its header is in Latin-1, and has all that the outputs copy."""
    whole = {
        "SpecificCharacterSet": "ISO_IR 100",
        "PatientName": "Müller^Zoë",
        "PatientID": "P-7",
        "ContentDate": "20240229",
        "ContentTime": "101500",
        "ContainerIdentifier": "glass 1",
        "IssuerOfTheContainerIdentifierSequence": [],
        "ContainerTypeCodeSequence": [],
        "SpecimenDescriptionSequence": [item(**SPECIMEN, **{name: [] for name in EMPTY})],
        "TotalPixelMatrixOriginSequence": [item(XOffsetInSlideCoordinateSystem=20, YOffsetInSlideCoordinateSystem=50)],
    }
    return write_dicom(folder, tissue(512, 384) if pixels is None else pixels, mpp, **whole | fields)


@pytest.fixture(scope="module")
def engine(bundle, tmp_path_factory):
    """With no reference, since these scans are lesion from edge to edge."""
    with Engine(retiled(bundle, tmp_path_factory.mktemp("dicom") / "tiny.catt", TILE, 0.5), precision="fp32") as loaded:
        yield loaded


@pytest.fixture
def scan(tmp_path):
    return write_scan(tmp_path / "scan")


def read(folder):
    return hd.sr.srread(folder / "dicom/report.dcm"), hd.pm.ParametricMap.from_file(folder / "dicom/heatmap.dcm")


def slide_group(report):
    (group,) = report.content.get_image_measurement_groups()
    return group


def said(report, value):
    """The codes or texts under one of the report's own terms."""
    found = [x.value for x in slide_group(report)[0].ContentSequence if x.name.value == value]
    return [x if isinstance(x, str) else x.value for x in found]


def errors(*paths):
    if not shutil.which("dciodvfy"):
        pytest.skip("dicom3tools is not installed")
    outputs = [
        subprocess.run(["dciodvfy", path], capture_output=True).stderr.decode(errors="replace") for path in paths
    ]
    assert outputs and all(outputs)
    return {line for output in outputs for line in output.splitlines() if line.startswith(("Error", "Abort"))}


def test_both_objects_hold_the_result_and_refer_to_the_slide(engine, scan, tmp_path):
    result = engine.infer(scan / "IM0004", output=tmp_path, external_id="LIS-7")
    report, heatmap = read(folder := tmp_path / result.slide)
    levels = [pydicom.dcmread(path) for path in sorted(scan.iterdir())]
    assert report.ContentTemplateSequence[0].TemplateIdentifier == "1500"
    assert {x.name.value: x.value for x in slide_group(report).get_measurements()} == result.probabilities
    assert [said(report, name) for name in ("status", "reason", "prediction", "external_id")] == [
        ["ok"],
        [],
        [result.prediction],
        ["LIS-7"],
    ]
    tiles = report.content.get_planar_roi_measurement_groups()
    assert [group.get_measurements()[0].value for group in tiles] == [tile.score for tile in result.top_tiles]
    squares = json.loads((folder / "tiles.geojson").read_bytes())["features"]
    evidence = np.float32([square["properties"]["measurements"]["evidence"] for square in squares])
    assert np.array_equal(heatmap.get_total_pixel_matrix(dtype=np.float32), evidence.reshape(6, 8))

    instances = [level.SOPInstanceUID for level in levels]
    assert [x[2] for x in report.get_evidence()] == instances
    assert [x.ReferencedSOPInstanceUID for x in heatmap.SourceImageSequence] == instances
    assert heatmap.FrameOfReferenceUID == tiles[0].roi.frame_of_reference_uid == levels[0].FrameOfReferenceUID
    for made in (report, heatmap):
        assert (made.PatientName, made.PatientID) == ("Müller^Zoë", "P-7")
        assert made.StudyInstanceUID == levels[0].StudyInstanceUID
    assert heatmap.SpecimenDescriptionSequence[0].SpecimenIdentifier == "Größe 1"
    assert not errors(*folder.glob("dicom/*"))


@pytest.mark.parametrize(
    ("orientation", "down", "slide_mpp"), [([0, -1, 0, -1, 0, 0], 1, None), ([-1, 0, 0, 0, -1, 0], 4, 0.5)]
)
def test_a_marked_tile_lies_at_its_millimetres(bundle, tmp_path, orientation, down, slide_mpp):
    """The second is read from a level that is 3.998 times smaller, and its file states a wrong mpp."""
    span, pixels, stated = TILE * down, glass(2803, 1403), 0.6 if slide_mpp else 0.5
    x, y = 9 * span, 2 * span
    pixels[y : y + span, x : x + span] = np.minimum(tissue(span, span), (255, 110, 255))
    path = write_scan(tmp_path / "scan", pixels, stated, ImageOrientationSlide=orientation)
    with Engine(retiled(bundle, tmp_path / "m.catt", TILE, 0.5 * down), precision="fp32") as engine:
        assert engine.infer(path, slide_mpp=slide_mpp, output=tmp_path / "out").tiles == 1
    report, heatmap = read(tmp_path / "out/scan")

    def expected(points):
        """The origin is the centre of the first pixel."""
        return (20, 50, 0) + (np.array(points) - 0.5) * stated / 1000 @ np.reshape(orientation, (2, 3))

    near = {"abs": stated / 1000 * (0.01 if down == 1 else 3)}  # under a pixel of the level that was read
    (group,) = report.content.get_planar_roi_measurement_groups()
    corners = [(x, y), (x + span, y), (x + span, y + span), (x, y + span), (x, y)]
    assert group.roi.value == pytest.approx(expected(corners), **near)
    ((row, column),) = np.argwhere(~np.isnan(heatmap.get_total_pixel_matrix()))
    place = hd.spatial.ImageToReferenceTransformer.for_image(heatmap, for_total_pixel_matrix=True)
    square = np.array([(0, 0), (1, 0), (1, 1), (0, 1), (0, 0)], float)
    outline = place(np.add(square, (column, row)))
    assert outline == pytest.approx(expected(corners), **near)
    assert outline[0] == pytest.approx(group.roi.value[0], abs=stated / 2000)  # the map's pixels do not drift


def test_a_review_says_so_and_why(engine, tmp_path):
    result = engine.infer(write_scan(tmp_path / "scan", tissue(192, 128)), output=tmp_path / "out")
    report, heatmap = read(tmp_path / "out/scan")
    assert (said(report, "status"), said(report, "reason")) == (["review"], ["little_tissue"])
    assert said(report, "advice") == [reason.message for reason in result.reasons]
    assert "(review)" in report.SeriesDescription and "(review)" in heatmap.SeriesDescription
    assert not errors(*tmp_path.glob("out/scan/dicom/*"))


def test_names_of_any_length_or_script_stay_text(bundle, scan, tmp_path):
    classes = tuple(f"<script>\\浸潤性乳管癌{'癌' * 70}\n{end}" for end in "ab")

    def renamed(manifest):
        return replace(manifest, name="модель\\" * 20, decision=replace(manifest.decision, classes=classes))

    with Engine(reseal(bundle, tmp_path / "m.catt", renamed), precision="fp32") as engine:
        result = engine.infer(Request(scan, name="شريحة " * 15 + "\udcff"), output=tmp_path / "out")
    report, heatmap = read(tmp_path / "out" / result.slide)
    names = [x.name for x in slide_group(report).get_measurements()]
    assert names[0].value != names[1].value and names[0].meaning.startswith("<script>/浸潤性乳管癌癌")
    assert said(report, "prediction") == [names[classes.index(result.prediction)].value]
    assert said(report, "class_name") == [result.prediction]
    assert slide_group(report).tracking_identifier == "شريحة " * 15 + "\ufffd"
    assert "浸潤性" in heatmap.ContentDescription
    assert not errors(*tmp_path.glob("out/*/dicom/*"))


def test_a_rerun_gives_the_same_bytes_and_other_codes_give_another_object(bundle, scan, slide, tmp_path):
    def run(*more):
        notices = cattctl("infer", scan, slide, "-m", bundle, "--no-isolate", "-o", tmp_path / "out", *more).stderr
        return notices.count("Keeping"), [path.read_bytes() for path in sorted(tmp_path.glob("out/*/dicom/*"))]

    (_, first), (before, _) = run(), read(tmp_path / "out/scan")
    assert len(first) == 3 and run() == (2, first) and run("--overwrite") == (0, first)
    assert run("--class-code", "tumour", *NEOPLASM)[0] == 1
    after, _ = read(tmp_path / "out/scan")
    names = [(x.name.value, x.name.scheme_designator, x.name.meaning) for x in slide_group(after).get_measurements()]
    assert names == [("normal", "99CATTCTL_CLASS", "normal"), NEOPLASM]
    assert after.SOPInstanceUID != before.SOPInstanceUID


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ({"tumor": NEOPLASM}, "the classes are normal, tumour"),
        ({"tumour": "SCT"}, "three strings"),
        ({"tumour": ("1", "a scheme of many letters", "x")}, "scheme .* 1 to 16"),
        ({"tumour": ("", "SCT", "x")}, "value"),
        ({"tumour": ("1", "SCT", "a\\b")}, "meaning"),
        ({"tumour": NEOPLASM, "normal": NEOPLASM}, "same code"),
    ],
)
def test_a_bad_code_is_refused(bundle, given, complaint):
    with pytest.raises(CattctlError, match=complaint):
        Engine(bundle, class_codes=given)


def test_an_incomplete_source_keeps_its_score_and_says_what_it_lacks(engine, scan, tmp_path, caplog):
    whole = engine.infer(scan, output=tmp_path / "out")
    result = engine.infer(write_scan(scan, FrameOfReferenceUID=None), output=tmp_path / "out")
    assert (result.status, codes(result), result.probabilities) == ("ok", [], whole.probabilities)
    (note,) = tmp_path.glob("out/scan/dicom/*")
    assert "lack FrameOfReferenceUID" in note.read_text() and "lack FrameOfReferenceUID" in caplog.text


def test_a_source_with_no_identity_dates_or_origin_still_gets_both(engine, tmp_path, caplog, recwarn):
    engine.infer(write_dicom(tmp_path / "scan", tissue(512, 384), 0.5), output=tmp_path / "out")
    report, heatmap = read(tmp_path / "out/scan")
    for words in (caplog.text, said(report, "121106")[0], heatmap.ImageComments):
        assert "does not state its place" in words
    assert report.PatientName == "secret" and "secret" not in caplog.text + str([x.message for x in recwarn])
    assert not errors(*tmp_path.glob("out/scan/dicom/*"))


def test_without_highdicom_one_notice_names_the_extra(bundle, scan, slide, tmp_path, monkeypatch):
    command = "infer", "-m", bundle, "--no-isolate", "-o", tmp_path / "out"
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "highdicom", None)
        assert ".[dicom]" not in cattctl(*command, slide).stderr
        assert cattctl(*command, scan, scan).stderr.count(".[dicom]") == 1
        assert ".[dicom]" in cattctl(*command, scan, "--class-code", "tumour", *NEOPLASM, status=1).stderr
    assert not list(tmp_path.glob("out/*/dicom"))
    cattctl(*command, scan)
    assert len(list(tmp_path.glob("out/scan/dicom/*.dcm"))) == 3


def test_a_real_slide_has_no_fault_but_its_source_s(engine, data, tmp_path):
    result = engine.infer(source := data / "slides/cmu_ybr_full.dcm", output=tmp_path)
    report, heatmap = read(tmp_path / result.slide)
    assert said(report, "prediction") == [result.prediction]
    assert np.isfinite(heatmap.get_total_pixel_matrix()).sum() == result.tiles
    assert errors(*tmp_path.glob("*/dicom/*")) <= errors(source)


def test_both_objects_say_what_an_early_stop_left_out(bundle, tmp_path):
    scan = write_scan(tmp_path / "scan", np.tile(tissue(8 * TILE, 8 * TILE), (2, 2, 1)))
    with Engine(with_stop_rule(bundle, tmp_path / "model.catt", sizes=(128, 256)), early_stop=True) as engine:
        result = engine.infer(scan, output=tmp_path / "out")
    folder = tmp_path / "out" / result.slide
    report, heatmap = read(folder)
    (notice,) = said(report, "stopped_early")
    assert "looked at 64 of the 256 tissue tiles" in notice
    assert notice in heatmap.ImageComments
    assert np.isfinite(heatmap.pixel_array).sum() == 64
    assert not errors(*folder.glob("dicom/*"))

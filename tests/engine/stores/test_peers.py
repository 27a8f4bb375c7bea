"""Against SeaweedFS and Orthanc, a slide gives the result of its local file."""

import json
from dataclasses import replace
from datetime import date

import h5py
import numpy as np
import pytest

from cattctl import Seconds
from tests.engine.slides.test_indexes import write_vms
from tests.engine.stores.parts import MODEL, SLIDE
from tests.formats import write_dicom
from tests.helpers import assert_fits_the_schema, cattctl, codes, json_lines, tissue, write_slide


def wherever(result):
    """Return the result without what depends on the slide's place."""
    assert result.succeeded
    return replace(result, slide="", source_id=None, stamp_id=None, seconds=Seconds(0))


def series_of(folder, seed=0, **fields):
    return write_dicom(folder, tissue(768, 512, seed), 0.5, **fields)


def test_a_slide_in_a_bucket_gives_the_local_result_and_leaves_nothing(bucket, reader, downloads, tmp_path):
    url = bucket.put("2026/Müller 50% #1?.svs", SLIDE)
    result = reader.infer(url, output=tmp_path / "out")
    assert result.slide == "Müller 50% #1?"
    assert wherever(result) == wherever(reader.infer(SLIDE))
    assert_fits_the_schema(result.to_dict())
    assert not list(downloads.iterdir())
    for absent in ("s3://slides/2026/b.svs", "s3://slides/2026", "s3://no-such-bucket/a.svs"):
        result = reader.infer(absent)
        assert (result.status, codes(result)) == ("rejected", ["not_in_store"])


def test_a_prefix_is_read_as_a_folder(bucket, reader, stores, tmp_path):
    folder = tmp_path / "slides"
    series_of(folder / "alone")
    for seed, name in enumerate("xy", 1):  # two series in one folder
        for file in series_of(tmp_path / name, seed).iterdir():
            (folder / "mixed").mkdir(exist_ok=True)
            file.rename(folder / "mixed" / f"{name}{file.name}.dcm")
    for part in write_vms(folder, "v") - {folder / "v.vms"}:
        part.write_text(part.name)
    (folder / "m").mkdir()
    (folder / "m/Slidedat.ini").write_text("[DATAFILE]\nFILE_0 = Data0.dat")
    for name in ("m.mrxs", "m/Data0.dat", "notes.txt", ".hidden.svs"):
        (folder / name).write_text(name)
    for file in filter(lambda path: path.is_file(), folder.rglob("*")):
        bucket.put(f"in/{file.relative_to(folder)}", file.read_bytes())
    bucket.put("inside-not/a.svs", SLIDE)

    notices = []
    slides = {slide.below: slide for slide in stores.slides_in("s3://slides/in", notify=notices.append)}
    assert list(slides) == ["alone", "m.mrxs", "mixed/xIM0001.dcm", "mixed/yIM0001.dcm", "v.vms"]
    assert len(notices) == 1 and ".hidden.svs" in notices[0]
    for below in ("alone", "mixed/yIM0001.dcm"):
        assert wherever(reader.infer(slides[below].url)) == wherever(reader.infer(folder / below))
    for below, count in (("m.mrxs", 3), ("v.vms", 4), ("mixed/xIM0001.dcm", 2)):
        with stores.slide(slides[below].url).fetch() as path:
            files = [file.relative_to(path.parent) for file in path.parent.rglob("*") if file.is_file()]
            assert len(files) == count
            assert all(
                (path.parent / file).read_bytes() == ((folder / below).parent / file).read_bytes() for file in files
            )

    bucket.put("in/m/Data0.dat", b"other bytes")
    changed = [slide.below for slide in stores.slides_in("s3://slides/in/") if slide.stamp != slides[slide.below].stamp]
    assert changed == ["m.mrxs"]


def test_the_commands_take_urls(bucket, reader, downloads, tmp_path):
    other = write_slide(tmp_path / "b.svs", tissue(768, 512))
    bucket.put("in/a.svs", SLIDE)
    bucket.put("in/lung/b.svs", other)
    flags = ["-m", MODEL, "--json", "--no-isolate", "--threads", 1, "--download-dir", downloads]

    lines = json_lines(cattctl("infer", "s3://slides/in/", "-o", tmp_path / "out", *flags))
    assert [line["slide"] for line in lines] == ["a", "lung/b"]
    assert [line["probabilities"] for line in lines] == [reader.infer(path).probabilities for path in (SLIDE, other)]
    assert (tmp_path / "out/index.html").exists()

    (tmp_path / "cases.csv").write_text("slide_id,case_id\na,p\nb,p\n")
    (case,) = json_lines(cattctl("infer", "s3://slides/in", "--cases", tmp_path / "cases.csv", *flags))
    assert case["probabilities"] == reader.infer_case("p", [SLIDE, other]).probabilities

    cattctl("extract", "s3://slides/in/a.svs", "-o", tmp_path / "features", *flags)
    with h5py.File(tmp_path / "features/a.h5") as file:
        np.testing.assert_array_equal(
            file["features"],
            reader.infer(
                SLIDE,
                arrays=True,
            ).arrays.features,
        )
    stored = reader.infer(bucket.put("a.h5", tmp_path / "features/a.h5"))
    assert stored.probabilities == pytest.approx(lines[0]["probabilities"])


def test_a_wrong_secret_is_an_error(bucket, reader, monkeypatch):
    url = bucket.put("a.svs", SLIDE)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "a-wrong-secret")
    result = reader.infer(url)
    assert (result.status, codes(result)) == ("error", ["store_refused"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", bucket.secret_key)
    assert reader.infer(url).succeeded


def test_a_series_in_an_archive_gives_the_local_result(locked_orthanc, reader, stores, monkeypatch, tmp_path):
    archive = locked_orthanc
    folder = series_of(tmp_path / "s", AccessionNumber="A-7", StudyDate="20260102", SeriesDescription="H&E")
    archive.put(*folder.iterdir(), *series_of(tmp_path / "other", Modality="OT").iterdir())
    credentials = tmp_path / "credentials.toml"
    credentials.write_text(f'["{archive.url}"]\nuser = "{archive.user}"\npassword = "{archive.password}"\n')
    monkeypatch.setenv("CATTCTL_DICOMWEB_CREDENTIALS", str(credentials))

    (slide,) = stores.slides_in(archive.url)
    assert (slide.accession, slide.date, slide.description) == ("A-7", date(2026, 1, 2), "H&E")
    assert stores.slides_in(slide.url.partition("/series/")[0]) == [slide]
    result = reader.infer(slide.url, output=tmp_path / "out")
    assert wherever(result) == wherever(reader.infer(folder))
    assert archive.password not in json.dumps(result.to_dict())
    assert codes(reader.infer(slide.url[:-1])) == ["not_in_store"]

    monkeypatch.delenv("CATTCTL_DICOMWEB_CREDENTIALS")
    assert codes(reader.infer(slide.url)) == ["store_refused"]
    archive.stop()
    result = reader.infer(slide.url)
    assert (result.status, codes(result)) == ("error", ["store_down"])

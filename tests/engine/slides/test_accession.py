import pydicom
import pytest

from cattctl import accession_of, patient_id_of
from tests.formats import write_dicom
from tests.helpers import tissue, write_slide


@pytest.mark.filterwarnings("ignore:The value length")
@pytest.mark.parametrize(
    ("number", "charset"),
    [("S26-1", None), ("Ü|^~\\&<b>", "ISO_IR 100"), ("病理-7", "ISO_IR 192"), ("H2026-000123456-A-01", None)],
)
def test_an_accession_number_is_read_as_it_was_written(tmp_path, number, charset, caplog):
    series = write_dicom(
        tmp_path, tissue(128, 128), 0.5, AccessionNumber=number, PatientID=number, SpecificCharacterSet=charset
    )
    caplog.clear()
    assert accession_of(series) == accession_of(series / "IM0004") == patient_id_of(series) == number
    assert not caplog.text


def test_no_accession_number_is_guessed(tmp_path):
    pixels = tissue(128, 128)
    assert accession_of(write_slide(tmp_path / "a.svs", pixels)) is None
    assert accession_of(tmp_path / "missing") is None
    assert accession_of(write_dicom(tmp_path / "absent", pixels, 0.5)) is None
    assert accession_of(write_dicom(tmp_path / "empty", pixels, 0.5, AccessionNumber="")) is None

    series = write_dicom(tmp_path / "mixed", pixels, 0.5, AccessionNumber="S26-1")
    level = pydicom.dcmread(series / "IM0004")
    level.AccessionNumber = "S26-2"
    level.save_as(series / "IM0004")
    assert accession_of(series) is None

    (tmp_path / "cut").mkdir()
    (tmp_path / "cut/IM0001").write_bytes((series / "IM0001").read_bytes().partition(b"S26-1")[0] + b"S26")
    assert accession_of(tmp_path / "cut") is None

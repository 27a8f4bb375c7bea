"""A DICOM slide's job gets its accession number, by which the worklist finds the case."""

from tests.formats import write_dicom
from tests.helpers import tissue


def test_a_series_is_found_by_its_accession_number_while_it_waits_and_an_upload_once_it_is_scored(
    client, gated, root, caplog
):
    caplog.set_level("INFO", "cattctl")
    series = write_dicom(root / "series", tissue(128, 128), 0.5, downsamples=[1], AccessionNumber="S26-1")

    def found():
        return {job["id"] for job in client.get("/v1/jobs", params={"accession": "S26-1"}).json()["jobs"]}

    gated.gate.clear()
    by_path = client.submit("series").json()
    uploaded = client.upload((series / "IM0001").read_bytes(), name="a.dcm").json()
    renumbered = client.submit("series", accession="S26-2").json()
    assert found() == {by_path["id"]}
    gated.gate.set()
    assert [client.ended(job)["accession"] for job in (by_path, uploaded, renumbered)] == ["S26-1", "S26-1", "S26-2"]
    assert found() == {by_path["id"], uploaded["id"]} and "S26-" not in caplog.text

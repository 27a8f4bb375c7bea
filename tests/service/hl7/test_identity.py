"""A result goes out only under the patient and the order that its slide belongs to."""

import shutil
import threading
from pathlib import Path

import pydicom
import pytest

from cattctl import Engine, Stores
from cattctl.service.hl7 import repeats
from cattctl.service.hl7.charsets import UTF_8
from cattctl.service.hl7.message import read_segments
from cattctl.service.hl7.orders import read_orders
from cattctl.service.hl7.settings import Dialect
from cattctl.service.identity import contradiction
from cattctl.service.job import Job
from tests.engine.stores.parts import fake_store, use_s3
from tests.formats import write_dicom
from tests.helpers import tissue
from tests.peers.laboratory import order
from tests.service.hl7.parts import results_of, with_header
from tests.service.parts import MODEL, SLIDE, Gated, until

URL = "s3://b/a.svs"


@pytest.fixture
def fake(monkeypatch, tmp_path):
    with fake_store() as server:
        use_s3(monkeypatch, tmp_path, server.environment)
        server.objects["a.svs"] = SLIDE.read_bytes()
        yield server


@pytest.mark.parametrize(
    ("patient", "accession", "unchecked", "code"),
    [
        ("700123", "ACC-12", [], None),
        ("00700123", "acc-12-A1", [], None),
        ("X9", "12", [], None),  # the patient's other id, and the order's number
        (None, "", [], None),
        ("700124", "ACC-12", [], "other_patient"),
        ("700123", "ACC-123", [], "other_case"),
        (None, "ACC-1", [], "other_case"),
        ("700124", "ACC-13", ["patient"], "other_case"),
        ("700124", "ACC-13", ["patient", "accession"], None),
    ],
)
def test_a_dicom_header_must_not_contradict_its_order(tmp_path, patient, accession, unchecked, code):
    slide = write_dicom(tmp_path, tissue(128, 128), 0.5, (1,), PatientID=patient, AccessionNumber=accession)
    message = order("12").replace("^MR", "^MR~X9^^^CLINIC")
    (instruction,) = read_orders(read_segments(message.encode(), UTF_8), Dialect(unchecked=unchecked), ["m"])
    job = Job(model="m", path=slide, folder=Path(), digest="", order=instruction.order.to_dict())
    assert getattr(contradiction(job, slide), "code", None) == code


def test_a_series_in_an_archive_is_scored_only_for_its_own_patient_and_case(start, laboratory, orthanc, root, caplog):
    caplog.set_level("INFO")
    slide = write_dicom(root / "scan", tissue(128, 128), 0.5, (1, 2), PatientID="P-77", AccessionNumber="ACC-own")
    orthanc.put(*slide.iterdir())
    header = pydicom.dcmread(slide / "IM0001")
    url = f"{orthanc.url}/studies/{header.StudyInstanceUID}/series/{header.SeriesInstanceUID}"
    orders = [
        order("own", url, patient="P-77"),
        order("case", url, patient="P-77"),
        order("a", url),
        order("b", "scan"),
    ]
    stores = Stores([orthanc.url], folder=root.with_name("downloads"))
    with Engine(MODEL, threads=1, stores=stores) as engine, start(laboratory, engine=engine, stores=stores) as server:
        laboratory.send(server.port, *orders)
        results = {result["OBR-2"]: result for result in results_of(laboratory, 4)}
        local = engine.infer(slide)
    assert results.pop("own").observations["PROBABILITY_tumour"] == local.probabilities["tumour"]
    assert {number: result.observations["PREDICTION"] for number, result in results.items()} == {
        "case": "REJECTED, NOT SCORED (other_case)",
        "a": "REJECTED, NOT SCORED (other_patient)",
        "b": "REJECTED, NOT SCORED (other_patient)",
    }
    assert "P-77" not in results["a"].text + caplog.text and "ACC-own" not in results["case"].text + caplog.text


def test_a_slide_that_is_replaced_in_its_store_answers_only_a_new_order(start, fake, root):
    stores = Stores(["s3://b"], folder=root.with_name("downloads"))
    with Engine(MODEL, threads=1, stores=stores) as engine:
        gated = Gated(engine)
        gated.gate.clear()
        with start(engine=gated, stores=stores) as server:
            server.ask(order("first in line"))
            assert "Queued" in server.ask(order(slide=URL)) and "repeats" in server.ask(
                order(slide=URL, control_id="2")
            )
            fake.objects["a.svs"] += b"another scan"
            gated.gate.set()
            assert server.ended().codes == ["slide_changed"]
            assert "Queued" in server.ask(order(slide=URL, control_id="3")) and server.ended().status == "review"
            fake.objects["a.svs"] += b"and a third"
            assert "Queued" in server.ask(order(slide=URL, control_id="4"))


def test_an_order_is_acknowledged_while_its_store_hangs(start, fake, root, gated, monkeypatch):
    answer_now = threading.Event()
    fake.tamper = lambda request, *answer: answer_now.wait(60) and answer
    monkeypatch.setattr(repeats, "STORE_SECONDS", 0.01)
    gated.gate.clear()
    with start(stores=Stores(["s3://b"], folder=root.with_name("downloads"))) as server:
        try:
            assert "Queued" in server.ask(order(slide=URL))
        finally:
            answer_now.set()
        monkeypatch.setattr(repeats, "STORE_SECONDS", 60)
        assert "repeats" in server.ask(order(slide=URL, control_id="2"))


def test_a_replayed_message_never_gets_the_slide_that_has_since_taken_its_path(start, root):
    with start() as server:
        server.ask(order())
        scored = server.ended()
        (root / "a.svs").write_bytes(b"another patient's")
        assert scored.id in server.ask(order())
        assert server.service.delete(scored.id, True, lambda: None)
        assert "Queued" in server.ask(order())  # Nothing is kept of a deleted order.


def test_an_order_that_comes_again_for_another_patient_cancels_its_earlier_job(held, root):
    shutil.copy(SLIDE, root / "b.svs")
    held.ask(order(slide="b.svs"))
    held.ask(with_header(order(), {4: "OTHER"}))
    held.ask(order())
    held.ask(order(patient="800", control_id="2"))
    assert "repeats" in held.ask(order())  # a late copy of the first
    assert [job.state == "cancelled" for job in held.jobs()] == [False, False, True, False]


def test_a_patient_with_no_pid_3_is_not_taken_for_another(held):
    for number in "12":
        assert "Queued" in held.ask(order(number="A").replace("PID|1||700123^^^HOSPITAL^MR", f"PID|1|{number}|"))
    assert [job.order["echoes"]["PID-2"] for job in held.jobs()] == ["1", "2"]


def test_a_cancellation_ends_no_order_that_differs_in_what_it_gives(held):
    held.ask(order().replace("NW|ORD-1", "NW|ORD-1^NORTH"))
    cancellation = order(control="CA")
    others = [
        with_header(cancellation, {4: "X"}),
        order(control="CA", patient="8"),
        order(control="CA", slide="b.svs"),
        cancellation.replace("CA|ORD-1", "CA|ORD-1^SOUTH"),
        cancellation.replace("ACC-", "OTHER-"),
        cancellation.replace("AI1", "AI2"),
    ]
    assert {held.ask(other)[:6] for other in others} == {"MSA|AE"} and not held.jobs()[0].finished
    assert "Cancelled" in held.ask(cancellation.replace("^^^HOSPITAL^MR", ""))


def test_a_cancellation_that_loses_the_race_is_refused_and_the_result_stands(start, laboratory, gated, monkeypatch):
    def cancel_too_late(job_id):
        gated.gate.set()
        server.ended()
        return cancel(job_id)

    gated.gate.clear()
    with start(laboratory) as server:
        cancel = server.service.cancel
        monkeypatch.setattr(server.service, "cancel", cancel_too_late)
        server.ask(order())
        assert server.ask(order(control="CA")).startswith("MSA|AE|ORD-1|The order already has its result")
        (result,) = results_of(laboratory, 1)
    assert result.observations["STATUS"] == "review"


def test_an_earlier_result_is_not_sent_after_a_later_one_of_its_order(start, laboratory, root):
    with start() as server:
        server.ask(order(slide="b.svs"))
        missing = server.ended()
        shutil.copy(SLIDE, root / "b.svs")
        server.ask(order(slide="b.svs"))
        server.ended()
        (owed,) = server.service.dispatch.ledger.of_job(missing.id)
        server.service.dispatch.ledger.postpone(owed, "answer AE", 0)  # which puts it last
    with start(laboratory) as server:
        until(lambda: not server.service.dispatch.ledger.owed())
    assert [result.observations["STATUS"] for result in laboratory.results()] == ["review"]

"""From a job to the message that answers its order."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest
from hl7apy.consts import VALIDATION_LEVEL
from hl7apy.parser import parse_message
from hypothesis import given, settings
from hypothesis import strategies as st

from cattctl import Curve, Interval, Model, Reason, Result, Runtime, Seconds
from cattctl.service.delivery.destination import Deferred, Parcel
from cattctl.service.hl7 import mllp
from cattctl.service.hl7.charsets import UTF_8
from cattctl.service.hl7.message import read_segments
from cattctl.service.hl7.observations import decimal
from cattctl.service.hl7.orders import read_orders
from cattctl.service.hl7.results import result_message
from cattctl.service.hl7.sender import Laboratory
from cattctl.service.hl7.settings import Dialect
from cattctl.service.job import Job
from tests.peers.laboratory import order
from tests.service.hl7.parts import AWKWARD, with_header

CLASSES = {"prediction": "tumour", "probabilities": {"normal": 0.04, "tumour": 0.96}, "thresholds": {"tumour": 0.2}}
LABELS = {"prediction": ["ulcer"], "probabilities": {"ulcer": 0.9, "polyp": 1e-7}, "uncertain_labels": ["polyp"]}
VALUE = {"target": "hypoxia", "value": -21.4, "interval": Interval(-44.9, 5.2, 0.9)}
RISK = {"target": "os_months", "risk": 0.69, "risk_group": "high", "survival": Curve([0, 12.5], [1, 0.64])}
UNSURE = [Reason("uncertain", "Look at it."), Reason("blurred", "Scan it again.")]
ORDER = order().encode()


def job_of(message=ORDER, status="ok", reasons=(), **answer):
    (instruction,) = read_orders(read_segments(message, UTF_8), Dialect(), ["m"])
    ordered = {"model": "m", "path": Path(), "folder": Path(), "digest": "", "order": instruction.order.to_dict()}
    if status == "cancelled":
        return Job(**ordered, state="cancelled", finished=1e9)
    how = {"model": Model("m", "ab"), "runtime": Runtime(backend="cpu", precision="fp32"), "seconds": Seconds(1)}
    result = Result(slide="a", status=status, reasons=list(reasons), **how, **answer)
    return Job(**ordered, state="done", finished=1e9, result=result.to_dict())


def segments_of(job, name, kind="ORU^R01"):
    return [segment for segment in read_segments(result_message(job, kind), UTF_8) if segment.name == name]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (CLASSES, "PREDICTION=tumour PROBABILITY_normal=0.04 PROBABILITY_tumour=0.96 THRESHOLD_tumour=0.2"),
        (
            LABELS,
            "PREDICTION=ulcer; polyp not ruled out LABEL_ulcer=present PROBABILITY_ulcer=0.9 LABEL_polyp=uncertain "
            "PROBABILITY_polyp=0.0000001",
        ),
        ({"prediction": []}, "PREDICTION=no label"),
        (VALUE, "PREDICTION=hypoxia -21.4 VALUE=-21.4 INTERVAL_LOW=-44.9 INTERVAL_HIGH=5.2 INTERVAL_COVERAGE=0.9"),
        (RISK, "PREDICTION=high risk RISK=0.69 NO_EVENT_BY_0=1 NO_EVENT_BY_12.5=0.64"),
    ],
)
def test_every_task_has_its_observations(answer, expected):
    common = ("STATUS", "DETAILS", "MODEL", "MODEL_SHA256", "SLIDE", "JOB")
    found = segments_of(job_of(**answer), "OBX")
    assert " ".join(f"{obx.text(3)}={obx.whole(5)}" for obx in found if obx.text(3) not in common) == expected
    assert {(obx.text(8), obx.text(11)) for obx in found} == {("", "F")}


@pytest.mark.parametrize(
    ("status", "answer", "code", "headline"),
    [
        ("review", CLASSES, "R", "REVIEW NEEDED (uncertain, blurred): tumour"),
        ("review", VALUE, "R", "REVIEW NEEDED (uncertain, blurred): hypoxia -21.4"),
        ("rejected", {}, "X", "REJECTED, NOT SCORED (uncertain, blurred)"),
        ("error", {}, "X", "ERROR, NOT SCORED (uncertain, blurred)"),
        ("cancelled", {}, "X", "CANCELLED, NOT SCORED"),
    ],
)
def test_a_status_shows_in_the_prediction_and_in_every_result_status(status, answer, code, headline):
    job = job_of(status=status, reasons=UNSURE, **answer)
    prediction, stated, *others = segments_of(job, "OBX")
    assert (prediction.whole(5), prediction.text(8), stated.text(5)) == (headline, "A", status)
    assert {obx.text(11) for obx in [prediction, *others]} == {segments_of(job, "OBR")[0].text(25)} == {code}


def test_a_frame_that_cannot_be_judged_is_no_clean_negative_and_an_early_stop_is_stated():
    def values(job):
        return {obx.text(3): obx.whole(5) for obx in segments_of(job, "OBX")}

    frame = values(job_of(status="review", reasons=UNSURE, **LABELS))
    assert frame["PREDICTION"] == "REVIEW NEEDED (uncertain, blurred): cannot be judged"
    assert frame["LABEL_polyp"] == "REVIEW NEEDED: uncertain"
    assert "from 100 of 900 tiles" in values(job_of(tiles=900, tiles_scored=100, **CLASSES))["DETAILS"]


# From 2.8 on, hl7apy's parser takes an ORU's first OBX for the document that may follow an ORC, so it cannot judge one.
@pytest.mark.parametrize(
    ("kind", "version"), [("ORU^R01", "2.3"), ("ORU^R01", "2.7"), ("OUL^R21", "2.5.1"), ("OUL^R21", "2.8")]
)
def test_a_result_is_valid_by_the_standard_and_holds_no_more_of_the_patient_than_it_needs(kind, version):
    job = job_of(with_header(order(), {12: version}).encode(), status="review", reasons=UNSURE, **CLASSES)
    message = result_message(job, kind, "https://example.org/report").decode()
    parsed = parse_message(message, VALIDATION_LEVEL.STRICT)
    assert parsed.validate() and parsed.name == kind.replace("^", "_")
    assert parsed.to_er7().count("\r") + 1 == message.count("\r")  # The parser drops a segment that is out of place.
    assert "|CATT|PATH|LIS|LAB|" in message and "|ACC-ORD-1" in message and "|https://example.org/report|" in message
    assert "Private" not in message + str(job.order)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(AWKWARD)
def test_any_name_goes_from_an_order_to_its_result_as_text(text):
    text = f"<{text}>"
    job = job_of(order(text, text, name=text).encode(), prediction=text, probabilities={text: 1.0})
    segments = read_segments(result_message(job, "ORU^R01"), UTF_8)
    assert [segment.name for segment in segments] == ["MSH", "PID", "ORC", "OBR", "NTE", *["OBX"] * 8, "SPM"]
    _, pid, orc, obr, _, prediction, *_, slide, _, _ = segments
    assert [pid.text(5), orc.text(2), obr.text(2), prediction.text(5), slide.text(5)] == [text] * 5


def test_a_result_is_in_the_order_s_character_set_unless_that_lacks_a_letter():
    message = with_header(order(name="Müller"), {18: "8859/1"}).encode("latin-1")
    same = result_message(job_of(message, prediction="bénin"), "ORU^R01")
    assert b"|8859/1\r" in same and b"M\xfcller" in same and b"b\xe9nin" in same
    other = result_message(job_of(message, prediction="良性"), "ORU^R01").decode()
    assert "|UNICODE UTF-8\r" in other and "Müller" in other and "良性" in other


@pytest.mark.parametrize(
    ("answer", "problem"),
    [
        (b"MSH|^~\\&|||||||ACK|1|P|2.5\rMSA|AA|abc|Thank you\r", None),
        (b"MSH!^~\\&\nMSA!CA!abc", None),
        (b"MSH|^~\\&\rMSA|AA\r", None),
        (b"MSA|AA||Stored", None),
        (mllp.COMMITTED, None),
        (b"\x15", "no acknowledgement"),
        (b"MSH|^~\\&\rMSA|AAH|abc\rNTE|MSA|AA|abc", "no acknowledgement"),
        (b"MSH|^~\\&\rMSA|AE\r", "answer AE"),
        (b"MSH|^~\\&\rMSA|AA|abcd\r", "another message"),
    ],
)
def test_a_bare_acknowledgement_counts_unless_it_names_another_message(answer, problem):
    def receive():
        with receiver.accept()[0] as connection:
            mllp.Reader(connection).read(60)
            connection.sendall(mllp.frame(answer))

    parcel = Parcel(replace(job_of(**CLASSES), id="abc"), Path(), {})
    with socket.create_server(("127.0.0.1", 0)) as receiver, ThreadPoolExecutor(1) as beside:
        beside.submit(receive)
        with pytest.raises(Deferred, match=problem) if problem else nullcontext():
            Laboratory(*receiver.getsockname()).send(parcel)


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.floats(-1e12, 1e12))
def test_a_number_has_no_exponent_and_fits_its_field(number):
    written = decimal(number)
    assert "e" not in written and len(written) <= 16
    assert float(written) == pytest.approx(number, rel=1e-13, abs=1e-13)

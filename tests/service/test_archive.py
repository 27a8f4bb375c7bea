"""Results to a DICOM archive: Orthanc and storescp, and stand-ins for the failures that those cannot give."""

import json
import logging
import shutil
import socket
import ssl
import subprocess
import threading
from contextlib import contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pydicom
import pytest
from pydicom import uid
from pynetdicom import AE, evt

from cattctl import dicomweb_client
from cattctl.service.delivery import c_store, courier, dispatch
from cattctl.service.delivery.c_store import CStore
from cattctl.service.delivery.destination import Deferred, Parcel, Refused, Unavailable
from cattctl.service.delivery.stow import Stow
from cattctl.service.job import Job
from tests.engine.outputs.test_dicom import write_scan
from tests.formats import item
from tests.helpers import cattctl, glass, tissue
from tests.peers.program import HOST, find
from tests.peers.storescp import Storescp
from tests.service.parts import MODEL, until

SENT = "report.dcm", "viewer_map.dcm"
CLASSES = uid.Comprehensive3DSRStorage, uid.ParametricMapStorage
AWKWARD = "|^~\\&\r\n<script>alert('Zoë')</script>\n浸潤 🔬"
PATIENT = "O'Müller|~&<b>^Zoë=山田^花子"


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(courier, "LONGEST_PAUSE", 0.05)
    monkeypatch.setattr(courier, "LONGEST_REST", 0.05)
    monkeypatch.setattr(dispatch, "LOOK_EVERY", 0.05)


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    folder = tmp_path_factory.mktemp("archive") / "scan"
    return write_scan(folder, tissue(192, 128), SpecificCharacterSet="ISO_IR 192", PatientName=PATIENT)


@pytest.fixture(scope="module")
def parcel(smallest, scan):
    """The result of the local file."""
    result = smallest.infer(scan, output=scan.parent / "out", external_id=AWKWARD)
    folder = scan.parent / "out" / result.slide
    return Parcel(Job(model="m", path=scan, folder=folder, digest="", result=result.to_dict()), folder, {})


@pytest.fixture(scope="module")
def objects(parcel):
    return [pydicom.dcmread(parcel.folder / "dicom" / name) for name in SENT]


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """A private CA's own certificate for the loopback address, with its key."""
    path = tmp_path_factory.mktemp("tls") / "peer.pem"
    kind = "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=peer -addext subjectAltName=IP:127.0.0.1"
    command = [find("openssl", "openssl"), "req", "-x509", *kind.split(), "-keyout", "-"]
    path.write_bytes(subprocess.run(command, check=True, capture_output=True).stdout)
    return path


def server_tls(certificate):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=certificate)
    context.load_cert_chain(certificate)
    return context


def address(peer):
    return f"{peer.title}@{peer.host}:{peer.port}"


def by_series(datasets):
    return sorted(datasets, key=lambda dataset: dataset.SeriesNumber)


def deliveries(client, job):
    return client.get(f"/v1/jobs/{job['id']}/deliveries").raise_for_status().json()


def states(client, job):
    return {name: delivery["state"] for name, delivery in deliveries(client, job).items()}


@contextmanager
def stow_server(status, body, content_type="application/dicom+json", tls=None, location=""):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Location", location)
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    with HTTPServer((HOST, 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"{'https' if tls else 'http'}://{HOST}:{server.server_port}/dicom-web"
        finally:
            server.shutdown()


def stow_answer(objects, *reasons):
    """Each object is stored if its reason is 0, and is not named at all if it is None."""
    answer = item(ReferencedSOPSequence=[], FailedSOPSequence=[])
    for dataset, reason in zip(objects, reasons, strict=True):
        named = item(ReferencedSOPInstanceUID=dataset.SOPInstanceUID)
        if reason:
            named.FailureReason = reason
            answer.FailedSOPSequence.append(named)
        elif reason == 0:
            answer.ReferencedSOPSequence.append(named)
    return answer.to_json()


@contextmanager
def store_server(statuses=(0, 0), classes=CLASSES, syntax=uid.ExplicitVRLittleEndian, tls=None):
    """Yield its address, and the list of the SOP classes that it is sent."""

    def store(event):
        received.append(event.request.AffectedSOPClassUID)
        return statuses[CLASSES.index(received[-1])]

    entity, received = AE("PEER"), []
    for sop_class in classes:
        entity.add_supported_context(sop_class, syntax)
    server = entity.make_server((HOST, 0), ssl_context=tls, evt_handlers=[(evt.EVT_C_STORE, store)])
    thread = threading.Thread(target=server.serve_forever, args=[0.01])
    entity._servers.append(server)  # as `start_server` does, whose server takes half a second to stop
    thread.start()
    try:
        yield f"PEER@{HOST}:{server.server_address[1]}", received
    finally:
        entity.shutdown()
        thread.join()


def test_a_result_outlives_an_outage_and_a_restart_and_comes_back_whole_and_once(
    serve, scan, objects, orthanc, storescp, caplog
):
    caplog.set_level(logging.INFO)
    settings = {"roots": [scan.parent], "destinations": [Stow(orthanc.url), CStore(address(storescp), "CATTCTL")]}
    with orthanc.down(), serve(**settings) as client:
        job = client.ended(client.submit(scan, external_id=AWKWARD))
        until(lambda: states(client, job)["c-store"] == "delivered" and deliveries(client, job)["stow"]["failures"])
        assert deliveries(client, job)["stow"]["problem"] == "no answer: Connection refused"
        assert {
            'cattctl_deliveries_owed{destination="stow"} 1.0',
            'cattctl_destination_down{destination="stow"} 1.0',
            'cattctl_deliveries_total{destination="c-store",outcome="delivered"} 1.0',
            "cattctl_callbacks_owed 0.0",
        } <= set(client.get("/metrics").text.splitlines())
    with serve(**settings) as client:
        until(lambda: states(client, job)["stow"] == "delivered")
        assert by_series(orthanc.datasets()) == objects == by_series(storescp.datasets())
        again = client.ended(client.submit(scan, external_id=AWKWARD))
        until(lambda: set(states(client, again).values()) == {"delivered"})
    assert by_series(orthanc.datasets()) == objects
    assert {each.SOPInstanceUID for each in storescp.datasets()} == {each.SOPInstanceUID for each in objects}

    report, shown = ([each.StudyInstanceUID, each.SeriesInstanceUID, each.SOPInstanceUID] for each in objects)
    viewer = dicomweb_client(orthanc.url)
    retrieved = viewer.retrieve_instance(*report)
    texts = [element.value for element in retrieved.iterall() if element.keyword == "TextValue"]
    assert AWKWARD in texts and retrieved.PatientName == PATIENT
    assert viewer.retrieve_instance_frames(*shown, [1], (("application/octet-stream", "*"),)) == [objects[1].PixelData]
    ours = "".join(record.getMessage() for record in caplog.records if not record.name.startswith("httpx"))
    assert "delivered to stow" in ours and not any(word in ours for word in ("Müller", "Zoë", orthanc.url))


def test_only_a_scored_dicom_slide_is_owed_to_an_archive(serve, root, caplog):
    write_scan(root / "bare", glass(192, 128))
    write_scan(root / "incomplete", tissue(128, 128), FrameOfReferenceUID=None)
    with stow_server(503, "") as url, serve(destinations=[Stow(url)]) as client:
        other, bare, incomplete = (client.ended(client.submit(name)) for name in ("a.svs", "bare", "incomplete"))
        assert [job["result"]["status"] for job in (other, bare)] == ["review", "rejected"]
        assert deliveries(client, other) == deliveries(client, bare) == {}
        assert f"Job {other['id']} is not sent to stow, since its input is not a DICOM slide." in caplog.messages
        until(lambda: states(client, incomplete) == {"stow": "given_up"})
        assert "not_written.txt" in deliveries(client, incomplete)["stow"]["problem"]


@pytest.mark.parametrize("later", [{"content_id": "another slide's"}, {"status": "rejected"}])
def test_another_results_objects_are_never_counted_as_this_jobs(parcel, objects, tmp_path, later):
    folder = shutil.copytree(parcel.folder, tmp_path / "scan")
    (folder / "result.json").write_text(json.dumps(parcel.job.result | later))
    with stow_server(200, stow_answer(objects, 0, 0)) as url, pytest.raises(Refused, match="later result"):
        Stow(url).send(replace(parcel, folder=folder))


def test_orthanc_is_given_its_password_afresh_for_each_try(locked_orthanc, parcel, tmp_path, monkeypatch):
    def give(password):
        file.write_text(f'["{locked_orthanc.url}"]\nuser = "{locked_orthanc.user}"\npassword = "{password}"')

    monkeypatch.setenv("CATTCTL_DICOMWEB_CREDENTIALS", str(file := tmp_path / "credentials.toml"))
    give("wrong")
    stow = Stow(locked_orthanc.url)
    with pytest.raises(Unavailable, match=r"^status 401$"):
        stow.send(parcel)
    give(locked_orthanc.password)
    stow.send(parcel)
    assert len(locked_orthanc.datasets()) == 2


@pytest.mark.parametrize(
    ("status", "reasons", "failure", "words"),
    [
        (202, (0, 0xA700), Deferred, r"^viewer_map.dcm: the archive is out of resources"),
        (200, (0x0122, 0), Deferred, "^report.dcm: .* SOP class$"),
        (200, (0, None), Deferred, "^viewer_map.dcm: the archive did not confirm it"),
        (200, (None, None), Deferred, "names no object"),
        (409, (0xC122, 0xC000), Deferred, "transfer syntax; viewer_map.dcm: status 0xC000"),
        (409, (0xA900, 0xC000), Refused, "report.dcm: status 0xA900"),
        (500, (0, 0), Deferred, "status 500"),
        (503, (0, 0), Unavailable, "status 503"),
    ],
)
def test_a_partial_stow_is_no_success(parcel, objects, status, reasons, failure, words):
    with stow_server(status, stow_answer(objects, *reasons)) as url, pytest.raises(failure, match=words):
        Stow(url).send(parcel)


@pytest.mark.parametrize(
    ("status", "body", "content_type"),
    [
        (200, "<h1>Sign in</h1>", "text/html"),
        (200, "{", "application/dicom+json"),
        (200, json.dumps({"ok": True}), "application/json"),
        (200, "<a", "application/dicom+xml"),
        (409, "No", "text/plain"),
    ],
)
def test_an_answer_that_is_not_dicomwebs_is_no_success(parcel, status, body, content_type):
    with stow_server(status, body, content_type) as url, pytest.raises(Deferred):
        Stow(url).send(parcel)


def test_stow_follows_no_redirect(parcel, objects):
    with (
        stow_server(200, stow_answer(objects, 0, 0)) as other,
        stow_server(307, "", location=f"{other}/studies") as url,
    ):
        with pytest.raises(Deferred, match="redirect"):
            Stow(url).send(parcel)
        Stow(other).send(parcel)


def test_stow_trusts_a_private_ca_only_when_told(parcel, objects, certificate, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    with stow_server(409, stow_answer(objects, 0x0111, 0x0111), tls=server_tls(certificate)) as url:
        with pytest.raises(Unavailable, match="CERTIFICATE_VERIFY_FAILED"):
            Stow(url).send(parcel)
        monkeypatch.setenv("CATTCTL_DICOMWEB_URL", url)
        monkeypatch.setenv("CATTCTL_DICOMWEB_CA", str(certificate))
        Stow(url).send(parcel)  # An archive that calls both duplicates holds both.


@pytest.mark.parametrize(
    ("peer", "failure", "words", "arrived"),
    [
        ({"statuses": (0xA700, 0)}, Deferred, "^report.dcm: .* out of resources", 2),
        ({"statuses": (0, 0xC001)}, Refused, "^viewer_map.dcm: status 0xC001", 2),
        ({"classes": CLASSES[:1]}, Deferred, "^viewer_map.dcm: .* SOP class$", 1),
        ({"syntax": uid.JPEGBaseline8Bit}, Deferred, "^report.dcm: .* transfer syntax; viewer_map", 0),
    ],
)
def test_a_partial_c_store_is_no_success(parcel, peer, failure, words, arrived):
    with store_server(**peer) as (where, received), pytest.raises(failure, match=words):
        CStore(where, "CATTCTL").send(parcel)
    assert len(received) == arrived


@pytest.mark.parametrize(("flag", "words"), [("--refuse", "rejected the association"), ("--abort-after", "broke off")])
def test_an_archive_that_refuses_or_breaks_off_is_down(parcel, tmp_path, flag, words):
    with Storescp(tmp_path, flag) as peer, pytest.raises(Unavailable, match=words):
        CStore(address(peer), "CATTCTL").send(parcel)


def test_a_silent_archive_is_not_waited_for(parcel, monkeypatch):
    monkeypatch.setattr(c_store, "TIMEOUT", 0.1)
    with socket.create_server((HOST, 0)) as silent, pytest.raises(Unavailable, match="no answer"):
        CStore(f"PEER@{HOST}:{silent.getsockname()[1]}", "CATTCTL").send(parcel)


def test_c_store_uses_tls_both_ways_and_the_syntax_that_every_archive_takes(parcel, certificate):
    tls = server_tls(certificate)
    tls.verify_mode = ssl.CERT_REQUIRED
    with store_server((0xB000, 0), syntax=uid.ImplicitVRLittleEndian, tls=tls) as (where, received):
        with pytest.raises(Unavailable, match="TLS"):  # The certificate is not for this name.
            CStore(where.replace(HOST, "localhost"), "CATTCTL", certificate, certificate).send(parcel)
        assert not received
        CStore(where, "CATTCTL", certificate, certificate).send(parcel)
    assert tuple(received) == CLASSES


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--stow", f"http://user:secret@{HOST}/dicom-web"], "no password"),
        (["--c-store", f"{HOST}:104"], "TITLE@HOST:PORT"),
        (["--c-store", f"PEER@{HOST}:70000"], "TITLE@HOST:PORT"),
        (["--c-store", f"PEER@{HOST}:104", "--ae-title", "a title of many letters"], "--ae-title"),
        (["--c-store", f"PEER@{HOST}:104", "--c-store-ca", MODEL], "PEM"),
        (["--c-store", f"PEER@{HOST}:104", "--c-store-cert", MODEL], "needs --c-store-ca"),
        (["--c-store-ca", MODEL], "need --c-store"),
    ],
)
def test_a_bad_destination_is_refused_at_the_start(root, tmp_path, flags, words):
    message = cattctl("watch", root, "-m", MODEL, "-o", tmp_path / "out", *flags, status=2).stderr
    assert words in message and "secret" not in message

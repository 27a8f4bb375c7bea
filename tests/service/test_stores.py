"""Jobs whose slides are in a store."""

import threading

import pytest

from cattctl import Engine, Stores
from cattctl.engine.stores import s3_client
from cattctl.service import lineup, remote
from cattctl.service.job import MOST_STARTS
from tests.engine.stores.parts import KEY, SECRET, SESSION, fake_store, instances_in, is_download, use_s3
from tests.formats import write_dicom
from tests.helpers import tissue
from tests.service.parts import MODEL, SLIDE, reasons, sha256, until

URL = "s3://b/lung/a.svs"


@pytest.fixture
def fake(monkeypatch, tmp_path):
    monkeypatch.setattr(s3_client, "ATTEMPTS", 1)
    for name in ("LONGEST_PAUSE", "REST_AFTER_A_PROBE", "WAIT_FOR_A_PROBE"):
        monkeypatch.setattr(remote, name, 0.05)
    with fake_store() as server:
        use_s3(monkeypatch, tmp_path, server.environment)
        server.objects["lung/a.svs"] = SLIDE.read_bytes()
        yield server


@pytest.fixture
def serve_stores(fake, serve, state):
    stores = Stores(["s3://b/lung", f"{fake.url}/web"], folder=state / "downloads")
    with Engine(MODEL, threads=1, stores=stores) as engine:
        yield lambda: serve({"m": engine}, stores=stores)


def be_down(request, *answer):
    return 503, {}, b""


def test_a_job_in_a_named_store_gets_the_local_result_and_any_other_is_refused(fake, serve_stores, state, tmp_path):
    series = write_dicom(tmp_path / "series", tissue(768, 512), 0.5, AccessionNumber="A-7")
    fake.instances = instances_in(series)
    with serve_stores() as client, fake_store() as other:
        refused = ["s3://b/lung-2/a.svs", other.series, "s3://b/lung/../a.svs", fake.series.replace("//", "//a:b@")]
        assert [client.submit(url).status_code for url in refused] == [403, 403, 422, 422]
        assert not fake.asked and not other.asked

        job, local = client.ended(client.submit(URL)), client.ended(client.submit())
        assert all(job["result"][key] == local["result"][key] for key in ("slide", "probabilities", "content_id"))
        assert job["files"] == local["files"]
        assert fake.downloads() == ["/b/lung/a.svs"]
        assert client.ended(client.submit(fake.series))["accession"] == "A-7"
        absent = client.ended(client.submit("s3://b/lung/b.svs"))
        assert (absent["result"]["status"], reasons(absent)) == ("rejected", ["not_in_store"])
    assert (state / "audit.jsonl").read_text().count(sha256(SLIDE)) == 2
    assert not list((state / "downloads").iterdir())
    stored = b"".join(file.read_bytes() for file in state.rglob("*") if file.is_file())
    assert not [secret for secret in (KEY, SECRET, SESSION) if secret.encode() in stored]


def test_a_server_with_no_store_takes_no_url(fake, client):
    assert client.submit(URL).status_code == 403


def test_a_job_waits_for_its_store_across_a_restart_and_holds_up_no_other(fake, serve_stores, monkeypatch):
    answering, fake.tamper = fake.tamper, be_down
    with serve_stores() as client:
        waiting = client.submit(URL).json()
        until(lambda: len(fake.asked) > MOST_STARTS)
        assert client.ended(client.submit())["result"]["probabilities"]
        assert not client.job(waiting)["finished"]
    with serve_stores() as client:
        fake.tamper = answering
        assert client.ended(waiting)["result"]["probabilities"]

        fake.tamper = be_down
        monkeypatch.setattr(remote, "PATIENCE_WITH_A_STORE", 0)
        given_up = client.ended(client.submit(URL))
        assert (given_up["result"]["status"], reasons(given_up)) == ("error", ["store_down"])


def test_a_store_that_hangs_holds_up_no_other_job(fake, serve_stores):
    hanging, answer_now = [], threading.Event()

    def hang(request, *answer):
        hanging.append(request)
        answer_now.wait(60)
        return answer

    fake.tamper = be_down
    with serve_stores() as client:
        waiting = [client.submit(URL).json() for _ in range(2)]
        until(lambda: len(fake.asked) > 1)
        fake.tamper = hang
        until(lambda: hanging)
        assert client.ended(client.submit())["result"]["probabilities"]
        assert len(hanging) == 1
        answer_now.set()
        assert all(client.ended(job)["result"]["probabilities"] for job in waiting)


def test_jobs_that_are_always_due_again_hold_up_no_other(fake, serve_stores, monkeypatch):
    monkeypatch.setattr(remote, "LONGEST_PAUSE", 0)
    fake.tamper = lambda request, *answer: (403, {}, b"")
    with serve_stores() as client:
        client.submit(URL, priority="urgent")
        assert client.ended(client.submit())["result"]["probabilities"]


def test_stalled_downloads_hold_up_no_other_job_and_do_not_multiply(fake, serve_stores, monkeypatch):
    monkeypatch.setattr(lineup, "SLOW_DOWNLOAD", 0)
    monkeypatch.setattr(s3_client, "READ_TIMEOUT", 120)
    fake.objects |= {f"lung/{name}.svs": SLIDE.read_bytes() for name in "bc"}
    answer_now = threading.Event()

    def stall(request, *answer):
        if is_download(request):
            answer_now.wait(120)
        return answer

    fake.tamper = stall
    with serve_stores() as client:
        stalled = [client.submit(f"s3://b/lung/{name}.svs").json() for name in "abc"]
        assert client.ended(client.submit())["result"]["probabilities"]
        assert [client.job(job)["state"] for job in stalled] == ["running", "running", "queued"]
        assert client.ended(client.submit(priority="stat"))["result"]["probabilities"]
        answer_now.set()
        assert all(client.ended(job)["result"]["probabilities"] for job in stalled)

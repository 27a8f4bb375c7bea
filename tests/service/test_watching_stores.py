"""The watcher on a real bucket and a real archive."""

import json
import subprocess
import sys
from datetime import date
from pathlib import Path
from types import SimpleNamespace

import pytest

from cattctl import Engine, StoreError, Stores
from cattctl.engine.stores import dicomweb
from cattctl.service.scorer import Scorer
from cattctl.service.watch import polling
from cattctl.service.watch.external_ids import ExternalIds, parse_pattern
from cattctl.service.watch.remote import Remote
from cattctl.service.watch.rules import Rule
from cattctl.service.watch.watcher import Settings
from tests.engine.stores.parts import fake_store, use_s3
from tests.formats import write_dicom
from tests.helpers import cattctl, tissue, write_slide
from tests.service.parts import MODEL, SLIDE, reasons, until
from tests.service.watching import regrouped, stored_result, watching

SCANS = "s3://slides/scans"
IDS = ExternalIds(parse_pattern(r"(S[\d-]+)_.*"), from_accession=True)


@pytest.fixture
def bucket(seaweedfs, monkeypatch, tmp_path):
    use_s3(monkeypatch, tmp_path, seaweedfs.environment)
    return seaweedfs


@pytest.fixture
def fake(monkeypatch, tmp_path):
    with fake_store() as store:
        use_s3(monkeypatch, tmp_path, store.environment)
        yield store


@pytest.fixture
def watch(state, tmp_path, monkeypatch):
    stores = Stores(folder=tmp_path / "downloads")
    with Engine(MODEL, threads=1, stores=stores) as engine:

        def watch(url, rules=(Rule("*", "m"),), **settings):  # noqa: B008
            scorer = Scorer({"m": engine, "n": engine}, Path(), tmp_path / "out", stores=stores)
            return watching(state, scorer, Remote(stores, url), Settings(rules, 60, ids=IDS, **settings), monkeypatch)

        yield watch


def levels(folder, side=128, **fields):
    """Write a series of two levels, and return its files, the finest first."""
    return sorted(write_dicom(folder, tissue(side, side), 0.5, downsamples=(1, 2), **fields).iterdir())


def test_a_slide_in_a_bucket_is_scored_once_and_again_when_it_is_replaced(watch, bucket, smallest, tmp_path):
    url = bucket.put("scans/lung/S26-1_A.svs", SLIDE)
    for key in ("scans/lung/S26-1_IHC.svs", "scans-old/b.svs", "scans/notes.txt"):
        bucket.put(key, SLIDE)
    rules = Rule("*_ihc*", ""), Rule("*", "m")
    with watch(SCANS, rules) as look:
        assert not look(0, 59)
        jobs = look(1)
        assert jobs.keys() == {url} and not look()
    assert jobs[url]["result"] == stored_result(tmp_path / "out/lung/S26-1_A")
    assert jobs[url]["result"]["probabilities"] == smallest.infer(SLIDE).probabilities
    assert jobs[url]["result"]["external_id"] == "S26-1"

    with watch(SCANS, rules) as look:
        assert not look()
        bucket.put("scans/lung/S26-1_A.svs", write_slide(tmp_path / "rescan.svs", tissue(256, 256)))
        assert look()[url]["result"]["tiles"] == 16
    assert stored_result(tmp_path / "out/lung/S26-1_A")["tiles"] == 16
    assert not list((tmp_path / "downloads").rglob("*.svs"))


def test_a_series_in_a_bucket_waits_for_all_its_files_and_its_copied_result_is_no_slide(watch, bucket, tmp_path):
    with watch(SCANS) as look:
        for level in reversed(levels(tmp_path / "first", 256, AccessionNumber="S26-2")):
            bucket.put(f"scans/case/{level.name}", level)
            assert not look(59, 59)
        (job,) = look(1).values()
        assert (job["folder"], job["external_id"], job["result"]["tiles"]) == ("case", "S26-2", 16)

        for name in ("result.json", "dicom/report.dcm", "dicom/viewer_map.dcm"):
            bucket.put(f"scans/results/{name}", tmp_path / "out/case" / name)
        assert not look()

        bucket.put("scans/case/next", levels(tmp_path / "second")[0])
        assert {job["folder"] for job in look().values()} == {"case/IM0001", "case/next"}
    assert regrouped(tmp_path / "out/case")


def test_a_series_in_an_archive_is_scored_when_it_is_whole_and_its_result_is_no_slide(watch, orthanc, tmp_path):
    files = sorted(write_dicom(tmp_path / "a", tissue(256, 256), 0.5, (1, 2, 4), AccessionNumber="S26-3").iterdir())
    with watch(orthanc.url) as look:
        for level in (files[2], files[1]):
            orthanc.put(level)
            assert not look(59, 59)
        (early,) = look(1).values()  # after a pause that is longer than --settle
        assert reasons(early) == ["too_coarse"]
        orthanc.put(files[0])
        (job,) = look().values()
        folder = tmp_path / "out" / job["folder"]
        assert (job["folder"], job["external_id"], job["accession"]) == (early["folder"], "S26-3", "S26-3")
        assert job["result"] == stored_result(folder) and job["result"]["mpp"] == 0.5

        orthanc.put(folder / "dicom/report.dcm", folder / "dicom/viewer_map.dcm")
        assert not look()

        orthanc.clear()
        write_dicom(tmp_path / "a", tissue(256, 256), 0.5, (1, 2, 4), AccessionNumber="S26-4")  # with the same UIDs
        orthanc.put(*files)
        assert look().keys() == {job["path"]} and stored_result(folder)["external_id"] == "S26-4"
    with watch(orthanc.url) as look:
        assert not look()


def test_rules_and_dates_choose_among_the_pages_of_an_archive(watch, orthanc, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(dicomweb, "PAGE", 2)
    for accession, description, day in [
        ("S26-1", "HE", "20260302"),
        ("S26-2", "Ki-67 IHC", "20260302"),
        ("C26-3", "Pap", "20260302"),
        ("S19-4", "HE", "20190302"),
        ("S26-5", "HE", None),
    ]:
        fields = {"AccessionNumber": accession, "SeriesDescription": description, "StudyDate": day}
        orthanc.put(*levels(tmp_path / accession, **fields))
    rules = Rule("*/*ihc*", ""), Rule("S*/he", "m"), Rule("C*", "n")
    with watch(orthanc.url, rules, since=date(2026, 1, 1)) as look:
        chosen = {job["accession"]: job["model"] for job in look().values()}
    assert chosen == {"S26-1": "m", "S26-5": "m", "C26-3": "n"}
    assert caplog.text.count("no rule gives it a bundle") == 1 and "S26-2" not in caplog.text


def test_an_outage_is_not_taken_for_the_end_of_a_scan(watch, orthanc, tmp_path):
    finest, coarser = levels(tmp_path / "a")
    orthanc.put(coarser)
    with watch(orthanc.url) as look:
        assert not look(0)
        with orthanc.down(), pytest.raises(StoreError, match="cannot be reached"):
            look(30)
        assert not look(600)
        orthanc.put(finest)
        (job,) = look().values()
    assert job["result"]["mpp"] == 0.5


def test_a_slide_that_changes_while_its_job_waits_is_scored_only_once_it_has_settled_again(watch, fake):
    fake.objects["a.svs"] = SLIDE.read_bytes()

    def change_once_the_watcher_has_asked(request, *answer):
        if request.command == "HEAD":
            fake.objects["a.svs"] = SLIDE.read_bytes() + b"more"
        return answer

    fake.tamper = change_once_the_watcher_has_asked
    with watch("s3://b") as look:
        assert reasons(look()["s3://b/a.svs"]) == ["slide_changed"] and not fake.downloads()
        assert look()["s3://b/a.svs"]["result"]["status"] == "review"


@pytest.mark.parametrize("status", [403, 500])
def test_a_slide_that_the_store_will_not_give_holds_up_no_other(watch, fake, status):
    fake.objects.update(dict.fromkeys(["a.svs", "b.svs"], b"no slide"))
    fake.tamper = lambda request, *answer: (status, {}, b"") if request.path.endswith("a.svs") else answer
    with watch("s3://b") as look:
        if status == 500:
            with pytest.raises(StoreError):
                look()
        assert look(0, 59 if status == 500 else 60).keys() == {"s3://b/b.svs"}
        fake.tamper = lambda request, *answer: answer
        assert look().keys() == {"s3://b/a.svs"}


def test_a_slow_store_is_given_a_rest_and_an_outage_is_logged_once(monkeypatch, caplog):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(polling, "time", clock)
    caplog.set_level("INFO", "cattctl")
    starts = []

    def look():
        starts.append(clock.now)
        clock.now += 10
        if len(starts) < 3:
            raise StoreError("store_down", "It is down.")

    looks = polling.StoreLooks(look)
    while clock.now < 100:
        looks()
        clock.now += 15
    assert starts == [0, 40, 80]
    assert [record.levelname for record in caplog.records] == ["ERROR", "INFO"]


def test_an_address_that_cannot_be_listed_is_refused_at_the_start(bucket, tmp_path, monkeypatch):
    flags = "-m", MODEL, "-o", tmp_path / "out", "--threads", 1
    assert "no password" in cattctl("watch", "s3://user:secret@slides/", *flags, status=2).stderr
    assert "no bucket or archive" in cattctl("watch", "s3://misspelt/scans", *flags, status=1).stderr
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "a-wrong-secret")
    refusal = cattctl("watch", SCANS, *flags, status=1).stderr
    assert "cannot be listed" in refusal and "403" in refusal and "a-wrong-secret" not in refusal


def test_the_command_sends_each_result_back_to_the_archive_that_it_watches(orthanc, tmp_path):
    orthanc.put(*levels(tmp_path / "a", AccessionNumber="S26-7"))
    flags = "--model", MODEL, "-o", tmp_path / "out", "--settle", "0.2", "--id-from-accession", "--stow", orthanc.url
    command = [sys.executable, "-m", "cattctl", "watch", orthanc.url, *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            first = json.loads(process.stdout.readline())
            until(lambda: sorted(each.Modality for each in orthanc.datasets()) == ["OT", "SM", "SM", "SR"])
            orthanc.put(*levels(tmp_path / "b", AccessionNumber="S26-8"))  # which settles later than that result
            second = json.loads(process.stdout.readline())
        finally:
            process.terminate()
        rest, log = process.communicate()
    assert [first["external_id"], second["external_id"], rest] == ["S26-7", "S26-8", ""]
    assert "Slides there now: 1." in log and "S26-" not in log and process.returncode == 0

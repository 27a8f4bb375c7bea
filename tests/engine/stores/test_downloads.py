"""Downloading ahead, within the disk budget."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from cattctl import Cancelled, Engine, Panel, StoreError, Stores
from cattctl.engine.pipeline import Turn
from tests.engine.stores.parts import MODEL, SLIDE, is_download
from tests.helpers import codes
from tests.service.parts import until

SIZE = SLIDE.stat().st_size


def put(fake, *names):
    fake.objects |= {f"{name}.svs": SLIDE.read_bytes() for name in names}
    return [f"s3://b/{name}.svs" for name in names]


def test_the_next_slide_downloads_while_this_one_is_scored(fake, reader, tmp_path):
    urls = put(fake, "a", "b", "c")
    seen = []

    def progress(name, done, total):
        if name == "a" and not seen:
            seen.extend(until(lambda: len(fake.downloads()) > 1 and fake.downloads()))

    assert all(result.succeeded for result in reader.infer_many(urls, output=tmp_path / "out", progress=progress))
    assert seen == ["/b/a.svs", "/b/b.svs"]


def test_with_room_for_one_slide_every_slide_and_case_is_scored_within_it(fake, downloads, tmp_path):
    urls = put(fake, "a", "b", "c", "d")
    fake.objects["b.svs"] *= 2
    others_on_disk = []

    def note(request, *answer):
        if is_download(request):
            others_on_disk.append(len(list(downloads.iterdir())) - 1)
        return answer

    fake.tamper = note
    with Engine(MODEL, threads=1, stores=Stores(folder=downloads, budget_gb=1.5 * SIZE / 1e9)) as engine:
        results = list(engine.infer_many(urls, output=tmp_path / "out"))
        assert [result.succeeded for result in results] == [True, False, True, True]
        assert (results[1].status, codes(results[1])) == ("rejected", ["too_large"])
        assert "/b/b.svs" not in fake.downloads()
        cases = {"p": [urls[1], urls[0], urls[2]], "q": urls[2:]}
        assert all(result.succeeded for result in engine.infer_cases(cases, output=tmp_path / "cases"))
    assert set(others_on_disk) == {0}


def test_no_call_downloads_before_every_earlier_one_has():
    """Or it could fill the budget, and then wait for ever for its turn to write."""
    first = Turn()
    kept = Turn(previous=first)
    third = Turn(previous=kept)
    kept.end_downloads()

    def download():
        with third.downloading():
            pass

    with ThreadPoolExecutor() as threads:
        downloading = threads.submit(download)
        has_waited = not wait([downloading], timeout=0.05).done
        first.end_downloads()
    assert has_waited


def test_a_panel_downloads_a_slide_once(fake, stores, tmp_path):
    with Panel({"one": MODEL, "two": MODEL}, threads=1, stores=stores) as panel:
        results = panel.infer(*put(fake, "a"), output=tmp_path)
    assert results["one"].content_id == results["two"].content_id is not None
    assert len(fake.downloads()) == 1


def test_a_case_downloads_each_slide_once(fake, reader, downloads, tmp_path):
    assert reader.infer_case("p", put(fake, "a", "b"), output=tmp_path / "out").succeeded
    assert sorted(fake.downloads()) == ["/b/a.svs", "/b/b.svs"]
    assert not list(downloads.iterdir())


def test_a_kept_download_makes_way_for_a_new_version_and_for_a_growing_series(fake, downloads):
    stores = Stores(folder=downloads, budget_gb=1000e-9)
    fake.instances = {"1.1": bytes(600)}
    with stores.slide("s3://b/a.svs").keeping():
        for content in (b"a" * 600, b"b" * 600):
            fake.objects["a.svs"] = content
            with stores.slide("s3://b/a.svs").fetch(wait=False) as path:
                assert path.read_bytes() == content
        assert path.exists()
        with stores.slide(fake.series).fetch(wait=False):
            assert not path.exists()


def test_a_series_of_unknown_size_waits_for_room_or_is_too_large(fake, downloads):
    stores = Stores(folder=downloads, budget_gb=1000e-9)
    fake.objects["a.svs"] = bytes(600)
    fake.instances = {"1.1": bytes(300), "1.2": bytes(300)}

    def fetch(cancel=None, wait=True):
        with stores.slide(fake.series).fetch(cancel, wait=wait) as path:
            return [file.stat().st_size for file in path.iterdir()]

    with ThreadPoolExecutor() as threads:
        with stores.slide("s3://b/a.svs").fetch():
            with pytest.raises(StoreError, match="fill the disk budget"):
                fetch(wait=False)
            cancel = threading.Event()
            cancelled = threads.submit(fetch, cancel)
            until(lambda: stores.is_short_of_room)
            cancel.set()
            assert isinstance(cancelled.exception(), Cancelled)
            waiting = threads.submit(fetch)
            until(lambda: stores.is_short_of_room)
            assert len(list(downloads.iterdir())) == 1
        assert waiting.result() == [300, 300]
    fake.instances["1.3"] = bytes(401)
    with pytest.raises(StoreError, match="larger than the disk budget"):
        fetch()
    assert not list(downloads.iterdir())


def test_a_stalled_download_is_cancelled_at_once_and_its_thread_ends(fake, stores, downloads):
    cancel, answer_now, was_let_go = threading.Event(), threading.Event(), []

    def stall(request, *answer):
        if is_download(request):
            cancel.set()
            was_let_go.append(answer_now.wait(10))
        return answer

    fake.objects["a.svs"], fake.tamper = bytes(3 << 20), stall
    with pytest.raises(Cancelled), stores.slide("s3://b/a.svs").fetch(cancel):
        pass
    assert not list(downloads.iterdir())
    answer_now.set()
    until(lambda: "cattctl-download" not in [thread.name for thread in threading.enumerate()])
    assert was_let_go == [True]


HOLD = """
import sys
from cattctl import Stores
with Stores(folder=sys.argv[1]).slide("s3://b/a.svs").fetch():
    print("held", flush=True)
    input()
"""


def test_a_download_is_private_and_is_swept_once_its_process_is_dead(fake, stores, downloads):
    put(fake, "a")
    with subprocess.Popen(
        [sys.executable, "-c", HOLD, downloads], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as run:
        try:
            assert run.stdout.readline() == b"held\n"
            (held,) = downloads.iterdir()
            assert held.stat().st_mode & 0o077 == 0
            (downloads / "mine").mkdir()
            stores.sweep()
            assert list(held.rglob("a.svs"))
        finally:
            run.kill()
    with stores.slide("s3://b/a.svs").fetch():
        assert not held.exists()
    assert list(downloads.iterdir()) == [downloads / "mine"]

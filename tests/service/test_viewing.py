"""What the server gives a report that zooms: whose tiles, for how long, and at what cost."""

import io
import os
import shutil
import threading
from contextlib import ExitStack
from pathlib import Path

import tifffile
from PIL import Image

from cattctl import Engine, Stores, report_thumbnail, served_report
from cattctl.engine.slides.isolation import decoders
from cattctl.service.http import views
from cattctl.service.http.reports import has_thumbnail
from cattctl.service.job import Job
from tests.engine.stores.parts import fake_store, use_s3
from tests.helpers import tissue, write_slide
from tests.service.parts import MODEL, SLIDE, STORED, until

CRASHES_ON_A_TILE = decoders.WORKER.replace(
    "; main()", "; import os; sys.modules[main.__module__].Worker.fill = lambda *_: os._exit(3); main()"
)


def get(client, job, name):
    return client.get(f"/reports/{job['id']}/-/{name}")


def opened(client, job):
    """Ask for the slide as the page does."""
    return until(lambda: (answer := get(client, job, "slide")).status_code != 202 and answer)


def tile_of(client, job):
    return get(client, job, "tiles/9/0_0.jpg")


def why_not(client, job):
    """Return why the report cannot zoom. It must still open, and no tile may come."""
    assert get(client, job, "report").status_code == 200
    assert tile_of(client, job).status_code in (409, 503)
    answer = opened(client, job)
    assert answer.status_code == 409 and "/" not in answer.json()["detail"]
    return answer.json()["detail"]


def as_stored(job):
    return Job(model="m", path=Path("a.svs"), folder=Path(), digest="", state="done", result=job["result"])


def scored(client, name="a.svs"):
    return client.ended(client.submit(name))


def test_only_the_served_report_holds_openseadragon(client):
    job = client.ended(client.submit(accession="<script>é", external_id="<header><script></script>"))
    page = get(client, job, "report")
    assert "&lt;script&gt;é" in page.text and page.text.count("<script>") == 2
    assert "openseadragon 6" in page.text and "default-src 'none'" in page.headers["Content-Security-Policy"]
    assert "seadragon" not in client.get(f"/v1/jobs/{job['id']}/files/report.html").text.lower()
    assert has_thumbnail(as_stored(job))
    assert max(Image.open(io.BytesIO(get(client, job, "thumbnail").content)).size) <= 240


def test_tiles_come_only_from_the_bytes_that_were_scored(client, root, tmp_path):
    job = scored(client)
    slide = root / "a.svs"
    assert opened(client, job).json()["levels"][-1] == 9
    tile = tile_of(client, job).content
    assert Image.open(io.BytesIO(tile)).format == "JPEG"
    assert get(client, job, "tiles/9/5_0.jpg").status_code == 422
    assert get(client, job, f"tiles/{'9' * 5000}/0_0.jpg").status_code == 422

    before = slide.stat()
    with slide.open("r+b") as file:  # in place, with the same size and time
        file.seek(before.st_size // 2)
        file.write(b"another")
    os.utime(slide, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "has changed" in why_not(client, job)

    slide.unlink()
    assert "no longer" in why_not(client, job)
    slide.symlink_to(shutil.copy(SLIDE, tmp_path / "outside.svs"))
    assert "not in a folder" in why_not(client, job)

    slide.unlink()
    shutil.copy(SLIDE, slide)  # as from a backup
    assert opened(client, job).status_code == 200 and tile_of(client, job).content == tile


def test_a_damaged_tile_costs_only_itself(client, root):
    slide = write_slide(root / "b.svs", tissue(1200, 700))
    with tifffile.TiffFile(slide) as tiff:
        start, length = tiff.pages[0].dataoffsets[0], tiff.pages[0].databytecounts[0]
    with slide.open("r+b") as file:
        file.seek(start)
        file.write(bytes(length))
    job = scored(client, "b.svs")
    assert opened(client, job).status_code == 200
    assert [get(client, job, f"tiles/11/{column}_0.jpg").status_code for column in (0, 1)] == [422, 200]


def test_an_upload_zooms_only_if_the_operator_keeps_it(serve, state):
    with serve(keep_uploads=True) as client:
        job = client.ended(client.upload())
        assert opened(client, job).status_code == tile_of(client, job).status_code == 200
    with serve() as client:
        assert "--keep-uploads" in why_not(client, job)
        assert "--keep-uploads" in why_not(client, client.ended(client.upload()))
        until(lambda: not list((state / "uploads").iterdir()))


def test_a_slide_in_a_store_is_fetched_again_and_gives_way_to_scoring(serve, tmp_path, monkeypatch):
    content = SLIDE.read_bytes()
    downloads = tmp_path / "downloads"
    stores = Stores(["s3://b"], folder=downloads, budget_gb=1.5 * len(content) / 1e9)
    with fake_store() as store, ExitStack() as running:
        use_s3(monkeypatch, tmp_path, store.environment)
        engine = running.enter_context(Engine(MODEL, threads=1, stores=stores))
        client = running.enter_context(serve({"m": engine}, stores=stores))
        store.objects |= {"a.svs": content, "b.svs": content}
        job = scored(client, "s3://b/a.svs")
        assert opened(client, job).status_code == tile_of(client, job).status_code == 200
        assert scored(client, "s3://b/b.svs")["result"]["tiles"]
        assert "disk budget" in why_not(client, job)
        store.objects["a.svs"] = content + b"another scan"
        assert "has changed" in why_not(client, job)
        del store.objects["a.svs"]
        assert "no longer" in why_not(client, job)
        until(lambda: not list(downloads.rglob("*.svs")))


def test_a_decoder_that_crashes_costs_one_view(client, monkeypatch):
    job = scored(client)
    with monkeypatch.context() as patch:
        patch.setattr(decoders, "WORKER", CRASHES_ON_A_TILE)
        assert opened(client, job).status_code == 200
        assert "crashed" in why_not(client, job)
    assert opened(client, job).status_code == tile_of(client, job).status_code == 200


def test_few_slides_are_open_and_few_tiles_wait(serve, monkeypatch):
    def open_views():
        return sum(thread.name.startswith("cattctl-view") for thread in threading.enumerate())

    with serve(open_slides=1) as client:
        first, second = scored(client), scored(client)
        monkeypatch.setattr(views, "IN_USE", 600)
        assert opened(client, first).status_code == 200
        assert opened(client, second).status_code == tile_of(client, second).status_code == 503
        monkeypatch.setattr(views, "IN_USE", 0)
        monkeypatch.setattr(views, "MOST_WAITING", 0)
        assert opened(client, second).status_code == 200
        assert "busy" in tile_of(client, second).json()["detail"]
        until(lambda: open_views() == 1)
        client.delete(f"/v1/jobs/{second['id']}").raise_for_status()
        until(lambda: open_views() == 0)
        assert opened(client, first).status_code == 200
        monkeypatch.setattr(views, "IDLE", 0)
        until(lambda: open_views() == 0)


def test_a_job_without_cells_says_why(client, gated, root):
    gated.gate.clear()
    (root / "empty.svs").touch()
    answer = client.submit("empty.svs")
    assert get(client, answer.json(), "report").status_code == 409
    gated.gate.set()
    job = client.ended(answer)
    assert "not that of a scored slide" in why_not(client, job)
    assert get(client, job, "thumbnail").status_code == 404 and not has_thumbnail(as_stored(job))
    assert "deleted" in opened(client, {"id": "0" * 32}).json()["detail"]


def test_a_report_of_the_release_opens_and_says_that_it_cannot_zoom():
    stored = STORED / "report-0.1.0/report.html"
    page = served_report(stored)
    assert "cannot zoom" in page.html and page.policy.startswith("sandbox")
    assert stored.read_text().partition("<header>")[2] in page.html
    assert Image.open(io.BytesIO(report_thumbnail(stored))).mode == "RGB"

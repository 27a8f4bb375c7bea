"""What a store may do wrong. No such slide is scored, and nothing is left on the disk."""

import json
import tracemalloc

import pytest
import requests

from cattctl import StoreError, dicomweb_session
from cattctl.engine.stores import dicomweb
from tests.engine.stores.parts import KEY, MODEL, SECRET, SESSION, SLIDE, fake_store, instances_in, is_download
from tests.formats import write_dicom
from tests.helpers import cattctl, codes, tissue

URL = "s3://b/a.svs"


@pytest.fixture
def filled(fake, tmp_path):
    fake.objects["a.svs"] = SLIDE.read_bytes()
    fake.instances = instances_in(write_dicom(tmp_path / "series", tissue(768, 512), 0.5))
    return fake


def assert_error(result, code, downloads):
    assert (result.status, codes(result), result.probabilities) == ("error", [code], None)
    assert not list(downloads.glob("*"))


@pytest.mark.parametrize("states_length", [True, False])
def test_a_cut_download_is_never_scored(filled, reader, downloads, states_length):
    def cut(request, status, headers, body):
        if not is_download(request):
            return status, headers, body
        return status, headers | {"Content-Length": len(body) if states_length else None}, body[:-12]

    assert reader.infer(URL).succeeded and reader.infer(filled.series).succeeded
    filled.tamper = cut
    for url in (URL, filled.series):
        assert_error(reader.infer(url), "store_down", downloads)


@pytest.mark.parametrize("after", ["HEAD", "GET"])
def test_an_object_that_changes_meanwhile_is_never_scored(filled, reader, downloads, after):
    def change(request, *answer):
        if request.command == after:
            filled.objects["a.svs"] = SLIDE.read_bytes()[:-1] + b"?"
        return answer

    filled.tamper = change
    assert_error(reader.infer(URL), "slide_changed", downloads)


def test_a_series_that_lacks_an_instance_or_gains_one_is_never_scored(filled, reader, downloads):
    filled.stated_count = 3
    assert_error(reader.infer(filled.series), "incomplete_series", downloads)
    filled.instances["1.2.3.9"] = None
    assert_error(reader.infer(filled.series), "incomplete_series", downloads)
    filled.instances["../../../up"] = filled.instances.pop("1.2.3.9")
    assert_error(reader.infer(filled.series), "incomplete_series", downloads)
    assert not any("up" in path for path in filled.downloads())

    def grow(request, *answer):
        if is_download(request):
            filled.instances["1.2.3.8"] = b"late"
        return answer

    del filled.instances["../../../up"]
    filled.stated_count, filled.tamper = None, grow
    assert_error(reader.infer(filled.series), "slide_changed", downloads)


def test_another_instance_than_the_one_asked_for_is_never_scored(filled, reader, downloads, tmp_path):
    others = instances_in(write_dicom(tmp_path / "another patient", tissue(768, 512, 1), 0.5))
    filled.instances = dict(zip(filled.instances, others.values(), strict=True))
    assert_error(reader.infer(filled.series), "incomplete_series", downloads)


def test_a_refusal_says_if_no_credentials_were_sent(filled, reader, monkeypatch):
    filled.tamper = lambda request, *answer: (403, {}, b"")
    assert "status 403" in reader.infer(URL).reasons[0].message
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"):
        monkeypatch.delenv(name)
    assert all("needs credentials" in reader.infer(url).reasons[0].message for url in (URL, filled.series))


@pytest.mark.parametrize(
    ("prefix", "status", "words"), [("in/", 503, "503"), ("in", 503, "503"), ("in/", 0, "no slide")]
)
def test_a_prefix_that_gives_no_list_leaves_no_result(fake, tmp_path, prefix, status, words):
    fake.tamper = lambda request, *answer: (status, {}, b"") if status else answer
    run = cattctl("infer", f"s3://b/{prefix}", "-m", MODEL, "-o", tmp_path / "out", "--no-isolate", status=1)
    assert words in run.stderr and not list(tmp_path.glob("out/*"))


def test_no_redirect_proxy_or_url_from_a_server_leads_to_another(filled, reader, stores, downloads, monkeypatch):
    with fake_store() as other:
        for name in ("http_proxy", "HTTP_PROXY"):
            monkeypatch.setenv(name, other.url)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        filled.retrieve_url = other.series
        assert reader.infer(filled.series).succeeded and reader.infer(URL).succeeded

        for is_redirected in (is_download, lambda request: True):

            def redirect(request, *answer, is_redirected=is_redirected):
                return (307, {"Location": other.url + request.path}, b"") if is_redirected(request) else answer

            filled.tamper = redirect
            for url in (URL, filled.series):
                assert_error(reader.infer(url), "store_refused", downloads)
        for place in ("s3://b/", f"{filled.url}/web"):
            with pytest.raises(StoreError, match="redirect"):
                stores.slides_in(place)
        with pytest.raises(requests.exceptions.InvalidURL):
            dicomweb_session(f"{filled.url}/web").get(other.series)
        assert not other.asked


def test_no_key_or_index_reaches_outside_the_download(fake, reader, stores, downloads, tmp_path):
    fake.objects = {"m.mrxs": b"m", "m/Slidedat.ini": b"FILE_0 = Data0.dat", "m/Data0.dat": b"0"}
    fake.objects |= dict.fromkeys(["m/../../../../up.svs", "m//up.svs", "m/..", "m/..\\up"], b"up")
    notices = []
    assert [slide.below for slide in stores.slides_in("s3://b", notify=notices.append)] == ["m.mrxs"]
    assert "m//up.svs" in notices[0]
    with stores.slide("s3://b/m.mrxs").fetch():
        assert not list(tmp_path.rglob("*up*"))
    assert len(fake.downloads()) == 3

    fake.objects["m/Slidedat.ini"] = f"FILE_0 = {SLIDE}".encode()
    result = reader.infer("s3://b/m.mrxs")
    assert (result.status, codes(result)) == ("rejected", ["unreadable"])
    assert "outside its own folder" in result.reasons[0].message


def test_credentials_and_names_stay_out_of_what_is_printed_and_written(filled, monkeypatch, tmp_path):
    def echo(request, *answer):
        said = json.dumps([request.path, dict(request.headers)])
        body = f"<Error><Code>{SESSION}</Code><Message>{said}</Message></Error>".encode()
        return (
            (403, {"Warning": said}, body)
            if is_download(request)
            else (answer[0], answer[1] | {"Warning": said}, answer[2])
        )

    monkeypatch.setenv("CATTCTL_DICOMWEB_URL", f"{filled.url}/web")
    monkeypatch.setenv("CATTCTL_DICOMWEB_TOKEN", "dummy-bearer")
    filled.objects["Jane Roe/a.svs"] = b"slide"
    filled.tamper = echo
    urls = ["s3://b/Jane Roe/a.svs", filled.series]
    run = cattctl("--debug", "infer", *urls, "-m", MODEL, "-o", tmp_path / "out", "--no-isolate", status=1)
    assert run.stdout.count("store_refused") == 2
    written = "".join(file.read_text() for file in (tmp_path / "out").rglob("*") if file.is_file())
    assert not [secret for secret in (KEY, SECRET, SESSION, "dummy-bearer", "Roe") if secret in run.output + written]
    for _, path, headers in filled.asked:
        assert ("dummy-bearer" in str(headers), KEY in str(headers)) == (path.startswith("/web"), path.startswith("/b"))


def test_a_rerun_downloads_only_what_has_changed_and_keeps_its_scores_while_the_store_is_down(filled, reader, tmp_path):
    def rerun():
        filled.asked.clear()
        (result,) = reader.infer_many([URL], output=tmp_path / "out", resume=True)
        (extracted,) = reader.extract_many([URL], tmp_path / "features")
        assert result.status == extracted.status or extracted.succeeded
        return result, len(filled.downloads())

    first, count = rerun()
    assert count == 2
    assert rerun() == (first, 0)
    filled.tamper = lambda request, *answer: (503, {}, b"")
    assert codes(rerun()[0]) == ["store_down"]
    filled.tamper = lambda request, *answer: answer
    assert rerun() == (first, 0)

    filled.objects["a.svs"] += b"more"
    second, count = rerun()
    assert (second.slide, count) == ("a", 2) and second.content_id != first.content_id
    assert [file.name for file in (tmp_path / "features").iterdir()] == ["a.h5"]
    filled.asked.clear()
    list(reader.extract_many([URL], tmp_path / "features", slide_mpp=0.4))
    assert len(filled.downloads()) == 1


def test_a_list_that_the_archive_cannot_give_whole_stops_the_command(filled, monkeypatch):
    monkeypatch.setattr(dicomweb, "PAGE", 1)
    assert "same page" in cattctl("infer", f"{filled.url}/web", "-m", MODEL, "--no-isolate", status=1).stderr


def test_memory_does_not_grow_with_the_slide(fake, stores):
    size = 40 << 20
    content = bytes(size)
    body = b"--edge\r\n\r\n" + content + b"\r\n--edge--"
    fake.objects["a.svs"], fake.instances["1.2.3.4"] = content, b""
    fake.tamper = lambda request, status, headers, sent: (
        (status, headers, body) if is_download(request) and "web" in request.path else (status, headers, sent)
    )
    for url in (URL, fake.series):
        slide = stores.slide(url)
        slide.version()
        tracemalloc.start()
        with slide.fetch() as path:
            _, peak = tracemalloc.get_traced_memory()
            tracemalloc.stop()
            assert sum(file.stat().st_size for file in path.parent.rglob("*") if file.is_file()) == size
        assert peak < size / 4

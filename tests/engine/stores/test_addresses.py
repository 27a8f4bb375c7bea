"""Which URLs may be asked, and with which credentials. Nothing here opens a connection."""

import pickle
import re
from pathlib import Path

import botocore
import botocore.session
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cattctl import Request, StoreError, Stores, UsageError, dicomweb_session
from cattctl.cluster import runner
from cattctl.cluster.shards import shard
from cattctl.engine.stores import s3_client
from cattctl.engine.stores.address import parse
from cattctl.engine.stores.multipart import only_part
from tests.engine.stores.parts import KEY, SECRET, use_s3
from tests.helpers import codes

SERIES = "/studies/1.2/series/3.4"
NAMED = ["s3://slides/lung", "http://127.0.0.1:8042/web/", "https://localhost/web"]


@pytest.mark.parametrize(
    "url", ["s3://slides/lung/a.svs", f"http://127.0.0.1:8042/web{SERIES}", f"HTTPS://LOCALHOST:443/web{SERIES}/"]
)
def test_a_slide_in_a_named_store_is_allowed(url):
    for stores in (Stores(NAMED), pickle.loads(pickle.dumps(Stores(NAMED)))):
        assert stores.slide(url).name in ("a", "3.4")
        with pytest.raises(StoreError, match="outside the allowed stores"):
            stores.slide("s3://slides/a.svs")


@pytest.mark.parametrize(
    ("url", "code"),
    [
        ("s3://slides/lung-private/a.svs", "store_not_named"),
        ("s3://slides2/lung/a.svs", "store_not_named"),
        ("s3://slides/Lung/a.svs", "store_not_named"),
        ("s3://slides/lung/../a.svs", "bad_url"),
        ("s3://slides/lung/..\\a.svs", "bad_url"),
        ("s3://slides/lung//a.svs", "bad_url"),
        ("s3://slides/lung/a.svs\n", "bad_url"),
        ("s3://key:secret@slides/lung/a.svs", "bad_url"),
        (f"http://127.0.0.1:8042/web2{SERIES}", "store_not_named"),
        (f"http://127.0.0.1:8043/web{SERIES}", "store_not_named"),
        (f"http://localhost/web{SERIES}", "store_not_named"),
        (f"https://localhost.localhost/web{SERIES}", "store_not_named"),
        (f"http://127.0.0.1:8042/web/../admin{SERIES}", "bad_url"),
        (f"http://127.0.0.1:8042/web/%2e%2e/admin{SERIES}", "bad_url"),
        (f"http://127.0.0.1:8042/web/..;/admin{SERIES}", "bad_url"),
        (f"http://127.0.0.1:8042@127.0.0.2/web{SERIES}", "bad_url"),
        (f"http://me:secret@127.0.0.1:8042/web{SERIES}", "bad_url"),
        (f"http://127.0.0.1:8042/web/tools?secret={SERIES}", "bad_url"),
        (f"http://127.0.0.1:8042/web/tools#{SERIES}", "bad_url"),
        ("http://127.0.0.1:8042/web/tools/reset", "bad_url"),
        (f"http://127.0.0.1:8042/web{SERIES}/instances/../../5.6", "bad_url"),
    ],
)
def test_any_other_url_is_refused_and_not_repeated(url, code):
    with pytest.raises(StoreError) as caught:
        Stores(NAMED).slide(url)
    assert caught.value.code == code
    assert "secret" not in str(caught.value)


def test_an_address_is_taken_as_a_viewer_shows_it_but_not_without_its_uid():
    base = "https://localhost/web"
    for view in ("metadata", "metadata/", "instances", "instances/5.6", "instances/5.6/frames/1/rendered"):
        assert Stores().slide(f"{base}{SERIES}/{view}").url == base + SERIES
    assert str(parse(f"{base}/studies/1.2/metadata")) == f"{base}/studies/1.2"
    for ending in ("/studies", "/studies/1.2/series/"):
        with pytest.raises(StoreError, match="Add the UID"):
            parse(base + ending)


def test_a_bad_url_gets_a_result_that_does_not_repeat_it(fake, reader, tmp_path):
    with_password = fake.series.replace("//", "//me:secret@") + "?secret"
    for url in (with_password, Path("s3://b/a.svs")):
        result = reader.infer(url, output=tmp_path / "out")
        assert (result.slide.startswith("bad address"), result.status, codes(result)) == (True, "rejected", ["bad_url"])
    assert not any(b"secret" in file.read_bytes() for file in (tmp_path / "out").glob("*/*"))
    assert not fake.asked


def test_a_url_reaches_a_shard_and_a_ray_worker_as_it_is():
    requests = [Request("s3://slides/lung/a.svs"), Request(f"https://localhost/web{SERIES}")]
    shared_out = [request for number in (1, 2) for request in shard(requests, number, 2)]
    assert {runner._with_absolute_paths(request) for request in shared_out} == set(requests)


def test_s3_credentials_come_from_the_environment_or_a_file_and_from_nowhere_else(monkeypatch, tmp_path, fake):
    sources = s3_client.credential_sources(botocore.session.Session())
    assert [source.METHOD for source in sources] == ["env", "shared-credentials-file", "config-file"]
    assert s3_client.connect().meta.config.defaults_mode in (None, "legacy")

    use_s3(monkeypatch, tmp_path, {"AWS_ENDPOINT_URL": fake.url, "AWS_PROFILE": "lab", "AWS_REGION": "north"})
    (tmp_path / "aws-credentials").write_text(f"[lab]\naws_access_key_id = {KEY}\naws_secret_access_key = dummy\n")
    Stores().slides_in("s3://b/")
    assert re.search(f"Credential={KEY}/.*/north/s3/", fake.asked[0][2]["Authorization"])

    use_s3(monkeypatch, tmp_path, {"AWS_ENDPOINT_URL": fake.url})
    (tmp_path / "aws-config").write_text("[default]\naws_access_key_id = other\naws_secret_access_key = dummy\n")
    Stores().slides_in("s3://b/")
    assert "Credential=other/" in fake.asked[-1][2]["Authorization"]


@pytest.mark.parametrize(
    ("settings", "config", "words"),
    [
        ({"AWS_ENDPOINT_URL": "", "AWS_ENDPOINT": "http://127.0.0.1:9"}, "", "^AWS_ENDPOINT is not read"),
        ({"AWS_ENDPOINT_URL": ""}, "[default]\ns3 =\n  endpoint_url = http://127.0.0.1:9", "profile's s3 is not read"),
        ({"AWS_ENDPOINT_URL": "127.0.0.1:9"}, "", "whole http"),
        ({"AWS_PROFILE": "absent"}, "", "AWS_PROFILE"),
        ({"AWS_SECRET_ACCESS_KEY": ""}, "", "only one of"),
        ({"AWS_SECRET_ACCESS_KEY": f"{SECRET}\r"}, "", "line break"),
        ({"AWS_REGION": "north pole"}, "", "region"),
        ({}, SECRET, "malformed"),
    ],
)
def test_s3_settings_that_cannot_work_are_refused_before_any_request(monkeypatch, tmp_path, settings, config, words):
    good = {"AWS_ENDPOINT_URL": "http://127.0.0.1:9", "AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
    use_s3(monkeypatch, tmp_path, good | settings)
    (tmp_path / "aws-config").write_text(config)
    with pytest.raises(UsageError, match=words) as caught:
        Stores(["s3://b"])
    assert SECRET not in str(caught.value)


def test_an_archive_s_credentials_are_for_that_archive_alone(monkeypatch, tmp_path):
    file = tmp_path / "credentials.toml"
    file.write_text('["https://localhost"]\ntoken = "wide"\n["https://localhost/web"]\ntoken = "near"\n')
    monkeypatch.setenv("CATTCTL_DICOMWEB_CREDENTIALS", str(file))
    monkeypatch.setenv("CATTCTL_DICOMWEB_URL", "http://127.0.0.1:8042/web")
    monkeypatch.setenv("CATTCTL_DICOMWEB_TOKEN", "variable")
    expected = {
        "https://localhost/web": "Bearer near",
        "https://localhost/web2": "Bearer wide",
        "http://localhost/web": None,
        "http://127.0.0.1:8042/web/": "Bearer variable",
        "http://127.0.0.1:8043/web": None,
    }
    assert {url: dicomweb_session(url).headers.get("Authorization") for url in expected} == expected


@pytest.mark.parametrize(
    "text",
    [
        "token = secret",
        'token = "secret"',
        '["https://localhost"]\ntoken = "secret\\n"',
        '["https://localhost"]\npassword = "secret"',
        '["https://localhost"]\nsecret = "x"',
        '["https://me:secret@localhost"]',
    ],
)
def test_bad_credentials_are_refused_and_not_repeated(text, monkeypatch, tmp_path):
    (tmp_path / "credentials.toml").write_text(text)
    monkeypatch.setenv("CATTCTL_DICOMWEB_CREDENTIALS", str(tmp_path / "credentials.toml"))
    with pytest.raises(UsageError, match="CATTCTL_DICOMWEB_CREDENTIALS") as caught:
        dicomweb_session("https://localhost")
    assert "secret" not in str(caught.value)


pieces = st.lists(st.sampled_from([b"\r\n", b"--", b"-", b"dg", b"x", b"\r\n\r\n", b"\r\n--edg"]), max_size=20)


@given(pieces.map(b"".join), st.sampled_from([b"", b"\r\n", b"hello\r\n"]), st.booleans(), st.integers(1, 40))
def test_a_part_is_whole_however_it_arrives_and_is_refused_wherever_it_is_cut(content, preamble, has_headers, size):
    body = preamble + b"--edge\r\n" + (b"A: b\r\n" if has_headers else b"") + b"\r\n" + content + b"\r\n--edge--"

    def read(body):
        return b"".join(only_part((body[at : at + size] for at in range(0, len(body), size)), b"edge"))

    assert read(body) == read(body + b"\r\n") == content
    for spoiled in [body[:length] for length in range(len(body))] + [body[:-2] + b"\r\n\r\nmore\r\n--edge--"]:
        with pytest.raises(ValueError, match="The body"):
            read(spoiled)

"""What the server turns away."""

import os
import shutil
import socket
import sys

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from schemathesis import checks

from cattctl.service.http import uploads
from tests.helpers import cattctl
from tests.service.parts import MODEL, SLIDE, TOKEN, until


def begin_upload(client, length):
    """Only its headers."""
    connection = socket.create_connection((client.base_url.host, client.base_url.port), timeout=60)
    connection.sendall(
        f"POST /v1/uploads?name=a HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode()
    )
    return connection


def test_with_a_token_every_route_but_the_probes_needs_it(serve):
    with serve(token=TOKEN) as client:
        right = {"Authorization": f"Bearer {TOKEN}", "Host": "pathology.example"}
        routes = client.get("/openapi.json", headers=right).json()["paths"] | {"/openapi.json": ["get"]}
        for wrong in (b"", b"Bearer", b"Bearer \xe9", f"Bearer {TOKEN}x", f"Bearer {TOKEN[:-1]}", f"Basic {TOKEN}"):
            for route, method in [(path, each) for path, methods in routes.items() for each in methods]:
                status = client.request(method, route, headers={"Authorization": wrong} if wrong else {}).status_code
                assert status == (200 if route in ("/healthz", "/readyz") else 401)
        client.headers.update(right)
        assert client.ended(client.submit())["result"]["status"] == "review"


def test_without_a_token_no_web_page_can_use_it(client, gated):
    pages = [{"Origin": "https://other.example"}, {"Origin": "null"}, {"Sec-Fetch-Site": "cross-site"}]
    for headers in (*pages, {"Host": "rebound.example:8000"}, {"Host": "127.0.0.1.rebound.example"}):
        assert client.post("/v1/uploads?name=a.svs", content=SLIDE.read_bytes(), headers=headers).status_code == 403
        assert client.get("/v1/models", headers=headers).status_code == 403
    for headers in ({"Host": "localhost:8000"}, {"Host": "[::1]:8000"}, {"Sec-Fetch-Site": "none"}):
        assert client.get("/v1/models", headers=headers).is_success
    assert not gated.started


def test_a_path_outside_the_root_is_refused_however_it_is_spelt(client, root, tmp_path):
    (beside := tmp_path / "root2").mkdir()
    shutil.copy(SLIDE, outside := beside / "b.svs")
    for link, target in {"link.svs": outside, "folder": beside, "loop": root / "loop", "m/Data.dat": outside}.items():
        (root / link).parent.mkdir(exist_ok=True)
        (root / link).symlink_to(target)
    (root / "m.mrxs").write_text("one of its parts is outside")
    dots = "../root2/b.svs", f"{root}/../root2/b.svs", "../root2/absent.svs", "folder/../root2/b.svs"
    for path in (outside, *dots, "link.svs", "folder/b.svs", "loop/../link.svs", "m.mrxs"):
        assert client.submit(path).status_code == 403, path
    os.mkfifo(root / "pipe.svs")
    for path in ("absent.svs", "pipe.svs", "loop", "a\0.svs", "a" * 300, "a" * 5000, ""):
        assert client.submit(path).status_code == 422, path
    assert client.submit(root / "m/../a.svs").status_code == 202


def test_with_no_root_only_uploads_are_taken(serve, root):
    with serve(roots=[]) as client:
        assert (client.submit(root / "a.svs").status_code, client.upload().status_code) == (403, 202)


def test_an_oversized_body_is_refused_before_it_is_sent_or_as_it_passes_the_limit(serve, state):
    slide = SLIDE.read_bytes()
    with serve(max_upload=len(slide)) as client:
        with begin_upload(client, 10**12) as connection:
            assert connection.recv(12) == b"HTTP/1.1 413"
        assert client.upload(slide + b"!").status_code == client.upload(iter([slide, b"!"])).status_code == 413
        assert client.post("/v1/jobs", content=iter([b" " * 64_001])).status_code == 413
        assert not any(state.glob("uploads/*"))
        assert client.upload(iter([slide[:9], slide[9:]])).status_code == 202


def test_an_upload_holds_a_place_in_the_queue_until_it_is_dropped_or_silent(serve, state, monkeypatch):
    with serve(max_queue=1) as client:
        with begin_upload(client, 100):
            until(lambda: any(state.glob("uploads/*")))
            with begin_upload(client, 100) as second:
                assert second.recv(12) == b"HTTP/1.1 429"
        until(lambda: client.get("/readyz").is_success)
        monkeypatch.setattr(uploads, "SILENCE", 0.05)
        with begin_upload(client, 100) as silent:
            assert silent.recv(12) == b"HTTP/1.1 408"
        assert client.get("/readyz").is_success and until(lambda: not any(state.glob("uploads/*")))


def test_a_request_that_makes_no_sense_says_why(client):
    headers = {"Content-Type": "application/json"}
    answers = [
        *(client.upload(name=name) for name in ("../a.svs", "a\n.svs", "é" * 101, "a.mrxs", "")),
        client.upload(b""),
        client.upload(b"[Virtual Microscope Specimen]\nImageFile=../../other.jpg\n"),
        client.upload(slide_mpp="nan"),
        client.upload(key="k" * 201),
        client.submit(mpp=0.5),
        client.submit(slide_mpp=True),
        client.submit(external_id="x" * 201),
        *(
            client.post("/v1/jobs", content=body, headers=headers)
            for body in (rb'{"path": "\ud800"}', rb'{"\ud800": 1}', b'{"path": "a.svs", "slide_mpp": NaN}', b"{")
        ),
    ]
    assert [(x.status_code, type(x.json()["detail"])) for x in answers] == [(422, str)] * len(answers)
    assert client.post("/v1/uploads?name=a.svs", files={"file": b"slide"}).status_code == 415


def test_a_failing_disk_is_no_fault_of_the_client(client, state):
    (state / "uploads").write_text("in the way")
    assert client.upload().status_code == 503 and client.submit().status_code == 202


def test_schemathesis_finds_no_server_error(serve):
    with serve(max_queue=1000) as client:
        job = client.ended(client.submit())
        schema = schemathesis.openapi.from_url(str(client.base_url.join("/openapi.json")))
        operations, statuses = [operation.ok() for operation in schema.get_all_operations()], set()
        # Deleting comes last, or the other operations would find no job.
        for operation in sorted(operations, key=lambda each: (each.method == "delete", each.path.endswith("{id}"))):
            modes = [operation.as_strategy(mode) for mode in schemathesis.GenerationMode]

            @settings(max_examples=25, suppress_health_check=list(HealthCheck))
            @given(st.one_of(modes[: 2 if "{" in operation.path or operation.method == "post" else 1]), st.booleans())
            def fuzz(case, is_real):
                if is_real and case.path_parameters:  # chance alone would find no job and no slide
                    case.path_parameters["id"] = job["id"]
                if is_real and isinstance(case.body, dict):
                    case.body |= {"path": "a.svs", "model": "m"}
                wanted = [checks.not_a_server_error, checks.status_code_conformance, checks.response_schema_conformance]
                statuses.add(case.call_and_validate(checks=wanted).status_code)

            fuzz()
        assert len(operations) == 15 and statuses >= {200, 202, 404, 409, 422}


@pytest.mark.parametrize(
    ("options", "token", "message"),
    [
        (["--no-token", "--host", "0.0.0.0"], None, "Other machines could reach"),
        (["--no-token", "--host", ""], None, "Other machines could reach"),
        (["--no-token", "--token-file", __file__], None, "cannot be used with --no-token"),
        ([], "", "at least 16"),
        ([], "short", "at least 16"),
        (["--model", "other/model.catt"], None, "Rename one"),
        (["--callback", "file:///results"], None, "http://"),
        (["--callback", "http://user:secret@localhost/"], None, "CATTCTL_CALLBACK_TOKEN"),
        (["--keep-days", "nan"], None, "not a finite number"),
    ],
)
def test_unsafe_settings_stop_it_before_it_starts(options, token, message, state):
    done = cattctl(
        "serve", "-m", "absent/model.catt", "--state", state, *options, env={"CATTCTL_TOKEN": token}, status=2
    )
    assert message in done.stderr and not state.exists()


def test_it_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert ".[serve]" in cattctl("serve", "-m", MODEL, status=1).stderr

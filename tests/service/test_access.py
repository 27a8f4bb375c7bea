"""Named tokens, sessions and links: what each opens, and what is recorded of it."""

import io
import json
import logging
import os
import re
import stat
import sys
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cattctl import UsageError
from cattctl.cli import console
from cattctl.service import logs
from cattctl.service.http import passes
from cattctl.service.http.access import Access, BadLink
from cattctl.service.http.tokens import Token, Tokens
from tests.helpers import cattctl
from tests.service.parts import MODEL, access_by, audit

LIS, ANA = "the-laboratory's-token", "the-pathologist's-token"
JOB, OTHER = "a" * 32, "b" * 32


def bearer(secret):
    return {"Authorization": f"Bearer {secret}"}


def actions(state):
    lines = [json.loads(line) for line in (state / "actions.jsonl").read_text().splitlines()]
    return [(line["action"], line["job"], line["by"], line["via"]) for line in lines]


def fault_of(access, link, job=JOB):
    try:
        access.by_link(job, link.path.split("/")[2])
    except BadLink as error:
        return str(error)


@pytest.fixture
def tokens(tmp_path):
    (file := tmp_path / "tokens").write_text(f"lis {LIS}\nana {ANA}\n")
    return file


@pytest.fixture
def access(tokens, state):
    state.mkdir()
    return access_by(tokens, state)


@pytest.fixture
def later(monkeypatch):
    now = time.time()
    return lambda hours: monkeypatch.setattr(passes.time, "time", lambda: now + 3600 * hours)


@given(st.from_regex(r"[!-~]{16,40}", fullmatch=True), st.sampled_from(["", "\n", "\r\n", " \n\n"]))
def test_a_file_of_one_token_is_read_as_it_always_was(secret, end):
    (read := Tokens()).load(f"{end} {secret}{end}", "the file")
    assert read.current() == [Token("default", secret)]


def test_neither_a_name_nor_a_comment_becomes_a_token(access, tokens):
    tokens.write_text(f"{LIS}\nana.silva@lab.example \n")
    assert (access.by_token(LIS).name, access.by_token("ana.silva@lab.example")) == ("default", None)
    tokens.write_text(f"#{LIS}\n")
    assert access.tokens.current() == []


def test_a_file_may_have_names_comments_and_the_marks_of_windows(tokens):
    tokens.write_text(f"\ufeff# Who may\r\n\r\nlis\t{LIS}\r\n#old {LIS}2\r\nZoë.Ng@lab  {ANA} \r\n", "utf-8")
    (read := Tokens()).follow(tokens)
    assert read.current() == [Token("lis", LIS), Token("Zoë.Ng@lab", ANA)]


@pytest.mark.parametrize("text", [f"{LIS} lis", f"Ana Silva {LIS}", f"a {LIS}\nb {LIS}", f"a {LIS}é", f"# a {LIS}", ""])
def test_a_wrong_line_is_refused_without_being_quoted(text):
    with pytest.raises(UsageError, match=r"line \d|there are none") as refusal:
        Tokens().load(text, "the file")
    assert LIS not in str(refusal.value)


def test_a_change_to_the_file_counts_at_once_even_beside_a_wrong_line(access, tokens):
    tokens.write_text(f"ana {ANA}\nbo short\n")
    assert (access.by_token(LIS), access.by_token(ANA).name) == (None, "ana")
    tokens.unlink()
    assert (access.by_token(LIS), access.by_token(ANA).name) == (None, "ana")
    tokens.touch()
    assert access.by_token(ANA) is None and access.by_token("") is None


def test_tokens_from_a_pipe_are_read_once(state):
    reading, writing = os.pipe()
    os.write(writing, LIS.encode())
    os.close(writing)
    access = access_by(state / f"/dev/fd/{reading}", state)
    assert access.by_token(LIS).name == "default"
    os.close(reading)


def test_a_link_outlasts_a_restart_but_not_its_time(access, tokens, state, later):
    link = access.new_link(JOB, access.by_token(ANA), days=1)
    restarted = access_by(tokens, state)
    later(23.9)
    assert fault_of(restarted, link) is None and fault_of(restarted, link, OTHER) == "altered"
    later(24.1)
    assert fault_of(restarted, link) == "expired"
    assert stat.S_IMODE((state / "signing-key").stat().st_mode) == 0o600


def test_a_link_with_any_character_changed_is_refused(access):
    key = access.new_link(JOB, access.by_token(ANA)).path.split("/")[2]
    changed = {key[:place] + new + key[place + 1 :] for place in range(len(key)) for new in ("", "0", ".", "é")}
    changed |= {key[:-1] + chr(code) for code in range(33, 127)} | {key + "=", ""}
    for each in changed - {key}:
        with pytest.raises(BadLink, match="altered"):
            access.by_link(JOB, each)


def test_links_end_by_their_job_their_token_or_the_key(access, tokens, state):
    ana, lis = access.by_token(ANA), access.by_token(LIS)
    first, other = access.new_link(JOB, ana), access.new_link(OTHER, lis)
    access.revoke_links(JOB, lis)
    second = access.new_link(JOB, ana)
    assert [fault_of(access_by(tokens, state), link) for link in (first, second)] == ["revoked", None]
    tokens.write_text(f"lis {LIS}\nana {ANA}-new\n")
    assert (fault_of(access, second), fault_of(access, other, OTHER)) == ("revoked", None)
    (state / "signing-key").unlink()
    assert fault_of(access, other, OTHER) == "altered"


def test_a_revocation_is_kept_for_as_long_as_it_matters_and_damage_to_it_opens_nothing(access, state, later):
    ana = access.by_token(ANA)
    link = access.new_link(JOB, ana)
    access.revoke_links(JOB, ana)
    access.end_session({access.cookie_name: access.new_session(ana)})
    later(13)
    access.revoke_links(OTHER, ana)
    assert fault_of(access, link) == "revoked" and len(json.loads((state / "revoked.json").read_text())) == 2
    (state / "revoked.json").write_text("{")
    with pytest.raises(OSError, match="is damaged"):
        fault_of(access, link)


def test_the_server_s_own_links_need_its_address(access, state):
    assert access.public_link(JOB, by="hl7") is None
    url = Access(state, access.tokens, "https://lab.example/ai").public_link(JOB, by="hl7")
    key = re.fullmatch(rf"https://lab.example/ai/reports/{JOB}/([\w.-]+)/report", url)[1]
    assert access.by_link(JOB, key).via == "link" and actions(state) == [("linked", JOB, "hl7", "server")]


def test_a_session_ends_in_time_and_no_link_can_stand_for_one(access, later):
    ana = access.by_token(ANA)
    session = access.new_session(ana)
    assert access.by_session({access.cookie_name: access.new_link(JOB, ana).path.split("/")[2]}) is None
    later(11.9)
    assert access.by_session({access.cookie_name: session}).name == "ana"
    later(12.1)
    assert access.by_session({access.cookie_name: session}) is None


def test_a_session_opens_only_pages_and_ends_with_its_token_or_on_signing_out(serve, tokens):
    with serve(token=tokens) as client:
        assert client.get("/worklist").status_code == 401
        assert client.post("/sign-in", data={"token": ANA[:-1]}).status_code == 403
        foreign = {"Sec-Fetch-Site": "same-site"}
        assert client.post("/sign-in", data={"token": ANA}, headers=foreign).status_code == 403 and not client.cookies
        for back in ("//other.example", "https://other.example", "worklist\r\nA: b", "\\\\other.example"):
            answer = client.post("/sign-in", data={"token": f" {ANA}\n", "back": back})
            assert answer.headers["Location"] == "worklist"
        cookie, *attributes = answer.headers["Set-Cookie"].split("; ")
        assert attributes == ["HttpOnly", "SameSite=Lax"] and ANA not in cookie
        assert client.get("/worklist").is_success
        assert client.submit().status_code == client.get("/v1/models").status_code == 401
        assert client.post(f"/worklist/{JOB}/link", headers=foreign).status_code == 403

        client.post("/sign-out")
        assert not client.cookies and client.get("/worklist", headers={"Cookie": cookie}).status_code == 401
        answer = client.post("/sign-in", data={"token": ANA}, headers={"X-Forwarded-Proto": "https"})
        cookie, *attributes = answer.headers["Set-Cookie"].split("; ")
        assert "Secure" in attributes and client.get("/worklist", headers={"Cookie": cookie}).is_success
        tokens.write_text(f"lis {LIS}\n")
        assert client.get("/worklist", headers={"Cookie": cookie}).status_code == 401


def test_a_link_opens_one_report_and_each_step_is_recorded_by_name(serve, tokens, state, gated):
    with serve(token=tokens) as client:
        client.headers.update(bearer(LIS))
        job = client.ended(client.submit())["id"]
        gated.gate.clear()
        other = client.job(client.submit())["id"]
        assert client.post(f"/v1/jobs/{job}/links?days=8").status_code == 422
        link = client.post(f"/v1/jobs/{job}/links?days=1", headers=bearer(ANA)).json()
        folder = "/" + link["path"].removesuffix("/report")

        del client.headers["Authorization"]
        report = client.get(link["url"])
        assert report.is_success and report.headers["Referrer-Policy"] == "no-referrer" and not client.cookies
        assert client.get(link["url"]).is_success and client.get(f"{folder}/thumbnail").is_success
        refused = [
            client.get(link["url"].replace(job, other)),
            client.get(f"/reports/{job}/-/report"),
            client.get(f"{folder}/result.json"),
            client.get(f"{folder}/%2e%2e/%2e%2e/%2e%2e/v1/jobs/{job}"),
            client.get(f"/v1/jobs/{job}", headers=bearer(folder.split("/")[-1])),
            client.post(link["url"]),
            client.get(folder[:-9]),
        ]
        assert [answer.status_code for answer in refused] == [403, 401, 404, 404, 401, 401, 403]

        client.post(f"/v1/jobs/{job}/revoke-links", headers=bearer(LIS))
        assert "This link was withdrawn" in client.get(link["url"]).text
        client.post(f"/v1/jobs/{other}/cancel", headers=bearer(ANA))
        client.delete(f"/v1/jobs/{job}", headers=bearer(ANA))
    assert actions(state) == [
        ("submitted", job, "lis", "token"),
        ("submitted", other, "lis", "token"),
        ("linked", job, "ana", "token"),
        ("opened", job, "ana", "link"),
        ("revoked_links", job, "lis", "token"),
        ("cancelled", other, "ana", "token"),
        ("deleted", job, "ana", "token"),
    ]
    assert [(line["job"], line["submitter"]) for line in audit(state)] == [(job, "lis"), (other, "lis")]


def test_an_action_that_cannot_be_recorded_goes_to_the_server_s_log(access, state, caplog):
    (state / "actions.jsonl").mkdir()
    access.by_token(ANA).did("deleted", JOB)
    assert f'"action": "deleted", "job": "{JOB}", "by": "ana"' in caplog.text


def test_without_a_token_the_pages_open_on_this_machine_and_for_no_other_site(client):
    own = {"Sec-Fetch-Site": "same-origin", "Origin": "null"}
    assert client.get("/worklist").is_success
    assert client.post(f"/worklist/{JOB}/link", headers=own).status_code == 404
    assert client.post(f"/v1/jobs/{JOB}/cancel", headers=own).status_code == 403
    for headers in ({"Sec-Fetch-Site": "cross-site"}, {"Origin": "null"}, {**own, "Host": "rebound.example"}):
        for path in ("/worklist", f"/reports/{JOB}/-/report"):
            assert client.get(path, headers=headers).status_code == 403
    click = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-User": "?1", "Sec-Fetch-Dest": "document"}
    assert client.get("/worklist", headers=click).is_success
    refused = [
        client.get("/v1/jobs", headers=click),
        client.post(f"/worklist/{JOB}/link", headers=click),
        client.get("/worklist", headers=click | {"Sec-Fetch-Dest": "iframe"}),
        client.get("/worklist", headers=click | {"Host": "rebound.example"}),
    ]
    assert {answer.status_code for answer in refused} == {403}


def test_refusals_are_logged_with_nothing_that_the_client_wrote_and_a_flood_hides_none(serve, tokens, caplog):
    with serve(token=tokens) as client:
        client.get("/reports/Doe/Doe/tiles/1.jpg", headers={"X-Forwarded-For": "Doe"})
        client.post("/v1/uploads?name=Doe.svs", headers=bearer("Doe") | {"X-Forwarded-For": "192.0.2.7"})
        for _ in range(2 * logs.MOST_LINES):
            client.get("/Doe")
        client.get("/v1/jobs/Doe/files/Doe/a.png", headers=bearer(LIS))
    lines = [record.message for record in caplog.records if record.name.endswith("refusals")]
    assert lines == [
        "Refused GET /reports/{id}/{key}/{name} with 403, from an unknown address, not identified.",
        "Refused POST /v1/uploads with 401, from 192.0.2.7, not identified.",
        *["Refused GET (unknown route) with 401, from 127.0.0.1, not identified."] * (logs.MOST_LINES - 2),
        "Refused GET /v1/jobs/{id}/files/{name} with 404, from 127.0.0.1, token lis.",
    ]


def test_the_lines_that_a_flood_leaves_out_are_counted(monkeypatch, caplog):
    monkeypatch.setattr(logs, "MOST_LINES", 2)
    ends = []
    monkeypatch.setattr(logs.threading.Timer, "start", lambda timer: ends.append(lambda: timer.function(*timer.args)))
    limit = logs.FloodLimit()
    assert [limit.allows("this") for _ in range(5)] == [True, True, False, False, False]
    (end,) = ends
    end()
    assert "3 more lines about this" in caplog.text and limit.allows("this")


def test_a_server_s_notice_is_one_line_with_its_time_and_level(capsys):
    console.show_notices(logging.INFO)
    with console.timed_notices():
        logging.getLogger("cattctl.service").warning("Skipped %s.", "a\nb.svs")
    logging.getLogger("cattctl.service").warning("Plain again.")
    timed = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}\+00:00 WARNING Skipped a b.svs.\n"
    assert re.fullmatch(timed + "Plain again.\n", capsys.readouterr().err)


@pytest.mark.skipif(sys.platform != "linux", reason="It needs /dev/full")
def test_a_request_is_answered_although_its_refusal_cannot_be_logged(client, monkeypatch):
    console.show_notices(logging.INFO)
    with Path("/dev/full").open("wb", buffering=0) as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", io.TextIOWrapper(full, write_through=True))
        assert client.get(f"/v1/jobs/{JOB}").status_code == 404


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--public-url", "lab.example"], "must be like"),
        (["--public-url", "https://user:secret@lab.example"], "no password"),
        (["--public-url", "https://lab.example/a?b=c"], "or query"),
        (["--public-url", "https://lab.example", "--no-token"], "a token is needed"),
        (["--link-days", "366"], "at most 365"),
    ],
)
def test_wrong_settings_for_links_stop_it_before_it_starts(options, message, state):
    assert message in cattctl("serve", "-m", MODEL, "--state", state, *options, status=2).stderr

"""The worklist, and the way from it to the cells, in Chromium."""

import re
import shutil
import threading
import time
from contextlib import closing, contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect

from cattctl import Model, Reason, Result, Runtime, Seconds
from cattctl.service.http import worklist
from cattctl.service.job import Job
from cattctl.service.state import SERVICE_DATABASE
from cattctl.service.store import Store
from tests.service.parts import STORED, TOKEN, until
from tests.service.zooming import write_marked_slide, zoom_to_full_power

ODD = "Zoë 李|^~\\&\n\"'></td><script>alert(1)</script><img src=x onerror=alert(2)>{{ 7 * 7 }}"
PREFIX = "/lab/ai"

expect.set_options(timeout=60_000)


def failed(accession, status, hours_ago=0, priority="routine", text="a"):
    """A job that has ended. It has no picture, so it needs no files."""
    runtime = Runtime(backend="cpu", precision="fp32")
    result = Result(
        slide=text,
        status=status,
        reasons=[Reason("x", text)],
        model=Model("m", ""),
        runtime=runtime,
        seconds=Seconds(1),
    )
    return Job(
        model=text,
        path=Path("a.svs"),
        folder=Path("results/x", text.replace("/", "")),
        digest="",
        accession=accession,
        priority=priority,
        state="done",
        created=time.time() - 3600 * hours_ago,
        finished=time.time(),
        result=result.to_dict(),
    )


def store(state, *jobs):
    with closing(Store(state / SERVICE_DATABASE)) as stored:
        stored.add(*jobs)


@contextmanager
def proxy_to(client):
    """Serve the service under PREFIX, as a reverse proxy does. It yields its address and the requests that it saw."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append((self.path, self.headers))
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            headers = {name: value for name, value in self.headers.items() if name != "Host"}
            url = client.base_url.join(self.path.removeprefix(PREFIX))
            answer = upstream.handle_request(httpx.Request(self.command, url, headers=headers, content=body))
            self.send_response_only(answer.status_code)
            for name, value in answer.headers.multi_items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(answer.read())

        do_POST = do_GET

    seen = []
    with httpx.HTTPTransport(verify=False) as upstream, ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.02]).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}{PREFIX}/", seen
        finally:
            proxy.shutdown()


@contextmanager
def visitor(browser, site):
    """A new browser profile. The test fails if a page breaks its policy, opens an alert, or asks another site."""
    with browser.new_context(viewport={"width": 1280, "height": 900}, reduced_motion="reduce") as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda x: x.url.startswith((site, "data:", "blob:")) or faults.append(x.url))
        yield page
    assert not faults


def sign_in(page):
    page.get_by_label("Your token").fill(TOKEN)
    page.get_by_role("button", name="Sign in").click()


def find(page, text):
    page.get_by_label("Accession number").fill(text)
    with page.expect_navigation():
        page.keyboard.press("Enter")


def test_from_an_accession_number_to_the_cells_and_on_by_a_link(browser, serve, state, root):
    store(state, failed("S26-1041", "error"), failed("S26-10420", "rejected"))
    write_marked_slide(root / "marked.tiff")
    with serve(token=TOKEN) as client, proxy_to(client) as (site, seen):
        client.headers["Authorization"] = f"Bearer {TOKEN}"
        job = client.ended(client.submit("marked.tiff", accession="S26-1042"))
        tiles = client.get(f"/v1/jobs/{job['id']}/files/tiles.geojson").text
        expired = client.post(f"/v1/jobs/{job['id']}/links", params={"days": 1e-9}).json()["path"]

        with visitor(browser, site) as page:
            page.goto(site)
            sign_in(page)
            expect(page.locator("#jobs .name")).to_have_text(["S26-1041", "S26-10420", "S26-1042"])
            assert [cookie["path"] for cookie in page.context.cookies()] == [PREFIX]
            find(page, " s26-1042 ")
            expect(page.locator("#jobs .name")).to_have_text(["S26-1042"])
            expect(page.locator("#jobs .prediction b")).to_have_text(job["result"]["prediction"])
            expect(page.locator("#jobs img")).not_to_have_js_property("naturalWidth", 0)
            page.get_by_role("link", name="S26-1042").click()
            zoom_to_full_power(page, tiles)
            page.go_back()
            page.get_by_role("button", name="Share").click()
            expect(page.locator("#link")).to_contain_text(site)
            link = page.locator("#link").inner_text()

        with visitor(browser, site) as page:
            folder = link.removesuffix("/report")
            with page.expect_response(lambda answer: answer.url.startswith(f"{folder}/tiles/")) as tile:
                page.goto(link)
                page.click("#full")
            assert tile.value.ok
            altered = folder[:-1] + ("A" if folder[-1] != "A" else "B") + "/report"
            for url, words in ((site + expired, "has expired"), (altered, "is not valid")):
                assert page.goto(url).status == 403
                expect(page.locator("h1")).to_have_text(f"This link {words}")
            page.get_by_role("link", name="Go to the worklist").click()
            expect(page.locator("h1")).to_have_text("Sign in")
    assert [path for path, headers in seen if not path.startswith(PREFIX) or "Referer" in headers] == []


def test_odd_names_stay_text_and_the_list_keeps_itself_current(browser, serve, state, gated, tmp_path):
    store(state, replace(failed(ODD, "rejected", text=ODD + "\udcff"), model=ODD, external_id=f"{ODD}2"))
    (tokens := tmp_path / "tokens").write_text(f"ana {TOKEN}\nlis {TOKEN}2")
    with serve(token=tokens) as client, visitor(browser, site := str(client.base_url)) as page:
        client.headers["Authorization"] = f"Bearer {TOKEN}2"
        page.clock.install()

        def soon_shows(selector, text):
            until(lambda: page.clock.fast_forward(5000) or text in "".join(page.locator(selector).all_inner_texts()))

        page.goto(f"{site}/worklist?days=1")
        sign_in(page)
        expect(page.get_by_label("Received")).to_have_value("1")
        shown = [ODD, ODD.replace("/", "") + "?", f"{ODD}2", ODD + "?", ODD]
        assert page.locator("#jobs bdi").all_text_contents() == shown

        page.keyboard.type("S26-")
        gated.gate.clear()
        client.submit(accession="frozen", priority="stat")
        soon_shows("#jobs tr:first-child", "Scoring")
        gated.gate.set()
        soon_shows("#jobs tr:first-child", "Needs review")
        page.keyboard.type("7")
        expect(page.get_by_label("Accession number")).to_have_value("S26-7")
        assert page.locator("#jobs tr:last-child bdi").all_text_contents() == shown

        find(page, typed := ODD.replace("\n", " "))
        expect(page.get_by_label("Accession number")).to_have_value(typed)
        page.context.set_offline(True)
        soon_shows("body", "may be out of date")
        page.context.set_offline(False)
        tokens.write_text(f"lis {TOKEN}2")
        with page.expect_navigation():
            page.clock.fast_forward(5000)
        expect(page.locator("h1")).to_have_text("Sign in")


def test_filters_hold_from_page_to_page(browser, serve, state, monkeypatch):
    monkeypatch.setattr(worklist, "PAGE_SIZE", 2)
    rejected = [failed("new", "rejected"), failed("older", "rejected", 1), failed("frozen", "rejected", 2, "stat")]
    store(state, *rejected, failed("failed", "error", 3), failed("last week", "rejected", 100))
    with serve() as client, visitor(browser, site := str(client.base_url)) as page:
        names = page.locator("#jobs .name")
        page.goto(site)
        expect(names).to_have_text(["frozen", "failed"])
        page.get_by_label("Status").select_option("Not scored")
        expect(names).to_have_text(["frozen", "new"])
        with page.expect_navigation():
            page.get_by_label("Received").select_option("Last 3 days")
        page.get_by_role("link", name="Next page").click()
        expect(names).to_have_text(["older"])
        page.get_by_role("button", name="Share").click()
        page.get_by_role("button", name="Withdraw every link").click()
        expect(page.locator("h1")).to_have_text("The links were withdrawn")
        page.goto(f"{site}/worklist?state=queued")
        expect(page.locator("#jobs")).to_have_text("No job matches.")


def lines_of(client, query):
    """Return each job's name and each other row's text, in the order of the page."""
    page = client.get(f"/worklist?{query}").text
    rows = re.findall(r'class="name".*?<bdi>(.*?)</bdi>|<td colspan="7".*?>\s*([^<.]*)', page)
    return [(name or text).strip() for name, text in rows]


def test_old_jobs_that_have_ended_come_after_today_s(serve, state):
    old = [failed("old frozen", "error", 500, "stat"), failed("yesterday", "rejected", 25)]
    store(state, *old, replace(failed("today", "error", 23), state="cancelled", result=None))
    with serve() as client:
        heading = "Received more than 24 hours ago, newest first"
        assert lines_of(client, "") == ["today", heading, "yesterday", "old frozen"]


def test_the_start_of_a_number_finds_jobs_unless_it_is_a_whole_one(serve, state, monkeypatch):
    monkeypatch.setattr(worklist, "MOST_BY_PREFIX", 2)
    store(state, *(failed(number, "error") for number in ("S26-104", "S26-1042", "S26-2")))
    with serve() as client:
        assert lines_of(client, "q=s26-10") == ["No job has the whole number", "S26-1042", "S26-104"]
        assert lines_of(client, "q=S26-104") == ["S26-104"]
        assert lines_of(client, "q=S26") == ["Too many numbers start with that"]
        assert lines_of(client, "q=S26-%25") == lines_of(client, "q=104") == ["No job matches"]


def test_the_release_s_jobs_are_listed_and_each_address_on_the_page_answers(serve, state):
    shutil.copytree(STORED / "jobs-1/serve", state)
    with serve() as client:
        until(lambda: all(job["finished"] for job in client.get("/v1/jobs").json()["jobs"]))
        page = client.get("/worklist").text
        assert re.findall(r'id="job-(\w+)', page) == [
            job["id"] for job in client.get("/v1/jobs?order=urgent").json()["jobs"]
        ]
        addresses = re.findall(r'(?:href|src)="(reports/[^"]+)', page)
        assert addresses and {address: client.get(address).status_code for address in addresses} == dict.fromkeys(
            addresses, 200
        )


def test_a_report_with_a_script_of_its_own_leads_back_to_the_worklist(browser, serve, state):
    job = failed("S26-1", "error")
    shutil.copytree(STORED / "report-0.1.0", state / job.folder)
    store(state, job)
    with serve() as client, visitor(browser, site := str(client.base_url)) as page:
        page.goto(f"{site}/reports/{job.id}/-/report")
        page.get_by_role("link", name="Worklist").click()
        assert page.inner_text("h1") == "Worklist"


@pytest.mark.parametrize("query", ["status=fine&after=x", "after=1_nan_2"])
def test_an_address_that_makes_no_sense_gets_a_page(client, query):
    answer = client.get(f"/worklist?{query}")
    assert answer.status_code == 422 and "Go to the worklist" in answer.text

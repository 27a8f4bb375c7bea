"""Servers and watchers to test. They use the smallest stored bundle, so nothing is trained."""

import hashlib
import json
import threading
from contextlib import closing, contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import uvicorn

from benchmarks import service as benchmark
from cattctl.service.http import routes, server
from cattctl.service.http.access import Access
from cattctl.service.http.service import Service, Settings
from cattctl.service.http.tokens import Tokens
from cattctl.service.state import SERVICE_DATABASE
from cattctl.service.store import Store

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests/stored"
# The model is not sure of this slide, so its status is `review`.
MODEL, SLIDE = STORED / "bundle-4/slide.catt", STORED / "inputs/slide.svs"
TOKEN = "a-token-of-sixteen"
until = partial(benchmark.until, seconds=60)


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def audit(state):
    return [json.loads(line) for line in (state / "audit.jsonl").read_text().splitlines()]


def reasons(job):
    return [reason["code"] for reason in job["result"]["reasons"]]


class Gated:
    """An engine whose work waits while `gate` is shut, unless it is cancelled."""

    def __init__(self, engine):
        self.engine, self.gate, self.started = engine, threading.Event(), []
        self.gate.set()

    def __getattr__(self, name):
        return getattr(self.engine, name)

    def infer_many(self, requests, cancel, **settings):
        self.started.append(requests[0].name)
        until(lambda: self.gate.is_set() or cancel.is_set())
        return self.engine.infer_many(requests, cancel=cancel, **settings)


class Client(httpx.Client):
    def submit(self, path="a.svs", key=None, **fields):
        return self.post(
            "/v1/jobs", json={"path": str(path), **fields}, headers={"Idempotency-Key": key} if key else {}
        )

    def upload(self, content=None, key=None, name="a.svs", **fields):
        content, headers = SLIDE.read_bytes() if content is None else content, {"Idempotency-Key": key} if key else {}
        return self.post("/v1/uploads", params={"name": name, **fields}, content=content, headers=headers)

    def job(self, job):
        """It takes a job, or the answer that gave one."""
        job = job if isinstance(job, dict) else job.raise_for_status().json()
        return self.get(f"/v1/jobs/{job['id']}").raise_for_status().json()

    def ended(self, job):
        return until(lambda: (now := self.job(job))["finished"] and now)

    def cancel(self, response):
        return self.post(response.headers["Location"] + "/cancel")


def access_by(token, state):
    """It takes None, the text of some tokens, their file, or an `Access`."""
    if isinstance(token, Access):
        return token
    tokens = None if token is None else Tokens()
    if isinstance(token, Path):
        tokens.follow(token)
    elif token:
        tokens.load(token, "the test")
    return Access(state, tokens)


@contextmanager
def serving(engines, state, roots, token=None, max_upload=10**7, max_queue=100, keep_days=30, destinations=(), **more):
    """On a real socket, in this process."""
    with closing(Store(state / SERVICE_DATABASE)) as store, server.listen("127.0.0.1", 0) as listener:
        service = Service(store, engines, Settings(state, roots, max_queue, keep_days, destinations, **more))
        running = uvicorn.Server(
            uvicorn.Config(routes.create_app(service, access_by(token, state), max_upload), log_config=None, ws="none")
        )
        thread = threading.Thread(target=running.run, args=[[listener]])
        url = "http://{}:{}".format(*listener.getsockname())
        with service.working(), Client(base_url=url, trust_env=False, timeout=60, verify=False) as client:
            thread.start()
            try:
                yield client
            finally:
                running.should_exit = True
                thread.join()


@contextmanager
def receiving(*answers, location=""):
    """Gives these statuses, where None hangs up, and then its own `status`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status = waiting.pop(0) if waiting else receiver.status
            receiver.calls.append((self.path, self.headers, body and json.loads(body)))
            if status:
                self.send_response(status)
                self.send_header("Location", location)
                self.end_headers()

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as receiver:
        waiting, receiver.calls, receiver.status = list(answers), [], 204
        receiver.url = f"http://127.0.0.1:{receiver.server_port}"
        threading.Thread(target=receiver.serve_forever, args=[0.02]).start()
        try:
            yield receiver
        finally:
            receiver.shutdown()

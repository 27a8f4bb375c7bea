"""A small S3 and DICOMweb server on loopback, for the faults that a real one does not make on demand."""

import hashlib
import json
import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape

import pydicom

STORED = Path(__file__).parents[2] / "stored"
MODEL, SLIDE = STORED / "bundle-4/slide.catt", STORED / "inputs/slide.svs"
KEY, SECRET, SESSION = "dummy-key-id", "dummy-secret", "dummy-session-token"
SERIES = "/web/studies/1.2/series/1.2.3"


def use_s3(monkeypatch, folder, environment):
    """Leave no setting of this machine's, so that every request goes to the test's own server."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "CATTCTL_DICOMWEB_")):
            monkeypatch.delenv(name)
    files = {"AWS_CONFIG_FILE": folder / "aws-config", "AWS_SHARED_CREDENTIALS_FILE": folder / "aws-credentials"}
    for name, value in (files | environment).items():
        monkeypatch.setenv(name, str(value))


def etag(content):
    return f'"{hashlib.md5(content).hexdigest()}"'


def instances_in(folder):
    """Return a series' files by their UIDs."""
    return {pydicom.dcmread(file).SOPInstanceUID: file.read_bytes() for file in sorted(folder.iterdir())}


def attributes(**values):
    return {tag.removeprefix("x"): {"Value": [value]} for tag, value in values.items()}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append((self.command, self.path, dict(self.headers)))
        url = urlsplit(self.path)
        answer = self.archive if url.path.startswith("/web") else self.bucket
        status, headers, body = self.server.tamper(self, *answer(unquote(url.path), parse_qs(url.query)))
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def bucket(self, path, query):
        objects = self.server.objects
        if "list-type" in query:  # It ignores the delimiter, as a hostile store might.
            entry = "<Contents><Key>{}</Key><Size>{}</Size><ETag>{}</ETag></Contents>"
            keys = [key for key in objects if key.startswith(query.get("prefix", [""])[0])]
            entries = "".join(entry.format(escape(key), len(objects[key]), etag(objects[key])) for key in keys)
            return 200, {}, f"<ListBucketResult>{entries}</ListBucketResult>".encode()
        content = objects.get(path.removeprefix("/b/"))
        if content is None:
            return 404, {}, b""
        if self.headers.get("If-Match", etag(content)) != etag(content):
            return 412, {}, b""
        last = int(self.headers.get("Range", f"-{len(content)}").rpartition("-")[2])
        return 200, {"ETag": etag(content)}, content[: last + 1]

    def archive(self, path, query):
        instances = self.server.instances
        if path.endswith("/series"):
            count = self.server.stated_count or len(instances)
            return 200, {}, json.dumps([attributes(x0020000D="1.2", x0020000E="1.2.3", x00201209=count)]).encode()
        if path.endswith("/instances"):  # It ignores the offset.
            matches = [attributes(x00080018=uid, x00081190=self.server.retrieve_url) for uid in instances]
            return 200, {}, json.dumps(matches).encode()
        content = instances[path.rpartition("/")[2]]
        if content is None:
            return 404, {}, b""
        body = b"--edge\r\nContent-Type: application/dicom\r\n\r\n" + content + b"\r\n--edge--"
        return 200, {"Content-Type": 'multipart/related; type="application/dicom"; boundary="edge"'}, body

    def log_message(self, *_):
        pass


class Fake(ThreadingHTTPServer):
    """It has the bucket `b`, and one series. `tamper` may change each answer."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.series = self.url + SERIES
        self.environment = {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_SESSION_TOKEN": SESSION,
        }
        self.objects, self.instances, self.asked = {}, {}, []
        self.stated_count, self.retrieve_url = None, ""
        self.tamper = lambda request, *answer: answer

    def downloads(self):
        return [path for method, path, _ in self.asked if method == "GET" and "?" not in path]

    def handle_error(self, *_):
        pass  # a client that has stopped reading


@contextmanager
def fake_store():
    with Fake() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


def is_download(request):
    return request.command == "GET" and "?" not in request.path

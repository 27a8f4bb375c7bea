"""What an outage of a destination costs with few and with many results owed, and how soon they are delivered after it.

    python -m benchmarks.outage [--owed 50 5000] [--seconds 20]

The destination is a callback on loopback, which answers 503 until the outage ends.
"""

import argparse
import logging
import tempfile
import threading
import time
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from cattctl.service.delivery.callback import Callback
from cattctl.service.delivery.dispatch import Dispatch
from cattctl.service.job import Job
from cattctl.service.store import Store


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.calls.append(time.monotonic())
        self.send_response(self.server.status)
        self.end_headers()

    def log_message(self, *_):
        pass


def owe(store, dispatch, count):
    store.database.run("PRAGMA synchronous = OFF")  # only while the database is filled
    for _ in range(count):
        job = Job(model="m", path=Path(), folder=Path(), digest="", state="done")
        store.add(job)
        store.finish(job, dispatch.destinations_for(job))
    store.database.run("PRAGMA synchronous = EXTRA")


def measure(store, receiver, count, seconds):
    """Return a row of the table."""
    receiver.status = 503
    receiver.calls = []
    dispatch = Dispatch(store, [Callback(f"http://127.0.0.1:{receiver.server_port}/")], Path(), Job.describe)
    owe(store, dispatch, count)
    before = time.process_time()
    dispatch.start()
    time.sleep(seconds)
    cpu_seconds = time.process_time() - before
    tries = len(receiver.calls)

    receiver.status = 204
    mended = time.monotonic()
    while dispatch.ledger.owed():
        time.sleep(0.2)
    dispatch.stop()
    first, last = receiver.calls[tries] - mended, receiver.calls[-1] - mended
    posts = len(receiver.calls) - tries
    return f"| {count:,} | {tries} | {cpu_seconds * 1000:.0f} | {first:.1f} | {last:.1f} | {posts:,} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--owed", type=int, nargs="+", default=[50, 5000])
    parser.add_argument("--seconds", type=float, default=20)
    arguments = parser.parse_args()
    logging.getLogger("cattctl").setLevel(logging.ERROR)
    print("| Owed | Tries in the outage | CPU in it, ms | First delivery after it, s | Last, s | Posts after it |")
    print("|---|---|---|---|---|---|")
    with HTTPServer(("127.0.0.1", 0), Receiver) as receiver:
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        for count in arguments.owed:
            with tempfile.TemporaryDirectory() as work, closing(Store(Path(work) / "jobs.sqlite")) as store:
                print(measure(store, receiver, count, arguments.seconds), flush=True)
        receiver.shutdown()


if __name__ == "__main__":
    main()

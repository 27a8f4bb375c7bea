"""Time how an HL7 order is read and acknowledged, and how one that is too large, endless or stalled is refused.

    python -m benchmarks.hl7

It runs the real command on loopback with a small stored bundle. No slide is scored while it is timed.
"""

import re
import socket
import statistics
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

from hl7apy.parser import parse_message

from benchmarks.service import Server, until
from cattctl.service.hl7 import mllp
from cattctl.service.hl7.charsets import UTF_8
from cattctl.service.hl7.message import read_segments
from cattctl.service.hl7.orders import read_orders
from cattctl.service.hl7.settings import Dialect

ROOT = Path(__file__).parents[1]
STORED = ROOT / "tests/stored"
ORDER = (ROOT / "examples/order.hl7").read_text().replace("\n", "\r").replace("||model", "||slide")
ROUNDS = 9


def seconds(action, *arguments, clock=time.perf_counter):
    start = clock()
    action(*arguments)
    return clock() - start


def reading():
    """Compare the CPU time to read an order with that of hl7apy's parser, with and without a note of many parts."""

    def ours(message):
        read_orders(read_segments(message.encode(), UTF_8), Dialect(), ["slide"])

    for message in ORDER, ORDER + "NTE|1||" + "a~" * 2_000, ORDER + "NTE|1||" + "a~" * 490_000:
        readers = {"cattctl": ours, "hl7apy": parse_message} if len(message) < 10_000 else {"cattctl": ours}
        for name, read in readers.items():
            best = min(seconds(read, message, clock=time.process_time) for _ in range(3))
            print(f"Reading {len(message):,} bytes with {name}: {best * 1000:.2f} ms")


def exchange(port, first, again=b""):
    """Send `first`, and then `again` for as long as no answer comes. Return the answer."""

    def send():
        with suppress(OSError):
            connection.sendall(first)
            while again and not answered.is_set():
                connection.sendall(again)

    answered = threading.Event()
    with socket.create_connection(("127.0.0.1", port), 60) as connection:
        sender = threading.Thread(target=send)
        sender.start()
        answer = mllp.Reader(connection).read(60)
        answered.set()
        sender.join()
    return answer


def serving(work):
    """Compare an order's acknowledgement with the answer to POST /v1/jobs, and time each refusal and the next order."""
    numbers = iter(range(10**6))

    def order():
        assert b"MSA|AA" in exchange(port, mllp.frame(ORDER.replace("ORD-1", str(next(numbers))).encode()))

    def refused(first, again):
        assert b"MSA|AE" in exchange(port, mllp.START + ORDER.encode() + first, again)

    def median_when_idle(action, *arguments, rounds=ROUNDS):
        times = []
        for _ in range(rounds):
            until(lambda: "cattctl_jobs_unfinished 0.0" in server.http.get(server.url + "/metrics").text)
            times.append(seconds(action, *arguments))
        return statistics.median(times) * 1000

    (work / "a.svs").write_bytes((STORED / "inputs/slide.svs").read_bytes())
    with socket.socket() as closed:  # It holds a port on which nothing listens, so the results stay owed.
        closed.bind(("127.0.0.1", 0))
        flags = ["--hl7-port", 0, "--hl7-results", f"127.0.0.1:{closed.getsockname()[1]}", "--threads", 1]
        with Server(work, "--model", STORED / "bundle-4/slide.catt", "--root", work, *flags) as server:
            port = int(re.search(r"HL7 orders on \S+ port (\d+)", server.log.read_text())[1])
            by_http = median_when_idle(lambda: server.ask("POST", "/v1/jobs", json={"path": "a.svs"}))
            by_hl7 = median_when_idle(order)
            print(f"An order is acknowledged in {by_hl7:.1f} ms, {by_hl7 / by_http:.2f} times HTTP's {by_http:.1f} ms")
            faults = {"10 MB": (b"x" * 10**7 + mllp.END, b""), "endless": (b"", b"x" * 65_536), "stalled": (b"", b"")}
            for name, sent in faults.items():
                refusal = median_when_idle(refused, *sent, rounds=1 if name == "stalled" else ROUNDS)
                print(f"{name}: refused in {refusal:.1f} ms, and the next order took {seconds(order) * 1000:.1f} ms")


if __name__ == "__main__":
    reading()
    with tempfile.TemporaryDirectory() as folder:
        serving(Path(folder))

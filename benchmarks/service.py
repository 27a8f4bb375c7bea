"""What `cattctl serve` adds to a job, what reading ahead gains, its memory, and what a kill loses. Linux only.

    python -m benchmarks.service [--model MODEL.catt] [--slide S.svs] [--rounds 5] [--jobs 200] [--only PART]

Without a slide it draws one of about 1,100 tiles. Without a model it runs `cattctl demo`.
`--wait-ms` makes the encoder of the part `ahead` wait that long for each tile, as if a GPU were doing the work.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import numpy as np

from benchmarks.material import draw_slide, draw_small_slide, trained_bundle
from cattctl import Engine

CLIENTS = 8
PARTS = ("overhead", "ahead", "memory", "survival")
BATCH = 6  # slides that are queued at once

# The command, with some slides under way for each device, and an encoder that also waits for each tile.
SLOWED = """
import threading, time
from cattctl.cli import main
from cattctl.engine.encoder import _DeviceWorker
from cattctl.service import lineup
lineup.SLIDES_PER_DEVICE = {slides}
encode, device = _DeviceWorker.encode, threading.Lock()
def slowed(self, runner, reading, pixels, *others):
    encode(self, runner, reading, pixels, *others)
    with device:
        time.sleep({seconds} * len(pixels))
_DeviceWorker.encode = slowed
main()
"""


def until(found, seconds=600, pause=0.05):
    """Call `found` until it returns something true, and return that."""
    deadline = time.monotonic() + seconds
    while not (value := found()):
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(pause)
    return value


class Server:
    """The real command, on a free port of loopback, with the token that it makes."""

    def __init__(self, work, *options, program=("-m", "cattctl")):
        self.state = work / "state"
        self.log = work / "server.log"
        self.up = threading.Event()
        self.command = [sys.executable, *program, "serve", "--port", "0", "--state", self.state, *map(str, options)]
        self.http = httpx.Client(trust_env=False, timeout=120)

    def start(self):
        environment = {name: value for name, value in os.environ.items() if name != "CATTCTL_TOKEN"}
        with self.log.open("w") as log:
            self.process = subprocess.Popen(self.command, stderr=log, env=environment)
        until(lambda: self.process.poll() is not None or "Listening" in self.log.read_text())
        address = re.search(r"http://\S+", self.log.read_text())
        if not address:
            raise RuntimeError(self.log.read_text())
        self.url = address[0]
        token = self.state / "token"
        if token.exists():
            self.http.headers["Authorization"] = f"Bearer {token.read_text().strip()}"
        self.up.set()
        return self

    def kill(self):
        self.up.clear()
        self.process.kill()
        self.process.wait()

    def ask(self, method, route, **request):
        """Send a request, and return the JSON of its answer. Send it again while the server is down or full."""

        def answer():
            if not self.up.is_set():
                return None
            try:
                response = self.http.request(method, self.url + route, **request)
            except httpx.TransportError:
                return None
            if response.status_code == httpx.codes.TOO_MANY_REQUESTS:
                return None
            return response.raise_for_status().json()

        return until(answer, pause=0.25)

    def ended(self, job, pause=0.1):
        """Wait for a job to end, and return it as it then is."""

        def finished_job():
            now = self.ask("GET", f"/v1/jobs/{job['id']}")
            return now if now["finished"] else None

        return until(finished_job, pause=pause)

    def audit(self):
        """Return the whole lines of the audit log."""
        log = self.state / "audit.jsonl"
        if not log.exists():
            return []
        *lines, _unfinished = log.read_text().split("\n")
        return [json.loads(line) for line in lines]

    def megabytes(self):
        """Return the memory that the server and its decoders hold now."""
        tasks = Path(f"/proc/{self.process.pid}/task")
        processes = {str(self.process.pid)}
        for children in tasks.glob("*/children"):
            with suppress(OSError):  # threads come and go
                processes.update(children.read_text().split())
        statuses = "".join(Path(f"/proc/{process}/status").read_text() for process in processes)
        kibibytes = sum(int(size) for size in re.findall(r"VmRSS:\s*(\d+)", statuses))
        return kibibytes * 1024 / 1e6

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()
        self.http.close()


def submit(server, slide, name, upload):
    """Submit a slide by upload or by path, and return its job. Sending it again makes no second job."""
    headers = {"Idempotency-Key": name}
    if upload:
        query = {"external_id": name, "name": slide.name}
        return server.ask("POST", "/v1/uploads", params=query, content=slide.read_bytes(), headers=headers)
    return server.ask("POST", "/v1/jobs", json={"external_id": name, "path": str(slide)}, headers=headers)


def flood(server, slide, numbers, kill=False):
    """Send a job for each number from eight clients, every other one as an upload. Return each job as it ended.

    With `kill`, the server is killed and started again once half of the jobs have ended.
    """

    def run_job(number):
        job = submit(server, slide, f"job {number}", upload=number % 2 == 1)
        return server.ended(job, pause=0.5)

    with ThreadPoolExecutor(CLIENTS) as clients:
        jobs = clients.map(run_job, numbers)
        if kill:
            until(lambda: len(server.audit()) >= len(numbers) / 2, pause=0.2)
            server.kill()
            server.start()
        return list(jobs)


def overhead(work, model, slide, rounds):
    """Print the time from the request to the poll that finds the result, beside that of the engine alone."""
    work.mkdir()
    with Engine(model) as engine, Server(work, "--model", model, "--root", slide.parent) as server:

        def result_of_job(name, upload):
            return server.ended(submit(server, slide, name, upload))["result"]

        sides = {
            "Engine.infer": lambda _: engine.infer(slide).to_dict(),
            "Engine.infer, writing its files": lambda _: engine.infer(slide, output=work / "out").to_dict(),
            "A job, by path": lambda turn: result_of_job(f"path {turn}", upload=False),
            "A job, by upload": lambda turn: result_of_job(f"upload {turn}", upload=True),
        }
        seconds = {name: [] for name in sides}
        for turn in range(rounds + 1):
            for name, side in sides.items():
                started = time.perf_counter()
                result = side(turn)
                if turn > 0:  # the first round only warms each side
                    seconds[name].append(time.perf_counter() - started)
                assert result["probabilities"], result
    print(f"{result['tiles']} tiles, {slide.stat().st_size / 1e6:.0f} MB, {result['runtime']}\n")
    print("| Side | Seconds | Range | To `Engine.infer` | To it with files |\n|---|---|---|---|---|")
    for name, times in seconds.items():
        to_engine = statistics.median(np.divide(times, seconds["Engine.infer"]))
        to_files = statistics.median(np.divide(times, seconds["Engine.infer, writing its files"]))
        spread = f"{min(times):.2f} to {max(times):.2f}"
        print(f"| {name} | {statistics.median(times):.2f} | {spread} | {to_engine:.3f} | {to_files:.3f} |")


def ahead(work, model, slide, rounds, wait_ms):
    """Print the time that a queue of slides takes with the next one read ahead, and with one at a time."""
    seconds = {"One slide at a time": [], "The next slide read ahead": []}
    with ExitStack() as cleanup:
        servers = []
        for slides in (1, 2):
            (work / str(slides)).mkdir(parents=True)
            program = ["-c", SLOWED.format(slides=slides, seconds=wait_ms / 1000)]
            server = Server(work / str(slides), "--model", model, "--root", slide.parent, program=program)
            servers.append(cleanup.enter_context(server))
            server.ended(submit(server, slide, "to warm it", upload=False))
        for turn in range(rounds):
            for times, server in zip(seconds.values(), servers, strict=True):
                started = time.perf_counter()
                jobs = [submit(server, slide, f"{turn} {number}", upload=False) for number in range(BATCH)]
                results = [server.ended(job)["result"] for job in jobs]
                times.append((time.perf_counter() - started) / BATCH)
                assert all(result["probabilities"] for result in results), results
    print(f"\n{BATCH} slides of {results[0]['tiles']} tiles, and a wait of {wait_ms} ms for each tile\n")
    print("| Side | Seconds a slide | Range | To one at a time |\n|---|---|---|---|")
    for name, times in seconds.items():
        ratio = statistics.median(np.divide(times, seconds["One slide at a time"]))
        print(f"| {name} | {statistics.median(times):.2f} | {min(times):.2f} to {max(times):.2f} | {ratio:.3f} |")


def memory(work, model, slide, jobs):
    """Print the server's memory after each fifth of the jobs."""
    work.mkdir()
    print("\n| After jobs | Resident MB | To the first |\n|---|---|---|")
    with Server(work, "--model", model, "--root", slide.parent) as server:
        sizes = []
        for part in np.array_split(range(jobs), 5):
            flood(server, slide, part.tolist())
            sizes.append(server.megabytes())
            print(f"| {part[-1] + 1} | {sizes[-1]:.0f} | {sizes[-1] / sizes[0]:.3f} |")


def survival(work, model, slide, jobs):
    """Print how many jobs get exactly one score when the server is killed midway."""
    work.mkdir()
    with Server(work, "--model", model, "--root", slide.parent) as server:
        ended = flood(server, slide, range(jobs), kill=True)
        lines = Counter(line["job"] for line in server.audit())
    once = sum(1 for job in ended if job["result"]["probabilities"] and lines[job["id"]] == 1)
    print(f"\nWith a kill -9 midway: {once} of {jobs} jobs have one score; the audit log has {lines.total()} lines.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for option in ("--slide", "--model"):
        parser.add_argument(option, type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--wait-ms", type=float, default=0)
    parser.add_argument("--only", choices=PARTS)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        model = options.model or trained_bundle(work, "resnet18")
        slide = options.slide or draw_slide(work / "slide.svs")
        small = draw_small_slide(work / "small.svs")
        parts = {
            "overhead": lambda place: overhead(place, model, slide.resolve(), options.rounds),
            "ahead": lambda place: ahead(place, model, slide.resolve(), options.rounds, options.wait_ms),
            "memory": lambda place: memory(place, model, small, options.jobs),
            "survival": lambda place: survival(place, model, small, options.jobs),
        }
        for name in [options.only] if options.only else PARTS:
            parts[name](work / name)


if __name__ == "__main__":
    main()

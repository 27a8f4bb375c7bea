"""What `cattctl serve` adds to a job, its memory, and what a kill loses. Linux only.

    python -m benchmarks.service [--model MODEL.catt] [--slide S.svs] [--rounds 5] [--jobs 200]

Without a slide it draws one of about 1,100 tiles. Without a model it runs `cattctl demo`.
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
from contextlib import suppress
from pathlib import Path

import httpx
import numpy as np

from benchmarks.speed import draw_slide
from cattctl import Engine
from cattctl.synthetic import write_section

CLIENTS = 8


def until(found, seconds=600, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (value := found()):
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(pause)
    return value


class Server:
    """The real command, on a free port of loopback, with the token that it makes."""

    def __init__(self, work, *options, program=("-m", "cattctl")):
        self.state, self.log, self.up = work / "state", work / "server.log", threading.Event()
        self.command = [sys.executable, *program, "serve", "--port", "0", "--state", self.state, *map(str, options)]
        self.http = httpx.Client(trust_env=False, timeout=120)

    def start(self):
        with self.log.open("w") as log:
            environment = {name: value for name, value in os.environ.items() if name != "CATTCTL_TOKEN"}
            self.process = subprocess.Popen(self.command, stderr=log, env=environment)
        until(lambda: self.process.poll() is not None or "Listening" in self.log.read_text())
        if not (address := re.search(r"http://\S+", self.log.read_text())):
            raise RuntimeError(self.log.read_text())
        self.url = address[0]
        if (token := self.state / "token").exists():
            self.http.headers["Authorization"] = f"Bearer {token.read_text().strip()}"
        self.up.set()
        return self

    def kill(self):
        self.up.clear()
        self.process.kill()
        self.process.wait()

    def ask(self, method, route, **request):
        """As a patient client does: again if the server is down or full."""

        def answer():
            with suppress(httpx.TransportError):
                response = self.up.is_set() and self.http.request(method, self.url + route, **request)
                return response and response.status_code != 429 and response.raise_for_status().json()

        return until(answer, pause=0.25)

    def ended(self, job, pause=0.1):
        return until(lambda: (now := self.ask("GET", f"/v1/jobs/{job['id']}"))["finished"] and now, pause=pause)

    def audit(self):
        log = self.state / "audit.jsonl"
        return [json.loads(line) for line in log.read_text().split("\n")[:-1]] if log.exists() else []

    def megabytes(self):
        """Resident now, with its decoders."""
        tasks = Path(f"/proc/{self.process.pid}/task")
        processes = {str(self.process.pid)}
        for children in tasks.glob("*/children"):
            with suppress(OSError):  # threads come and go
                processes.update(children.read_text().split())
        statuses = "".join(Path(f"/proc/{process}/status").read_text() for process in processes)
        return sum(map(int, re.findall(r"VmRSS:\s*(\d+)", statuses))) * 1024 / 1e6

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()
        self.http.close()


def submit(server, slide, name, upload):
    given, headers = {"external_id": name}, {"Idempotency-Key": name}
    if upload:
        given["name"] = slide.name
        return server.ask("POST", "/v1/uploads", params=given, content=slide.read_bytes(), headers=headers)
    return server.ask("POST", "/v1/jobs", json=given | {"path": str(slide)}, headers=headers)


def flood(server, slide, numbers, kill=False):
    """Eight clients, half of whose jobs are uploads. Gives each job as it ended."""
    with ThreadPoolExecutor(CLIENTS) as clients:
        jobs = clients.map(lambda n: server.ended(submit(server, slide, f"job {n}", n % 2), pause=0.5), numbers)
        if kill:
            until(lambda: len(server.audit()) >= len(numbers) / 2, pause=0.2)
            server.kill()
            server.start()
        return list(jobs)


def overhead(work, model, slide, rounds):
    """From the request to the poll that finds the result. Sides take turns, and the first round warms them."""
    with Engine(model) as engine, Server(work, "--model", model, "--root", slide.parent) as server:
        sides = {
            "Engine.infer": lambda _: engine.infer(slide).to_dict(),
            "Engine.infer, writing its files": lambda _: engine.infer(slide, output=work / "out").to_dict(),
            "A job, by path": lambda turn: server.ended(submit(server, slide, f"path {turn}", False))["result"],
            "A job, by upload": lambda turn: server.ended(submit(server, slide, f"upload {turn}", True))["result"],
        }
        seconds = {name: [] for name in sides}
        for turn in range(rounds + 1):
            for name, side in sides.items():
                started, result = time.perf_counter(), side(turn)
                seconds[name] += [time.perf_counter() - started] * (turn > 0)
                assert result["probabilities"], result
    print(f"{result['tiles']} tiles, {slide.stat().st_size / 1e6:.0f} MB, {result['runtime']}\n")
    print("| Side | Seconds | Range | To `Engine.infer` | To it with files |\n|---|---|---|---|---|")
    for name, times in seconds.items():
        ratios = (statistics.median(np.divide(times, base)) for base in list(seconds.values())[:2])
        figures = f"{statistics.median(times):.2f}", f"{min(times):.2f} to {max(times):.2f}"
        print(f"| {' | '.join([name, *figures, *(f'{ratio:.3f}' for ratio in ratios)])} |")


def memory(work, model, slide, jobs):
    print("\n| After jobs | Resident MB | To the first |\n|---|---|---|")
    with Server(work, "--model", model, "--root", slide.parent) as server:
        first = None
        for part in np.array_split(range(jobs), 5):
            flood(server, slide, part.tolist())
            first = first or server.megabytes()
            print(f"| {part[-1] + 1} | {server.megabytes():.0f} | {server.megabytes() / first:.3f} |")


def survival(work, model, slide, jobs):
    with Server(work, "--model", model, "--root", slide.parent) as server:
        ended = flood(server, slide, range(jobs), kill=True)
        lines = Counter(line["job"] for line in server.audit())
    once = sum(bool(job["result"]["probabilities"]) and lines[job["id"]] == 1 for job in ended)
    print(f"\nWith a kill -9 midway: {once} of {jobs} jobs have one score; the audit log has {lines.total()} lines.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for option in ("--slide", "--model"):
        parser.add_argument(option, type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--jobs", type=int, default=200)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        if not options.model:
            subprocess.run(
                [sys.executable, "-m", "cattctl", "demo", "-o", work / "demo"], check=True, stdout=sys.stderr
            )
        model, slide = options.model or work / "demo/model.catt", options.slide or draw_slide(work / "slide.svs")
        write_section(small := work / "small.svs", np.random.default_rng(0), lesion=True)
        for part, *given in (
            (overhead, slide.resolve(), options.rounds),
            (memory, small, options.jobs),
            (survival, small, options.jobs),
        ):
            (work / part.__name__).mkdir()
            part(work / part.__name__, model, *given)


if __name__ == "__main__":
    main()

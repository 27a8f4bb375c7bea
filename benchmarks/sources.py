"""A batch from S3 on loopback against the same batch from the disk, each as one whole `cattctl infer -o`.

    python -m benchmarks.sources MODEL.catt [--slide S.svs] [--count N] [--rounds N]

It starts SeaweedFS, whose `weed` must be on the PATH, and which shares the machine's cores. The batch is copies of one
slide. Without a slide it draws the one of benchmarks.speed.
"""

import argparse
import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.material import draw_slide
from tests.peers.seaweedfs import SeaweedFS


def cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(place, model, work, environment):
    """Return the seconds and the CPU's seconds of one command, and its scores."""
    command = [sys.executable, "-m", "cattctl", "infer", place, "-m", model, "-o", work / "out", "--json"]
    command += ["--download-dir", work / "downloads"]
    started, cpu_started = time.perf_counter(), cpu_seconds()
    run = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)
    taken = {"Seconds": time.perf_counter() - started, "cattctl's CPU seconds": cpu_seconds() - cpu_started}
    if run.returncode:
        sys.exit(run.stdout + run.stderr)
    shutil.rmtree(work / "out")
    results = map(json.loads, run.stdout.splitlines())
    return taken, [(result["slide"], result["tiles"], result["probabilities"]) for result in results]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--slide", type=Path)
    parser.add_argument("--count", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, SeaweedFS(Path(tempfile.mkdtemp(dir=folder))) as store:
        work = Path(folder)
        slide = options.slide or draw_slide(work / "slide.svs")
        (work / "slides").mkdir()
        for number in range(options.count):
            store.put(
                f"batch/{number}{slide.suffix}", Path(shutil.copy(slide, work / f"slides/{number}{slide.suffix}"))
            )
        environment = store.environment | {"AWS_ENDPOINT_URL_S3": store.endpoint, "AWS_SESSION_TOKEN": ""}
        measure(slide, options.model, work, environment)  # `auto` does some of its work only once on a machine
        disk, s3 = [], []
        for _ in range(options.rounds):
            taken, expected = measure(work / "slides", options.model, work, environment)
            disk.append(taken)
            taken, scores = measure(f"s3://{store.bucket}/batch/", options.model, work, environment)
            s3.append(taken)
            if scores != expected:
                sys.exit(f"The scores differ: {scores} from S3, and {expected} from the disk.")
        print(
            f"{options.count} slides of {slide.stat().st_size / 1e6:.0f} MB and {scores[0][1]:,} tiles. Equal scores."
        )
    print("| | From the disk | From S3 | Ratio |\n|---|---|---|---|")
    for name in disk[0]:
        local, remote = (statistics.median(found[name] for found in rounds) for rounds in (disk, s3))
        print(f"| {name} | {local:.1f} | {remote:.1f} | {remote / local:.2f} |")


if __name__ == "__main__":
    main()

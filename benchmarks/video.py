"""Scored frames a second of a 1080p H.264 video, against eager PyTorch, and memory against a video's length.

    python -m benchmarks.video speed RUN BUNDLE [--seconds 8] [--rounds 3] [--sides eager auto]
    python -m benchmarks.video memory RUN BUNDLE [--minutes 6 60] [--height 256]

Each measurement runs in its own process. The videos show the run's held-out images, as in benchmarks/episodes.py.
`speed` scores every frame, from opening the file to the last score. Sides take turns, and the median round counts.
`memory` writes the report too. Its BUNDLE need not be the run's, so a tiny model can make the hour quick.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.episodes import RATE, drifted, frames_of, held_out, plan
from benchmarks.sides import peak_mb
from benchmarks.video_writer import repeat_video, write_video

SCREEN = (1920, 1080)
BIT_RATE = "10M"  # usual for an endoscopy recorder
FRAMES_AN_IMAGE = 4  # few, so that a short clip has as many close calls as the held-out images have
EAGER_BATCH = 4  # which is faster on a CPU than a larger one
SIDES = ("eager", "fp32", "int8", "auto")


def eager(options):
    """Return a function that scores a video in the usual way: PyAV, Pillow and PyTorch."""
    import av
    import torch

    from cattctl import runs
    from cattctl.engine.images import fitted

    run = runs.load_run(options.run)
    model = runs.load_image_model(options.run, run).folded()

    @torch.inference_mode()
    def score(path):
        count = 0
        with av.open(str(path)) as container:
            container.streams.video[0].thread_type = "AUTO"
            arrays = (frame.to_ndarray(format="rgb24") for frame in container.decode(video=0))
            squares = (fitted(Image.fromarray(array), run.image) for array in arrays)
            while batch := list(islice(squares, EAGER_BATCH)):
                count += len(model(torch.tensor(np.stack(batch))))
        return {"frames": count}

    return score


def engine(options):
    from cattctl import Engine

    loaded = Engine(options.bundle, precision=options.side, fps=RATE)

    def score(path):
        result = loaded.infer(path)
        video = result.video
        # A frame of poor quality never reaches the model, so it does not count. One that proves foreign does.
        foreign = round(RATE * video.unjudged_seconds.get("unlike_training", 0))
        runtime = f"{result.runtime.backend} {result.runtime.precision}"
        return {"frames": video.judged_frames + foreign, "runtime": runtime}

    return score


def time_side(options):
    score = eager(options) if options.side == "eager" else engine(options)
    score(options.video.with_stem("warm-up"))
    started = time.perf_counter()
    cpu_started = time.process_time()
    figures = score(options.video)
    return figures | {
        "frames_per_second": figures["frames"] / (time.perf_counter() - started),
        "cpu_ms_a_frame": 1000 * (time.process_time() - cpu_started) / figures["frames"],
        "peak_mb": peak_mb(),
    }


def measure_memory(options):
    from cattctl import Engine

    with Engine(options.bundle) as loaded:
        result = loaded.infer(options.video, output=options.video.parent)
    report = options.video.parent / result.slide / "report.html"
    return {
        "minutes": round(result.video.seconds / 60, 1),
        "judged_frames": result.video.judged_frames,
        "episodes": len(result.episodes),
        "peak_mb": round(peak_mb()),
        "report_mb": round(report.stat().st_size / 1e6, 1),
    }


def in_own_process(options, video, side="auto"):
    command = [sys.executable, "-m", "benchmarks.video", options.what, options.run, options.bundle]
    return json.loads(subprocess.check_output([*command, "--video", video, "--side", side]))


def screen_frames(run, count):
    """Yield 1080p frames with a sensor's noise, which is much of what a decoder has to do."""
    noise = np.random.default_rng(0).integers(0, 5, (SCREEN[1] + FRAMES_AN_IMAGE, SCREEN[0], 1), np.uint8)
    paths = cycle(path for path, _ in held_out(run))
    for number in range(count):
        place = number % FRAMES_AN_IMAGE
        if place == 0:
            picture = Image.open(next(paths)).convert("RGB")
        yield np.minimum(drifted(picture, number, SCREEN), 251) + noise[place : place + SCREEN[1]]


def speed(options, folder):
    video = folder / f"procedure-{options.seconds}.mp4"
    if not video.exists():
        write_video(folder / "warm-up.mp4", screen_frames(options.run, 16), rate=RATE)
        frames = screen_frames(options.run, options.seconds * RATE)
        write_video(video, frames, rate=RATE, maxrate=BIT_RATE, bufsize=BIT_RATE)
    rounds = {side: [] for side in options.sides}
    for _ in range(options.rounds):
        for side in options.sides:
            rounds[side].append(in_own_process(options, video, side))
    for side, found in rounds.items():
        figures = {"side": side} | found[0]
        for name in ("frames_per_second", "cpu_ms_a_frame", "peak_mb"):
            figures[name] = round(float(np.median([each[name] for each in found])), 1)
        pairs = zip(found, rounds.get("eager", ()), strict=False)
        figures["ratios"] = [round(ours["frames_per_second"] / usual["frames_per_second"], 2) for ours, usual in pairs]
        print(json.dumps(figures))


def memory(options, folder):
    stretches = plan(held_out(options.run)[::4], 5, np.random.default_rng(0))
    size = (options.height * 16 // 9 // 2 * 2, options.height)
    seconds = min(60, round(60 * min(options.minutes)))
    frames = (frame.resize(size) for frame in islice(cycle(frames_of(stretches)), seconds * RATE))
    part = write_video(folder / "part.mp4", frames, rate=RATE, crf=23)
    for minutes in options.minutes:
        video = repeat_video(part, folder / f"{minutes:g} minutes.mp4", round(60 * minutes / seconds))
        print(json.dumps(in_own_process(options, video)), flush=True)
        video.unlink()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["speed", "memory"])
    parser.add_argument("run", type=Path)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--seconds", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--minutes", type=float, nargs="+", default=[6, 60])
    parser.add_argument("--height", type=int, default=256)
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the video for the next time")
    parser.add_argument("--video", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--side", choices=SIDES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.video:
        print(json.dumps(time_side(options) if options.what == "speed" else measure_memory(options)))
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        (speed if options.what == "speed" else memory)(options, folder)


if __name__ == "__main__":
    main()

"""Whether a video's episodes are found at the right times, and whether single frames make any.

    python -m benchmarks.episodes RUN BUNDLE [--images 40] [--fps 5] [--keep FOLDER]

The video is made of the images that the run's final model neither learned from nor was chosen on, so train with one
split. Each drifts across the view for 1 to 2.5 seconds, and a blurred stretch follows. One frame of another image is
put into every stretch of either kind, at a time that is scored.
"""

import argparse
import csv
import json
import math
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from benchmarks.spoiled_frames import blurred
from benchmarks.video_writer import write_video

RATE = 25
SIZE = (320, 256)
TOLERANCE = 0.5  # seconds
MARGIN = 0.03  # the share of each side within which the view drifts


class Stretch(NamedTuple):
    picture: Image.Image
    labels: list[str]  # none for a blurred stretch
    first: int  # the number of its first frame
    count: int
    single: Image.Image
    single_number: int


def held_out(run):
    """Return the path and the labels of each image that was only ever tested."""
    images = json.loads((run / "run.json").read_text())["images"]
    return [(Path(image["path"]), image["labels"]) for image in images if image["test_only"]]


def drifted(picture, number, size):
    """Return a view of the picture that moves a little from frame to frame."""
    left = MARGIN * (1 + math.sin(number / 7))
    top = MARGIN * (1 + math.cos(number / 11))
    box = np.array([left, top, left + 1 - 2 * MARGIN, top + 1 - 2 * MARGIN]) * (2 * picture.size)
    return picture.resize(size, Image.Resampling.BICUBIC, tuple(box.clip(0, 2 * picture.size)))


def plan(images, fps, rng):
    stretches = []
    first = 0
    for path, labels in images:
        picture = Image.open(path).convert("RGB")
        unlike = [other for other, other_labels in images if not set(other_labels) & set(labels)]
        for shown, true_labels, seconds in (
            (picture, labels, rng.uniform(1, 2.5)),
            (blurred(picture, rng), [], rng.uniform(1, 2)),
        ):
            count = math.ceil(seconds * RATE)
            single = Image.open(unlike[rng.integers(len(unlike))]).convert("RGB")
            single_number = math.ceil(round((first + count / 2) / RATE * fps) / fps * RATE - 1e-6)
            stretches.append(Stretch(shown, true_labels, first, count, single, single_number))
            first += count
    return stretches


def frames_of(stretches):
    for stretch in stretches:
        for number in range(stretch.first, stretch.first + stretch.count):
            yield drifted(stretch.single if number == stretch.single_number else stretch.picture, number, SIZE)


def frame_predictions(timeline, thresholds):
    """Return the labels that each scored frame was given, by the frame's number. An unjudged frame has none."""
    predictions = {}
    with timeline.open() as file:
        for row in csv.DictReader(file):
            above = [label for label, least in thresholds.items() if float(row[f"p_{label}"] or 0) > least]
            predictions[round(float(row["start"]) * RATE)] = set(above)
    return predictions


def measure(stretches, predictions, episodes):
    errors = []
    singles = 0
    made_by_singles = 0
    for stretch in stretches:
        numbers = range(stretch.first, stretch.first + stretch.count)
        own = [predictions[number] for number in numbers if number in predictions and number != stretch.single_number]
        for label in stretch.labels:
            if all(label in labels for labels in own):
                found = [(each.start, each.end) for each in episodes if each.label == label]
                truth = np.array([numbers.start, numbers.stop]) / RATE
                errors.append(min((np.abs(truth - span).max() for span in found), default=math.inf))
        time = stretch.single_number / RATE
        for label in predictions[stretch.single_number].difference(*own):
            singles += 1
            made_by_singles += any(each.label == label and each.start <= time < each.end for each in episodes)
    return {
        "true_episodes": sum(len(stretch.labels) for stretch in stretches),
        "with_every_frame_right": len(errors),
        "found_within_tolerance": int(np.less_equal(errors, TOLERANCE).sum()),
        "largest_error": round(max(errors), 3),
        "single_frame_predictions": singles,
        "episodes_made_by_them": made_by_singles,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--images", type=int, default=40)
    parser.add_argument("--fps", type=float, default=5)
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the video and its result")
    options = parser.parse_args()

    from cattctl import Engine

    rng = np.random.default_rng(0)
    images = held_out(options.run)
    stretches = plan([images[place] for place in rng.permutation(len(images))[: options.images]], options.fps, rng)
    with tempfile.TemporaryDirectory() as scratch, Engine(options.bundle, fps=options.fps) as engine:
        folder = options.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        video = folder / f"procedure-{options.images}-{options.fps:g}.mp4"
        if not video.exists():
            write_video(video, frames_of(stretches), rate=RATE, crf=20)
        result = engine.infer(video, output=folder)
        predictions = frame_predictions(folder / result.slide / "timeline.csv", result.thresholds)
    blurred_frames = sum(stretch.count for stretch in stretches[1::2])
    figures = measure(stretches, predictions, result.episodes) | {
        "seconds": result.video.seconds,
        "blurred_seconds": blurred_frames / RATE,
        "unjudged_seconds": result.video.unjudged_seconds,
        "episodes": len(result.episodes),
        "reasons": [reason.code for reason in result.reasons],
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()

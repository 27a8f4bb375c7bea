"""One video's report, for the endoscopist."""

import math
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from cattctl.aliases import Floats
from cattctl.engine.bundle.manifest import Manifest
from cattctl.engine.outputs.html import render
from cattctl.engine.outputs.html.pictures import data_url
from cattctl.engine.outputs.label_maps import overlay
from cattctl.engine.video.checks import clock_time, fault_words
from cattctl.engine.video.exhibits import Exhibits, KeyFrame
from cattctl.results import Episode, Result
from cattctl.version import VERSION

COLUMNS = 1000  # of the timeline, however long the video is
MOST_TICKS = 10
TICK_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800)  # seconds. Longer steps are whole hours.
MOST_ROWS = 500  # in the table of episodes


@dataclass(frozen=True)
class Card:
    """A key frame, with its pictures as data URLs."""

    frame: KeyFrame
    anchor: str
    picture_url: str
    map_url: str


@dataclass(frozen=True)
class Lane:
    """One label's row of the timeline, and its key frames."""

    label: str
    outline: str  # an SVG path of its probability, in a box that is `COLUMNS` wide and 100 high
    episodes: list[Episode]
    cards: list[Card]


def video_report(result: Result, manifest: Manifest, exhibits: Exhibits) -> str:
    """Return the page."""
    assert result.video and result.episodes is not None
    seconds = max(result.video.seconds, 0.001)
    highest, unjudged = _by_column(exhibits, seconds)
    lanes = []
    for number, label in enumerate(exhibits.labels):
        episodes = [episode for episode in result.episodes if episode.label == label]
        key_frames = enumerate(exhibits.key_frames(label))
        cards = [_card(frame, f"frame-{number}-{place}", manifest) for place, frame in key_frames]
        lanes.append(Lane(label, _outline(highest[:, number]), episodes, cards))
    return render(
        "video.html",
        result=result,
        manifest=manifest,
        seconds=seconds,
        lanes=lanes,
        anchors={card.frame.episode: card.anchor for lane in lanes for card in lane.cards},
        unjudged_outline=_outline(unjudged),
        columns=COLUMNS,
        ticks=_ticks(seconds),
        most_rows=MOST_ROWS,
        clock_time=clock_time,
        fault_words=fault_words,
        version=VERSION,
    )


def _by_column(exhibits: Exhibits, seconds: float) -> tuple[NDArray[np.float32], Floats]:
    """Return each column's highest probability of each label, and the share of its time that was not judged."""
    highest = np.zeros((COLUMNS, len(exhibits.labels)), np.float32)
    is_unjudged = exhibits.faults > 0
    starts, ends = exhibits.spans.T
    edges = np.linspace(0, seconds, COLUMNS + 1)
    firsts = np.searchsorted(ends, edges[:-1], "right")
    stops = np.searchsorted(starts, edges[1:])
    for column, (first, stop) in enumerate(zip(firsts, stops, strict=True)):
        highest[column] = np.fmax.reduce(exhibits.probabilities[first:stop], initial=0)
    unjudged_so_far = np.cumsum((ends - starts) * is_unjudged)
    at_edges = np.interp(edges, np.append(0, ends), np.append(0, unjudged_so_far))
    return highest, np.diff(at_edges) / np.diff(edges)


def _outline(shares: NDArray[np.floating]) -> str:
    """Return the SVG path of bars that stand side by side, one for each column."""
    steps = [f"V{top}h{len(list(run))}" for top, run in groupby(round(100 * (1 - share)) for share in shares.tolist())]
    return f"M0 100{''.join(steps)}V100z"


def _ticks(seconds: float) -> list[tuple[int, str]]:
    """Return some round times, each in seconds and as it is written."""
    least = seconds / MOST_TICKS
    step = next((step for step in TICK_STEPS if step >= least), 3600 * math.ceil(least / 3600))
    return [(time, clock_time(time).removesuffix(".0")) for time in range(0, math.ceil(0.96 * seconds), step)]


def _card(frame: KeyFrame, anchor: str, manifest: Manifest) -> Card:
    assert manifest.image
    picture = frame.picture
    return Card(frame, anchor, data_url(picture), data_url(overlay(picture, frame.score, frame.label, manifest.image)))

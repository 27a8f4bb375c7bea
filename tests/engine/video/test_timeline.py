"""From each frame's prediction to episodes, sums and reasons.

A video is written as a letter for each frame: P shows a polyp, p shows one uncertainly, and ? is an uncertain absence.
A dot is a sure absence, b is blurred, and f is foreign.
"""

from itertools import groupby

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cattctl.engine.head import Score
from cattctl.engine.video import exhibits
from cattctl.engine.video.checks import clock_time, review_video
from cattctl.engine.video.episodes import Frame
from cattctl.engine.video.sampling import LEAST_FPS, Sample, slot_of
from cattctl.engine.video.timeline import Timeline

PROBABILITIES = {"X": 0.99, "P": 0.9, "p": 0.6, "?": 0.4, ".": 0.1}
FAULTS = {"b": "blurred", "f": "unlike_training", "d": "damaged"}
RATES = st.sampled_from([1, 2, 5, 7.5, 25, 29.97, 60])


def frame_of(letter, time):
    if letter in FAULTS:
        return Frame(time, fault=FAULTS[letter])
    probability = PROBABILITIES[letter]
    score = Score(
        task=None,
        raw=np.float32([probability]),
        prediction=["polyp"] if probability > 0.5 else [],
        probabilities={"polyp": probability},
        thresholds={"polyp": 0.5},
        uncertain_labels=["polyp"] if letter in "p?" else [],
        evidence=np.ones((4, 1), np.float32),
        graphs=(),
        overflowed=False,
    )
    return Frame(time, score, sample=Sample(time, np.zeros((16, 16, 3), np.uint8), aspect=2))


def play(letters, fps=5, times=None, keeper=None, **summary):
    times = times or [number / fps for number in range(len(letters) + 1)]
    timeline = Timeline(["polyp"], keeper)
    for letter, time in zip(letters, times, strict=False):
        timeline.add(frame_of(letter, time))
    timeline.finish(times[len(letters)], times[-1])
    return timeline, timeline.summary(times[-1], **summary)


def spans(letters, **settings):
    timeline, _ = play(letters, **settings)
    return [(episode.start, episode.end) for episode in timeline.episodes]


def codes(letters, **settings):
    timeline, video = play(letters, **settings)
    return [reason.code for reason in review_video(video, timeline.episodes)]


@pytest.mark.parametrize(
    ("letters", "expected"),
    [
        ("..PPPPP..", [(0.4, 1.4)]),
        ("PPPPP", [(0, 1)]),
        ("PPP.PPP", [(0, 1.4)]),
        ("PPPbPPP", [(0, 1.4)]),
        ("PPP..PPP", [(0, 0.6), (1, 1.6)]),
        ("PPPbbPPP", [(0, 0.6), (1, 1.6)]),
        ("PPPb..", [(0, 0.6)]),
        ("P.PPP.P..", [(0.4, 1)]),
        ("PbPbPbP", [(0, 1.4)]),
        ("P.P.P.P.", []),
        ("PbbP", []),
    ],
)
def test_one_frame_neither_starts_nor_ends_nor_stretches_an_episode(letters, expected):
    assert spans(letters) == expected


@given(
    st.lists(st.tuples(st.sampled_from(".b"), st.floats(1, 4), st.floats(1, 4)), max_size=6),
    RATES.filter(lambda fps: fps >= 5),
)
def test_every_episode_of_a_second_is_found_to_within_a_frame(stretches, fps):
    edges = np.cumsum([0, *(length for _, *lengths in stretches for length in lengths)])
    kinds = [kind for between, _, _ in stretches for kind in (between, "P")]
    times = np.arange(0, edges[-1] - 1e-6, 1 / fps)
    letters = [kinds[place - 1] for place in np.searchsorted(edges, times, "right")]
    found = np.ravel(spans(letters, fps=fps))
    assert found == pytest.approx(edges[1:], abs=1 / fps + 0.001)


@given(st.lists(st.tuples(st.floats(0.001, 5), st.text(".b", max_size=5)), max_size=12))
def test_single_frames_make_no_episode_however_long_they_are_shown(parts):
    letters = "".join(f"P{between}.." for _, between in parts)
    lengths = [length for shown, between in parts for length in (shown, *[0.2] * (len(between) + 2))]
    assert spans(letters, times=[0, *np.cumsum(lengths).tolist()]) == []


@given(st.lists(st.tuples(st.sampled_from("XPp?.bf"), st.floats(0.01, 3)), min_size=1, max_size=40))
def test_the_sums_cover_the_video_and_the_episodes_lie_apart_within_it(frames):
    letters, lengths = zip(*frames, strict=True)
    times = [0, *np.cumsum(lengths).tolist()]
    kept = exhibits.Exhibits(["polyp"])
    timeline, video = play(letters, times=times, keeper=kept)
    judged = sum(min(length, 2) for letter, length in frames if letter not in FAULTS)
    assert sum(video.unjudged_seconds.values()) == pytest.approx(times[-1] - judged, abs=0.05)
    assert kept.spans[1:, 0] == pytest.approx(kept.spans[:-1, 1], abs=0.001)
    marks = [time for each in timeline.episodes for time in (each.start, each.best_time, each.end)]
    assert marks == sorted(marks) and all(episode.frames >= 2 for episode in timeline.episodes)
    if set(letters) & {"?", "."}:
        assert (timeline.probabilities()["polyp"] > 0.5) == bool(timeline.episodes)


def test_an_episode_names_its_best_frame_and_whether_most_of_its_frames_are_uncertain():
    timeline, _ = play("pPXp...ppP.X..")
    figures = [(each.best_time, each.probability, each.frames, each.uncertain) for each in timeline.episodes]
    assert figures == [(0.4, 0.99, 4, False), (1.8, 0.9, 3, True)]


def test_a_gap_in_time_ends_an_episode_and_is_not_judged():
    timeline, video = play("PPPP", times=[0, 0.2, 60, 60.2, 60.4, 70])
    assert [(episode.start, episode.end) for episode in timeline.episodes] == [(0, 2.2), (60, 60.4)]
    assert video.unjudged_seconds == {"missing": pytest.approx(57.8 + 9.6)}


@pytest.mark.parametrize(
    ("letters", "settings", "expected"),
    [
        ("." * 50, {}, []),
        ("." * 50 + "P." + "?" + "bbb" + "f", {}, []),
        ("." * 50 + "PPP" + "?" * 20, {}, []),
        ("." * 50 + "?" * 5, {}, ["uncertain"]),
        ("." * 50 + "pp", {}, ["uncertain"]),
        ("P........." * 5, {}, ["uncertain"]),
        ("." * 50 + "P", {"fps": 1}, ["uncertain"]),
        ("P..", {}, ["uncertain"]),
        ("." * 50 + "f" * 5, {}, ["unlike_training"]),
        ("f" * 10, {}, ["unlike_training", "unjudged"]),
        ("..b" * 20, {}, ["unjudged"]),
        ("." * 500 + "b" * 50, {}, ["unjudged"]),
        (".", {}, ["unjudged"]),
        ("", {}, ["unjudged"]),
        ("." * 50 + "d", {}, ["damaged_frames"]),
        ("." * 50 + "d", {"is_cut": True}, ["cut_short"]),
        ("." * 50, {"dropped_frames": 550}, []),
        ("." * 50, {"dropped_frames": 5000}, ["unjudged"]),
    ],
    ids=lambda value: (
        "".join(f"{len(list(run))}{letter}" for letter, run in groupby(value))[:24] if isinstance(value, str) else ""
    ),
)
def test_a_video_is_ok_only_if_its_frames_bear_that_out(letters, settings, expected):
    assert codes(letters, **settings) == expected


def test_only_the_strongest_key_frames_are_kept(monkeypatch):
    monkeypatch.setattr(exhibits, "MOST_KEY_FRAMES", 2)
    kept = exhibits.Exhibits(["polyp"])
    timeline, _ = play("pp..PP..pp..XX..pp", keeper=kept)
    assert len(timeline.episodes) == 5
    assert [(frame.time, frame.probability) for frame in kept.key_frames("polyp")] == [(0.8, 0.9), (2.4, 0.99)]
    assert kept.key_frames("polyp")[0].picture.size == (400, 200)


def test_a_time_is_written_as_a_player_shows_it():
    assert list(map(clock_time, [0, 59.96, 123.44, 3723.4])) == ["0:00.0", "1:00.0", "2:03.4", "1:02:03.4"]


@pytest.mark.parametrize("rate", [23.976, 25, 29.97, 59.94])
def test_the_lowest_rate_leaves_no_gap_between_a_video_s_frames(rate):
    by_slot = groupby(np.arange(1000) / rate, lambda time: slot_of(time, LEAST_FPS))
    times = [float(next(in_slot)) for _, in_slot in by_slot]
    assert spans("P" * (len(times) - 1), times=times) == [(0, round(times[-1], 3))]


def test_a_stream_that_fell_too_far_behind_to_find_an_episode_is_no_clean_negative():
    assert codes("." * 10, fps=1, dropped_frames=240) == ["unjudged"]
    assert codes("." * 10, fps=5, dropped_frames=40) == []
    assert codes("." * 10, fps=1) == []

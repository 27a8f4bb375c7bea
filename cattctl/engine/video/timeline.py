"""What a video's frames add up to: its episodes, and how much of it could be judged."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Protocol

from cattctl.engine.head import Score
from cattctl.engine.video.episodes import Frame, Sighting, Smoother
from cattctl.results import Episode, Video

LONGEST_FRAME = 2.0  # seconds. A frame says nothing about what comes later than this.
MISSING = "missing"  # the fault of a time that has no frame
DAMAGED = "damaged"


class Keeper(Protocol):
    """Keeps more of a video than its result gives."""

    def keep_frame(self, frame: Frame) -> None:
        """Take the next frame, whose end is known."""

    def keep_episode(self, sighting: Sighting) -> None:
        """Take an episode that has ended."""


class Timeline:
    """Takes a video's frames in order. It keeps sums and episodes, so it does not grow with the number of frames."""

    def __init__(self, labels: Sequence[str], keeper: Keeper | None = None) -> None:
        self._labels = labels
        self._keeper = keeper
        self._smoothers = [Smoother(label) for label in labels]
        self._last: Frame | None = None
        self._episodes: list[Episode] = []
        self._frames = 0
        self._judged_frames = 0
        self._unjudged = Counter[str]()  # milliseconds, by fault
        self._doubtful = Counter[str]()  # milliseconds, by label
        self._unjudged_stretch = 0
        self._longest_unjudged = 0
        self._highest_absent: dict[str, float] = {}  # each label's highest probability in a frame without it
        self._lowest_present: dict[str, float] = {}

    @property
    def present(self) -> list[str]:
        """The labels that have an episode under way."""
        return [smoother.episode.label for smoother in self._smoothers if smoother.episode]

    @property
    def episodes(self) -> list[Episode]:
        """The episodes that have ended, in the order of their starts."""
        return sorted(self._episodes, key=lambda episode: (episode.start, self._labels.index(episode.label)))

    def add(self, frame: Frame) -> list[Episode]:
        """Take the next frame, and return the episodes that are now known to have ended."""
        seconds_since_last = frame.time - self._last.time if self._last else math.inf
        ended = self._reach(frame.time)
        self._last = frame
        self._frames += 1
        self._judged_frames += int(frame.score is not None)
        return ended + self._record([smoother.add(frame, seconds_since_last) for smoother in self._smoothers])

    def finish(self, end: float, seconds: float) -> None:
        """Note that the last frame ends at `end`, and the video at `seconds`, which is later if it was cut."""
        end = max(end, self._last.time if self._last else 0.0)
        self._reach(end)
        self._stop_episodes()
        self._count_missing(end, seconds)
        self._last = None

    def probabilities(self) -> dict[str, float] | None:
        """Return each label's probability in its episodes' best frame, or else its highest under the threshold."""
        if not self._judged_frames:
            return None
        # A label may be in every frame that was judged, if those were too few to make an episode.
        outside_episodes = self._lowest_present | self._highest_absent
        probabilities = {label: outside_episodes[label] for label in self._labels}
        for episode in self._episodes:
            probabilities[episode.label] = max(probabilities[episode.label], episode.probability)
        return probabilities

    def summary(self, seconds: float, *, is_cut: bool = False, dropped_frames: int = 0) -> Video:
        """Return the sums, once it is finished."""
        unjudged = self._unjudged.total() / 1000
        return Video(
            seconds=round(seconds, 3),
            frames=self._frames,
            judged_frames=self._judged_frames,
            dropped_frames=dropped_frames,
            unjudged_share=round(min(1.0, unjudged / seconds), 4) if self._judged_frames and seconds else 1.0,
            unjudged_seconds={fault: length / 1000 for fault, length in self._unjudged.most_common() if length},
            longest_unjudged=self._longest_unjudged / 1000,
            doubtful_seconds={label: self._doubtful[label] / 1000 for label in self._labels},
            is_cut=is_cut,
        )

    def _reach(self, time: float) -> list[Episode]:
        """Let the last frame last until this time. If that is too long, the rest is missing, which ends any episode."""
        last = self._last
        if last is None:
            self._count_missing(0.0, time)
            return []
        last.end = min(time, last.time + LONGEST_FRAME)
        self._count(last)
        if last.end == time:
            return []
        self._count_missing(last.end, time)
        return self._stop_episodes()

    def _count_missing(self, start: float, end: float) -> None:
        if _milliseconds(end) > _milliseconds(start):
            self._count(Frame(start, fault=MISSING, end=end))

    def _count(self, frame: Frame) -> None:
        length = _milliseconds(frame.end) - _milliseconds(frame.time)
        if frame.score is None:
            assert frame.fault
            self._unjudged[frame.fault] += length
            self._unjudged_stretch += length
            self._longest_unjudged = max(self._longest_unjudged, self._unjudged_stretch)
        else:
            self._unjudged_stretch = 0
            for label in {*frame.score.predicted_labels, *frame.uncertain_labels}:
                self._doubtful[label] += length
            self._note_probabilities(frame.score)
        if self._keeper:
            self._keeper.keep_frame(frame)

    def _note_probabilities(self, score: Score) -> None:
        for label, probability in score.probabilities.items():
            if label in score.predicted_labels:
                self._lowest_present[label] = min(probability, self._lowest_present.get(label, 1.0))
            else:
                self._highest_absent[label] = max(probability, self._highest_absent.get(label, 0.0))

    def _stop_episodes(self) -> list[Episode]:
        return self._record([smoother.stop() for smoother in self._smoothers])

    def _record(self, sightings: list[Sighting | None]) -> list[Episode]:
        episodes = []
        for sighting in filter(None, sightings):
            episodes.append(sighting.as_episode())
            if self._keeper:
                self._keeper.keep_episode(sighting)
        self._episodes += episodes
        return episodes


def _milliseconds(seconds: float) -> int:
    return round(1000 * seconds)

"""Smoothing over time: from one label's prediction in each frame to the episodes in which it is present.

It never looks ahead, so a file and a live stream are smoothed alike.
"""

from dataclasses import dataclass, replace
from typing import Self

from cattctl.engine.head import Score
from cattctl.engine.video.sampling import Sample
from cattctl.results import Episode

# In milliseconds, which add up exactly.
HOLD = 330  # An episode starts or ends once the frames for that change outweigh those against it by this much.
MOST_WEIGHT = HOLD // 2  # of one frame, so that none starts or ends an episode alone


@dataclass(eq=False)
class Frame:
    """A frame that was looked at. It has a score if it could be judged, and otherwise the code of its fault."""

    time: float
    score: Score | None = None
    fault: str | None = None
    sample: Sample | None = None
    end: float = 0.0  # It is known once the next frame has come.

    @property
    def uncertain_labels(self) -> list[str]:
        """The labels that the model is not sure of, in a frame that was judged."""
        assert self.score
        return self.score.uncertain_labels or []

    def probability(self, label: str) -> float:
        """Return the label's probability in a frame that was judged."""
        assert self.score
        return self.score.probabilities[label]


@dataclass(frozen=True)
class Sighting:
    """Frames that show one label. It keeps only those that an episode names, however many there are."""

    label: str
    start: float
    best: Frame
    last: Frame
    frames: int
    uncertain_frames: int

    def followed_by(self, later: Self) -> Self:
        """Return the two as one."""
        return replace(
            self,
            best=max(self.best, later.best, key=lambda frame: frame.probability(self.label)),
            last=later.last,
            frames=self.frames + later.frames,
            uncertain_frames=self.uncertain_frames + later.uncertain_frames,
        )

    def as_episode(self) -> Episode:
        """Return it as a result gives it."""
        return Episode(
            label=self.label,
            start=round(self.start, 3),
            end=round(self.last.end, 3),
            best_time=round(self.best.time, 3),
            probability=self.best.probability(self.label),
            frames=self.frames,
            uncertain=2 * self.uncertain_frames > self.frames,
        )


class Smoother:
    """Follows one label through the frames. This is Page's cumulative sum, with the frames' predictions as its votes.

    An episode runs from its first frame to its last, so the wait for `HOLD` does not shift it. A tie goes to absent.
    """

    def __init__(self, label: str) -> None:
        self._label = label
        self.episode: Sighting | None = None  # the one that is under way
        self._pending: Sighting | None = None  # frames with the label that are not yet part of an episode
        self._lead = 0  # of the frames that speak for starting an episode, or for ending the one under way
        self._unjudged = 0  # the weight of the frames since the last that was judged

    def add(self, frame: Frame, seconds_since_last: float) -> Sighting | None:
        """Take the next frame, and return the episode that it ends, if any."""
        weight = round(min(1000 * seconds_since_last, MOST_WEIGHT))
        if frame.score is None:
            # It speaks neither way. But after a stretch of them, the scope may be anywhere.
            self._unjudged += weight
            return self.stop() if self._unjudged >= HOLD else None
        self._unjudged = 0

        is_shown = self._label in frame.score.predicted_labels
        if is_shown:
            uncertain_frames = int(self._label in frame.uncertain_labels)
            self._pending = _joined(self._pending, Sighting(self._label, frame.time, frame, frame, 1, uncertain_frames))

        if self.episode is None:
            self._lead += weight if is_shown else -weight
            if self._lead >= HOLD:
                self._accept_pending()
            elif self._lead <= 0:
                self.stop()
            return None
        self._lead += -weight if is_shown else weight
        if self._lead < 0:
            self._accept_pending()
        return self.stop() if self._lead >= HOLD else None

    def stop(self) -> Sighting | None:
        """Forget the frames so far, and return the episode that was under way, if any."""
        ended = self.episode
        self.episode = None
        self._pending = None
        self._lead = 0
        return ended

    def _accept_pending(self) -> None:
        assert self._pending
        self.episode = _joined(self.episode, self._pending)
        self._pending = None
        self._lead = 0


def _joined(earlier: Sighting | None, later: Sighting) -> Sighting:
    return earlier.followed_by(later) if earlier else later

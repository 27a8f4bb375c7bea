"""What a video's files show beside its result: a few numbers for each frame, and some key frames."""

import io
import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cattctl.aliases import Floats
from cattctl.engine.head import Score
from cattctl.engine.images import small_picture
from cattctl.engine.video.episodes import Frame, Sighting
from cattctl.results import Episode

MOST_KEY_FRAMES = 120  # of episodes, shared evenly among the labels


@dataclass(frozen=True)
class KeyFrame:
    """The best frame of an episode, or of a label that has none."""

    label: str
    time: float
    episode: Episode | None
    score: Score
    jpeg: bytes

    @property
    def probability(self) -> float:
        """The label's probability in this frame."""
        return self.score.probabilities[self.label]

    @property
    def picture(self) -> Image.Image:
        """The frame, at the size that maps are drawn on."""
        return Image.open(io.BytesIO(self.jpeg))


class Exhibits:
    """A timeline's `Keeper`. With five labels, it grows by 37 bytes a frame."""

    def __init__(self, labels: Sequence[str]) -> None:
        self.labels = labels
        self.fault_codes: list[str | None] = [None]
        self._spans = array("d")
        self._faults = array("B")
        self._probabilities = array("f")
        self._of_episodes: dict[str, list[KeyFrame]] = {label: [] for label in labels}
        self._best: dict[str, Frame] = {}

    @property
    def spans(self) -> Floats:
        """Each frame's start and end, in seconds. Together they cover the whole video."""
        return np.frombuffer(self._spans).reshape(-1, 2)

    @property
    def faults(self) -> NDArray[np.uint8]:
        """Each frame's place in `fault_codes`, which is 0 if it was judged."""
        return np.frombuffer(self._faults, np.uint8)

    @property
    def probabilities(self) -> NDArray[np.float32]:
        """Each frame's probability of each label, or NaN if it was not judged."""
        return np.frombuffer(self._probabilities, np.float32).reshape(-1, len(self.labels))

    def key_frames(self, label: str) -> list[KeyFrame]:
        """Return the best frames of the label's strongest episodes, in time order, or else its one best frame."""
        if self._of_episodes[label]:
            return sorted(self._of_episodes[label], key=lambda key_frame: key_frame.time)
        return [_key_frame(label, self._best[label], None)] if label in self._best else []

    def keep_frame(self, frame: Frame) -> None:
        """Note the frame's figures, and hold on to it if it is a label's best so far."""
        if frame.fault not in self.fault_codes:
            self.fault_codes.append(frame.fault)
        self._spans.extend((frame.time, frame.end))
        self._faults.append(self.fault_codes.index(frame.fault))
        if frame.score is None:
            self._probabilities.extend([np.nan] * len(self.labels))
            return
        for label in self.labels:
            self._probabilities.append(frame.probability(label))
            if label not in self._best or frame.probability(label) > self._best[label].probability(label):
                self._best[label] = frame

    def keep_episode(self, sighting: Sighting) -> None:
        """Keep the episode's best frame. If the label has no room left, the weakest frame goes."""
        label = sighting.label
        kept = self._of_episodes[label]
        if len(kept) >= max(1, MOST_KEY_FRAMES // len(self.labels)):
            if sighting.best.probability(label) <= kept[-1].probability:
                return
            kept.pop()
        kept.append(_key_frame(label, sighting.best, sighting.as_episode()))
        kept.sort(key=lambda key_frame: -key_frame.probability)


def _key_frame(label: str, frame: Frame, episode: Episode | None) -> KeyFrame:
    assert frame.score and frame.sample and frame.sample.pixels is not None
    picture = Image.fromarray(frame.sample.pixels)
    if aspect := frame.sample.aspect:
        picture = picture.resize((math.ceil(picture.height * aspect), picture.height))
    jpeg = io.BytesIO()
    small_picture(picture).save(jpeg, "JPEG", quality=90)
    score = replace(frame.score, evidence=frame.score.evidence.copy())  # or it would hold its whole batch's output
    return KeyFrame(label, frame.time, episode, score, jpeg.getvalue())

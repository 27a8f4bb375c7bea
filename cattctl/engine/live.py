"""A live stream: a camera's frames are scored as fast as they can be, and smoothed as a video's are."""

import math
import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from cattctl.aliases import Pixels
from cattctl.engine.inputs import Identity, Input
from cattctl.engine.loaded import Loaded
from cattctl.engine.pipeline import WAKE_INTERVAL, Turn
from cattctl.engine.video.sampling import Sample, slot_of
from cattctl.engine.video.timeline import Timeline
from cattctl.engine.video_scoring import Judge
from cattctl.errors import UsageError
from cattctl.results import Episode, Reason, Request, Result

NAME = "stream"
PATIENCE = 1.0  # seconds that closing waits for a camera to give the frame that it was asked for

LiveFrame = Pixels | tuple[float, Pixels]


@dataclass(frozen=True, kw_only=True)
class Moment:
    """What a live stream shows now, after one more of its frames was looked at.

    Attributes:
        time: The frame's time, in seconds since the first frame.
        labels: The labels that have an episode under way. They are smoothed, so one frame does not change them.
        ended: The episodes that have just ended.
        fault: The code of why this frame could not be judged, such as "blurred", or None if it was.
        probabilities: This frame's own, or None if it was not judged.
        uncertain_labels: The labels that the model is not sure of in this frame. With a fault, that is all of them.
        warnings: Why the model itself should not be relied on, such as `not_learned`. Usually there are none.
        dropped_frames: How many frames were passed over so far, in order to keep up.
    """

    time: float
    labels: list[str]
    ended: list[Episode]
    fault: str | None
    probabilities: dict[str, float] | None
    uncertain_labels: list[str]
    warnings: list[Reason]
    dropped_frames: int


class Stream:
    """What `Engine.stream` returns. Loop over it for each `Moment`, and then ask for its `result`."""

    def __init__(self, loaded: Loaded, frames: Iterable[LiveFrame], turn: Turn) -> None:
        self._judge = Judge(loaded, loaded.fps)
        self._timeline = Timeline(self._judge.labels)
        self._turn = turn
        self._camera = _Camera(iter(frames), loaded.fps)
        self._result: Result | None = None
        weakref.finalize(self, self._camera.stop)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Moment:
        sample = self._camera.take_newest(self._turn)
        if sample is None:
            raise StopIteration
        (frame,) = self._judge.judge([sample], self._turn.part())
        ended = self._timeline.add(frame)
        return Moment(
            time=frame.time,
            labels=self._timeline.present,
            ended=ended,
            fault=frame.fault,
            probabilities=frame.score.probabilities if frame.score else None,
            uncertain_labels=frame.uncertain_labels if frame.score else list(self._judge.labels),
            warnings=self._judge.model_reasons,
            dropped_frames=self._camera.dropped,
        )

    def result(self) -> Result:
        """Close the stream, and return what a video of it would give: every episode, and a status with its reasons."""
        self.close()
        if self._result is None:
            seconds = self._camera.end
            self._timeline.finish(seconds, seconds)
            video = self._timeline.summary(seconds, dropped_frames=self._camera.dropped)
            given = Input(Request("", name=NAME), None, Identity(), NAME)
            self._result = self._judge.result(given, self._turn, self._timeline, video)
        return self._result

    def close(self) -> None:
        """Stop taking frames from the camera."""
        self._camera.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Camera:
    """Takes frames from the caller's source on a thread of its own, and holds only the newest."""

    def __init__(self, frames: Iterator[LiveFrame], fps: float | None) -> None:
        self._frames = frames
        self._fps = fps
        self._changed = threading.Condition()
        self._newest: Sample | None = None
        self._error: BaseException | None = None
        self._is_over = False
        self._origin: float | None = None
        self._time = 0.0  # of the last frame
        self._slot = -1
        self.end = 0.0  # of the last frame, if it lasts as long as the one before
        self.dropped = 0
        # A daemon, because a camera may never give the frame that it was asked for.
        self._thread = threading.Thread(target=self._read, name="cattctl-camera", daemon=True)
        self._thread.start()

    def take_newest(self, turn: Turn) -> Sample | None:
        """Wait for a frame that was not taken yet. Return None after the last, or raise what the source raised."""
        with self._changed:
            turn.check_cancelled()
            while self._newest is None and not self._is_over:
                self._changed.wait(WAKE_INTERVAL)
                turn.check_cancelled()
            newest = self._newest
            self._newest = None
        if newest is None and self._error:
            raise self._error
        return newest

    def stop(self) -> None:
        """Take no more frames."""
        with self._changed:
            self._is_over = True
            if self._newest is not None:
                self.dropped += 1
                self._newest = None
            self._changed.notify_all()

    def close(self) -> None:
        """Stop, and let a read that is under way end, so that the caller can release the camera."""
        self.stop()
        self._thread.join(PATIENCE)

    def _read(self) -> None:
        try:
            while not self._is_over:
                self._offer(next(self._frames))
        except StopIteration:
            pass
        except BaseException as error:
            self._error = error
        with self._changed:
            self._is_over = True
            self._changed.notify_all()

    def _offer(self, frame: LiveFrame) -> None:
        stamp, pixels = frame if isinstance(frame, tuple) else (time.monotonic(), frame)
        if not isinstance(pixels, np.ndarray):
            raise UsageError(f"A frame must be an RGB array, or its time and such an array, not {pixels!r:.40}.")
        if self._origin is None:
            self._origin = stamp
        seconds = float(stamp - self._origin)
        if not self._time <= seconds < math.inf:
            raise UsageError(f"A frame's time must be in seconds, and no earlier than the last, not {stamp}.")
        slot = slot_of(seconds, self._fps) if self._fps else self._slot + 1
        # It is copied, since a camera may write its next frame there.
        sample = Sample(seconds, pixels.copy()) if slot > self._slot else None
        with self._changed:
            if self._is_over:
                return
            self.end = 2 * seconds - self._time
            self._time = seconds
            self._slot = slot
            if sample:
                self.dropped += int(self._newest is not None)
                self._newest = sample
                self._changed.notify_all()

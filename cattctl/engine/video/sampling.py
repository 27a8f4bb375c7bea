"""Which of a video's frames are taken for scoring."""

import math
from typing import NamedTuple

from cattctl.aliases import Pixels
from cattctl.engine.bundle.manifest import Manifest
from cattctl.errors import UsageError, refuse_settings

DEFAULT_FPS = 5.0
LEAST_FPS = 1.0  # With fewer, frames could lie so far apart that a timeline sees a gap, which ends any episode.
MOST_FPS = 1000.0
ROUNDING = 0.001  # seconds. Matroska keeps its times no finer.


class Sample(NamedTuple):
    """A frame that was taken for scoring, and its time in seconds. A damaged one has no pixels."""

    time: float
    pixels: Pixels | None
    aspect: float | None = None  # the true width over the true height, where the pixels may be stretched


def slot_of(time: float, fps: float) -> int:
    """Return the number of the 1/fps seconds that a time lies in.

    Each slot gives its first frame, if it has one. So no frame is taken twice, however long it is shown.
    """
    return math.floor((time + ROUNDING) * fps)


def settles_close_calls(fps: float | None) -> bool:
    """Tell whether `auto` scores a frame's close call again in fp32. With a high rate or none, speed comes first."""
    return fps is not None and fps <= DEFAULT_FPS


def require_fps(fps: float, manifest: Manifest) -> None:
    """Refuse a rate that is out of range, or that this bundle has no use for."""
    if not manifest.image:
        refuse_settings("with a bundle that was not trained on images", fps=fps)
    if not LEAST_FPS <= fps <= MOST_FPS:
        raise UsageError(f"fps (--fps) must be from {LEAST_FPS:g} to {MOST_FPS:g} frames a second, not {fps}.")

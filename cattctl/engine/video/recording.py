"""A video file, open for scoring."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from cattctl.aliases import CheckCancelled, Pixels
from cattctl.engine.bundle.manifest import ImageRule
from cattctl.engine.slides.isolation import Decoders
from cattctl.engine.video.sampling import Sample
from cattctl.errors import CattctlError, Rejected, require_extra

# A frame is decoded at no less than this many times the model's size. It is then fitted as an image is.
OVERSIZE = 2
LEAST_SIDE = 448


class Recording:
    """The frames of one file, which can be looped over once. `seconds` and `is_cut` are final after that."""

    def __init__(self, pieces: Iterator[tuple[Any, dict[str, Pixels]]]) -> None:
        self._pieces = pieces
        facts, _ = next(pieces)
        self.seconds: float = facts["seconds"] or 0.0  # until its end is read, what the file states
        self.end = 0.0  # of its last frame
        self.is_cut = False

    def __iter__(self) -> Iterator[Sample]:
        for facts, arrays in self._pieces:
            if "time" in facts:
                yield Sample(facts["time"], arrays.get("pixels"), facts.get("aspect"))
                continue
            self.end = facts["end"]
            self.is_cut = facts["is_cut"]
            self.seconds = max(self.seconds, self.end) if self.is_cut else self.end


@contextmanager
def open_recording(
    path: Path, rule: ImageRule, fps: float, threads: int, decoders: Decoders | None, check_cancelled: CheckCancelled
) -> Iterator[Recording]:
    """Open a video, in another process if there are `decoders`. Raises `Rejected` if it cannot be read."""
    try:
        require_extra("video", "Reading a video")
    except CattctlError as error:  # The images beside it are still scored.
        raise Rejected("unreadable", str(error)) from error
    from cattctl.engine.video.decoding import decode

    arguments = (str(path.absolute()), fps, max(LEAST_SIDE, OVERSIZE * rule.resized), threads)
    pieces = decoders.stream(decode, arguments, check_cancelled) if decoders else decode(*arguments)
    with closing(pieces):
        yield Recording(pieces)

"""From a decoded frame to the picture that a player would show."""

import av
import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter

from cattctl.aliases import Pixels
from cattctl.engine.images import MIN_SIDE

# Without these, FFmpeg takes a short cut that darkens the picture and leaves its colours in blocks.
EXACT_COLOURS = Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
MOST_STRETCH = 4.0  # A file that claims pixels wider or taller than this is not believed.


class Painter:
    """Gives a video's frames upright, in 8-bit RGB, and without interlacing.

    Each side is shrunk by a whole factor while the colours are converted, but never below `least_side`. The picture
    may lose its shape in this, which does no harm, since the model stretches it to a square.
    """

    def __init__(self, least_side: int, pixel_aspect: float) -> None:
        self._least_side = least_side
        self._pixel_aspect = pixel_aspect if 1 / MOST_STRETCH <= pixel_aspect <= MOST_STRETCH else 1.0
        self._reformatter = VideoReformatter()

    def paint(self, frame: av.VideoFrame) -> tuple[Pixels, float]:
        """Return the frame's picture, and the ratio of its true width to its true height."""
        source = _top_field(frame) if frame.interlaced_frame else frame
        rgb = self._reformatter.reformat(
            source,
            width=self._shrunk(source.width),
            height=self._shrunk(source.height),
            format="rgb24",
            interpolation=Interpolation.AREA | EXACT_COLOURS,
            threads=1,
        )
        pixels = np.asarray(rgb.to_ndarray(), np.uint8)
        aspect = frame.width * self._pixel_aspect / frame.height
        matrix = frame.side_data.get("DISPLAYMATRIX")
        if matrix is not None:
            pixels, aspect = _turned(pixels, aspect, bytes(matrix))
        return np.ascontiguousarray(pixels), aspect

    def _shrunk(self, side: int) -> int:
        factor = max(1, side // self._least_side)
        return max(MIN_SIDE, side // factor)


def _top_field(frame: av.VideoFrame) -> av.VideoFrame:
    """Return every other line. The rest show another moment, so both together would show all that moves twice."""
    graph = av.filter.Graph()
    graph.threads = 1
    source = graph.add_buffer(width=frame.width, height=frame.height, format=frame.format, time_base=frame.time_base)
    graph.link_nodes(source, graph.add("field", "top"), graph.add("buffersink")).configure()
    graph.vpush(frame)
    return graph.vpull()


def _turned(pixels: Pixels, aspect: float, display_matrix: bytes) -> tuple[Pixels, float]:
    """Turn or mirror the picture as the file asks, to the nearest quarter turn.

    The matrix has three rows, which start with (a, b) and (c, d). It shows the point (x, y) at (ax + cy, bx + dy).
    """
    (a, b), (c, d) = np.frombuffer(display_matrix, np.int32).reshape(3, 3)[:2, :2].tolist()
    across = a
    down = d
    if abs(b) > abs(a):
        pixels = pixels.swapaxes(0, 1)
        aspect = 1 / aspect
        across = c
        down = b
    if across < 0:
        pixels = pixels[:, ::-1]
    if down < 0:
        pixels = pixels[::-1]
    return pixels, aspect

"""Videos made to order."""

from fractions import Fraction

import av
import numpy as np

MILLISECOND = Fraction(1, 1000)


def write_video(path, pictures, *, rate=10, times=None, codec="libx264", prepare=None, options=None, **settings):
    """Write the pictures at a steady rate, or at `times` in seconds. `settings` go to the encoder.

    `prepare` is given the stream before anything is written, and `options` go to the container.
    """
    pictures = [np.asarray(picture) for picture in pictures]
    if codec == "libx264":
        settings = {"crf": 12, "preset": "veryfast"} | settings
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, rate, {name: str(value) for name, value in settings.items()})
        stream.height, stream.width, _ = pictures[0].shape
        stream.thread_count = 1
        if times is not None:
            stream.codec_context.time_base = MILLISECOND
        if prepare:
            prepare(stream)
        for number, pixels in enumerate(pictures):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = number if times is None else round(1000 * times[number])
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def cut(path, share):
    """Keep only the start of the file."""
    content = path.read_bytes()
    path.write_bytes(content[: int(share * len(content))])
    return path

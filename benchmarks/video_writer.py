"""Videos made to order."""

from fractions import Fraction
from itertools import chain

import av
import numpy as np

MILLISECOND = Fraction(1, 1000)


def write_video(path, pictures, *, rate=10, times=None, codec="libx264", prepare=None, options=None, **settings):
    """Write the pictures at a steady rate, or at `times` in seconds. `settings` go to the encoder.

    `prepare` is given the stream before anything is written, and `options` go to the container.
    """
    pictures = map(np.asarray, pictures)
    first = next(pictures)
    if codec == "libx264":
        settings = {"crf": 12, "preset": "veryfast"} | settings
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, rate, {name: str(value) for name, value in settings.items()})
        stream.height, stream.width, _ = first.shape
        stream.thread_count = 1
        if times is not None:
            stream.codec_context.time_base = MILLISECOND
        if prepare:
            prepare(stream)
        for number, pixels in enumerate(chain([first], pictures)):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = number if times is None else round(1000 * times[number])
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def repeat_video(source, path, times):
    """Write a video that plays another several times, without encoding it again."""
    with av.open(str(source)) as original, av.open(str(path), "w") as container:
        (track,) = original.streams.video
        stream = container.add_stream_from_template(track)
        for number in range(times):
            original.seek(0)
            for packet in original.demux(track):
                if packet.size:
                    packet.pts += number * track.duration
                    packet.dts += number * track.duration
                    packet.stream = stream
                    container.mux(packet)
    return path


def cut(path, share):
    """Keep only the start of the file."""
    content = path.read_bytes()
    path.write_bytes(content[: int(share * len(content))])
    return path

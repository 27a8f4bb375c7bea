"""Decoding a video with PyAV: which frames are taken, when each is shown, and whether the file is whole.

It may run in a decoder's process, so all that it yields is JSON and bare arrays.
"""

import os
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import av
from av.container import InputContainer
from av.stream import Disposition

from cattctl.aliases import Pixels
from cattctl.engine.images import MAX_PIXELS, MIN_SIDE
from cattctl.engine.slides import require_file, unreadable
from cattctl.engine.video.pictures import Painter
from cattctl.engine.video.sampling import slot_of
from cattctl.errors import Rejected

# FFmpeg goes by a file's content, and also reads playlists, which name other files and URLs. These formats hold their
# own frames. As a second guard, no protocol is allowed, so nothing can be opened but the file that we hand over.
OPEN_OPTIONS = {"format_whitelist": "mov,matroska,avi,mpegts,mpeg,asf", "protocol_whitelist": "none"}
MOST_THREADS = 8  # each holds a few frames at full size
STREAM_FORMATS = ("mpegts", "mpeg")  # They state no length, and their clocks may start again part of the way through.
BOX_HEADER = 8  # bytes, in an MP4 file
TRANSPORT_PACKETS = (188, 192, 204)  # the sizes, in bytes, that the packets of an MPEG transport stream come in

# In seconds.
USUAL_FRAME = 1 / 25  # for a frame that does not say how long it is shown
RESTART = 1.0  # A clock that goes back by more than this has started again.
LENGTH_TOLERANCE = 0.25

Piece = tuple[dict[str, Any], dict[str, Pixels]]


def decode(path: str, fps: float, least_side: int, threads: int) -> Generator[Piece]:
    """Yield the video's stated length, then the frames to score, then how it ended.

    A frame is its time, and its picture unless it is damaged. Raises `Rejected` if no frame can be read.
    """
    start = require_file(Path(path))
    with Path(path).open("rb") as file, _open(file, start) as container:
        track = _Track(container, threads)
        yield {"seconds": track.stated_seconds}, {}
        painter = Painter(least_side, float(track.stream.sample_aspect_ratio or 1))
        last_slot = -1
        was_whole = True
        has_picture = False
        for time, frame in track.frames():
            slot = slot_of(time, fps)
            if frame is None and (was_whole or slot > last_slot):
                was_whole = False
                yield {"time": time}, {}
            elif frame is not None and slot > last_slot:
                was_whole = has_picture = True
                _require_size(frame.width, frame.height)
                pixels, aspect = painter.paint(frame)
                yield {"time": time, "aspect": aspect}, {"pixels": pixels}
            last_slot = slot
        if not has_picture:
            raise unreadable("none of its frames can be decoded")
        yield {"end": track.end, "is_cut": track.is_cut() or _ends_in_fragment_header(file)}, {}


class _Track:
    """A container's video, with a time for each frame."""

    def __init__(self, container: InputContainer, threads: int) -> None:
        self._container = container
        self._format = container.format.name
        self.stream = _video_stream(container)
        self._decoder = self.stream.codec_context
        self._decoder.options = {"max_pixels": str(MAX_PIXELS)}
        self._decoder.thread_type = "AUTO"
        self._decoder.thread_count = min(threads, MOST_THREADS)
        self._start = (container.start_time or 0) / av.time_base
        self._restarts = 0.0  # the seconds that passed before the file's clock last started again
        self._time = 0.0  # of the last frame
        self.end = 0.0  # of the last frame
        self._packets_end = 0.0  # of the video's and the sound's
        self._last_video_packet = 0.0  # its time
        self._ended_badly = False

    @property
    def stated_seconds(self) -> float | None:
        """The length that the file claims, which for a stream is FFmpeg's estimate."""
        if self._format == "avi" and self.stream.frames and self.stream.time_base:
            # FFmpeg shortens the duration of a cut AVI file to fit, but not its count of frames.
            return float(self.stream.frames * self.stream.time_base)
        duration = self._container.duration
        return duration / av.time_base if duration and duration > 0 else None

    def frames(self) -> Iterator[tuple[float, av.VideoFrame | None]]:
        """Yield each frame with its time in seconds. None stands for a frame that is damaged."""
        is_damaged = False
        for frame in self._decoded():
            if frame is None:
                is_damaged = True
                self._time = self.end
            else:
                # Later frames are predicted from a damaged one, up to the next key frame.
                is_damaged = frame.is_corrupt or (is_damaged and not frame.key_frame)
                self._advance(frame)
            self._ended_badly = frame is None or frame.is_corrupt
            yield self._time, None if is_damaged else frame

    def is_cut(self) -> bool:
        """Tell, once all its frames are read, whether the file ends before the recording did."""
        if self._ended_badly:
            return True
        size = self._container.size or 0
        if self._format in STREAM_FORMATS:
            return self._format == "mpegts" and all(size % packet for packet in TRANSPORT_PACKETS)
        if self._time < self._last_video_packet - LENGTH_TOLERANCE:  # The last packets gave no frames.
            return True
        if self._format.startswith("mov"):
            # Its index is exact. With a variable frame rate, its stated length is not.
            return any(entry.pos + entry.size > size for entry in self.stream.index_entries)
        if self.stated_seconds is None:  # A recorder writes the length when it closes the file.
            return True
        # Matroska counts its length from time 0, and the others from their first frame.
        stated_end = self.stated_seconds - (self._start if self._format.startswith("matroska") else 0)
        return self._packets_end < stated_end - LENGTH_TOLERANCE

    def _decoded(self) -> Iterator[av.VideoFrame | None]:
        """Yield the frames in the order in which they are shown, and None wherever something could not be decoded."""
        for packet in self._packets():
            if packet is not None and not packet.is_corrupt:
                try:
                    yield from self._decoder.decode(packet)
                except av.FFmpegError as error:
                    _raise_if_the_machine_failed(error)
                    yield None
            else:
                yield from self._drained()
                yield None
        yield from self._drained()

    def _drained(self) -> Iterator[av.VideoFrame | None]:
        """Yield the frames that the decoder still holds, and make it ready to start again."""
        try:
            yield from self._decoder.decode(None)
        except av.FFmpegError as error:
            _raise_if_the_machine_failed(error)
            yield None
        self._decoder.flush_buffers()

    def _packets(self) -> Iterator["av.Packet[Any] | None"]:
        """Yield the video's packets, and then None if the rest of the file cannot be read."""
        try:
            # The sound counts toward the stated length, so its end is noted too.
            for packet in self._container.demux(self.stream, *self._container.streams.audio):
                if not packet.size:
                    continue
                self._note_time(packet)
                if packet.stream.type == "video":
                    yield packet
        except av.FFmpegError as error:
            _raise_if_the_machine_failed(error)
            yield None

    def _note_time(self, packet: "av.Packet[Any]") -> None:
        stamp = packet.dts if packet.pts is None else packet.pts
        if stamp is None or packet.time_base is None or packet.is_discard:
            return
        time = float(stamp * packet.time_base) - self._start
        self._packets_end = max(self._packets_end, time + float((packet.duration or 0) * packet.time_base))
        if packet.stream.type == "video":
            self._last_video_packet = max(self._last_video_packet, time)

    def _advance(self, frame: av.VideoFrame) -> None:
        """Move the clock to this frame. It never goes back."""
        time_base = self.stream.time_base or 0
        # AVI stores no time of showing, and FFmpeg's guess at one follows the order of decoding.
        stamp = frame.dts if self._format == "avi" else frame.pts
        time = self.end
        if stamp is not None:
            time = float(stamp * time_base) - self._start + self._restarts
        if time < self._time - RESTART:
            self._restarts += self.end - time
            time = self.end
        self._time = max(time, self._time)
        self.end = self._time + (float(frame.duration * time_base) or USUAL_FRAME)


def _open(file: BinaryIO, start: bytes) -> InputContainer:
    try:
        return av.open(file, "r", container_options=OPEN_OPTIONS, metadata_errors="ignore")
    except av.FFmpegError as error:
        _raise_if_the_machine_failed(error)
        if start[4:8] == b"ftyp":
            message = (
                "It is an MP4 or MOV file whose index is missing or damaged, and no frame can be found without that. "
                "A recorder writes the index last. Copy the file again, or have the recorder repair it."
            )
            raise Rejected("unreadable", message) from error
        raise unreadable("it is not an MP4, MOV, MKV, WebM, AVI, MPEG or WMV video") from error


def _video_stream(container: InputContainer) -> av.VideoStream:
    """Return the video with the largest picture. A cover picture is not one."""
    streams = [stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic]
    if not streams:
        raise Rejected("wrong_input", "The file holds no video. Check that it is the recording of the procedure.")
    decodable = [stream for stream in streams if stream.codec_context]
    if not decodable:
        raise Rejected("unsupported_format", "FFmpeg has no decoder for its video. Save it as H.264.")
    stream = max(decodable, key=lambda stream: stream.width * stream.height)
    if stream.width * stream.height > MAX_PIXELS:
        raise Rejected("too_large", f"Its frames have over {MAX_PIXELS >> 20} megapixels. Save it at a smaller size.")
    return stream


def _ends_in_fragment_header(file: BinaryIO) -> bool:
    """Tell whether it is a fragmented MP4 file that was cut before a fragment's frames, which FFmpeg lets pass.

    Such a file is a row of boxes, each of which starts with its size and its kind.
    """
    kind = b""
    file.seek(0)
    while len(header := file.read(BOX_HEADER)) == BOX_HEADER:
        kind = header[4:]
        size = int.from_bytes(header[:4])
        if size < BOX_HEADER:
            break
        file.seek(size - BOX_HEADER, os.SEEK_CUR)
    return kind == b"moof"


def _require_size(width: int, height: int) -> None:
    if min(width, height) < MIN_SIDE:
        raise Rejected("too_coarse", f"A side of its frames is under {MIN_SIDE} px. Give the whole picture.")


def _raise_if_the_machine_failed(error: av.FFmpegError) -> None:
    """Let a lack of memory through, since it says nothing about the file."""
    if isinstance(error, MemoryError):
        raise error

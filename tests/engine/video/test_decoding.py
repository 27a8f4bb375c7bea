"""Reading a video: the right picture at the right time, and the truth about a file that is not whole."""

import os
import socket
import sys
from contextlib import closing
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from benchmarks.video_writer import cut, write_video
from cattctl.engine.bundle.manifest import ImageRule
from cattctl.engine.slides.isolation import Decoders
from cattctl.engine.video import decoding
from cattctl.engine.video.recording import open_recording
from cattctl.errors import DecoderFailed, Rejected

RULE = ImageRule(32, 32, "bicubic")
CORNERS = np.array([[(200, 40, 40), (40, 200, 40)], [(40, 40, 200), (220, 160, 120)]], np.uint8)
PICTURE = CORNERS.repeat(32, 0).repeat(48, 1)
# A codec for each container, and the options that put its index first.
FORMATS = {
    "a.mp4": ("libx264", {"movflags": "faststart"}),
    "fragments.mp4": ("libx264", {"movflags": "frag_keyframe+empty_moov"}),
    "a.mkv": ("libx264", None),
    "a.avi": ("mjpeg", None),
    "a.ts": ("libx264", None),
    "a.mpg": ("mpeg2video", None),
    "a.wmv": ("wmv2", None),
}


def read(path, fps=1000, decoders=None, threads=2):
    with open_recording(path, RULE, fps, threads, decoders, lambda: None) as recording:
        return list(recording), recording


def counting(count):
    """Return noisy pictures whose mean level gives their number."""
    noise = np.random.default_rng(0).integers(-12, 13, (64, 96, 1)).repeat(3, 2)
    return [(np.roll(noise, number, 1) + 30 + 4 * number).astype(np.uint8) for number in range(count)]


def number_of(sample):
    return round((sample.pixels.mean() - 30) / 4)


def counting_video(folder, name, count=50, **settings):
    codec, options = FORMATS[name]

    def prepare(stream):
        stream.bit_rate = 500_000
        if codec == "mjpeg":
            stream.pix_fmt = "yuvj420p"

    return write_video(
        folder / name, counting(count), rate=25, codec=codec, options=options, prepare=prepare, **settings
    )


def corners_of(pixels):
    height, width, _ = pixels.shape
    return pixels[height // 4 :: height // 2, width // 4 :: width // 2].astype(int)


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_its_frames_at_their_times_and_a_cut_file_gives_what_it_has(tmp_path, name):
    path = counting_video(tmp_path, name, g=10)
    samples, recording = read(path, fps=5)
    assert [sample.time for sample in samples] == pytest.approx(np.arange(10) / 5)
    assert list(map(number_of, samples)) == list(range(0, 50, 5))
    assert (recording.seconds, recording.is_cut) == (pytest.approx(2), False)

    samples, recording = read(cut(path, 0.7), fps=5)
    numbers = [number_of(sample) for sample in samples if sample.pixels is not None]
    assert recording.is_cut and 3 <= len(numbers) < 10 and numbers == list(range(0, 5 * len(numbers), 5))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_a_cut_file_is_as_long_as_it_states(tmp_path, name):
    _, recording = read(cut(counting_video(tmp_path, name), 0.5))
    assert recording.end < 1.2 and recording.seconds == pytest.approx(2)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_file_whose_second_half_is_zeros_is_cut(tmp_path, name):
    path = counting_video(tmp_path, name)
    size = path.stat().st_size
    os.truncate(cut(path, 0.5), size)
    _, recording = read(path)
    assert recording.is_cut and recording.seconds == pytest.approx(2)


def test_a_cut_in_a_fragment_s_header_is_noticed(tmp_path):
    path = counting_video(tmp_path, "fragments.mp4", g=10)
    os.truncate(path, path.read_bytes().rindex(b"moof") + 10)
    samples, recording = read(path)
    assert recording.is_cut and len(samples) == 40


def test_damage_costs_the_frames_up_to_the_next_key_frame(tmp_path):
    path = counting_video(tmp_path, "a.mp4", g=10, bf=0, sc_threshold=0)
    with av.open(str(path)) as container:
        place = list(container.demux())[23].pos
    with path.open("r+b") as file:
        file.seek(place)
        file.write(b"\xff" * 8)
    samples, recording = read(path)
    whole = [sample for sample in samples if sample.pixels is not None]
    assert list(map(number_of, whole)) == [round(25 * sample.time) for sample in whole] == [*range(23), *range(30, 50)]
    assert len(whole) < len(samples) and not recording.is_cut


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_variable_frame_rate_gives_true_times_and_no_frame_twice(tmp_path, name):
    times = [0, 0.02, 0.04, 0.21, 1.7, 1.75, 1.81, 2.5, 2.55]
    samples, recording = read(write_video(tmp_path / name, counting(9), times=times), fps=5)
    assert list(map(number_of, samples)) == [0, 3, 4, 6, 7]
    assert [sample.time for sample in samples] == pytest.approx([0, 0.21, 1.7, 1.81, 2.5])
    assert not recording.is_cut


def test_reordered_frames_of_an_avi_file_keep_their_order_in_time(tmp_path):
    path = write_video(tmp_path / "a.avi", counting(30), rate=25, bf=3, b_strategy=0)
    samples, recording = read(path)
    assert list(map(number_of, samples)) == list(range(30)) and not recording.is_cut
    assert np.diff([sample.time for sample in samples]) == pytest.approx(0.04)


def test_streams_that_were_joined_play_one_after_the_other(tmp_path):
    path = counting_video(tmp_path, "a.ts")
    path.write_bytes(2 * path.read_bytes())
    samples, recording = read(path)
    second = samples[-49:]
    assert list(map(number_of, second)) == list(range(1, 50))
    # FFmpeg takes the joint for damage, which costs a few frames.
    assert [sample.time for sample in second] == pytest.approx(2 + np.arange(1, 50) / 25, abs=0.1)
    assert recording.seconds == pytest.approx(4, abs=0.1)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_sound_that_outlasts_the_picture_is_no_cut(tmp_path, name):
    def add_sound(stream):
        sound = stream.container.add_stream("aac", 8000, layout="mono")
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 24_000), np.float32), "fltp", "mono")
        silence.sample_rate = 8000
        silence.pts = 0
        stream.container.mux(sound.encode(silence) + sound.encode())

    _, recording = read(write_video(tmp_path / name, counting(10), prepare=add_sound))
    assert not recording.is_cut and recording.seconds == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_a_turned_or_mirrored_video_is_shown_as_a_player_shows_it(tmp_path, turns, is_mirrored):
    def turn(stream):
        stream.set_display_rotation(90 * turns, hflip=is_mirrored)  # anticlockwise, and then mirrored

    (sample,), _ = read(write_video(tmp_path / "a.mp4", [PICTURE], prepare=turn))
    expected = np.rot90(PICTURE, turns)[:, :: -1 if is_mirrored else 1]
    assert sample.pixels.shape == expected.shape
    assert sample.aspect == pytest.approx(expected.shape[1] / expected.shape[0])
    assert np.abs(corners_of(sample.pixels) - corners_of(expected)).max() <= 3


def test_an_interlaced_frame_shows_one_moment_and_knows_its_true_shape(tmp_path):
    woven = np.full((64, 96, 3), 40, np.uint8)
    woven[0::2, 10:30] = 220
    woven[1::2, 60:80] = 220  # where the bar is a fiftieth of a second later

    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    (sample, _), _ = read(write_video(tmp_path / "a.mp4", [woven] * 2, flags="+ildct+ilme", prepare=widen))
    assert sample.aspect == 3
    assert sample.pixels[:, 13:27].min() > 200 and sample.pixels[:, 35:].max() < 60


@pytest.mark.parametrize(("space", "levels"), [("ITU709", "MPEG"), ("ITU601", "MPEG"), ("ITU709", "JPEG")])
def test_colours_follow_the_matrix_and_the_range_that_the_file_states(tmp_path, space, levels):
    frame = av.VideoFrame.from_ndarray(PICTURE, "rgb24")
    frame = frame.reformat(format="yuv420p", dst_colorspace=space, dst_color_range=levels)
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        stream = container.add_stream("libx264", 25, {"crf": "10"}, width=96, height=64)
        stream.codec_context.colorspace = frame.colorspace
        stream.codec_context.color_range = frame.color_range
        container.mux(stream.encode(frame) + stream.encode())
    (sample,), _ = read(tmp_path / "a.mp4")
    assert np.abs(corners_of(sample.pixels) - CORNERS).max() <= 3


def test_a_large_frame_is_shrunk_by_whole_factors(tmp_path):
    large = Image.fromarray(PICTURE).resize((1920, 1080), Image.Resampling.NEAREST)
    (sample,), _ = read(write_video(tmp_path / "a.mp4", [large], preset="ultrafast"))
    assert sample.pixels.shape == (540, 480, 3) and sample.aspect == pytest.approx(16 / 9)
    assert np.abs(corners_of(sample.pixels) - CORNERS).max() <= 3


PLAYLISTS = [
    "ffconcat version 1.0\nfile other.ts\n",
    "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\nother.ts\n#EXT-X-ENDLIST\n",
    "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\nhttp://127.0.0.1:{port}/other.ts\n#EXT-X-ENDLIST\n",
]


@pytest.mark.parametrize("name", ["list.mp4", "list.m3u8"])
@pytest.mark.parametrize("playlist", PLAYLISTS)
def test_a_playlist_opens_no_other_file_and_no_connection(tmp_path, playlist, name):
    counting_video(tmp_path, "a.ts", count=5).rename(tmp_path / "other.ts")
    with socket.create_server(("127.0.0.1", 0)) as server:
        (tmp_path / name).write_text(playlist.format(port=server.getsockname()[1]))
        with pytest.raises(Rejected, match="it is not an MP4"):
            read(tmp_path / name)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize("guard", ["format_whitelist", "protocol_whitelist"])
def test_either_guard_alone_stops_a_playlist_that_would_otherwise_be_played(tmp_path, monkeypatch, guard):
    counting_video(tmp_path, "a.ts", count=5).rename(tmp_path / "other.ts")
    (tmp_path / "list.mp4").write_text(PLAYLISTS[0])
    options = {guard: decoding.OPEN_OPTIONS[guard]}
    monkeypatch.setattr(decoding, "OPEN_OPTIONS", {})
    assert len(read(tmp_path / "list.mp4")[0]) == 5
    monkeypatch.setattr(decoding, "OPEN_OPTIONS", options)
    with pytest.raises(Rejected):
        read(tmp_path / "list.mp4")


def test_a_name_that_looks_like_a_protocol_is_only_a_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    counting_video(tmp_path, "a.ts", count=5)
    counting_video(tmp_path, "a.mkv", count=2).rename("concat:a.ts")
    assert len(read(Path("concat:a.ts"))[0]) == 2


def test_each_file_that_is_no_video_says_why(tmp_path, monkeypatch):
    cut(write_video(tmp_path / "index last.mp4", counting(20)), 0.7)
    write_video(tmp_path / "tiny.mp4", [PICTURE[:8]])
    write_video(tmp_path / "huge.mp4", [np.zeros((128, 128, 3), np.uint8)])
    monkeypatch.setattr(decoding, "MAX_PIXELS", 128 * 128 - 1)
    Image.fromarray(PICTURE).save(tmp_path / "picture.mp4", "PNG")
    (tmp_path / "empty.mp4").touch()
    with av.open(str(tmp_path / "sound.mkv"), "w") as container:
        sound = container.add_stream("pcm_s16le", 8000, layout="mono")
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 800), np.int16), "s16", "mono")
        silence.sample_rate = 8000
        container.mux(sound.encode(silence))
    expected = {
        "index last.mp4": ("unreadable", "index is missing"),
        "tiny.mp4": ("too_coarse", "under 16 px"),
        "huge.mp4": ("too_large", "megapixels"),
        "picture.mp4": ("unreadable", "not an MP4"),
        "empty.mp4": ("unreadable", "empty"),
        "absent.mp4": ("unreadable", "no such file"),
        "sound.mkv": ("wrong_input", "no video"),
    }
    for name, (code, words) in expected.items():
        with pytest.raises(Rejected, match=words) as raised:
            read(tmp_path / name)
        assert raised.value.code == code


def test_without_pyav_a_video_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(Rejected, match=r"\.\[video\]"):
        read(tmp_path / "a.mp4")


def test_another_process_gives_the_same_frames_is_used_again_and_may_die(tmp_path):
    path = counting_video(tmp_path, "a.mp4", count=10)
    with closing(Decoders(60)) as decoders:
        with pytest.raises(Rejected, match="no such file"):
            read(tmp_path / "absent.mp4", decoders=decoders)
        (decoder,) = decoders._idle
        there, _ = read(path, decoders=decoders)
        here, _ = read(path)
        assert np.array_equal([each.pixels for each in there], [each.pixels for each in here]) and len(here) == 10

        with pytest.raises(DecoderFailed), open_recording(path, RULE, 25, 1, decoders, lambda: None) as recording:
            for _ in recording:
                decoder.process.kill()
        assert not decoders._idle

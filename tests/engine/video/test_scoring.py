"""A video as an input like any other, and a live stream."""

import csv
import json
import queue
import shutil
import threading
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.video_writer import cut, write_video
from cattctl import Cancelled, CattctlError, Engine, Panel, Result, UsageError
from cattctl.engine import image_head
from cattctl.engine.encoder import Encoder
from tests.helpers import assert_fits_the_schema, cattctl, codes, json_lines, renamed, reseal
from tests.images import frame

RED = frame(np.random.default_rng(5), ["red"], corner=1)
GREEN = frame(np.random.default_rng(5), ["green"], corner=2)
PLAIN = frame(np.random.default_rng(5), [])
DARK = RED.point(lambda level: level // 16)
# Ten frames a second. The single green frame is at a time that is scored.
PROCEDURE = [*[PLAIN] * 4, GREEN, *[PLAIN] * 5, *[RED] * 14, *[DARK] * 6, *[RED] * 10, *[GREEN] * 12, *[PLAIN] * 8]
EPISODES = [("red", 1.0, 2.4), ("red", 3.0, 4.0), ("green", 4.0, 5.2)]


@pytest.fixture(scope="module")
def scorer(image_bundle):
    with Engine(image_bundle) as engine:
        yield engine


@pytest.fixture(scope="module")
def procedure(tmp_path_factory):
    path = tmp_path_factory.mktemp("videos") / "procedure.mp4"
    return write_video(path, PROCEDURE, options={"movflags": "faststart"}, g=5)


def spans(episodes):
    return [(episode.label, episode.start, episode.end) for episode in episodes]


def table(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def test_a_video_gives_its_episodes_as_json_and_csv_with_a_report(scorer, procedure, tmp_path):
    counts = []
    result = scorer.infer(procedure, output=tmp_path, progress=lambda *count: counts.append(count))
    assert (result.status, result.prediction, spans(result.episodes)) == ("ok", ["red", "green"], EPISODES)
    assert (result.video.frames, result.video.judged_frames, result.video.unjudged_share) == (30, 27, 0.1)
    assert result.video.unjudged_seconds == {"dark": 0.6}
    assert counts[-1] == ("procedure", 6, 6)

    folder = tmp_path / "procedure"
    stored = json.loads((folder / "result.json").read_text())
    assert_fits_the_schema(stored)
    assert Result.from_dict(stored) == result
    assert [
        (row["label"], float(row["start"]), float(row["end"])) for row in table(folder / "episodes.csv")
    ] == EPISODES
    frames = {float(row["start"]): row for row in table(folder / "timeline.csv")}
    assert [time for time, row in frames.items() if row["fault"]] == [2.4, 2.6, 2.8]
    assert float(frames[0.4]["p_green"]) > result.thresholds["green"]
    for episode in result.episodes:
        assert float(frames[episode.best_time][f"p_{episode.label}"]) == pytest.approx(episode.probability, abs=1e-6)
    page = (folder / "report.html").read_text()
    assert page.count("<figure") == 4 and "10% of" in page and "0:04.0 to 0:05.2" in page
    assert "<time" in page and "no intended use" in page and "of single images, and not of videos" in page


def test_a_frame_scores_as_the_same_picture_does_and_a_bad_one_is_not_encoded(scorer, tmp_path, monkeypatch):
    def lossless(stream):
        stream.pix_fmt = "bgr0"

    path = write_video(tmp_path / "a.mkv", [RED, DARK, RED], rate=5, codec="ffv1", prepare=lossless)
    expected = scorer.infer(np.asarray(RED)).probabilities
    encoded = set()
    encode = Encoder.encode

    def noting(self, batch, numbers, *arguments, **keywords):
        encoded.update(numbers)
        return encode(self, batch, numbers, *arguments, **keywords)

    monkeypatch.setattr(Encoder, "encode", noting)
    assert scorer.infer(path).probabilities == pytest.approx(expected, abs=1e-6)
    assert encoded == {0, 2}


def test_no_video_that_could_not_be_judged_is_a_clean_negative(scorer, procedure, tmp_path):
    assert scorer.infer(write_video(tmp_path / "plain.mp4", [PLAIN] * 10)).status == "ok"

    dark = scorer.infer(write_video(tmp_path / "dark.mp4", [DARK] * 10), output=tmp_path)
    assert (codes(dark), dark.prediction, dark.probabilities) == (["unjudged"], [], None)
    assert dark.uncertain_labels == list(scorer.classes)
    assert "No frame could be judged" in (tmp_path / "dark/report.html").read_text()

    short = scorer.infer(cut(shutil.copy(procedure, tmp_path / "cut.mp4"), 0.75))
    assert "cut_short" in codes(short) and spans(short.episodes)[0] == EPISODES[0] and short.video.seconds == 6


def test_foreign_frames_make_no_episode(scorer, procedure, monkeypatch):
    monkeypatch.setattr(image_head, "novelty_of", lambda *_: 1.5)
    result = scorer.infer(procedure)
    assert (codes(result), result.episodes) == (["unlike_training", "unjudged"], [])


def test_a_doubtful_model_makes_no_video_ok(image_bundle, procedure, tmp_path):
    def in_doubt(manifest):
        graphs = [
            replace(graph, doubt="it strayed") if graph.precision == "int8" else graph for graph in manifest.graphs
        ]
        return replace(manifest, graphs=tuple(graphs))

    with Engine(reseal(image_bundle, tmp_path / "b.catt", in_doubt), precision="int8") as engine:
        result = engine.infer(procedure)
    assert (codes(result), spans(result.episodes)) == (["unverified_model"], EPISODES)


def test_a_close_call_is_settled_at_the_default_rate_and_uncertain_above_it(image_bundle, tmp_path):
    def rough(manifest):
        graphs = [replace(each, score_error=1.0) if each.precision == "int8" else each for each in manifest.graphs]
        return replace(manifest, graphs=tuple(graphs))

    model = reseal(image_bundle, tmp_path / "m.catt", rough)
    path = write_video(tmp_path / "plain.mp4", [PLAIN] * 10)
    with Engine(model) as slow, Engine(model, fps=10) as fast:
        settled = slow.infer(path)
        hurried = fast.infer(path, output=tmp_path)
    assert (settled.runtime.rescored, codes(settled)) == (True, [])
    assert (hurried.runtime.rescored, codes(hurried)) == (False, ["uncertain"])
    assert '<div id="prediction">red, green, blue not ruled out' in (tmp_path / "plain/report.html").read_text()


def test_the_command_scores_a_folder_and_resumes_unless_the_rate_changes(image_bundle, procedure, tmp_path):
    inputs = tmp_path / "in"
    inputs.mkdir()
    RED.save(inputs / "a.png")
    shutil.copy(procedure, inputs / "b.MP4")
    (inputs / "c.mp4").write_text("not a video")
    GREEN.save(inputs / "d.png")
    command = "infer", inputs, "--model", image_bundle, "-o", tmp_path / "out", "--no-isolate"

    results = json_lines(cattctl(*command, "--json", status=1))
    assert [result["prediction"] for result in results] == [["red"], ["red", "green"], None, ["green"]]
    assert "3 episodes" in (tmp_path / "out/index.html").read_text()
    again = cattctl(*command, status=1)
    assert "Keeping the result of b" in again.stderr and "green: 0:04.0 to 0:05.2" in again.stdout
    faster = cattctl(*command, "--json", "--fps", 10, status=1)
    assert json_lines(faster)[1]["video"]["frames"] == 60 and "Keeping the result of a" in faster.stderr


def test_a_user_s_own_table_is_not_replaced(scorer, procedure, tmp_path):
    (tmp_path / "procedure").mkdir()
    (tmp_path / "procedure/episodes.csv").write_text("my notes")
    assert scorer.infer(procedure, output=tmp_path).slide == "procedure (2)"
    assert (tmp_path / "procedure/episodes.csv").read_text() == "my notes"


def test_each_model_of_a_panel_scores_the_video(image_bundle, procedure, tmp_path):
    with Panel(renamed(image_bundle, tmp_path, "a", "b"), precision="fp32") as panel:
        _, results, _ = panel.infer_many([np.asarray(RED), procedure, np.asarray(RED)])
    assert [spans(result.episodes) for result in results.values()] == [EPISODES, EPISODES]


def test_a_cancelled_video_stops_part_of_the_way_and_writes_nothing(image_bundle, procedure, tmp_path, monkeypatch):
    cancel = threading.Event()
    groups = []
    inspect = Encoder.inspect

    def cancelling(self, batch, turn):
        groups.append(len(batch))
        cancel.set()
        inspect(self, batch, turn)

    monkeypatch.setattr(Encoder, "inspect", cancelling)
    with Engine(image_bundle, batch_size=1, precision="fp32") as engine, pytest.raises(Cancelled):
        list(engine.infer_many([procedure, procedure], output=tmp_path, cancel=cancel))
    assert sum(groups) < 30 and not list(tmp_path.rglob("*.*"))


def test_a_bundle_for_slides_refuses_a_video_a_rate_and_a_stream(engine, bundle, image_bundle, procedure):
    assert codes(engine.infer(procedure)) == ["wrong_input"]
    with pytest.raises(CattctlError, match="not trained on images"):
        engine.stream([])
    for model, fps in [(bundle, 5), (image_bundle, 0), (image_bundle, float("nan"))]:
        with pytest.raises(UsageError, match="--fps"):
            Engine(model, fps=fps)


class Camera:
    """Gives what `show` is given, through one buffer. `show` returns once the stream has taken it all."""

    def __init__(self):
        self._frames = queue.Queue()

    def __iter__(self):
        buffer = np.empty_like(RED)
        while given := self._frames.get():
            time, buffer[:] = given
            yield time, buffer
            buffer[:] = 0
            self._frames.task_done()

    def show(self, *frames):
        for each in frames:
            self._frames.put(each)
        self._frames.join()

    def end(self):
        self._frames.put(None)


def test_a_live_stream_is_smoothed_as_a_file_is(scorer):
    camera = Camera()
    moments = []
    with scorer.stream(camera) as stream:
        for number, picture in enumerate(PROCEDURE[::2]):
            camera.show((100 + number / 5, picture))
            moments.append(next(stream))
        camera.end()
        assert list(stream) == []
    result = stream.result()
    assert (result.status, spans(result.episodes), result.video.dropped_frames) == ("ok", EPISODES, 0)
    assert [episode for moment in moments for episode in moment.ended] == result.episodes
    assert [moment.labels for moment in moments[:7]] == [[]] * 6 + [["red"]]
    assert (moments[12].fault, moments[12].probabilities) == ("dark", None)
    assert moments[12].uncertain_labels == list(scorer.classes)
    assert_fits_the_schema(result.to_dict())


def test_a_stream_that_falls_behind_takes_the_newest_frame(scorer):
    camera = Camera()
    with scorer.stream(camera) as stream:
        camera.show((0, PLAIN))
        next(stream)
        camera.show(*[(number, PLAIN) for number in range(1, 9)], (9, DARK))
        moment = next(stream)
        camera.end()
    assert (moment.time, moment.fault, moment.dropped_frames) == (9, "dark", 8)
    assert stream.result().video.unjudged_seconds == {"missing": 7, "dark": 1}


def test_a_stream_raises_what_its_camera_raised_and_refuses_wrong_frames(scorer):
    def unplugged():
        yield np.asarray(RED)
        raise OSError("unplugged")

    stream = scorer.stream(unplugged())
    assert next(stream).probabilities
    with pytest.raises(OSError, match="unplugged"):
        next(stream)
    assert codes(stream.result())[-1] == "unjudged"

    pixels = np.asarray(RED)
    for frames, words in [([None], "RGB array"), ([pixels / 255], "uint8"), ([(1, pixels), (0, pixels)], "earlier")]:
        with pytest.raises(CattctlError, match=words):
            list(scorer.stream(frames))


def test_a_stream_that_waits_for_its_camera_can_be_cancelled(scorer):
    camera = Camera()
    cancel = threading.Event()
    threading.Timer(0.01, cancel.set).start()
    with scorer.stream(camera, cancel=cancel) as stream:
        with pytest.raises(Cancelled):
            next(stream)
        camera.end()

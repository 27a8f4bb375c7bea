"""The path of a video. Its frames take the path of images, a few at a time, while the next ones are decoded."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import compress, islice

from cattctl.engine.bundle.margins import shift_of
from cattctl.engine.bundle.tasks import MultiLabel, task_of
from cattctl.engine.frame_quality import find_faults
from cattctl.engine.head import Score
from cattctl.engine.images import ImageBatch, from_array
from cattctl.engine.inputs import Input, require_local
from cattctl.engine.loaded import Loaded
from cattctl.engine.outputs.result_folder import write_files
from cattctl.engine.outputs.video_files import video_files
from cattctl.engine.pipeline import Turn
from cattctl.engine.result_fields import make_result
from cattctl.engine.review import Findings, review
from cattctl.engine.scoring import require_no_overflow, score_batch
from cattctl.engine.video.checks import FOREIGN, review_video, uncertain_labels
from cattctl.engine.video.episodes import Frame
from cattctl.engine.video.exhibits import Exhibits
from cattctl.engine.video.recording import Recording, open_recording
from cattctl.engine.video.sampling import DEFAULT_FPS, Sample, settles_close_calls
from cattctl.engine.video.timeline import DAMAGED, Timeline
from cattctl.engine.work import Work
from cattctl.results import Reason, Result, Video

# Frames are scored in groups: this many of the encoder's batches for each lane, up to the limit.
BATCHES_PER_LANE = 2
MOST_FRAMES_AT_ONCE = 64
GROUPS_AT_ONCE = 2  # so that one is encoded while the next is decoded


def score_video(work: Work, turn: Turn) -> Result:
    """Score a video file, and write its files if there is a folder."""
    loaded = work.loaded
    rule = loaded.manifest.image
    assert rule and work.given.source
    require_local(work.given)
    fps = loaded.fps or DEFAULT_FPS
    judge = Judge(loaded, fps)
    exhibits = Exhibits(judge.labels) if work.folder.path else None
    timeline = Timeline(judge.labels, exhibits)
    with (
        turn.holding_device(),
        work.given.source.fetch() as path,
        open_recording(path, rule, fps, loaded.threads, loaded.decoders, turn.check_cancelled) as recording,
    ):
        for frames in _judged_groups(recording, judge, turn):
            for frame in frames:
                timeline.add(frame)
            seconds_done = int(frames[-1].time)
            turn.report(seconds_done, max(seconds_done + 1, math.ceil(recording.seconds)))
    turn.report(math.ceil(recording.seconds), math.ceil(recording.seconds))
    timeline.finish(recording.end, recording.seconds)
    result = judge.result(work.given, turn, timeline, timeline.summary(recording.seconds, is_cut=recording.is_cut))
    if exhibits is None:
        return result
    with turn.writing():
        return write_files(result, partial(video_files, loaded.manifest, exhibits), work.folder)


class Judge:
    """Judges the frames of one video or live stream, and gives its result.

    Where close calls are not settled in fp32, a label that rounding may have moved out of its band counts as uncertain.
    """

    def __init__(self, loaded: Loaded, fps: float | None) -> None:
        task = task_of(loaded.manifest)
        assert isinstance(task, MultiLabel)
        self.loaded = loaded
        self.labels = task.decision.classes
        self._task = task
        self._model_reasons: dict[Reason, None] = {}  # a set that keeps its order
        self._settles = loaded.is_auto and settles_close_calls(fps)
        self._rescored = False

    @property
    def model_reasons(self) -> list[Reason]:
        """The reasons so far that are about the model, and so hold for every frame."""
        return list(self._model_reasons)

    def judge(self, samples: Sequence[Sample], turn: Turn) -> list[Frame]:
        """Return each frame with its score, or with its fault. A frame of poor quality is not encoded."""
        rule = self.loaded.manifest.image
        assert rule
        frames = [Frame(sample.time, fault=DAMAGED, sample=sample) for sample in samples]
        readers = {
            frame: partial(from_array, sample.pixels)
            for frame, sample in zip(frames, samples, strict=True)
            if sample.pixels is not None
        }
        batch = ImageBatch(list(readers.values()), rule, keep_pictures=False)
        self.loaded.encoder.inspect(batch, turn)
        if batch.errors:
            raise next(iter(batch.errors.values()))

        good = {}
        for number, frame in enumerate(readers):
            if faults := find_faults(batch.pixels[number]):
                frame.fault = faults[0].code
            else:
                good[number] = frame
        if good:
            bag, scores = score_batch(self.loaded, batch, list(good), turn, settle_close_calls=self._settles)
            for frame, score in zip(good.values(), scores, strict=True):
                self._take_score(frame, score, review(Findings(bag, score, self.loaded.manifest)))
        return frames

    def result(self, given: Input, turn: Turn, timeline: Timeline, video: Video) -> Result:
        """Return the result of a timeline that is finished."""
        episodes = timeline.episodes
        reasons = self.model_reasons + review_video(video, episodes)
        result = make_result(self.loaded, given, turn, reasons, None, None)
        found = {episode.label for episode in episodes}
        return replace(
            result,
            prediction=[label for label in self.labels if label in found],
            probabilities=timeline.probabilities(),
            thresholds=self._task.thresholds,
            bands=self._task.bands,
            uncertain_labels=uncertain_labels(video, episodes),
            episodes=episodes,
            video=video,
            runtime=replace(result.runtime, precision=self.loaded.encoder.precision, rescored=self._rescored),
        )

    def _take_score(self, frame: Frame, score: Score, reasons: list[Reason]) -> None:
        require_no_overflow(score)
        if score.rescored:
            self._rescored = True
        for reason in reasons:
            if reason.code not in ("uncertain", FOREIGN):
                self._model_reasons[reason] = None
        if any(reason.code == FOREIGN for reason in reasons):
            frame.fault = FOREIGN
            return
        (graph,) = score.graphs
        if graph.precision != "fp32" and not self._settles:
            is_near = self._task.is_uncertain(score.raw, shift_of(graph, self._task.decision))
            score = replace(score, uncertain_labels=list(compress(self.labels, is_near)))
        frame.fault = None
        frame.score = score


def _judged_groups(recording: Recording, judge: Judge, turn: Turn) -> Iterator[list[Frame]]:
    """Yield the recording's frames in groups, in order. This thread decodes while others judge."""
    encoder = judge.loaded.encoder
    size = min(MOST_FRAMES_AT_ONCE, BATCHES_PER_LANE * encoder.batch_size * encoder.backends[turn.device].lanes)
    samples = _timed(recording, turn)
    under_way = deque[Future[list[Frame]]]()
    with ThreadPoolExecutor(GROUPS_AT_ONCE, "cattctl-frames") as judges:
        while group := list(islice(samples, size)):
            under_way.append(judges.submit(judge.judge, group, turn.part()))
            if len(under_way) == GROUPS_AT_ONCE:
                yield under_way.popleft().result()
        while under_way:
            yield under_way.popleft().result()


def _timed(recording: Recording, turn: Turn) -> Iterator[Sample]:
    """Yield the recording's samples, and count their decoding as reading."""
    samples = iter(recording)
    while True:
        turn.check_cancelled()
        with turn.clock.timing("read"):
            sample = next(samples, None)
        if sample is None:
            return
        yield sample

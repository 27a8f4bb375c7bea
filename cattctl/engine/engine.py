"""The public face of the engine."""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cattctl.engine import bags, feature_files, outcomes, provenance, scoring
from cattctl.engine.backends import on_host, usable_cores
from cattctl.engine.backends.devices import handles_of
from cattctl.engine.bags import Bag, Origin
from cattctl.engine.bundle import Bundle, graph_member
from cattctl.engine.files import Names
from cattctl.engine.heatmap import draw_heatmap
from cattctl.engine.images.reading import is_plain_image
from cattctl.engine.images.scorer import Frame, ImageScorer
from cattctl.engine.placement import Wishes, place
from cattctl.engine.profile import Stage
from cattctl.engine.result import Model, Reason, Request, Result, Runtime, Seconds, Status
from cattctl.engine.scoring import Score
from cattctl.engine.stream import Checkpoint, Job, Progress, Stream
from cattctl.engine.tiles import Tiles
from cattctl.errors import CattctlError, Rejected

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]
Input = PathLike | Request | NDArray[np.uint8]

NOT_A_SLIDE = "It is a single image, and this bundle scores whole slides. An image needs one trained with --images."


class Engine:
    """A bundle, loaded once. Threads may share it.

    A bundle or setting that cannot be used raises `CattctlError`. A bad input never raises: its result says why.
    `cuda_context` and `cuda_stream` lend the tensorrt backend the caller's own, as integers or pycuda's objects.
    """

    def __init__(
        self,
        model: PathLike,
        *,
        backend: str = "auto",
        device: str = "auto",
        precision: str = "auto",
        batch_size: int | None = None,
        threads: int | None = None,
        cuda_context: object = None,
        cuda_stream: object = None,
    ) -> None:
        threads, handles = usable_cores() if threads is None else threads, handles_of(cuda_context, cuda_stream)
        wishes = Wishes(backend, device, precision, batch_size, threads, handles)
        self._auto, self._said_anonymous = precision == "auto", False
        with ExitStack() as cleanup:
            bundle = cleanup.enter_context(Bundle(Path(model)))
            self._manifest = manifest = bundle.manifest
            self._model = Model(manifest.name, bundle.sha256)
            self._placed = placed = cleanup.enter_context(closing(place(bundle, wishes)))
            self._stream = Stream(threads, placed.backends, placed.batch_size, manifest.width)
            cleanup.callback(self._stream.close)
            self._images = (
                ImageScorer(manifest, self._model, placed, self._stream, self._auto) if manifest.image else None
            )
            self._cleanup: ExitStack | None = cleanup.pop_all()
        log.info("Loaded %s: %s.", manifest.name, placed)
        if manifest.note:
            log.warning("%s", manifest.note)

    @property
    def classes(self) -> tuple[str, ...]:
        """In the bundle's order. Empty if it only makes features."""
        return self._manifest.decision.classes if self._manifest.decision else ()

    @property
    def kind(self) -> str:
        """What it scores: `slide`, `features` or `image`. An `encoder` only makes features."""
        return self._manifest.kind

    def infer(
        self,
        source: Input,
        *,
        slide_mpp: float | None = None,
        external_id: str | None = None,
        output: PathLike | None = None,
        progress: Progress | None = None,
        cancel: threading.Event | None = None,
    ) -> Result:
        """Score one slide, feature file or image. An image may be an RGB array. See `infer_many`."""
        request = _request(source, slide_mpp)
        if external_id is not None:
            request = replace(request, external_id=external_id)
        (result,) = self.infer_many([request], output=output, progress=progress, cancel=cancel)
        return result

    def infer_many(
        self,
        sources: Iterable[Input],
        *,
        slide_mpp: float | None = None,
        output: PathLike | None = None,
        progress: Progress | None = None,
        cancel: threading.Event | None = None,
    ) -> Generator[Result]:
        """A result for each source, in order. The next slide is read while this one is encoded.

        `output` is a folder that gets `<slide>/result.json` and `heatmap.png`. `progress` is called on the
        caller's thread with a slide's name, its tiles done and its tiles in all. Setting `cancel` raises `Cancelled`.
        """
        if not self.classes:
            raise CattctlError(f"{self._model.name} only makes features. Use `extract`, or export a trained run.")
        if self._images:
            self._require_open(sources)
            frames = (_frame(_request(source, None)) for source in sources)
            return self._images.score(frames, None if output is None else Path(output), progress, cancel)

        def finish(job: Job, request: Request) -> Result:
            result, score = self._score(job, request, progress, cancel)
            if output is None:
                return result
            layout = job.bag.layout if job.bag else None

            def draw() -> dict[str, Image.Image]:
                return (
                    {"heatmap.png": draw_heatmap(layout, score, result)}
                    if score and layout and layout.thumbnail
                    else {}
                )

            with self._stream.clock.timing("write"):
                return outcomes.save(result, draw, Path(output) / job.name)

        return self._run(sources, slide_mpp, self._placed.precision, self._open_to_score, finish, progress, cancel)

    def extract_many(
        self,
        sources: Iterable[Input],
        output: PathLike,
        *,
        slide_mpp: float | None = None,
        progress: Progress | None = None,
        cancel: threading.Event | None = None,
    ) -> Generator[Result]:
        """Write each slide's features to `output/<slide>.h5`, unless that file is already current.

        Features are fp32 unless the engine was given another precision by name. The results have no score.
        """
        if self._images:
            raise CattctlError(f"{self._model.name} scores images, and makes no features. Use `infer`.")
        precision = "fp32" if self._auto else self._placed.precision

        def stored_or_tiles(name: str, request: Request, checkpoint: Checkpoint) -> Tiles | Bag:
            bags.require_replaceable(path := Path(output) / f"{name}.h5")
            stored = bags.read_current(path, self._origin(request, precision))
            return stored or self._open_slide(request, checkpoint)

        def finish(job: Job, request: Request) -> Result:
            try:
                bag = job.outcome()
                if bag.origin is None:
                    with self._stream.clock.timing("write"):
                        bag = replace(bag, features=on_host(bag.features), origin=self._origin(request, precision))
                        scoring.require_finite(bag.features)
                        bags.write_bag(Path(output) / f"{job.name}.h5", bag)
            except Exception as error:
                return self._failure(job, request, precision, error)
            return self._result(job, request, precision, "ok", [])

        return self._run(sources, slide_mpp, precision, stored_or_tiles, finish, progress, cancel)

    def profile(self) -> dict[str, Stage]:
        """The time so far in `open`, `read`, `encode`, `score` and `write`. The busiest stage is the bottleneck."""
        return self._stream.clock.stages()

    def close(self) -> None:
        if self._cleanup:
            self._cleanup.close()
            self._cleanup = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _require_open(self, sources: Iterable[Input]) -> None:
        if isinstance(sources, str):
            raise TypeError("Give a list of paths, not one path.")
        if not self._cleanup:
            raise CattctlError("The engine is closed.")

    def _run(
        self,
        sources: Iterable[Input],
        slide_mpp: float | None,
        precision: str,
        open_input: Callable[[str, Request, Checkpoint], Tiles | Bag],
        finish: Callable[[Job, Request], Result],
        progress: Progress | None,
        cancel: threading.Event | None,
    ) -> Generator[Result]:
        self._require_open(sources)
        names, requests = Names(), deque[Request]()

        def jobs() -> Iterator[Job]:
            for source in sources:
                requests.append(request := _request(source, slide_mpp))
                name = names.claim(request.key or ("frame" if _is_array(request) else Path(request.path).stem))
                yield Job(name, partial(open_input, name, request))

        with closing(self._stream.run(jobs(), self._placed.encoders(precision), progress, cancel)) as finished:
            for job in finished:
                yield finish(job, requests.popleft())

    def _open_to_score(self, _name: str, request: Request, checkpoint: Checkpoint) -> Tiles | Bag:
        if not _is_stored(request):
            return self._open_slide(request, checkpoint)
        bag = feature_files.read_bag(Path(request.path), request.key, request.slide_mpp)
        provenance.require_match(bag, self._manifest)
        if provenance.is_taken_on_trust(bag, self._manifest) and not self._said_anonymous:
            self._said_anonymous = True
            log.warning("These features do not say which encoder made them, so only their width could be checked.")
        return bag

    def _open_slide(self, request: Request, checkpoint: Checkpoint) -> Tiles:
        manifest = self._manifest
        if _is_array(request):
            raise Rejected("wrong_input", NOT_A_SLIDE)
        if manifest.kind == "features" or not manifest.fingerprint:
            raise Rejected("wrong_input", "This bundle scores feature files only. Export its run with --extractor.")
        tiling, at_once = manifest.fingerprint.tiling, self._stream.read_at_once
        try:
            return Tiles(Path(request.path), request.slide_mpp, tiling, manifest.tissue, checkpoint, at_once)
        except Rejected as error:
            if error.code == "unreadable" and is_plain_image(Path(request.path)):
                raise Rejected("wrong_input", NOT_A_SLIDE) from error
            raise

    def _origin(self, request: Request, precision: str) -> Origin:
        manifest = self._manifest
        if manifest.kind == "features" or not manifest.fingerprint:
            raise Rejected("wrong_input", "This bundle has no encoder. Export one with --extractor.")
        graph = self._placed.encoder_graph(precision)
        graph_sha256 = "" if precision == "fp32" else manifest.members[graph_member(graph)]
        stamp = bags.slide_stamp(Path(request.path), request.slide_mpp, graph_sha256)
        return Origin(manifest.fingerprint, manifest.tissue, precision, stamp)

    def _score(
        self, job: Job, request: Request, progress: Progress | None, cancel: threading.Event | None
    ) -> tuple[Result, Score | None]:
        manifest, placed = self._manifest, self._placed
        precision, rescored = placed.precision, False
        assert manifest.decision
        try:
            if _is_stored(request):
                (bag, score), graphs = self._run_head(job), [placed.head_graph]
                precision = bag.origin.precision if bag.origin else "fp32"
                precision = placed.head_graph.precision if precision == "fp32" else precision
                reasons = provenance.doubts(bag, manifest)
            else:
                if not (scored := self._settled(job)):
                    precision, rescored, again = "fp32", True, Job(job.name, job.open)
                    (again,) = self._stream.run([again], placed.encoders(precision), progress, cancel)
                    job.bag, job.error, job.device = again.bag, again.error, again.device
                (bag, score), graphs = (
                    scored or self._run_head(job),
                    [placed.encoder_graph(precision), placed.head_graph],
                )
                reasons = scoring.encoder_doubts(manifest)
            reasons += scoring.precision_doubts(score.slack, graphs)
        except Exception as error:
            return self._failure(job, request, precision, error), None
        reasons += scoring.decision_doubts(score, manifest.decision) + scoring.tissue_doubts(bag, manifest)
        result = self._result(job, request, precision, "review" if reasons else "ok", reasons)
        return replace(
            result,
            prediction=score.prediction,
            probabilities=score.probabilities,
            top_tiles=score.top_tiles(bag.layout) if bag.layout and bag.layout.span else [],
            dictionary=score.dictionary,
            runtime=replace(result.runtime, rescored=rescored),
        ), score

    def _settled(self, job: Job) -> tuple[Bag, Score] | None:
        """None if `auto` should encode it again in fp32: the call is close, or fewer bits overflowed."""
        if not self._auto or self._placed.precision == "fp32":
            return self._run_head(job)
        with suppress(scoring.NotFinite):
            bag, score = self._run_head(job)
            return (
                None
                if scoring.is_close_call(score.slack, [self._placed.encoder_graph(self._placed.precision)])
                else (bag, score)
            )
        return None

    def _run_head(self, job: Job) -> tuple[Bag, Score]:
        assert self._manifest.decision
        with self._stream.clock.timing("score"):
            job.bag = bag = scoring.ordered(job.outcome(), self._manifest)
            return bag, scoring.score_bag(self._placed.heads[job.device], self._manifest.decision, bag)

    def _result(self, job: Job, request: Request, precision: str, status: Status, reasons: list[Reason]) -> Result:
        layout = job.bag.layout if job.bag else None
        read, backend = layout if not _is_stored(request) else None, self._placed.backends[job.device]
        return Result(
            slide=job.name,
            status=status,
            reasons=reasons,
            tiles=len(job.bag.features) if job.bag else 0,
            mpp=layout.mpp if layout else None,
            mpp_source=None if not read else "file" if request.slide_mpp is None else "override",
            model=self._model,
            runtime=Runtime(backend=backend.name, precision=precision, reader=read.reader if read else None),
            device=str(backend.device),
            seconds=Seconds(round(time.perf_counter() - job.started, 3)),
            external_id=request.external_id,
        )

    def _failure(self, job: Job, request: Request, precision: str, error: Exception) -> Result:
        status, reason = outcomes.explain(error)
        result, job.bag = self._result(job, request, precision, status, [reason]), None
        return result


def _request(source: Input, slide_mpp: float | None) -> Request:
    request = source if isinstance(source, Request) else Request(source)  # type: ignore[arg-type]
    return request if request.slide_mpp is not None else replace(request, slide_mpp=slide_mpp)


def _is_stored(request: Request) -> bool:
    suffix = "" if _is_array(request) else Path(request.path).suffix.lower()
    return request.key is not None or suffix in feature_files.SUFFIXES


def _is_array(request: Request) -> bool:
    return isinstance(request.path, np.ndarray)


def _frame(request: Request) -> Frame:
    """An array is copied at once, since a video feed will write its next frame there."""
    return Frame(np.array(request.path) if _is_array(request) else Path(request.path), request.external_id)

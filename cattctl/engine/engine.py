"""The public face of the engine."""

import json
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self

from cattctl.engine import bags, feature_files, provenance, scoring
from cattctl.engine.backends import open_backend, usable_cores
from cattctl.engine.bags import Bag, Origin
from cattctl.engine.bundle import Bundle, graph_member
from cattctl.engine.files import Names, whole_file, write_text
from cattctl.engine.graphs import PRECISIONS, Graphs
from cattctl.engine.heatmap import draw_heatmap
from cattctl.engine.result import Model, Reason, Request, Result, Runtime, Seconds, Status
from cattctl.engine.scoring import Score
from cattctl.engine.stream import Checkpoint, Job, Progress, Stream
from cattctl.engine.tiles import Tiles
from cattctl.errors import Cancelled, CattctlError, Rejected

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]
Input = PathLike | Request


class Engine:
    """A bundle, loaded once. Threads may share it.

    A bundle or setting that cannot be used raises `CattctlError`. A bad input never raises: its result says why.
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
    ) -> None:
        if precision not in PRECISIONS:
            raise CattctlError(f"The precision must be one of {', '.join(PRECISIONS)}, not {precision!r}.")
        if any(count is not None and count < 1 for count in (batch_size, threads)):
            raise CattctlError("batch_size and threads must be at least 1.")
        threads, self._said_anonymous = threads or usable_cores(), False
        self._backend = open_backend(backend, device, threads)
        with ExitStack() as cleanup:
            bundle = cleanup.enter_context(Bundle(Path(model)))
            self._manifest = manifest = bundle.manifest
            self._model = Model(manifest.name, bundle.sha256)
            self._graphs = Graphs(bundle, self._backend)
            cleanup.callback(self._graphs.release)
            self._auto, self._precision = precision == "auto", self._graphs.choose_encoder(precision)
            self._head = self._graphs.runner("head", "fp32") if manifest.decision else None
            tile_size = manifest.fingerprint.tiling.size if manifest.fingerprint else 1
            batch_size = batch_size or self._backend.batch_size(tile_size)
            self._stream = Stream(threads, self._backend.lanes, batch_size, manifest.width)
            cleanup.callback(self._stream.close)
            self._cleanup: ExitStack | None = cleanup.pop_all()
        log.info("Loaded %s: %s backend, %s.", manifest.name, self._backend.name, self._precision)
        if manifest.note:
            log.warning("%s", manifest.note)

    @property
    def classes(self) -> tuple[str, ...]:
        """In the bundle's order. Empty if it only makes features."""
        return self._manifest.decision.classes if self._manifest.decision else ()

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
        """Score one slide or feature file. See `infer_many`."""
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
        if not self._head:
            raise CattctlError(f"{self._model.name} only makes features. Use `extract`, or export a trained run.")

        def finish(job: Job, request: Request) -> Result:
            result, score = self._score(job, request, progress, cancel)
            return self._save(result, job.bag, score, Path(output) / job.name) if output is not None else result

        return self._run(sources, slide_mpp, self._precision, self._open_to_score, finish, progress, cancel)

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
        precision = "fp32" if self._auto else self._precision

        def stored_or_tiles(name: str, request: Request, checkpoint: Checkpoint) -> Tiles | Bag:
            bags.require_replaceable(path := Path(output) / f"{name}.h5")
            stored = bags.read_current(path, self._origin(request, precision))
            return stored or self._open_slide(request, checkpoint)

        def finish(job: Job, request: Request) -> Result:
            try:
                bag = job.outcome()
                if bag.origin is None:
                    scoring.require_finite(bag.features)
                    bags.write_bag(
                        Path(output) / f"{job.name}.h5", replace(bag, origin=self._origin(request, precision))
                    )
            except Exception as error:
                return self._failure(job, request, precision, error)
            return self._result(job, request, precision, "ok", [])

        return self._run(sources, slide_mpp, precision, stored_or_tiles, finish, progress, cancel)

    def close(self) -> None:
        if self._cleanup:
            self._cleanup.close()
            self._cleanup = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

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
        if isinstance(sources, str):
            raise TypeError("Give a list of paths, not one path.")
        if not self._cleanup:
            raise CattctlError("The engine is closed.")
        names, requests = Names(), deque[Request]()

        def jobs() -> Iterator[Job]:
            for source in sources:
                requests.append(request := _request(source, slide_mpp))
                name = names.claim(request.key or Path(request.path).stem)
                yield Job(name, partial(open_input, name, request))

        encoder = None if self._manifest.kind == "features" else self._graphs.runner("encoder", precision)
        with closing(self._stream.run(jobs(), encoder, progress, cancel)) as finished:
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
        if manifest.kind == "features" or not manifest.fingerprint:
            raise Rejected("wrong_input", "This bundle scores feature files only. Export its run with --extractor.")
        return Tiles(Path(request.path), request.slide_mpp, manifest.fingerprint.tiling, manifest.tissue, checkpoint)

    def _origin(self, request: Request, precision: str) -> Origin:
        manifest = self._manifest
        graph = manifest.graph("encoder", precision)
        if not (graph and manifest.fingerprint):
            raise Rejected("wrong_input", "This bundle has no encoder. Export one with --extractor.")
        graph_sha256 = "" if precision == "fp32" else manifest.members[graph_member(graph)]
        stamp = bags.slide_stamp(Path(request.path), request.slide_mpp, graph_sha256)
        return Origin(manifest.fingerprint, manifest.tissue, precision, stamp)

    def _score(
        self, job: Job, request: Request, progress: Progress | None, cancel: threading.Event | None
    ) -> tuple[Result, Score | None]:
        manifest, precision, rescored = self._manifest, self._precision, False
        assert self._head and manifest.decision
        try:
            job.bag = bag = scoring.ordered(job.outcome(), manifest)
            score = scoring.score_bag(self._head, manifest.decision, bag)
            if _is_stored(request):
                precision = bag.origin.precision if bag.origin else "fp32"
                reasons = provenance.doubts(bag, manifest)
            else:
                if self._auto and scoring.is_close_call(score, manifest, precision):
                    precision, rescored = "fp32", True
                    encoder = self._graphs.runner("encoder", precision)
                    (again,) = self._stream.run([Job(job.name, job.open)], encoder, progress, cancel)
                    job.bag = bag = scoring.ordered(again.outcome(), manifest)
                    score = scoring.score_bag(self._head, manifest.decision, bag)
                reasons = scoring.encoder_doubts(score, manifest, precision)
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

    def _result(self, job: Job, request: Request, precision: str, status: Status, reasons: list[Reason]) -> Result:
        layout = job.bag.layout if job.bag else None
        read = layout if not _is_stored(request) else None
        return Result(
            slide=job.name,
            status=status,
            reasons=reasons,
            tiles=len(job.bag.features) if job.bag else 0,
            mpp=layout.mpp if layout else None,
            mpp_source=None if not read else "file" if request.slide_mpp is None else "override",
            model=self._model,
            runtime=Runtime(backend=self._backend.name, precision=precision, reader=read.reader if read else None),
            seconds=Seconds(round(time.perf_counter() - job.started, 3)),
            external_id=request.external_id,
        )

    def _failure(self, job: Job, request: Request, precision: str, error: Exception) -> Result:
        if isinstance(error, Cancelled):
            raise error
        status, reason = _explain(error)
        return self._result(job, request, precision, status, [reason])

    def _save(self, result: Result, bag: Bag | None, score: Score | None, folder: Path) -> Result:
        """result.json goes first and comes last, so it never stands beside another run's picture."""
        try:
            for name in ("result.json", "heatmap.png"):
                (folder / name).unlink(missing_ok=True)
            if score and bag and bag.layout and bag.layout.thumbnail:
                with whole_file(folder / "heatmap.png") as partial_file:
                    draw_heatmap(bag.layout, score, result).save(partial_file, "PNG", compress_level=3)
            write_text(folder / "result.json", json.dumps(result.to_dict()) + "\n")
        except Exception as error:
            status, reason = _explain(error)
            unscored = replace(result, prediction=None, probabilities=None, top_tiles=[], dictionary=None)
            return replace(unscored, status=status, reasons=[*result.reasons, reason])
        return result


def _request(source: Input, slide_mpp: float | None) -> Request:
    request = source if isinstance(source, Request) else Request(source)
    return request if request.slide_mpp is not None else replace(request, slide_mpp=slide_mpp)


def _is_stored(request: Request) -> bool:
    return request.key is not None or Path(request.path).suffix.lower() in feature_files.SUFFIXES


def _explain(error: Exception) -> tuple[Status, Reason]:
    if isinstance(error, Rejected):
        return "rejected", Reason(error.code, error.message)
    log.debug("An input failed.", exc_info=error)
    cause = " ".join(str(error).split()).rstrip(".") or type(error).__name__
    if isinstance(error, OSError | MemoryError):
        return "error", Reason("system", f"{cause}. Check the disk and memory, then try again.")
    return "error", Reason("internal", f"{cause}. Try again with --debug, and report it if it recurs.")

"""`Engine`, which loads a bundle and scores inputs with it.

work.py names each result, calls.py keeps it or has scoring.py make it, and pipeline.py runs those calls on threads.
"""

import logging
import math
import threading
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Self

from cattctl.aliases import PathLike, Progress
from cattctl.engine import calls, inputs, scoring
from cattctl.engine.backends.devices import handles_of
from cattctl.engine.backends.selection import Options, select
from cattctl.engine.bundle.archive import Bundle
from cattctl.engine.bundle.model_card import ModelCard
from cattctl.engine.calls import Call, Given
from cattctl.engine.case_scoring import keep_or_score_case
from cattctl.engine.case_work import Cases, as_case_requests, claim_case
from cattctl.engine.device_queue import Ticket
from cattctl.engine.encoder import Encoder
from cattctl.engine.head import Head
from cattctl.engine.image_head import ImageHead
from cattctl.engine.inputs import Input
from cattctl.engine.live import LiveFrame, Stream
from cattctl.engine.loaded import Loaded
from cattctl.engine.outputs.dicom import DicomOutputs
from cattctl.engine.outputs.feature_folder import FeatureFile, FeatureFiles
from cattctl.engine.outputs.result_folder import ResultFolders, write
from cattctl.engine.outputs.slide_folder import SlideFolders
from cattctl.engine.pipeline import Clock, Pipeline, Stage, Turn
from cattctl.engine.result_fields import make_failure
from cattctl.engine.rounds import require_stop_rule
from cattctl.engine.slides import compiled
from cattctl.engine.slides.isolation import TIME_LIMIT, Decoders
from cattctl.engine.stores.stores import Stores
from cattctl.engine.video.sampling import require_fps, settles_close_calls
from cattctl.engine.work import Work, claim_work, note_input_for, result_folders
from cattctl.errors import CattctlError, UsageError, check_cancelled
from cattctl.limits import usable_cores
from cattctl.results import CaseRequest, Model, Reason, Request, Result, Runtime, Seconds

log = logging.getLogger(__name__)


class Engine:
    """A bundle, loaded once. Threads may share it.

    A bundle or setting that cannot be used raises `CattctlError`. A bad input never raises: its result says why.

    Args:
        model: The bundle's path.
        backend: What runs the model. "auto" takes the fastest that works on this machine.
        device: "auto", "cpu", "cuda", "cuda:N", "cuda:N,M" or "cuda:all".
        precision: What the encoder computes in: "fp32", "fp16", "bf16" or "int8". "auto" takes the fastest that passed
            its checks, and scores an input again in fp32 if rounding may have changed its prediction or its status.
        early_stop: Whether to encode a slide's tiles in rounds, and stop once its prediction is settled.
        fps: How many frames a second of a video are scored. The default is 5, and for `stream`, as many as can be.
        batch_size: How many tiles are encoded at a time. The default suits the device.
        threads: How many cores to use. The default is all.
        cuda_context: The caller's own context, to lend to the tensorrt backend: an integer or pycuda's object.
        cuda_stream: The caller's own stream, in that context.
        isolate: Whether to decode files in other processes, so that a crash costs only one input.
        time_limit: The seconds for which such a process may be silent before it is stopped.
        class_codes: Each class's code in DICOM reports, as (value, scheme, meaning).
        stores: The S3 and DICOMweb stores that URLs may lead to, and the disk that their downloads may use. The
            default allows any store, or is that of `share_with`.
        share_with: Other engines, which must stay open as long as this one. An encoder that one of them has is not
            loaded again, and `profile` counts the work of them all.

    Example:
        with Engine("model.catt") as engine:
            print(engine.infer("slide.svs").prediction)
    """

    def __init__(
        self,
        model: PathLike,
        *,
        backend: str = "auto",
        device: str = "auto",
        precision: str = "auto",
        early_stop: bool = False,
        fps: float | None = None,
        batch_size: int | None = None,
        threads: int | None = None,
        cuda_context: object = None,
        cuda_stream: object = None,
        isolate: bool = False,
        time_limit: float = TIME_LIMIT,
        class_codes: Mapping[str, Sequence[str]] | None = None,
        stores: Stores | None = None,
        share_with: Iterable["Engine"] = (),
    ) -> None:
        if not 0 < time_limit < math.inf:
            raise UsageError(f"The time limit must be a number of seconds above 0, not {time_limit}.")
        self._threads = usable_cores() if threads is None else threads
        others = list(share_with)
        lenders = tuple(graphs for other in others for graphs in other._loaded.selection.graphs)
        handles = handles_of(cuda_context, cuda_stream)
        options = Options(backend, device, precision, batch_size, self._threads, handles, lenders=lenders)
        if fps is not None:
            options = replace(options, counts_close_calls=settles_close_calls(fps))
        self._clock: Clock = others[0]._clock if others else Clock()
        self._unstarted = calls.Unstarted()
        with ExitStack() as cleanup:
            bundle = cleanup.enter_context(Bundle(Path(model)))
            self._manifest = bundle.manifest
            if early_stop:
                require_stop_rule(bundle)
            if fps is not None:
                require_fps(fps, self._manifest)
            dicom = DicomOutputs(self.classes, class_codes or {})
            self._selection = cleanup.enter_context(closing(select(bundle, options)))
            decoders = cleanup.enter_context(closing(Decoders(time_limit))) if isolate else None
            encoder = cleanup.enter_context(closing(self._make_encoder()))
            self._loaded: Loaded = Loaded(
                manifest=self._manifest,
                model=Model(self._manifest.name, bundle.sha256),
                selection=self._selection,
                encoder=encoder,
                head=self._make_head(rescoring=precision == "auto"),
                decoders=decoders,
                stores=stores or (others[0]._loaded.stores if others else Stores()),
                dicom=dicom,
                handles=handles,
                threads=self._threads,
                is_auto=precision == "auto",
                early_stop=early_stop,
                fps=fps,
            )
            self._pipeline = cleanup.enter_context(closing(Pipeline(len(encoder.backends), self._clock)))
            self._cleanup: ExitStack | None = cleanup.pop_all()
        log.info("Loaded %s: %s.", self._manifest.name, self._selection)
        if self.kind in ("slide", "encoder"):
            compiled.warn_if_missing()
        if self._manifest.note:
            log.warning("%s", self._manifest.note)

    @property
    def classes(self) -> tuple[str, ...]:
        """The classes, in the bundle's order. A bundle that only makes features has none."""
        return self._manifest.decision.classes if self._manifest.decision else ()

    @property
    def model(self) -> Model:
        """The bundle's `name` and `sha256`, as each result gives them."""
        return self._loaded.model

    @property
    def card(self) -> ModelCard:
        """What the model is, what it learned from, and how well it did."""
        return ModelCard(self._manifest, self.model.sha256)

    @property
    def kind(self) -> str:
        """What it scores: `slide`, `features` or `image`. An `encoder` only makes features."""
        return self._manifest.kind

    @property
    def devices(self) -> tuple[str, ...]:
        """What it encodes on, such as `("cpu",)` or `("cuda:0", "cuda:1")`."""
        return tuple(str(backend.device) for backend in self._selection.backends)

    def infer(
        self,
        source: Given,
        *,
        slide_mpp: float | None = None,
        roi: PathLike | None = None,
        external_id: str | None = None,
        output: PathLike | None = None,
        arrays: bool = False,
        progress: Progress | None = None,
        cancel: threading.Event | None = None,
    ) -> Result:
        """Score one slide, feature file, image or video, and return its result.

        `external_id` is the caller's own id, which is copied to the result. `infer_many` explains the other arguments.

        Example:
            result = engine.infer("slide.svs", arrays=True)
            x, y = result.arrays.positions.T
            for_tumour = result.arrays.evidence[:, engine.classes.index("tumour")]
        """
        request = calls.as_request(source, slide_mpp, roi, external_id)
        (result,) = self.infer_many([request], output=output, arrays=arrays, progress=progress, cancel=cancel)
        return result

    def infer_many(
        self,
        sources: Iterable[Given],
        *,
        slide_mpp: float | None = None,
        roi: PathLike | None = None,
        output: PathLike | None = None,
        resume: bool = False,
        arrays: bool = False,
        progress: Progress | None = None,
        cancel: threading.Event | None = None,
        ticket: Ticket | None = None,
    ) -> Generator[Result]:
        """Yield a result for each source, in order. The next slide is opened while this one is encoded.

        The work is done only as you loop over the results. If you give `output` and never do, you get a warning.

        Args:
            sources: Paths, URLs of slides in S3 or DICOMweb, or `Request`s, whose own settings override this call's.
                An image may be an RGB array.
            slide_mpp: The slides' microns per pixel, in place of what their files state.
            roi: A GeoJSON file of the region to score, or a folder of `<slide>.geojson`.
            output: A folder in which each source gets a folder, named as its result's `slide`. An earlier result is
                replaced only if it is of the same source and model.
            resume: Whether to keep a score that `output` already holds for the same input, bundle and settings.
            arrays: Whether each scored slide's result has `arrays`: its tiles' positions, evidence and features.
                They can take hundreds of megabytes for one slide, so keep only what you need of each.
            progress: Called on the caller's thread with a slide's name, its tiles done and its tiles in all.
                A video counts its seconds.
            cancel: An event to set in order to stop the work, which then raises `Cancelled`.
            ticket: The call's place in a `DeviceQueue`, if it is to take turns with calls on other threads.
        """
        loaded = self._loaded
        calls.require_head(loaded, arrays=arrays)
        requests = calls.as_requests(sources, slide_mpp, roi)
        self._require_open()
        folders = result_folders(loaded, None if output is None else Path(output))

        def claim(request: Request) -> Work:
            given = note_input_for([loaded], request, is_saved=output is not None)
            return claim_work(loaded, given, folders, given.request)

        score = partial(calls.keep_or_score, resume=resume, arrays=arrays)
        groups = calls.in_groups(map(claim, requests), [loaded], lambda work: work)
        scoring_calls = ((works[0].given.name, partial(score, works)) for works in groups)
        return self._unstarted.watch(self._run(scoring_calls, progress, cancel, ticket), output)

    def infer_case(
        self,
        name: str,
        slides: Sequence[PathLike | Request],
        *,
        slide_mpp: float | None = None,
        roi: PathLike | None = None,
        external_id: str | None = None,
        output: PathLike | None = None,
        arrays: bool = False,
        progress: Progress | None = None,
        cancel: threading.Event | None = None,
    ) -> Result:
        """Score all of one patient's or case's slides as one bag, and return one result. `infer_cases` says more.

        Example:
            result = engine.infer_case("24-1187", ["A1.svs", "A2.svs"])
        """
        case = CaseRequest(name, slides, external_id=external_id)
        (result,) = self.infer_cases(
            [case], slide_mpp=slide_mpp, roi=roi, output=output, arrays=arrays, progress=progress, cancel=cancel
        )
        return result

    def infer_cases(
        self,
        cases: Cases,
        *,
        slide_mpp: float | None = None,
        roi: PathLike | None = None,
        output: PathLike | None = None,
        resume: bool = False,
        arrays: bool = False,
        progress: Progress | None = None,
        cancel: threading.Event | None = None,
    ) -> Generator[Result]:
        """Yield a result for each case, in order. It is the score of all the case's tiles as one bag.

        `cases` are `CaseRequest`s, as `read_cases` gives them, or a mapping from each case's name to its slides. The
        order of a case's slides does not matter. A case with a slide that could not be scored is never `ok`, and the
        result's `slides` say what became of each. `infer_many` explains the other arguments.
        """
        loaded = self._loaded
        calls.require_head(loaded)
        if self._manifest.image:
            raise UsageError(f"{self.model.name} scores images, which cannot be pooled into cases.")
        if loaded.early_stop:
            raise UsageError("A case is scored whole, so it cannot be used with early_stop (--early-stop).")
        self._require_open()
        folders = result_folders(loaded, None if output is None else Path(output))

        def claim(case: CaseRequest) -> Call:
            work = claim_case(loaded, case, slide_mpp, roi, folders)
            return work.given.name, partial(keep_or_score_case, work, resume=resume, arrays=arrays)

        return self._unstarted.watch(self._run(map(claim, as_case_requests(cases)), progress, cancel), output)

    def stream(self, frames: Iterable[LiveFrame], *, cancel: threading.Event | None = None) -> Stream:
        """Score a camera's frames as they come, and smooth them as a video's are. Frames are dropped to keep up.

        Args:
            frames: RGB arrays, or pairs of a time in seconds and such an array. Another thread takes them, from now
                on and as fast as they are given. So give a recording to `infer`, and not to this.
            cancel: An event to set in order to stop the work, which then raises `Cancelled`.

        Example:
            with Engine("model.catt", batch_size=1) as engine, engine.stream(camera) as stream:
                for moment in stream:
                    print(moment.time, moment.fault or moment.labels)
                print(stream.result().episodes)
        """
        self._require_open()
        if not self._manifest.image:
            raise CattctlError(f"{self.model.name} was not trained on images, so it cannot score a live stream.")

        def check() -> None:
            self._require_open()
            check_cancelled(cancel)

        return Stream(self._loaded, frames, Turn(check, self._clock))

    def extract_many(
        self,
        sources: Iterable[Given],
        output: PathLike,
        *,
        slide_mpp: float | None = None,
        roi: PathLike | None = None,
        progress: Progress | None = None,
        cancel: threading.Event | None = None,
    ) -> Generator[Result]:
        """Write each slide's features to `output/<slide>.h5`, and yield a result for each, which has no score.

        A file that was made from the same slide with the same settings is kept. Features are fp32 unless the engine's
        `precision` names another. As with `infer_many`, whose arguments these are, the work is done only as you
        loop over the results.
        """
        if self._manifest.image:
            raise CattctlError(f"{self.model.name} scores images, and makes no features. Use `infer`.")
        requests = calls.as_requests(sources, slide_mpp, roi)
        self._require_open()
        precision = "fp32" if self._loaded.is_auto else self._selection.precision
        self._selection.encoders(precision)  # a graph that cannot be loaded raises here, and not for each slide
        files = FeatureFiles(Path(output), self._manifest)

        def claim(request: Request) -> Call:
            given = inputs.note_input(request, read_content=True, stores=self._loaded.stores)
            file = files.claim(request, given.identity)
            given.name = file.name
            return given.name, partial(self._extract, given, file, precision)

        return self._unstarted.watch(self._run(map(claim, requests), progress, cancel), output)

    def profile(self) -> dict[str, Stage]:
        """Return the time so far in `open`, `read`, `encode`, `score` and `write`. The busiest is the bottleneck."""
        backends = self._selection.backends
        lanes = sum(backend.lanes for backend in backends)
        devices = len(backends)
        return self._clock.stages(
            {"open": devices, "read": self._threads, "encode": lanes, "score": devices, "write": 1}
        )

    def close(self) -> None:
        """Stop any work that is under way, and free the devices."""
        if self._cleanup:
            self._cleanup.close()
            self._cleanup = None
        self._unstarted.warn()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _make_encoder(self) -> Encoder:
        return Encoder(
            self._selection.backends,
            self._selection.encoders,
            width=self._manifest.width,
            batch_size=self._selection.batch_size,
            threads=self._threads,
            precision=self._selection.precision,
        )

    def _make_head(self, *, rescoring: bool) -> Head | ImageHead | None:
        if self._manifest.image:
            return ImageHead(self._manifest, self._selection, rescoring=rescoring)
        if self._manifest.decision or self._manifest.numeric_rule:
            return Head(self._manifest, self._selection, self._clock, rescoring=rescoring)
        return None

    def _extract(self, given: Input, file: FeatureFile, precision: str, turn: Turn) -> list[Result]:
        try:
            return [scoring.extract_slide(self._loaded, given, file, precision, turn)]
        except Exception as error:
            return [make_failure(self._loaded, given, turn, error, precision)]

    def _require_open(self) -> None:
        if not self._cleanup:
            raise CattctlError("The engine is closed.")

    def _run(
        self,
        to_make: Iterable[Call],
        progress: Progress | None,
        cancel: threading.Event | None,
        ticket: Ticket | None = None,
    ) -> Generator[Result]:
        with closing(self._pipeline.run(to_make, progress, cancel, ticket)) as groups:
            for group in groups:
                yield from group


def abandon(
    request: Request,
    reason: Reason,
    model: Model,
    output: PathLike | None = None,
    *,
    model_folder: str | None = None,
    rejected: bool = False,
) -> Result:
    """Return an `error` result for an input that no engine could finish, such as one that killed its process.

    In `output`, the result replaces that input's earlier score. For a model of a `Panel`, give its name there as
    `model_folder`. If trying again cannot help, `rejected` gives it that status.
    """
    path = None if output is None else Path(output)
    given = inputs.note_input(request, read_content=True)
    wanted = given.request
    if model_folder:
        wanted = replace(wanted, subfolder=SlideFolders(path).claim(wanted, given.identity), name=model_folder)
    result = Result(
        slide=inputs.wanted_place(wanted),
        status="rejected" if rejected else "error",
        reasons=[reason],
        model=model,
        runtime=Runtime(backend="none", precision="none"),
        seconds=Seconds(0.0),
        external_id=request.external_id,
        **asdict(given.identity),
    )
    if path is None:
        return result
    return write(result, None, None, None, ResultFolders(path, model).claim(wanted, given.identity, None))

"""Writing a bundle: of an extractor alone, or of a trained run."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cattctl import runs
from cattctl.engine.backends import Runner, open_backend, usable_cores
from cattctl.engine.bundle import array_bytes, expected_member, graph_member, input_member, write_bundle
from cattctl.engine.graphs import TESTED_OUTPUT
from cattctl.engine.manifest import Fingerprint, Graph, Manifest, TissueRule
from cattctl.engine.result import Request
from cattctl.engine.stream import Progress
from cattctl.errors import CattctlError
from cattctl.export import calibration, convert, parity, score_check
from cattctl.export.quantise import quantise
from cattctl.export.score_check import NO_SLIDES, ScoreCheck, ScoreChecker
from cattctl.export.winograd import with_winograd
from cattctl.models.extractors import Extractor, load_extractor
from cattctl.models.head import Head
from cattctl.runs import Run

log = logging.getLogger(__name__)

REAL_PARITY_TILES = 16


@dataclass(frozen=True)
class Options:
    name: str
    precisions: tuple[str, ...] = ()  # none named: fp32, and INT8 if it passes
    calibrate: tuple[Request, ...] = ()
    note: str | None = None
    progress: Progress = lambda *_: None

    @property
    def tries_int8(self) -> bool:
        return "int8" in self.precisions or not self.precisions


def export_encoder(extractor: Extractor, mpp: float, path: Path, options: Options) -> Manifest:
    """A bundle that only makes features. It has INT8 if that is named, or if there are slides to calibrate on."""
    precisions = options.precisions or ("int8" if options.calibrate else "fp32",)
    fingerprint, contents = runs.fingerprint_of(extractor, mpp), _Contents(replace(options, precisions=precisions))
    contents.add_encoders(extractor, fingerprint, TissueRule(), options.calibrate, lambda *_: NO_SLIDES)
    manifest = Manifest(
        "encoder", options.name, extractor.width, tuple(contents.graphs), fingerprint, licences=_licences(extractor)
    )
    write_bundle(path, manifest, contents.members)
    return manifest


def export_run(folder: Path, path: Path, options: Options, join: tuple[Extractor, float] | None = None) -> Manifest:
    """`join` is an extractor and its mpp, for a run that does not hold its own."""
    run = runs.load_run(folder)
    head, contents = runs.load_head(folder, run), _Contents(options)
    contents.add_head(head)
    extractor, fingerprint = _extractor_of(folder, run, join)
    if extractor and fingerprint:
        present = [slide for slide in run.slides if slide.path and Path(slide.path).is_file()]
        requests = [Request(slide.path or "", slide_mpp=slide.mpp) for slide in present]
        calibrating = options.calibrate or calibration.sample_slides(requests)
        measuring = calibration.other_slides(present, calibrating, score_check.MAX_SLIDES)

        def measure(exact: Runner, quantised: Runner) -> ScoreCheck:
            checker = ScoreChecker(folder, run, fingerprint, contents.backend)
            return checker.check(measuring, exact, quantised, options.progress) if measuring else NO_SLIDES

        contents.add_encoders(extractor, fingerprint, run.tissue, calibrating, measure)
    elif "int8" in options.precisions or options.calibrate:
        raise CattctlError("Only an encoder is quantised, and this run has none. Join one to it with --extractor.")
    manifest = Manifest(
        "slide" if extractor else "features",
        options.name,
        run.head.width,
        tuple(contents.graphs),
        fingerprint,
        run.tissue,
        run.head.architecture,
        run.decision,
        verified=run.fingerprint is not None or extractor is None,
        licences=_licences(extractor),
        note=options.note,
    )
    write_bundle(path, manifest, contents.members)
    return manifest


def _extractor_of(
    folder: Path, run: Run, join: tuple[Extractor, float] | None
) -> tuple[Extractor | None, Fingerprint | None]:
    trained = run.fingerprint
    if join:
        extractor, mpp = join
    elif trained and (folder / runs.EXTRACTOR).exists():
        extractor, mpp = (
            load_extractor(trained.extractor, trained.tiling.size, folder / runs.EXTRACTOR),
            trained.tiling.mpp,
        )
    elif trained:
        try:
            return _extractor_of(
                folder, run, (load_extractor(trained.extractor, trained.tiling.size), trained.tiling.mpp)
            )
        except CattctlError as error:
            log.warning(
                "%s The bundle will score feature files only; give --extractor and --weights for slides.", error
            )
            return None, trained
    else:
        return None, None
    fingerprint = runs.fingerprint_of(extractor, mpp)
    expected = trained or replace(fingerprint, width=run.head.width)
    if difference := fingerprint.differences(expected):
        raise CattctlError(f"{extractor.name} did not make this run's features: {difference}.")
    return extractor, fingerprint


def _licences(extractor: Extractor | None) -> dict[str, str]:
    return {"encoder": extractor.licence} if extractor else {}


class _Contents:
    """The graphs of a bundle in the making. Each is compared with PyTorch before it is added."""

    def __init__(self, options: Options) -> None:
        self.options, self.backend = options, open_backend("cpu", "cpu", usable_cores())
        self.graphs: list[Graph] = []
        self.members: dict[str, bytes] = {}
        self._head: tuple[Runner, Head] | None = None

    def add_head(self, head: Head) -> None:
        self.options.progress("Converting the head", 0, 1)
        data = convert.head_graph(head).SerializeToString()
        self._head = (runner := self.backend.load(data)), head
        figures = parity.head_parity(runner, head)
        parity.require_parity("fp32 head", figures)
        self._add(Graph("head", "fp32", figures), data, runner, parity.probe_bag(head, 7))

    def add_encoders(
        self,
        extractor: Extractor,
        fingerprint: Fingerprint,
        rule: TissueRule,
        calibrating: Sequence[Request],
        measure: Callable[[Runner, Runner], ScoreCheck],
    ) -> None:
        tiling = fingerprint.tiling
        options, probes = self.options, parity.probe_tiles(tiling.size)
        options.progress("Converting the encoder", 0, 1)
        real = calibration.calibration_tiles(calibrating, tiling, rule)
        if real is None and ("int8" in options.precisions or options.calibrate):
            raise CattctlError("INT8 needs tiles to calibrate on, and no slide could be read. Give --calibrate SLIDE.")
        tiles = probes if real is None else np.concatenate([probes[:2], real[:REAL_PARITY_TILES]])
        expected = parity.reference_features(extractor, tiles)

        model = convert.encoder_graph(extractor)
        exact = self.backend.load(data := with_winograd(model).SerializeToString())
        figures = self._encoder_parity(parity.encode(exact, tiles), expected)
        parity.require_parity("fp32 encoder", figures)
        self._add(Graph("encoder", "fp32", figures), data, exact, probes)

        if not options.tries_int8:
            return
        if real is None:
            log.warning("The bundle has no INT8 graph: there are no slides to calibrate and measure it on.")
            return
        options.progress("Quantising the encoder", 0, 1)
        quantised = self.backend.load(data := quantise(model, real).SerializeToString())
        check = measure(exact, quantised)
        if check.doubt and "int8" not in options.precisions:
            log.warning("The bundle has no INT8 graph: %s. `--precision int8` would keep it.", check.doubt)
            return
        if check.doubt and self._head:
            log.warning("`auto` will not use INT8, and forcing it gives `review`: %s.", check.doubt)
        figures = self._encoder_parity(parity.encode(quantised, tiles), expected) | check.figures
        self._add(
            Graph("encoder", "int8", figures, score_error=check.score_error, doubt=check.doubt), data, quantised, probes
        )

    def _encoder_parity(self, found: parity.Features, expected: parity.Features) -> dict[str, float]:
        figures = parity.feature_parity(found, expected)
        if self._head:
            graph, head = self._head
            figures["probability_error"] = parity.score_parity(graph, found, head, expected)["probability_error"]
        return figures

    def _add(self, graph: Graph, data: bytes, runner: Runner, test_input: NDArray[Any]) -> None:
        self.graphs.append(graph)
        self.members[graph_member(graph)] = data
        self.members[input_member(graph)] = array_bytes(test_input)
        self.members[expected_member(graph)] = array_bytes(runner(test_input)[TESTED_OUTPUT[graph.role]])

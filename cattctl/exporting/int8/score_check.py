"""Measuring how far INT8, or bf16, moves a model's scores. Close features are no evidence of that.

The metrics are imported where they are used, so that this package imports on a GPU machine without scikit-learn.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from cattctl import runs
from cattctl.aliases import Labels, Precision, Probabilities
from cattctl.engine.backends import Runner, on_host, open_backend
from cattctl.engine.bundle.manifest import Decision, Fingerprint, Rule
from cattctl.engine.bundle.margins import margin_for
from cattctl.engine.bundle.tasks import numeric_task
from cattctl.engine.encoder import Encoder
from cattctl.engine.features.bag import Bag
from cattctl.engine.features.hdf5 import read_current, stored_origin
from cattctl.engine.features.origin import FORMAT, identified
from cattctl.engine.head import own_outputs
from cattctl.engine.pipeline import Turn
from cattctl.engine.tiling.tiles import Tiles, open_tiles
from cattctl.errors import Rejected
from cattctl.exporting.options import Options
from cattctl.exporting.parity import Features
from cattctl.limits import usable_cores
from cattctl.models.head import FoldedHead
from cattctl.odds import log_odds
from cattctl.runs import RunSlide, SlideRun

log = logging.getLogger(__name__)

MIN_SLIDES = 8
MAX_SLIDES = 100
MAX_TILES = 256  # of a slide
STRONGEST_TILES = 64  # are always among them, so that a small lesion stays in
MAX_AUC_LOSS = 0.01
LEAST_PROBABILITY = 1e-6  # float32 knows little that is closer to 1


@dataclass(frozen=True)
class ScoreCheck:
    """What was measured of a graph. The manifest's `Graph` stores it."""

    figures: dict[str, float]
    score_error: float = 1.0  # a score this close to the threshold may be on the wrong side
    doubt: str | None = None  # why `auto` must leave the graph alone

    @property
    def is_measured(self) -> bool:
        """Whether there was enough to measure on."""
        return bool(self.figures) or self.doubt == NOT_FINITE.doubt


NO_SLIDES = ScoreCheck({}, doubt="there were no labelled slides to measure its scores on")
NOT_FINITE = ScoreCheck({}, doubt="it gave NaN or infinity")


def worst_of(checks: Sequence[ScoreCheck]) -> ScoreCheck:
    """Return one check that holds for every runtime in which a graph was measured."""
    worst = max(checks, key=lambda check: (check.doubt is not None, check.score_error))
    figures = dict(worst.figures)
    for name in figures.keys() & {"largest_move", "move_limit"}:
        figures[name] = max(check.figures.get(name, 0) for check in checks)
    return replace(worst, figures=figures, score_error=max(check.score_error for check in checks))


class SlideChecker:
    """Scores a run's slides from float features and from those of a reduced precision.

    The final head has learned these slides by heart, so its probabilities sit near 0 and 1 and hardly move.
    Each slide is therefore also scored by the head of the fold that held it out, and moves are measured in log-odds.
    """

    def __init__(
        self, folder: Path, run: SlideRun, fingerprint: Fingerprint, options: Options, precision: Precision = "int8"
    ) -> None:
        self._folder = folder
        self._run = run
        self._fingerprint = fingerprint
        self._options = options
        self._title = "INT8" if precision == "int8" else precision
        folds = {None} | {slide.held_out_by for slide in run.slides}  # None is the final head
        self._heads = {fold: FoldedHead(runs.load_head(folder, run, fold)) for fold in folds}

    def check(self, slides: Sequence[RunSlide], exact: Runner, *quantised: Runner) -> ScoreCheck:
        """Measure the quantised encoder, in each of its runtimes, against the exact one on these slides."""
        names = []
        final = []
        held_out = []
        for slide, bags in self._bags(slides, exact, quantised):
            names.append(slide.label)
            final.append([own_outputs(self._score(None, features)) for features in bags])
            held_out.append([own_outputs(self._score(slide.held_out_by, features)) for features in bags])
        decision = self._run.decision
        if not decision:
            return judge_numbers(self._run.rule, np.array(final), np.array(held_out))
        # An imported model has no labels, so INT8 is held to the predictions in float.
        labels = [
            decision.classes.index(name) if name else decision.predict(outputs[0])
            for name, outputs in zip(names, final, strict=True)
        ]
        if len(labels) < MIN_SLIDES or len(set(labels)) < 2:
            return ScoreCheck({}, doubt=f"its scores need {MIN_SLIDES} slides of two classes to be measured on")
        checks = []
        for runtime in range(1, 1 + len(quantised)):
            pairs = [np.array(scores)[:, [0, runtime]] for scores in (final, held_out)]
            checks.append(judge(self._run, np.array(labels), pairs[0], pairs[1]))
        return worst_of(checks)

    def _bags(
        self, slides: Sequence[RunSlide], exact: Runner, quantised: Sequence[Runner]
    ) -> Iterator[tuple[RunSlide, list[Features]]]:
        """Yield each slide that can be read, with some of its tiles' features in float and then in each runtime."""
        backend = open_backend("cpu", threads=usable_cores())
        by_runtime = {f"runtime {number}": [runner] for number, runner in enumerate(quantised)}
        runners = {"fp32": [exact], **by_runtime}
        encoder = Encoder(
            [backend],
            runners.__getitem__,
            width=self._fingerprint.width,
            batch_size=backend.batch_size(self._fingerprint.tiling.size),
            threads=backend.lanes,
        )
        with closing(encoder):
            for done, slide in enumerate(slides, 1):
                try:
                    yield slide, self._bags_of(slide, encoder, list(by_runtime))
                except Rejected as error:
                    log.warning("Not measuring %s on %s: %s", self._title, slide.slide_id, error)
                self._options.report(f"Measuring {self._title} scores", done, len(slides))

    def _bags_of(self, slide: RunSlide, encoder: Encoder, runtimes: Sequence[str]) -> list[Features]:
        stored = self._stored_features(slide)
        with open_tiles(
            Path(slide.path or ""),
            self._fingerprint.tiling,
            self._run.tissue,
            slide_mpp=slide.mpp,
            check_cancelled=self._options.check_cancelled,
        ) as tiles:
            if stored is None:
                tiles.keep(np.sort(np.random.default_rng(0).permutation(len(tiles))[:MAX_TILES]))
                exact = self._encode(encoder, tiles, "fp32")
            else:
                assert stored.positions
                numbers = self._choose_tiles(stored.features)
                tiles.keep_at(stored.positions.coords[numbers])
                exact = stored.features[numbers]
            return [exact, *(self._encode(encoder, tiles, name) for name in runtimes)]

    def _encode(self, encoder: Encoder, tiles: Tiles, precision: str) -> Features:
        bag = encoder.encode(tiles, precision=precision, turn=Turn(self._options.check_cancelled))
        return on_host(bag.features)

    def _stored_features(self, slide: RunSlide) -> Bag | None:
        """Return the run's features of the slide, if they are in fp32 and of these very bytes, wherever they lie."""
        features = self._folder / (slide.features or "")
        origin = stored_origin(features)
        if not origin or origin.hashes:  # those of a region, or of a graph that is not fp32
            return None
        settings = (origin.fingerprint, origin.tissue, origin.slide_mpp, origin.format)
        if settings != (self._fingerprint, self._run.tissue, slide.mpp, FORMAT):
            return None
        return read_current(features, identified(origin, Path(slide.path or ""), origin))

    def _choose_tiles(self, features: Features) -> NDArray[np.intp]:
        """Return the numbers of the tiles with the strongest evidence, and of a random sample of the rest."""
        strength = np.abs(self._score(None, features)["evidence"]).max(1)
        order = np.argsort(-strength)
        np.random.default_rng(0).shuffle(order[STRONGEST_TILES:])
        return np.sort(order[:MAX_TILES])

    def _score(self, fold: int | None, features: Features) -> dict[str, Features]:
        outputs = self._heads[fold](torch.from_numpy(features))
        return {name: value.numpy() for name, value in outputs.items()}


def check_of_shift(shift: float, rule: Rule) -> ScoreCheck:
    """Return the check of a graph that shifts the log-odds, or a regression or survival model's output, this far."""
    if isinstance(rule, Decision):
        return ScoreCheck({}, margin_for(shift, rule))
    tolerance = numeric_task(rule).tolerance
    doubt = None
    if shift > tolerance:
        doubt = f"it moves a {rule.gives} by up to {shift * rule.scale:.3g}, over {tolerance * rule.scale:.3g}"
    return ScoreCheck({}, shift, doubt)


def judge_numbers(rule: Rule, final: Features, held_out: Features) -> ScoreCheck:
    """Judge a precision by the outputs of a regression or survival model's final head, and of the held-out ones.

    Each array has a row for each slide, which holds its output in float and then in each runtime.
    """
    if len(final) < MIN_SLIDES:
        return ScoreCheck({}, doubt=f"its scores need {MIN_SLIDES} slides to be measured on")
    both = np.concatenate([final, held_out]).astype(float)
    if not np.isfinite(both).all():
        return NOT_FINITE
    shift = float(np.abs(both - both[:, :1]).max())
    return replace(check_of_shift(shift, rule), figures={"slides": len(final), "largest_move": shift})


def judge(run: SlideRun, labels: Labels, final: Probabilities, held_out: Probabilities) -> ScoreCheck:
    """Judge a precision by the probabilities of the final head and of the held-out ones.

    Each array has a row for each slide, which holds its probabilities in float and then in that precision.
    """
    from cattctl.evaluation import metrics

    both = np.concatenate([final, held_out]).astype(float)
    exact = both[:, 0]
    quantised = both[:, 1]
    if not np.isfinite(quantised).all():
        return NOT_FINITE
    shift = np.abs(log_odds(exact, LEAST_PROBABILITY) - log_odds(quantised, LEAST_PROBABILITY)).max()
    assert run.decision
    margin = margin_for(float(shift), run.decision)
    predict = run.decision.predict
    figures = {
        "slides": len(labels),
        "auc_float": metrics.auc(labels, held_out[:, 0]),
        "auc": metrics.auc(labels, held_out[:, 1]),
        "largest_move": float(np.abs(exact - quantised).max()),
        "changed_calls": float(np.mean([predict(in_float) != predict(in_int8) for in_float, in_int8 in held_out])),
    }
    doubt = None
    if figures["auc_float"] - figures["auc"] > MAX_AUC_LOSS:
        doubt = f"its AUC falls from {figures['auc_float']:.3f} to {figures['auc']:.3f}"
    return ScoreCheck(figures, margin, doubt)

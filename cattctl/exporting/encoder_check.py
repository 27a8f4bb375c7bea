"""Showing that an encoder made a head's features, by encoding the user's own tiles again."""

import logging
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

import numpy as np
import torch

from cattctl.aliases import Order, Pixels, Points, Probabilities, Progress
from cattctl.cohort.recognition import sketch_of
from cattctl.engine.backends import Runner
from cattctl.engine.bundle.manifest import Claim, Decision, Rule, Tiling, TissueRule
from cattctl.engine.features import other_tools
from cattctl.engine.features.bag import Bag
from cattctl.engine.features.compatibility import nominal_mpp
from cattctl.engine.slides import Slide, files_of
from cattctl.engine.tiling.grid import Grid, lay_grid, resolve_mpp
from cattctl.engine.tiling.positions import TilePositions
from cattctl.engine.tiling.stain import StainNormaliser
from cattctl.engine.tiling.tissue_map import TissueMap
from cattctl.errors import CattctlError, Rejected
from cattctl.exporting.int8.calibration import in_turns
from cattctl.exporting.parity import BATCH, Features
from cattctl.exporting.references import References
from cattctl.limits import MAX_SPAN, usable_cores
from cattctl.models.head import HeadModule
from cattctl.runs import RunSlide

log = logging.getLogger(__name__)

SLIDES = 5
TILES_PER_SLIDE = 64
MIN_TILES = 16
MIN_PREDICTIONS = 3  # when no features are compared
SPAN_TOLERANCE = 0.1  # between the width of the user's tiles and that of the bundle's
# A tool's "20x" is the scanner's own mpp. If the widths are nominally the same, they may really differ by this much.
SCANNER_TOLERANCE = 0.2
NOMINAL_TOLERANCE = 0.02  # for the rounding of a span to whole pixels
MAX_FEATURE_ERROR = 0.25  # docs/benchmarks.md gives what right and wrong settings come to
MAX_PROBABILITY_ERROR = 0.1
MAX_MOVE_IN_SPREADS = 0.25  # of a value or a risk, in standard deviations among the training patients


@dataclass(frozen=True)
class EncoderCheck:
    """What a check that passed has shown."""

    figures: dict[str, float]
    claim: Claim | None  # what the user's feature files say of themselves, if all say the same
    order: Order  # the one in which the user's tool stores its tiles
    shows_class_order: bool


@dataclass(frozen=True)
class _Comparison:
    """One slide's features and probabilities. Each pair is ours, and then the user's."""

    slide_id: str
    features: tuple[Features, Features] | None  # of a sample of its tiles
    probabilities: tuple[Probabilities, Probabilities] | None
    microns: float  # the width of the user's tiles
    steps_down: float  # the share of the steps from one of their tiles to the next that go down, and not across
    claim: Claim | None


@dataclass(frozen=True)
class _TileSource:
    """A slide's tiles at the user's own coordinates, in the colours that the bundle will give its encoder."""

    slide: Slide
    span: int  # on level 0
    tiling: Tiling
    normaliser: StainNormaliser | None

    def reader(self, level: int) -> Callable[[Points], Pixels]:
        """Return a function from corners on level 0 to their tiles, as they are read from this level."""
        downsample = self.slide.levels[level].downsample
        read_level = self.slide.tile_reader(level, round(self.span / downsample), self.tiling.size, self.tiling.icc)

        def read(corners: Points) -> Pixels:
            # Not rounded, so that OpenSlide is asked for the very corner that the other tool asked for.
            tiles = read_level(corners / downsample)  # type: ignore[arg-type]
            if self.normaliser:
                self.normaliser.apply(tiles)
            return tiles

        return read


@dataclass(frozen=True)
class EncoderChecker:
    """Compares a model with the user's own features and predictions."""

    encoder: Runner
    tiling: Tiling
    tissue: TissueRule
    head: HeadModule
    rule: Rule

    @property
    def decision(self) -> Decision:
        """The rule of a model that has predictions to compare. Only one with classes can."""
        assert isinstance(self.rule, Decision)
        return self.rule

    def check(self, references: References, progress: Progress) -> EncoderCheck:
        """Compare on a few slides, and raise CattctlError unless everything matches."""
        compared: list[_Comparison] = []
        problems = []
        wanted = max(SLIDES, self.head.spec.outputs)
        for slide in self._best_first(references):
            progress("Checking the encoder", len(compared), wanted)
            try:
                compared.append(self._compare(slide, references.predictions.get(slide.slide_id)))
            except Rejected as error:
                problems.append(f"{slide.slide_id}: {error}")
                log.warning("Not checking on %s", problems[-1])
            if len(compared) == wanted:
                break

        figures = self._judge_features(compared) | self._judge_predictions(compared)
        probabilities = [each.probabilities for each in compared if each.probabilities]
        has_features = any(each.features for each in compared)
        predictions_suffice = not has_features and len(probabilities) >= MIN_PREDICTIONS
        if "feature_error" not in figures and not predictions_suffice:
            first_problem = problems[0] if problems else ""
            raise CattctlError(
                f"There is too little to check on. It takes {MIN_TILES} tiles with features and coordinates, or "
                f"{MIN_PREDICTIONS} slides with coordinates and predictions. Give check_features (--check-features) or "
                f"check_predictions (--check-predictions). {first_problem}"
            )
        claims = {each.claim for each in compared}
        mostly_steps_down = np.mean([each.steps_down for each in compared]) > 0.5
        return EncoderCheck(
            figures={"slides": len(compared), **figures},
            claim=claims.pop() if len(claims) == 1 else None,
            order="xy" if mostly_steps_down else "yx",
            shows_class_order=references.names_classes and self._any_swap_would_fail(probabilities),
        )

    def _best_first(self, references: References) -> Iterator[RunSlide]:
        """Yield the slides with predictions first, and of those the surest, which show the classes' order best.

        The predicted classes take turns, so that a model which always says the same cannot pass.
        """
        predictions = references.predictions
        usable = [slide for slide in references.slides if slide.path and slide.features]
        predicted = [slide for slide in usable if slide.slide_id in predictions]
        predicted.sort(key=lambda slide: -max(predictions[slide.slide_id]))
        by_class: dict[int, list[RunSlide]] = {}
        for slide in predicted:
            predicted_class = self.decision.predict(np.array(predictions[slide.slide_id]))
            by_class.setdefault(predicted_class, []).append(slide)
        yield from in_turns(by_class.values())
        yield from (slide for slide in usable if slide.slide_id not in predictions)

    def _compare(self, case: RunSlide, predicted: tuple[float, ...] | None) -> _Comparison:
        """Encode one slide at the user's own coordinates. Raise `Rejected` if it can show nothing."""
        from cattctl.engine.slides.openslide import OpenSlideSlide  # here, since a GPU machine may lack OpenSlide

        assert case.path and case.features
        # The other tools read through OpenSlide, which blurs a tile that starts between a level's pixels.
        with OpenSlideSlide(_file_of(Path(case.path))) as slide:
            mpp = resolve_mpp(slide, case.mpp)
            bag, positions = _read_reference(Path(case.features), mpp)
            coords = positions.coords
            if (coords < 0).any() or (coords >= (slide.levels[0].width, slide.levels[0].height)).any():
                raise Rejected("wrong_input", "Its coordinates lie outside the slide. Are they of another scan?")
            grid = lay_grid(slide, mpp, self.tiling)
            has_our_size = stands_for(positions.span, mpp, self.tiling)
            span = positions.span if has_our_size else grid.level0_span
            normaliser = TissueMap(slide, mpp, self.tiling, self.tissue).normaliser if self.tiling.normalised else None
            source = _TileSource(slide, span, self.tiling, normaliser)
            microns = positions.span * mpp
            if bag and not self._is_evidence(case, bag):
                bag = None

            features = None
            if bag:
                features = self._compare_features(source, grid, coords, bag.features)
            elif not predicted:
                raise Rejected("wrong_input", "It has neither a prediction nor features that your own code made.")
            elif not has_our_size:  # confident predictions would hide it
                raise self._mismatch("its tiles are of another size", microns)

            probabilities = None
            if predicted:
                whole = bag.features if bag else self._encode(source, grid.level, coords)
                probabilities = (self._score(whole), np.array(predicted))
        claim = bag.claim if bag else None
        return _Comparison(case.slide_id, features, probabilities, microns, _share_of_steps_down(coords), claim)

    def _is_evidence(self, case: RunSlide, bag: Bag) -> bool:
        """Return whether a bag says anything about the head's training features. Raise if it contradicts them."""
        width = bag.features.shape[1]
        if width != self.head.spec.width:
            raise CattctlError(f"{case.features} has {width} features, not the head's {self.head.spec.width}.")
        if not case.sketch:
            # For an imported head, cattctl's own features would only compare the encoder with itself.
            return not bag.origin
        if not np.allclose(sketch_of(bag.features), case.sketch, rtol=0.01, atol=1e-4):
            raise CattctlError(f"{case.features} does not hold the features that the run was trained on.")
        return True

    def _compare_features(
        self, source: _TileSource, grid: Grid, coords: Points, stored: Features
    ) -> tuple[Features, Features]:
        """Return our features and the user's, of a sample of their tiles."""
        chosen = np.sort(np.random.default_rng(0).permutation(len(coords))[:TILES_PER_SLIDE])
        theirs = stored[chosen]
        # Some tools shrink level 0, and some take the nearest level.
        levels = {0, grid.level} if grid.level0_span < MAX_SPAN else {grid.level}
        tried = [self._encode(source, level, coords[chosen]) for level in levels]
        return min(tried, key=lambda ours: feature_error([ours], [theirs])), theirs

    def _encode(self, source: _TileSource, level: int, corners: Points) -> Features:
        """Encode the tiles that have these corners on level 0, as they are read from another level."""
        read = source.reader(level)
        batches = np.split(corners, range(BATCH, len(corners), BATCH))
        with ThreadPoolExecutor(usable_cores()) as threads:
            features = threads.map(lambda batch: self.encoder(read(batch))["features"], batches)
            return np.concatenate(list(features))

    @torch.inference_mode()
    def _score(self, features: Features) -> Probabilities:
        return np.asarray(self.head(torch.from_numpy(features)).numpy())

    def _judge_features(self, compared: list[_Comparison]) -> dict[str, float]:
        """Return the errors of the features, or none if there are too few. Raise if they are too large."""
        pairs = [each.features for each in compared if each.features]
        if sum(len(theirs) for _, theirs in pairs) < MIN_TILES:
            return {}
        microns = _usual_microns(compared)
        error = feature_error([ours for ours, _ in pairs], [theirs for _, theirs in pairs])
        if not error <= MAX_FEATURE_ERROR:
            cause = f"its features are off by {error:.2f} of their spread, over {MAX_FEATURE_ERROR}"
            raise self._mismatch(cause, microns)
        move = max(np.abs(self._score(ours) - self._score(theirs)).max() for ours, theirs in pairs)
        if not isinstance(self.rule, Decision):
            spreads = float(move) * self.rule.scale / max(self.rule.spread, 1e-12)
            if not spreads <= MAX_MOVE_IN_SPREADS:
                cause = f"its features are close, but they move a {self.rule.gives} by {spreads:.2f} of its deviation"
                raise self._mismatch(cause, microns)
            return {"feature_error": error, "move_in_deviations": spreads}
        if not move <= MAX_PROBABILITY_ERROR:
            raise self._mismatch(f"its features are close, but they move a probability by {move:.2f}", microns)
        return {"feature_error": error, "probability_move": float(move)}

    def _judge_predictions(self, compared: list[_Comparison]) -> dict[str, float]:
        """Return the error of the probabilities, or none if there are none. Raise if it is too large."""
        pairs = {each.slide_id: each.probabilities for each in compared if each.probabilities}
        if not pairs:
            return {}
        has_features = any(each.features for each in compared)
        errors = {name: float(np.abs(ours - theirs).max()) for name, (ours, theirs) in pairs.items()}
        worst = max(errors, key=errors.__getitem__)
        if not errors[worst] <= MAX_PROBABILITY_ERROR:
            ours, theirs = pairs[worst]
            classes = ", ".join(self.decision.classes)
            cause = f"{worst} scores {_spelled(ours)} for {classes}, where your predictions have {_spelled(theirs)}"
            if has_features:
                raise CattctlError(
                    f"On your own features, {cause}. Check the import's classes (--classes), and its other settings."
                )
            raise self._mismatch(f"{cause} (or the classes were imported in the wrong order)", _usual_microns(compared))
        predicted_classes = {self.decision.predict(theirs) for _, theirs in pairs.values()}
        if not has_features and len(predicted_classes) < 2:
            raise CattctlError("All the predictions are of one class, which a wrong model could match. Add another.")
        return {"prediction_error": errors[worst]}

    def _any_swap_would_fail(self, pairs: list[tuple[Probabilities, Probabilities]]) -> bool:
        """Return whether the predictions tell each class from each other. Those near a tie fit either order."""
        for one, other in combinations(range(len(self.decision.classes)), 2):
            errors = [np.abs(ours[[one, other]] - theirs[[other, one]]).max() for ours, theirs in pairs]
            if max(errors, default=0) <= MAX_PROBABILITY_ERROR:
                return False
        return True

    def _mismatch(self, cause: str, their_microns: float) -> CattctlError:
        our_microns = self.tiling.size * self.tiling.mpp
        return CattctlError(
            f"This encoder did not make the model's features: {cause}. Check extractor and weights (--extractor, "
            f"--weights). Also check that tile_size times mpp ({our_microns:.0f} microns) is the width of your tiles "
            f"(about {their_microns:.0f}). No bundle was written."
        )


def stands_for(span: int, slide_mpp: float, tiling: Tiling) -> bool:
    """Tell whether another tool's tiles, of this span on level 0, are near enough to the bundle's to be the same."""
    ours = tiling.size * tiling.mpp
    is_nominally_ours = math.isclose(span * nominal_mpp(slide_mpp), ours, rel_tol=NOMINAL_TOLERANCE)
    return math.isclose(span * slide_mpp, ours, rel_tol=SCANNER_TOLERANCE if is_nominally_ours else SPAN_TOLERANCE)


def feature_error(ours: list[Features], theirs: list[Features]) -> float:
    """Return the worst slide's distance between the features, as a share of their spread.

    A cosine would not do, since raw features have a high one whatever made them. Medians let a few tiles pass that
    overhang the slide's edge, which each tool fills in its own way.
    """
    distance = max(np.median(np.linalg.norm(a - b, axis=1)) for a, b in zip(ours, theirs, strict=True))
    rows = np.concatenate(theirs)
    spread = np.median(np.linalg.norm(rows - rows.mean(0), axis=1))
    return float(distance / max(spread, 1e-12))


def _share_of_steps_down(coords: Points) -> float:
    """Return how often the next tile is in the same column rather than the same row. With neither, it is a half."""
    steps = np.diff(coords, axis=0)
    same_column = np.count_nonzero(steps[:, 0] == 0)
    same_row = np.count_nonzero(steps[:, 1] == 0)
    return float((same_column + 0.5) / (same_column + same_row + 1))


def _usual_microns(compared: list[_Comparison]) -> float:
    return float(np.median([each.microns for each in compared]))


def _spelled(probabilities: Probabilities) -> str:
    return ", ".join(f"{probability:.2f}" for probability in probabilities)


def _file_of(slide: Path) -> Path:
    """Return the file by which OpenSlide opens a slide. It finds a DICOM series from any one of its files."""
    return next(iter(files_of(slide)), slide)


def _read_reference(path: Path, mpp: float) -> tuple[Bag | None, TilePositions]:
    """Read a feature file and its tile positions. A file of coordinates alone has no bag."""
    if other_tools.is_patch_file(path):
        return None, other_tools.read_patches(path)
    bag = other_tools.read_bag(path, slide_mpp=mpp)
    if not bag.positions:
        raise Rejected("wrong_input", f"{path.name} has no coordinates.")
    return bag, bag.positions

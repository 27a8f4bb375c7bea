"""What goes into a bundle of each kind: the networks, the user's own pixels, the marks and the manifest."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from cattctl import runs
from cattctl.aliases import Buffer, Order, Pixels, Precision
from cattctl.engine.backends import Runner
from cattctl.engine.bundle.manifest import Fingerprint, Graph, Manifest, Rule, Tiling, TissueRule
from cattctl.engine.features.compatibility import fits_tiles
from cattctl.errors import CattctlError, listed
from cattctl.exporting import marks, training_summary
from cattctl.exporting.borrowed import BorrowedEncoder
from cattctl.exporting.early_stop import NoRule, learn_stop_rule
from cattctl.exporting.encoder_check import EncoderCheck, EncoderChecker
from cattctl.exporting.encoders import recorded_encoder
from cattctl.exporting.int8 import calibration, score_check
from cattctl.exporting.int8.image_check import MAX_IMAGES, ImageChecker
from cattctl.exporting.int8.score_check import NO_SLIDES, ScoreCheck, SlideChecker
from cattctl.exporting.operating_point import Wanted, at_operating_point
from cattctl.exporting.options import Options
from cattctl.exporting.prevalence import at_stated_prevalence
from cattctl.exporting.references import References
from cattctl.models.encoders.encoder import EncoderModule
from cattctl.models.head import HeadModule
from cattctl.models.multilabel.model import ImageModel
from cattctl.results import Request
from cattctl.runs import ImageRun, RunSlide, SlideRun

log = logging.getLogger(__name__)


class Contents(ABC):
    """All that differs between the kinds of bundle. `export` calls the methods in the order in which they stand."""

    # The network that takes pixels. For images, it is the whole model.
    encoder: EncoderModule | ImageModel | BorrowedEncoder | None = None
    head: HeadModule | None = None
    rule: Rule | None = None

    @abstractmethod
    def sample_pixels(self) -> Pixels | None:
        """Return some of the user's own tiles or images, which test the graphs and set the INT8 ranges."""

    def check_encoder(self, exact: Runner) -> None:  # noqa: B027  # only a run on slides can have anything to check
        """Raise CattctlError if the user's files show that this encoder is not the model's own."""

    def measure_scores(self, exact: Runner, rounded: Sequence[Runner], precision: Precision) -> ScoreCheck | None:
        """Measure how far a precision moves the scores, in its worst runtime. Return None if there are no scores."""
        return None

    def marks(self) -> dict[str, Buffer]:
        """Return the bundle's member by which its training data is known again, if it has one."""
        return {}

    @abstractmethod
    def manifest(self, graphs: tuple[Graph, ...]) -> Manifest:
        """Return the manifest of a bundle with these graphs."""


class EncoderContents(Contents):
    """An encoder alone, which only makes features. It has INT8 only if it is given slides for the ranges."""

    encoder: EncoderModule

    def __init__(self, encoder: EncoderModule, options: Options) -> None:
        self.encoder = encoder
        self._options = options
        self._fingerprint = runs.fingerprint_of(encoder)

    def sample_pixels(self) -> Pixels | None:
        return _sample_tiles(self._options.calibrate, self._fingerprint.tiling, TissueRule(), self._options)

    def manifest(self, graphs: tuple[Graph, ...]) -> Manifest:
        return Manifest(
            kind="encoder",
            name=self._options.name,
            width=self.encoder.width,
            graphs=graphs,
            fingerprint=self._fingerprint,
            licences={"encoder": self.encoder.entry.licence},
            note=self._options.note,
            intended_use=self._options.intended_use,
        )


class SlideContents(Contents):
    """A run on slides or on their features. Without an encoder, its bundle scores feature files only.

    Args:
        folder: The run's folder.
        run: Its record.
        options: What the caller asked for.
        joined: An encoder for a run that does not hold its own, or that of another bundle.
        references: The user's files that can show that it is the right one.
        prevalence: The share of some or all classes. If it is empty, the shares stay those of the training slides.
        wanted: The sensitivity or specificity to set the thresholds for.
    """

    encoder: EncoderModule | BorrowedEncoder | None
    head: HeadModule

    def __init__(
        self,
        folder: Path,
        run: SlideRun,
        options: Options,
        joined: EncoderModule | BorrowedEncoder | None,
        references: References | None,
        prevalence: Mapping[str, float],
        wanted: Wanted | None,
    ) -> None:
        run, self._operating_point = at_operating_point(run, wanted)
        self._folder = folder
        self._run = run
        self.rule = run.rule
        self._options = options
        self._references = references
        self._calibration = at_stated_prevalence(run, prevalence)
        self._check: EncoderCheck | None = None
        self.encoder = joined or _own_encoder(folder, run)
        if not self.encoder and (options.asks_for_int8 or references):
            raise CattctlError(
                "This run has no encoder to quantise or to check. Give the name of one as extractor (--extractor)."
            )
        self._fingerprint = _matching_fingerprint(self.encoder, run) if self.encoder else run.fingerprint
        self.head = runs.load_head(folder, run)

    def sample_pixels(self) -> Pixels | None:
        assert self._fingerprint
        if isinstance(self.encoder, BorrowedEncoder) and self._options.int8_targets and not self._present_slides:
            advice = "Give the run's slides as check_slides (--check-slides)"
            if self._options.asks_for_int8:
                raise CattctlError(f"There are no slides to measure this model's scores in INT8 on. {advice}.")
            log.warning("The bundle has no INT8 graph: there are no slides to measure its scores on. %s.", advice)
            return None
        tiles = _sample_tiles(self._range_slides, self._fingerprint.tiling, self._run.tissue, self._options)
        if tiles is None and self._options.int8_targets:
            log.warning("The bundle has no INT8 graph: there are no slides to calibrate and measure it on.")
        return tiles

    def check_encoder(self, exact: Runner) -> None:
        assert self._fingerprint
        if self._references:
            checker = EncoderChecker(exact, self._fingerprint.tiling, self._run.tissue, self.head, self._run.rule)
            self._check = checker.check(self._references, self._options.report)

    def measure_scores(self, exact: Runner, rounded: Sequence[Runner], precision: Precision) -> ScoreCheck:
        assert self._fingerprint
        slides = calibration.other_slides(self._present_slides, self._range_slides, score_check.MAX_SLIDES)
        if not slides:
            return NO_SLIDES
        checker = SlideChecker(self._folder, self._run, self._fingerprint, self._options, precision)
        return checker.check(slides, exact, *rounded)

    def marks(self) -> dict[str, Buffer]:
        if self._run.imported:
            return {}
        # A run on features knows where its slides lie only from the references.
        paths = {slide.slide_id: slide.path for slide in self._references.slides} if self._references else {}
        learned = [replace(slide, path=paths.get(slide.slide_id, slide.path)) for slide in self._run.learned]
        return marks.slide_marks(learned, self._options.report)

    def manifest(self, graphs: tuple[Graph, ...]) -> Manifest:
        run = self._run
        check = self._check
        has_own_features = run.fingerprint is not None and not run.imported
        encoder_is_shown = has_own_features or check is not None or self.encoder is None
        classes_checked = not run.imported or bool(check and check.shows_class_order)
        manifest = Manifest(
            kind="slide" if self.encoder else "features",
            name=self._options.name,
            width=run.head.width,
            graphs=graphs,
            fingerprint=self._fingerprint,
            tissue=run.tissue,
            architecture=run.head.architecture,
            decision=run.decision,
            value_rule=run.value_rule,
            risk_rule=run.risk_rule,
            operating_point=self._operating_point,
            unit=run.unit,
            pooled_share=run.pooled_share,
            verified=classes_checked and encoder_is_shown,
            classes_checked=classes_checked,
            check=check.figures if check and not has_own_features else {},
            claim=check.claim if check and run.imported else run.claim,
            imported=run.imported,
            order=self._tile_order(),
            keeps_stored_order=run.head.ordered and not run.sorted_tiles,
            calibration=self._calibration,
            averages_strongest_tile=run.head.has_two_streams,
            evidence_scale=run.evidence_scale,
            references=(run.reference,) if run.reference else (),
            card=training_summary.of_slide_run(self._folder, run),
            licences=self._licences(),
            note=self._options.note,
            intended_use=self._options.intended_use,
        )
        if not self.encoder:
            return manifest
        if run.pooled_share:
            return replace(manifest, no_stop_rule="it learned from patients' pooled slides, and a case is scored whole")
        try:
            return replace(manifest, stop_rule=learn_stop_rule(self._folder, run, manifest, self._options))
        except NoRule as reason:
            return replace(manifest, no_stop_rule=str(reason))

    def _licences(self) -> dict[str, str]:
        if isinstance(self.encoder, BorrowedEncoder):
            return self.encoder.licences
        return {"encoder": self.encoder.entry.licence} if self.encoder else {}

    def _tile_order(self) -> Order | None:
        """Return the order in which the head must be given a slide's tiles, if that matters to it."""
        if not self._run.head.ordered:
            return None
        if self._check and not self._run.sorted_tiles:
            return self._check.order
        return "yx"

    @cached_property
    def _present_slides(self) -> list[RunSlide]:
        """The slides that INT8 may use: those that the model learned from, and that can still be found."""
        present = []
        missing = []
        for slide in self._references.slides if self._references else self._run.slides:
            if slide.test_only or not slide.path:
                continue
            if Path(slide.path).exists():  # a DICOM slide's path may be a folder
                present.append(slide)
            else:
                missing.append(slide.slide_id)
        if missing and self._options.int8_targets:
            log.warning(
                "INT8 passes over the slides that are not where the run found them: %s. "
                "If they have moved, give their folder as check_slides (--check-slides).",
                listed(missing),
            )
        return present

    @property
    def _range_slides(self) -> Sequence[Request]:
        """The slides that set the INT8 ranges."""
        present = [Request(slide.path or "", slide_mpp=slide.mpp) for slide in self._present_slides]
        return self._options.calibrate or calibration.sample_slides(present)


class ImageContents(Contents):
    """A multi-label run on images."""

    encoder: ImageModel

    def __init__(self, folder: Path, run: ImageRun, options: Options) -> None:
        self._folder = folder
        self._run = run
        self.rule = run.decision
        self._options = options
        self.encoder = runs.load_image_model(folder, run)
        self._learned = [image for image in run.images if not image.test_only]
        missing = [image.path for image in self._learned if not Path(image.path).is_file()]
        if missing and options.int8_targets:
            shown = listed(missing, most=3)
            log.warning("INT8 passes over the images that are not where the run found them: %s.", shown)
        self._range_images, self._other_images = calibration.split_images(self._learned, options.calibrate)

    def sample_pixels(self) -> Pixels | None:
        images = calibration.readable_images(self._range_images, self._run.image)
        if images:
            return np.stack(list(images.values()))
        if self._options.asks_for_int8:
            raise CattctlError(
                "INT8 needs images to set its ranges, and none could be read. Give some as calibrate (--calibrate)."
            )
        if self._options.int8_targets:
            log.warning("The bundle has no INT8 graph: the run's images are not where they were.")
        return None

    def measure_scores(self, exact: Runner, rounded: Sequence[Runner], precision: Precision) -> ScoreCheck:
        return score_check.worst_of([self._checker.check(exact, runner) for runner in rounded])

    def marks(self) -> dict[str, Buffer]:
        return marks.image_marks(self._learned, self._options.report)

    def manifest(self, graphs: tuple[Graph, ...]) -> Manifest:
        run = self._run
        values_per_label = 2 + self.encoder.head.shape.side**2  # its logit, its variance and its map
        pooled_width = self.encoder.head.pooled_width
        return Manifest(
            kind="image",
            name=self._options.name,
            width=run.model.labels * values_per_label + pooled_width,
            graphs=graphs,
            architecture=run.model.architecture,
            decision=run.decision,
            image=run.image,
            backbone=run.model.backbone,
            pooled_width=pooled_width,
            label_calibrations=run.calibrations,
            unlearned=run.unlearned,
            references=(run.reference,) if run.reference else (),
            card=training_summary.of_image_run(self._folder, run),
            licences={"backbone": run.licence},
            note=self._options.note,
            intended_use=self._options.intended_use,
        )

    @cached_property
    def _checker(self) -> ImageChecker:
        """One checker serves every target, so the images are read, and scored in float, only once."""
        return ImageChecker(self._run, self._other_images[:MAX_IMAGES])


def _sample_tiles(slides: Sequence[Request], tiling: Tiling, rule: TissueRule, options: Options) -> Pixels | None:
    tiles = calibration.sample_tiles(slides, tiling, rule, options.check_cancelled)
    if tiles is None and options.asks_for_int8:
        raise CattctlError(
            "INT8 needs tiles to set its ranges, and no slide could be read. Give some as calibrate (--calibrate)."
        )
    return tiles


def _own_encoder(folder: Path, run: SlideRun) -> EncoderModule | None:
    """Load the encoder that a run names, from its folder or else by download. Return None if that cannot be done."""
    if not run.fingerprint:
        return None
    weights = folder / runs.ENCODER if (folder / runs.ENCODER).exists() else None
    try:
        return recorded_encoder(run.fingerprint, weights)
    except CattctlError as error:
        if weights:
            raise
        log.warning(
            "%s The bundle will score feature files only. To score slides, give the encoder as "
            "extractor (--extractor), with any weights (--weights).",
            error,
        )
        return None


def _matching_fingerprint(encoder: EncoderModule | BorrowedEncoder, run: SlideRun) -> Fingerprint:
    """Return an encoder's fingerprint. Raise CattctlError if it contradicts what the run knows of its features."""
    fingerprint = encoder.fingerprint if isinstance(encoder, BorrowedEncoder) else runs.fingerprint_of(encoder)
    if run.fingerprint and not run.imported:
        difference = fingerprint.differences(run.fingerprint)
    else:
        difference = fingerprint.differences(replace(fingerprint, width=run.head.width))
    microns = fingerprint.tiling.size * fingerprint.tiling.mpp
    if run.claim and not fits_tiles(run.claim, fingerprint.tiling):
        difference = f"they are {run.claim}, and tile_size times mpp (--tile-size, --mpp) is {microns:g}"
    if run.claim and fingerprint.tiling.normalised:
        difference = f"they are {run.claim}, and it takes tiles with the stain normalised"
    if difference:
        raise CattctlError(f"{encoder.name} did not make this run's features: {difference}.")
    return fingerprint

"""The run folder of either kind of model: what training leaves, and export reads."""

import csv
import json
import logging
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path, PureWindowsPath
from typing import Any, Literal

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn

from cattctl.aliases import Unit
from cattctl.csv_files import inert
from cattctl.engine.bundle.calibration import Calibration
from cattctl.engine.bundle.manifest import Claim, Decision, Fingerprint, ImageRule, Rule, Tiling, TissueRule
from cattctl.engine.bundle.novelty import Reference
from cattctl.engine.bundle.rules import RiskRule, ValueRule
from cattctl.engine.bundle.upgrade import halved_thresholds, upgraded_calibration
from cattctl.errors import CattctlError
from cattctl.files import whole_file, write_text
from cattctl.models.encoders.encoder import EncoderModule
from cattctl.models.head import HeadModule, HeadSpec
from cattctl.models.multilabel.model import ImageModel, restore_model
from cattctl.models.multilabel.spec import ImageSpec
from cattctl.records import parse_record
from cattctl.results import Reason
from cattctl.version import VERSION

log = logging.getLogger(__name__)

# The formats that are written, and the oldest that a release wrote.
SLIDE_FORMAT = 4
OLDEST_SLIDE_FORMAT = 3
IMAGE_FORMAT = 3
OLDEST_IMAGE_FORMAT = 2

SETTINGS = "run.json"
ENCODER = "extractor.safetensors"
HEAD = "head.safetensors"
IMAGE_MODEL = "model.safetensors"
PREDICTIONS = "predictions.csv"
METRICS = "metrics.json"
AUDIT = "audit.json"
REPORT = "report.html"
PLOTS = ("roc", "precision-recall", "calibration", "predicted", "errors", "kaplan-meier", "learning")
FIGURES = tuple(f"figures/{name}.svg" for name in PLOTS)  # A run has those of its task.
# What training writes beside the settings, on slides or on images.
TRAINED_FILES = (HEAD, IMAGE_MODEL, PREDICTIONS, METRICS, AUDIT, REPORT, *FIGURES)


@dataclass(frozen=True)
class RunSlide:
    """A slide of the table that a run was trained on."""

    slide_id: str
    label: str | None
    fold: int | None = None  # a fold that held it out
    path: str | None = None  # of the slide, if the run had slides
    features: str | None = None  # relative to the run, or absolute
    mpp: float | None = None
    sketch: tuple[float, ...] = ()
    test_only: bool = False  # a split kept it from the final model, so it must leave no trace in a bundle
    inner_fold: int | None = None  # a fold within the training slides that held it out, if no `fold` did
    content_id: str | None = None  # of the slide, if cattctl made the features
    marks: tuple[str, ...] = ()  # of its features; see cohort/recognition.py

    @property
    def held_out_by(self) -> int | None:
        """Return the number of a stored head that never saw it, if there is one."""
        return self.inner_fold if self.fold is None else self.fold


@dataclass(frozen=True)
class HeldOutScore:
    """What a fold's head made of a case that it never saw, and that the final head learned from."""

    label: int  # the number of its class
    patient: int  # a number that only the cases of one patient share
    probabilities: tuple[float, ...]  # the head's own


@dataclass(frozen=True)
class SlideRun:
    """The `run.json` of a model that scores slides or their features."""

    head: HeadSpec
    decision: Decision | None  # Regression has a `value_rule` in its place, and survival a `risk_rule`.
    slides: tuple[RunSlide, ...]
    fingerprint: Fingerprint | None = None
    claim: Claim | None = None  # what another tool's training features said of themselves
    imported: bool = False  # if so, `fingerprint` is only the user's word
    sorted_tiles: bool = False  # whether it learned from tiles put in order by their coordinates
    tissue: TissueRule = field(default_factory=TissueRule)
    unit: Unit = "slide"  # With "patient", each of `slides` has its patient's label and folds.
    pooled_share: float = 0.0  # of the patients that it learned from, who had several slides in their bag
    value_rule: ValueRule | None = None
    risk_rule: RiskRule | None = None
    calibration: Calibration | None = None
    reference: Reference | None = None
    evidence_scale: float | None = None
    held_out: tuple[HeldOutScore, ...] = ()  # a classifier's, on which export can set an operating point
    training: dict[str, Any] = field(default_factory=dict)  # how it was trained, for the report and the model card
    producer: str = f"cattctl {VERSION}"
    format: int = SLIDE_FORMAT

    def __post_init__(self) -> None:
        if sum(rule is not None for rule in (self.decision, self.value_rule, self.risk_rule)) != 1:
            raise ValueError("a run needs one of a decision, a value rule and a risk rule")
        if (self.head.link == "identity") != (self.decision is None):
            raise ValueError("its head is not of the kind that its task needs")

    @property
    def numeric_rule(self) -> ValueRule | RiskRule | None:
        """Return the rule of a regression or survival model."""
        return self.value_rule or self.risk_rule

    @property
    def rule(self) -> Rule:
        """Return what turns its head's outputs into an answer."""
        rule = self.decision or self.numeric_rule
        assert rule
        return rule

    @property
    def learned(self) -> list[RunSlide]:
        """Return the slides that the final model learned from."""
        return [slide for slide in self.slides if not slide.test_only]


@dataclass(frozen=True)
class RunImage:
    """An image of the table that a run was trained on."""

    path: str
    labels: tuple[str, ...]
    learned: bool  # by the final model
    content_id: str | None = None  # None before format 3
    test_only: bool = False  # the final model neither learned from it nor was chosen on it


@dataclass(frozen=True)
class ImageRun:
    """The `run.json` of a multi-label model that scores images."""

    model: ImageSpec
    image: ImageRule
    decision: Decision
    images: tuple[RunImage, ...]
    licence: str  # the backbone's
    training: dict[str, Any] = field(default_factory=dict)  # how it was trained, for the report and the model card
    calibrations: tuple[Calibration | None, ...] = ()  # each label's, of absent and present
    unlearned: tuple[str, ...] = ()  # the labels that it did no better than guess on held-out images
    reference: Reference | None = None
    kind: Literal["image"] = "image"
    producer: str = f"cattctl {VERSION}"
    format: int = IMAGE_FORMAT


@dataclass(frozen=True)
class Run:
    """A finished run folder, as `train` and `import_checkpoint` return it. It can be given wherever a path can."""

    path: Path
    metrics: dict[str, dict[str, float]]  # each figure's `mean` and `std` over the folds. Without folds, it is empty
    warnings: list[str]  # what a reader of those figures should know
    left_out: dict[str, Reason]  # why each of the table's ids that was not used was left out
    auc_sites_held_out: float | None  # the AUC on hospitals that a fold never saw, if the table has enough sites
    record: SlideRun | ImageRun = field(repr=False)  # what run.json holds. It is not part of the public API

    def __fspath__(self) -> str:
        return os.fspath(self.path)


def fingerprint_of(encoder: EncoderModule) -> Fingerprint:
    """Return all that decides the features that this encoder makes."""
    mean, std = encoder.entry.norm
    return Fingerprint(
        extractor=encoder.name,
        architecture=encoder.entry.identity,
        weights_sha256=encoder.weights_sha256(),
        pooling=encoder.pooling,
        mean=mean,
        std=std,
        input_size=encoder.input_size,
        tiling=Tiling(encoder.tile_size, encoder.mpp, encoder.icc, encoder.normalised_stain),
        width=encoder.width,
        resize=encoder.entry.resize,
    )


def fold_head(fold: int) -> str:
    """Return the name of the file that holds a fold's head."""
    return f"folds/{fold}.safetensors"


def head_path(folder: Path, fold: int | None = None) -> Path:
    """Return the file of a fold's head, or of the final one."""
    return folder / (HEAD if fold is None else fold_head(fold))


# Writing


def save_run(
    folder: Path, record: SlideRun | ImageRun, weights: Mapping[str, nn.Module], texts: Mapping[str, str]
) -> Run:
    """Write the run folder. `weights` and `texts` are given by the names of their files.

    `run.json` is deleted first and written last, so an interrupted run never looks finished.
    """
    _delete_run(folder, record.fingerprint if isinstance(record, SlideRun) else None)
    for name, module in weights.items():
        save_weights(folder / name, module)
    for name, text in texts.items():
        write_text(folder / name, text)
    write_text(folder / SETTINGS, json.dumps(asdict(record), indent=1) + "\n")
    return _run_of(folder, record)


def save_weights(path: Path, module: nn.Module) -> None:
    """Write a module's weights as safetensors, whole or not at all."""
    with whole_file(path) as unfinished:
        save_file({name: tensor.contiguous() for name, tensor in module.state_dict().items()}, unfinished)


def _delete_run(folder: Path, fingerprint: Fingerprint | None) -> None:
    """Delete the run that the folder holds, so that none of it passes for the next one's. Other files stay.

    The encoder's weights stay too, if they are those of the next run's `fingerprint`.
    """
    stale = [SETTINGS]
    with suppress(CattctlError):
        stored = _read_settings(folder)
        stale += _files_of_run(folder, stored)
        if _has_another_encoder(stored, fingerprint):
            stale.append(ENCODER)
    for name in stale:
        (folder / name).unlink(missing_ok=True)


def _files_of_run(folder: Path, stored: dict[str, Any]) -> list[str]:
    """Return the files that were written with this `run.json`, of whatever format, apart from the encoder's."""
    match stored:
        case {"imported": True}:
            return [HEAD]
        case {"decision": _, "kind": "image", "calibrations": _}:
            return [IMAGE_MODEL, PREDICTIONS, METRICS, AUDIT, REPORT, *FIGURES]
        case {"decision": _, "kind": "image"}:
            return [IMAGE_MODEL, PREDICTIONS, METRICS, REPORT]
        case {"decision": _, "head": _}:
            folds = [f"folds/{path.name}" for path in folder.glob("folds/[0-9]*.safetensors")]
            figures = FIGURES if "unit" in stored else ()  # earlier releases wrote neither
            return [HEAD, PREDICTIONS, METRICS, AUDIT, REPORT, *figures, *folds]
    return []


def _has_another_encoder(stored: dict[str, Any], fingerprint: Fingerprint | None) -> bool:
    try:
        return parse_record(Fingerprint, stored.get("fingerprint")) != fingerprint
    except ValueError:  # it names no encoder
        return False


# Reading


def open_run(folder: Path) -> Run:
    """Return a finished run of either kind, with its figures and warnings."""
    return _run_of(folder, load_run(folder))


def load_run(folder: Path) -> SlideRun | ImageRun:
    """Return what `run.json` holds, in today's format. Its `kind` picks the record, and none means slides."""
    stored = _read_settings(folder)
    try:
        if stored.get("kind") == "image":
            return _image_run(folder, stored)
        return _slide_run(folder, stored)
    except (KeyError, TypeError, ValueError) as error:
        raise CattctlError(f"{folder / SETTINGS} is damaged: {error}") from error


def load_head(folder: Path, run: SlideRun, fold: int | None = None) -> HeadModule:
    """Return a fold's head, or the final one."""
    path = head_path(folder, fold)
    try:
        head = HeadModule(run.head)
        head.load_state_dict(load_file(path))
    except (OSError, SafetensorError, RuntimeError, TypeError) as error:
        raise _damaged_weights(path, error) from error
    return head


def load_image_model(folder: Path, run: ImageRun) -> ImageModel:
    """Return the final model of a run on images."""
    path = folder / IMAGE_MODEL
    try:
        return restore_model(run.model, load_file(path))
    except (OSError, SafetensorError, RuntimeError, KeyError) as error:
        raise _damaged_weights(path, error) from error


def _damaged_weights(path: Path, error: Exception) -> CattctlError:
    return CattctlError(f"{path} is missing or damaged: {error!s:.300}")


def _run_of(folder: Path, record: SlideRun | ImageRun) -> Run:
    if isinstance(record, ImageRun):
        metrics = read_json(folder / METRICS)
        audit = record.training
    elif record.imported:  # any figures in its folder are the user's own
        metrics = {}
        audit = {}
    else:
        metrics = read_json(folder / METRICS)
        audit = read_json(folder / AUDIT)
    new_sites = audit.get("sites_held_out_auc")
    return Run(
        path=folder,
        metrics=metrics,
        warnings=audit.get("warnings", []),
        left_out={name: Reason(**reason) for name, reason in record.training.get("left_out", {}).items()},
        auc_sites_held_out=new_sites["value"] if new_sites else None,
        record=record,
    )


def _read_settings(folder: Path) -> dict[str, Any]:
    if not (folder / SETTINGS).exists():
        raise CattctlError(f"{folder} is not a finished run: it has no {SETTINGS}. Let its training run to the end.")
    return read_json(folder / SETTINGS)


def read_json(path: Path) -> dict[str, Any]:
    """Return the object that a file holds, or an empty one if there is no such file."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise CattctlError(f"{path} is damaged: {error}") from error
    if not isinstance(content, dict):
        raise CattctlError(f"{path} is damaged: it does not hold a JSON object.")
    return content


def _readable_format(folder: Path, stored: dict[str, Any], oldest: int, newest: int) -> int:
    """Return the run's format. Refuse one that this release cannot read."""
    version: int = stored.get("format", newest)
    if version > newest:
        raise CattctlError(f"{folder} is a newer run (format {version}) than this release reads. Upgrade cattctl.")
    if version < oldest:
        raise CattctlError(f"{folder} is a run of format {version}, which was never released. Train it again.")
    return version


def _slide_run(folder: Path, stored: dict[str, Any]) -> SlideRun:
    if _readable_format(folder, stored, OLDEST_SLIDE_FORMAT, SLIDE_FORMAT) == 3:
        stored = _upgraded_slide_run(folder, stored)
    return parse_record(SlideRun, stored)


def _image_run(folder: Path, stored: dict[str, Any]) -> ImageRun:
    version = _readable_format(folder, stored, OLDEST_IMAGE_FORMAT, IMAGE_FORMAT)
    run = parse_record(ImageRun, stored)
    return _upgraded_image_run(folder, run) if version == 2 else run


# Earlier formats. Neither recorded which cases were only tested, so that is read from the predictions.


def _upgraded_slide_run(folder: Path, stored: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of a slide run of format 3 as format 4 has them."""
    run = parse_record(SlideRun, stored | {"calibration": None})
    assert run.decision
    upgraded = dict(stored)
    if run.imported and run.head.average:
        upgraded["decision"] = stored["decision"] | {"thresholds": halved_thresholds(run.decision, run.head.outputs)}
    test_only = _test_only_slides(folder, run)
    if test_only:
        upgraded["slides"] = [slide | {"test_only": slide["slide_id"] in test_only} for slide in stored["slides"]]
        upgraded["training"] = run.training | {"patients": None, "sites": None}  # these counted the test slides too
    if stored.get("calibration"):
        counts = Counter(slide.label for slide in run.slides if slide.label and slide.slide_id not in test_only)
        was_balanced = run.training["recipe"]["balance"] or "site" in run.training["deconfound"]
        upgraded["calibration"] = upgraded_calibration(stored["calibration"], run.decision, counts, was_balanced)
    return upgraded


def _test_only_slides(folder: Path, run: SlideRun) -> set[str]:
    tested = {slide.slide_id for slide in run.slides if slide.fold is not None}
    if len(run.training.get("splits", ())) == 1:
        return tested
    always_tested = _tested_by_every_split(folder, run, "slide_id")
    return {slide_id for slide_id in tested if inert(slide_id) in always_tested}


def _upgraded_image_run(folder: Path, run: ImageRun) -> ImageRun:
    """Return an image run of format 2, with its test-only images marked."""
    ids = [name.lstrip("'") for name in _tested_by_every_split(folder, run, "file")]
    test_only = _paths_meant(ids, [image.path for image in run.images if not image.learned])
    return replace(run, images=tuple(replace(image, test_only=image.path in test_only) for image in run.images))


def _tested_by_every_split(folder: Path, run: SlideRun | ImageRun, id_column: str) -> set[str]:
    """Return the ids, as the predictions spell them, that each of the user's splits tests. No model saw those."""
    splits = len(run.training.get("splits", ()))
    if not splits:
        return set()
    try:
        with (folder / PREDICTIONS).open(encoding="utf-8-sig", newline="") as file:
            tests = Counter(row[id_column] for row in csv.DictReader(file))
    except (OSError, ValueError, KeyError):
        log.warning("%s is missing or damaged, so the run's test cases count as training cases.", folder / PREDICTIONS)
        return set()
    return {name for name, count in tests.items() if count == splits}


def _paths_meant(ids: Iterable[str], paths: Iterable[str]) -> set[str]:
    """Return, for each id, the path that ends most like it. Frames in different folders often share a name."""
    by_ending = {}
    for path in paths:
        file = PureWindowsPath(path.casefold())
        for ending in _endings(file) + _endings(file.with_suffix("")):
            by_ending[ending] = path
    meant = set()
    for name in ids:
        endings = [ending for ending in _endings(PureWindowsPath(name.casefold())) if ending in by_ending]
        if endings:
            meant.add(by_ending[endings[0]])
    return meant


def _endings(path: PureWindowsPath) -> list[tuple[str, ...]]:
    """Return the path's last parts, from all of them down to its name alone."""
    return [path.parts[start:] for start in range(len(path.parts))]

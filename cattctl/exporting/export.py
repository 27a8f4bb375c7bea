"""Writing a bundle: of a run on slides, of a run on images, or of an encoder alone."""

import logging
import math
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any, get_args

from cattctl import runs
from cattctl.aliases import PathLike, Precision, Progress
from cattctl.engine.bundle.archive import Bundle, require_bundle_or_nothing, write_bundle
from cattctl.engine.search import requests_for
from cattctl.errors import CattctlError, UsageError, refuse_settings
from cattctl.exporting.borrowed import BorrowedEncoder
from cattctl.exporting.builder import Builder, EncoderBuilder, is_kept
from cattctl.exporting.contents import Contents, EncoderContents, ImageContents, SlideContents
from cattctl.exporting.encoders import ByColour, choose_encoder, read_norm
from cattctl.exporting.int8.score_check import NO_SLIDES
from cattctl.exporting.operating_point import parse_wanted
from cattctl.exporting.options import TARGET_PRECISIONS, Options
from cattctl.exporting.own_encoder import OnnxEncoder
from cattctl.exporting.prevalence import parse_shares
from cattctl.exporting.references import find_references
from cattctl.exporting.tensorrt import build_plans
from cattctl.models.encoders.catalogue import Norm
from cattctl.models.encoders.encoder import EncoderModule, check_encoder_settings
from cattctl.results import Request
from cattctl.threads import limited_threads

log = logging.getLogger(__name__)

Joined = EncoderModule | BorrowedEncoder | None  # an encoder for a run that does not hold its own


def export(
    run: PathLike | None = None,
    *,
    output: PathLike = "model.catt",
    precision: str | Sequence[str] = (),
    target: str | Sequence[str] = ("cpu",),
    calibrate: PathLike | Iterable[PathLike] = (),
    check_slides: PathLike | None = None,
    check_features: PathLike | None = None,
    check_predictions: PathLike | None = None,
    slide_mpp: float | None = None,
    prevalence: Mapping[str, float] | str | Sequence[str] = (),
    sensitivity: float | str | None = None,
    specificity: float | str | None = None,
    name: str | None = None,
    note: str | None = None,
    intended_use: str | None = None,
    encoder_from: PathLike | None = None,
    extractor: PathLike | None = None,
    weights: PathLike | None = None,
    tile_size: int | None = None,
    mpp: float | None = None,
    icc: str | None = None,
    mean: ByColour | None = None,
    std: ByColour | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
    cancel: threading.Event | None = None,
) -> Path:
    """Write a run as a bundle, and return its path. With no run, write an encoder that only makes features.

    Each graph is compared with PyTorch first. A warning is logged for any that is left out.

    Args:
        run: What `train` or `import_checkpoint` returned, or its folder.
        output: The bundle to write. It may replace an earlier bundle, but no other file.
        precision: Any of fp32, fp16, bf16 and int8. fp32 is always written. By default, each target also gets those of
            its other precisions that pass their checks. One that is named is kept even if it fails them.
        target: What will run the bundle: any of cpu, tensorrt and torch. Every bundle runs on the CPU in fp32.
        calibrate: The slides or images that set the INT8 ranges, or their folders. By default, some of the run's.
        check_slides: A folder of slides on which to show that the encoder made the model's training features.
        check_features: The folder of their feature files. By default, the run's own, or those among the slides.
        check_predictions: A table of what your own code predicted for them, with slide_id and p_<class> columns.
        slide_mpp: The microns per pixel of the slides in `calibrate` and `check_slides`, in place of what they state.
        prevalence: How common each class is where the model will be used, as {"tumour": 0.05} or "tumour=5%".
            It changes the probabilities, but no prediction.
        sensitivity: The share of a class's patients to find, such as 0.95. The threshold is set for it on the run's
            out-of-fold predictions. It is for the finding among two classes, or for the class in "tumour=0.95".
        specificity: The share of the other patients to clear, in place of `sensitivity`.
        name: The model's name in results. By default, that of the file.
        note: A notice to show whenever the model is loaded.
        intended_use: What the model is for: the specimens, the stain, the question and the user. Each report states it.
        encoder_from: A bundle whose encoder to take as it is, for all its export targets, so that the two models can
            share a pass over each slide. It must be the encoder that made the run's features.
        extractor: The encoder's name or ONNX file, for a run that does not hold its own, or in place of a run.
        weights: A file of that encoder's weights, in place of a download.
        tile_size: The side of its tiles in pixels. By default, the run's or else the encoder's own.
        mpp: The microns per pixel of its tiles, with the same default.
        icc: "srgb" to apply the slides' colour profiles, or "ignore". By default, the run's, or else "ignore".
        mean: What the encoder subtracts from red, green and blue, on a scale of 0 to 1. An ONNX file needs it.
        std: What it then divides them by.
        threads: How many CPU cores to use. By default, all that a container's quota allows.
        progress: Called with the name of the step in hand, how much of it is done, and how much there is in all.
        cancel: An event that stops the work when it is set.

    Raises:
        CattctlError: A setting is wrong, the run cannot be read, or a graph does not match PyTorch.
        Cancelled: `cancel` was set. No bundle is written, unless only TensorRT's plans were left to build.

    Example:
        bundle = cattctl.export("run/", output="model.catt", precision=["int8"])
    """
    folder = _existing("run", run, "folder")
    path = Path(output)
    slide_folder = _existing("check_slides", check_slides, "folder")
    features_folder = _existing("check_features", check_features, "folder")
    predictions = _existing("check_predictions", check_predictions, "file")
    lender = _existing("encoder_from", encoder_from, "file")
    weights_file = Path(weights) if weights else None
    norm = read_norm(mean, std)
    int8_inputs = _calibration_inputs(calibrate)
    shares = parse_shares(prevalence)
    wanted = parse_wanted(sensitivity, specificity)
    of_classes = {"prevalence": shares or None, "sensitivity": sensitivity, "specificity": specificity}
    options = Options(
        name=name or path.stem,
        precisions=_choices("precision", precision, get_args(Precision)),
        targets=_choices("target", target, list(TARGET_PRECISIONS)) or ("cpu",),
        calibrate=tuple(Request(each) for each in int8_inputs),
        note=note,
        intended_use=(intended_use or "").strip() or None,
        progress=progress,
        cancel=cancel,
    )
    _check_slide_mpp(slide_mpp, is_used=bool(int8_inputs or slide_folder))
    check_encoder_settings(tile_size, weights_file, mpp, icc)
    _check_encoder_choice(
        folder, lender, extractor, int8_inputs, weights=weights, tile_size=tile_size, mpp=mpp, icc=icc, mean=norm
    )
    _check_reference_choice(slide_folder, check_features=check_features, check_predictions=check_predictions)

    with limited_threads(threads), _reporting_system_errors(), ExitStack() as cleanup:
        require_bundle_or_nothing(path)
        record = runs.load_run(folder) if folder else None
        _refuse_what_the_run_lacks(record, check_slides, check_predictions=check_predictions, **of_classes)
        options = replace(options, calibrate=_expand(int8_inputs, slide_mpp, isinstance(record, runs.ImageRun)))
        contents: Contents
        if folder and isinstance(record, runs.ImageRun):
            refuse_settings(
                "with a multi-label run",
                encoder_from=encoder_from,
                extractor=extractor,
                check_slides=check_slides,
                slide_mpp=slide_mpp,
                **of_classes,
            )
            contents = ImageContents(folder, record, options)
        elif folder and isinstance(record, runs.SlideRun):
            references = None
            if slide_folder:
                references = find_references(record, folder, slide_folder, features_folder, predictions, slide_mpp)
            joined: Joined = _load_for(record, extractor, tile_size, weights_file, mpp, icc, norm)
            if lender:
                joined = BorrowedEncoder(cleanup.enter_context(Bundle(lender)), folder / runs.ENCODER)
                options = joined.fit(options)
            contents = SlideContents(folder, record, options, joined, references, shares, wanted)
        else:
            assert extractor
            contents = EncoderContents(choose_encoder(extractor, tile_size, weights_file, mpp, icc, norm), options)
        _write(contents, path, options)
    return path


@contextmanager
def _reporting_system_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CattctlError(f"The export failed: {error}") from error


def export_encoder(encoder: EncoderModule, path: Path, options: Options) -> None:
    """Write the bundle of an encoder that is already loaded, as training does to make its features."""
    if isinstance(encoder, OnnxEncoder):  # training offers every target that this machine can run
        options = replace(options, targets=tuple(target for target in options.targets if target != "torch"))
    _write(EncoderContents(encoder, options), path, options)


def _write(contents: Contents, path: Path, options: Options) -> None:
    """Convert and check each graph, and write the bundle. Every kind of bundle takes these steps."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(contents.encoder, OnnxEncoder):
        options = contents.encoder.fit(options)
    builder = Builder()
    if contents.head:
        options.report("Converting the head")
        with_fp16 = "tensorrt" in options.fp16_targets
        builder.add_head(contents.head, with_weights=options.has_gpu_target, with_fp16=with_fp16)
    if contents.encoder:
        options.report("Converting the encoder")
        pixels = contents.sample_pixels()
        encoders = EncoderBuilder(builder, contents.encoder, pixels)
        contents.check_encoder(encoders.exact)
        _add_float_encoders(encoders, options)
        if pixels is not None:
            _add_int8_encoders(encoders, contents, options)
        if options.tries_bf16:
            _add_bf16_encoder(encoders, contents, options)
    members = builder.members | contents.marks()
    options.check_cancelled()
    write_bundle(path, contents.manifest(tuple(builder.graphs)), members)
    if "tensorrt" in options.targets and options.builds_plans:
        build_plans(path, options.report)


def _add_float_encoders(encoders: EncoderBuilder, options: Options) -> None:
    for target in options.targets:
        options.check_cancelled()
        encoders.add_fp32(target)
    for target in options.fp16_targets:
        options.check_cancelled()
        encoders.add_fp16(target, named="fp16" in options.precisions)


def _add_int8_encoders(encoders: EncoderBuilder, contents: Contents, options: Options) -> None:
    named = "int8" in options.precisions
    for target in options.int8_targets:
        options.report("Quantising the encoder")
        candidate = encoders.with_other_runtimes(encoders.quantised(target))
        check = contents.measure_scores(encoders.exact, candidate.runners, "int8")
        if check is None:
            encoders.add_int8(candidate, NO_SLIDES, named)
        elif is_kept("INT8", target, check.doubt, named):
            encoders.add_int8(candidate, check, named)


def _add_bf16_encoder(encoders: EncoderBuilder, contents: Contents, options: Options) -> None:
    options.report("Checking the encoder in bf16")
    named = "bf16" in options.precisions
    candidate = encoders.in_bf16()
    if candidate is None:
        cause = "nothing here can run bf16, and the run holds no PyTorch weights with which to imitate it"
        if named:
            raise CattctlError(f"The scores in bf16 cannot be measured: {cause}.")
        log.warning("The bundle has no bf16 graph: %s.", cause)
        return
    check = contents.measure_scores(encoders.exact, candidate.runners, "bf16")
    encoders.add_bf16(candidate, check, contents.rule, named)


def _check_encoder_choice(
    folder: Path | None, lender: Path | None, extractor: PathLike | None, calibrate: list[Path], **of_extractor: object
) -> None:
    """Refuse settings that leave the bundle with no encoder, or that would be ignored."""
    if lender:
        refuse_settings("with --encoder-from", extractor=extractor, calibrate=calibrate)
    if not (folder or extractor):
        raise UsageError("Give a run's folder, or the name of an encoder as extractor (--extractor).")
    if not extractor:
        refuse_settings("without --extractor", **of_extractor)


def _check_reference_choice(slide_folder: Path | None, **of_slides: object) -> None:
    if not slide_folder:
        refuse_settings("without --check-slides", **of_slides)


def _refuse_what_the_run_lacks(
    record: runs.SlideRun | runs.ImageRun | None, check_slides: PathLike | None, **of_classes: object
) -> None:
    """Refuse the settings that need a run, or a model with classes, if there is none."""
    if record is None:
        refuse_settings("without a run", check_slides=check_slides, **of_classes)
    elif record.decision is None:
        refuse_settings("with a regression or survival run", **of_classes)


def _load_for(
    run: runs.SlideRun,
    name: PathLike | None,
    tile_size: int | None,
    weights: Path | None,
    mpp: float | None,
    icc: str | None,
    norm: Norm | None,
) -> EncoderModule | None:
    """Load the encoder to join to a run, if one is named. What the caller leaves open is as the run has it."""
    if not name:
        return None
    recorded = run.fingerprint
    if not recorded:
        return choose_encoder(name, tile_size, weights, mpp, icc, norm)
    if not norm and recorded.extractor in (name, Path(name).name):
        norm = (recorded.mean, recorded.std)
    tiling = recorded.tiling
    encoder = choose_encoder(name, tile_size or tiling.size, weights, mpp or tiling.mpp, icc or tiling.icc, norm)
    return encoder.with_normalised_stain(tiling.normalised)


def _expand(paths: Sequence[Path], slide_mpp: float | None, images: bool) -> tuple[Request, ...]:
    """Return a request for each slide or image that the files and folders stand for, and for none twice."""
    files = dict.fromkeys(Path(request.path) for request in requests_for(paths, images=images))
    return tuple(Request(file, slide_mpp=slide_mpp) for file in files)


def _existing(setting: str, value: PathLike | None, kind: str) -> Path | None:
    """Return a setting as a path, or raise UsageError unless it is an existing "file" or "folder"."""
    if value is None:
        return None
    path = Path(value)
    if not (path.is_dir() if kind == "folder" else path.is_file()):
        raise UsageError(f"{setting} must be a {kind}, and there is no {kind} {path}.")
    return path


def _calibration_inputs(calibrate: PathLike | Iterable[PathLike]) -> list[Path]:
    given = [calibrate] if isinstance(calibrate, str | os.PathLike) else calibrate
    paths = [Path(each) for each in given]
    for path in paths:
        if not path.exists():
            raise UsageError(f"calibrate (--calibrate) names {path}, which does not exist.")
    return paths


def _choices(setting: str, given: str | Sequence[str], known: Sequence[str]) -> tuple[Any, ...]:
    """Return the values of a repeatable setting, each once, or raise UsageError for one that is not known."""
    values = [given] if isinstance(given, str) else given
    for value in values:
        if value not in known:
            raise UsageError(f"{setting} (--{setting}) cannot be {value!r}. Choose from {', '.join(known)}.")
    return tuple(dict.fromkeys(values))


def _check_slide_mpp(slide_mpp: object, is_used: bool) -> None:
    if not is_used:
        refuse_settings("without --calibrate or --check-slides", slide_mpp=slide_mpp)
    if slide_mpp is not None and not (isinstance(slide_mpp, Real) and 0 < float(slide_mpp) < math.inf):
        raise UsageError("slide_mpp (--slide-mpp) must be a finite number above 0.")

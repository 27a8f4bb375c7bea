"""From a cohort to its bags. Slides go through an exported encoder and the engine, as they will once deployed."""

import logging
import tempfile
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from cattctl.cohort import recognition
from cattctl.cohort.cases import Case, Cohort
from cattctl.cohort.folds import final_fold, keep_copies_together, patients_of
from cattctl.engine.backends.selection import Options as EngineOptions
from cattctl.engine.backends.selection import export_targets, select
from cattctl.engine.bundle.archive import Bundle
from cattctl.engine.engine import Engine
from cattctl.engine.slides import content_id
from cattctl.engine.slides.isolation import TIME_LIMIT, Decoders
from cattctl.errors import CattctlError, DecoderFailed, Rejected, listed
from cattctl.exporting.export import export_encoder
from cattctl.exporting.int8.calibration import sample_slides
from cattctl.exporting.options import Options as ExportOptions
from cattctl.models.encoders.encoder import EncoderModule
from cattctl.results import Request
from cattctl.training.bags.cache import SharedCache
from cattctl.training.bags.dataset import Dataset, TrainingBag, load_dataset
from cattctl.training.bags.study import Study
from cattctl.training.monitor import Monitor
from cattctl.training.options import Options

log = logging.getLogger(__name__)


def make_dataset(
    cohort: Cohort, encoder: EncoderModule | None, studies: Sequence[Study], options: Options, monitor: Monitor
) -> Dataset:
    """Return the bags that all the studies train on. With an encoder, the cohort's files are slides to encode.

    The studies must agree on whether the stain is normalised.
    """
    options.output.mkdir(parents=True, exist_ok=True)
    if not encoder:
        return _with_splits(load_dataset(cohort, monitor), studies[0])
    encoder = encoder.with_normalised_stain(studies[0].remedies.stain)
    if options.feature_precision == "int8":
        return _encode_in_int8(cohort, encoder, studies, options, monitor)
    return _encode(cohort, encoder, studies, options, monitor)


def _with_splits(data: Dataset, study: Study) -> Dataset:
    return replace(data, splits=keep_copies_together(study.splits, data.cases))


def _encode_in_int8(
    slides: Cohort, encoder: EncoderModule, studies: Sequence[Study], options: Options, monitor: Monitor
) -> Dataset:
    """Encode the slides with INT8 ranges that no test slide has set, since it must leave no trace in the model.

    Some copies of a test slide are known only by their features, and join the test set once those are made.
    If one of them set the ranges, the features are made again without it.
    """
    candidates = _candidates_for_int8_ranges(slides, studies[0], monitor)
    while True:
        range_slides = sample_slides(candidates)
        data = _encode(slides, encoder, studies, options, monitor, range_slides)
        test_only = _test_only_bags(data, studies[0])
        leaked = [bag.case.slide_id for bag in test_only if bag.slide in range_slides]
        if not leaked:
            return data
        log.warning("Encoding again, since these set the INT8 ranges and have joined the test set: %s.", listed(leaked))
        test_slides = {bag.slide for bag in test_only}
        candidates = [slide for slide in candidates if slide not in test_slides]


def _test_only_bags(data: Dataset, study: Study) -> list[TrainingBag]:
    """Return the bags that the final model will not learn from."""
    folds = replace(study, splits=data.splits).partition(data.cases).folds
    learned = set(final_fold(folds, len(data.bags)).training.tolist())
    return [bag for number, bag in enumerate(data.bags) if number not in learned]


def _encode(
    slides: Cohort,
    encoder: EncoderModule,
    studies: Sequence[Study],
    options: Options,
    monitor: Monitor,
    range_slides: Sequence[Request] = (),
) -> Dataset:
    """Export the encoder, and return the bags that it makes. In INT8, `range_slides` set its ranges."""
    folder = options.cache or options.output / "features"
    precision = options.feature_precision
    backend = options.backend
    # Heads may train on a GPU while the CPU makes the features.
    device = "cpu" if options.encodes_on_cpu else options.device
    exporting = ExportOptions(
        name=encoder.name,
        precisions=(precision,),
        targets=tuple(export_targets(backend, device)),
        calibrate=tuple(range_slides),
        builds_plans=False,
        progress=monitor,
        cancel=monitor.cancel,
    )
    with tempfile.TemporaryDirectory(prefix=".", dir=options.output) as temporary:
        bundle = Path(temporary, "encoder.catt")
        export_encoder(encoder, bundle, exporting)
        with Bundle(bundle) as exported:
            runtime = ""
            if precision != "fp32":  # The cache must go by the runtime that makes the features.
                with closing(select(exported, EngineOptions(backend, device, precision, options.batch_size))) as chosen:
                    backend = chosen.backends[0].name
                    runtime = chosen.runtime(precision)
            cache = SharedCache(folder, exported.manifest, precision, runtime) if options.cache else None
        engine = Engine(
            bundle,
            backend=backend,
            device=device,
            precision=precision,
            batch_size=options.batch_size,
            threads=options.threads,
            isolate=True,
        )
        with engine:
            features = _extract_features(engine, slides, folder, cache, monitor)
    data = load_dataset(features, monitor, slides)
    return _with_splits(replace(data, encoder=encoder), studies[0])


def _extract_features(
    engine: Engine, slides: Cohort, folder: Path, cache: SharedCache | None, monitor: Monitor
) -> Cohort:
    """Return the same cases, as feature files. Those that the folder already holds are not made again."""
    files: dict[Case, Path] = {}
    wanted = slides.sources
    if cache:
        for done, (case, slide) in enumerate(slides.sources.items()):
            monitor("Searching the cache", done, len(slides.sources))
            if file := cache.find(slide):
                files[case] = file
        wanted = {case: cache.named(slide) for case, slide in slides.sources.items() if case not in files}
    features = Cohort(left_out=dict(slides.left_out), unnamed=slides.unnamed)
    results = engine.extract_many(wanted.values(), folder, progress=monitor, cancel=monitor.cancel)
    for case, result in zip(wanted, results, strict=True):
        if result.succeeded:
            files[case] = folder / f"{result.slide}.h5"
        elif result.status == "error" and result.reasons[0].code != "decoder_failed":
            # The slide is not at fault, so a model without it would be an accident.
            raise CattctlError(f"{case.slide_id}: {result.reasons[0].message} Finished slides are kept.")
        else:
            features.leave_out(case, result.reasons[0])
    features.sources = {case: Request(files[case]) for case in slides.sources if case in files}
    return features


def _candidates_for_int8_ranges(slides: Cohort, study: Study, monitor: Monitor) -> list[Request]:
    """Return the slides that the final model will learn from, as far as that is known before they are encoded.

    A copy of a test slide will join the test set, and so will its patient's other slides. Finding the plain copies
    now spares encoding the cohort twice.
    """
    cases = list(slides.sources)
    requests = list(slides.sources.values())
    learned = final_fold(study.partition(cases).folds, len(cases)).training.tolist()
    test_only = set(range(len(cases))).difference(learned)
    if test_only:
        traits = _traits_of(requests, monitor)
        marks = frozenset(mark for number in test_only for mark in recognition.marks_of(traits[number]))
        patients = patients_of(cases)
        with_copies = {patients[number] for number in learned if recognition.is_marked(traits[number], marks)}
        learned = [number for number in learned if patients[number] not in with_copies]
    return [requests[number] for number in learned]


def _traits_of(slides: Sequence[Request], monitor: Monitor) -> list[list[recognition.Trait]]:
    """Return what each slide shares with its copies, even with those that were anonymised or compressed again."""
    by_slide = []
    with closing(Decoders(TIME_LIMIT)) as decoders:
        for done, request in enumerate(slides):
            monitor("Looking for copies of the test slides", done, len(slides))
            traits = []
            with suppress(Rejected, DecoderFailed, OSError):  # encoding the slide will say what is wrong with it
                traits += recognition.file_traits(content_id(request.path))
                with decoders.open(Path(request.path), monitor.check_cancelled) as slide:
                    traits += recognition.slide_traits(slide)
            by_slide.append(traits)
    return by_slide

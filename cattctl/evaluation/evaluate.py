"""Measuring a bundle against a label table, for slides, features and images alike."""

import logging
import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from cattctl.aliases import PathLike, Progress
from cattctl.cohort.cases import Case, Cohort
from cattctl.cohort.reading import read_cohort
from cattctl.cohort.rows import Layout
from cattctl.cohort.split_column import NO_COLUMN
from cattctl.cohort.targets import answers_of, class_numbers
from cattctl.engine.bundle.archive import Bundle
from cattctl.engine.bundle.tasks import task_of
from cattctl.engine.engine import Engine
from cattctl.errors import CattctlError, UsageError, listed, refuse_settings
from cattctl.evaluation import recalibrate as recalibration
from cattctl.evaluation.figures import Evaluation, Figures, Recalibrated
from cattctl.evaluation.metrics import MEASURERS, Measurer, Measures
from cattctl.evaluation.recalibrate import Observations
from cattctl.evaluation.training_cases import find_training_cases, leave_out_training_cases
from cattctl.results import Reason, Result
from cattctl.threads import limited_threads

log = logging.getLogger(__name__)


def evaluate(
    labels: PathLike,
    *,
    model: PathLike | None = None,
    slides: PathLike | None = None,
    features: PathLike | None = None,
    images: PathLike | None = None,
    id_column: str | None = None,
    label_column: str | None = None,
    patient_column: str | None = None,
    site_column: str | None = None,
    slide_table: PathLike | None = None,
    by: str | None = None,
    recalibrate: PathLike | None = None,
    include_training: bool = False,
    slide_mpp: float | None = None,
    backend: str = "auto",
    precision: str = "auto",
    early_stop: bool = False,
    batch_size: int | None = None,
    threads: int | None = None,
    device: str = "auto",
    progress: Progress | None = None,
    cancel: threading.Event | None = None,
) -> Evaluation:
    """Score the cases of a label table with a bundle, and compare the results with the labels.

    A case that has no label or no file, that cannot be scored, or that the model learned from is left out. It raises
    nothing, and is listed in the evaluation's `left_out`.

    Args:
        labels: The label table, as CSV or .xlsx.
        model: The bundle. The default is the one that the environment variable CATTCTL_MODEL names.
        slides: A folder of slides. Give one of `slides`, `features` and `images`.
        features: A folder with a feature file for each slide, or one .npz.
        images: A folder of images, for a multi-label model.
        id_column: The table's column of file names, if it is not `slide_id` (or `file`, for images).
        label_column: Its column of classes, if it is not `label`.
        patient_column: Its column of patients, if it has none of the usual headings.
        site_column: Its column of hospitals, if it is not `site`.
        slide_table: A table of each patient's slides, if `labels` has a row for each patient.
        by: A column, such as the scanner's. Each of its values also gets figures of its own.
        recalibrate: Where to write a copy of the bundle that is calibrated on these slides.
        include_training: Whether to count the cases that the model learned from, which flatter it.
        slide_mpp: Microns per pixel, in place of what the slides state. A table's `mpp` column comes first.
        backend: As for `Engine`.
        precision: As for `Engine`.
        early_stop: As for `Engine`.
        batch_size: As for `Engine`.
        threads: As for `Engine`.
        device: As for `Engine`.
        progress: It is called with the name of a step or a slide, how much of that is done, and how much there is.
        cancel: Setting this event stops the work, and raises `Cancelled`.

    Raises:
        CattctlError: The table, the bundle or a setting cannot be used, or nothing could be scored.

    Example:
        >>> evaluation = cattctl.evaluate("test.csv", model="model.catt", slides="test/")
        >>> evaluation.metrics["auc"]
    """
    model = _choose_model(model)
    copy = _path(recalibrate)
    if images:
        refuse_settings("with images", recalibrate=recalibrate)
    if copy and early_stop:
        raise UsageError("A calibration is fitted on whole slides, so recalibrate cannot be used with early_stop.")
    if copy:
        recalibration.require_usable_path(copy, model)
    layout = Layout(id_column, label_column, patient_column, site_column, _path(slide_table), split_column=NO_COLUMN)

    with limited_threads(threads), Bundle(model) as bundle:
        # An engine may take minutes to build for a GPU, so the table is read and checked first.
        classes = _classes_of(bundle, model, on_images=bool(images))
        measurer = MEASURERS[type(task_of(bundle.manifest))]
        cohort = read_cohort(
            Path(labels),
            layout,
            slides=_path(slides),
            features=_path(features),
            images=_path(images),
            slide_mpp=slide_mpp,
            group_by=by,
            classes=classes,
        )
        if not images:
            class_numbers(list(cohort.sources), classes)
        if copy:
            copy.parent.mkdir(parents=True, exist_ok=True)

        with Engine(
            model,
            backend=backend,
            device=device,
            precision=precision,
            early_stop=early_stop,
            batch_size=batch_size,
            threads=threads,
            isolate=True,
        ) as engine:
            learned = find_training_cases(bundle, engine, cohort, progress, cancel)
            if not include_training:
                leave_out_training_cases(cohort, learned.found)
            observations = None
            if copy:
                recalibration.require_enough(list(cohort.sources), classes)  # before the long work
                observations = Observations()
            results = _score(engine, cohort, observations, progress, cancel)

        scored_from_training = sum(1 for case in learned.found if case in results)
        recalibrated = None
        if copy and observations:
            cross_validated = recalibration.write_recalibrated(bundle, copy, list(results), observations)
            # No fold of a model's own training slides is unseen.
            recalibrated = Recalibrated(copy, {} if scored_from_training else cross_validated)

    if images:
        _warn_of_absent_labels(list(results), classes)
    overall = _figures(measurer, classes, results, cohort.left_out)
    return Evaluation(
        **vars(overall),
        classes=classes,
        targets={case.slide_id: _target_of(case, classes) for case in results},
        groups=_figures_by_group(measurer, classes, results, cohort),
        scored_from_training=scored_from_training,
        training_doubt=learned.doubt,
        recalibrated=recalibrated,
    )


def _path(given: PathLike | None) -> Path | None:
    return None if given is None else Path(given)


def _choose_model(model: PathLike | None) -> Path:
    chosen = model or os.environ.get("CATTCTL_MODEL")
    if not chosen:
        raise UsageError("Give a bundle as model (--model), or name one in the environment variable CATTCTL_MODEL.")
    return Path(chosen)


def _classes_of(bundle: Bundle, model: Path, *, on_images: bool) -> tuple[str, ...]:
    """Return the bundle's classes. Refuse a bundle that cannot score this kind of input."""
    manifest = bundle.manifest
    if manifest.kind == "image" and not on_images:
        raise UsageError(f"{model} scores images, so it needs images (--images).")
    if manifest.kind != "image" and on_images:
        raise UsageError(f"{model} does not score images. It needs slides or features (--slides or --features).")
    if not manifest.decision:
        raise CattctlError(f"{model} only makes features, so it has nothing to measure. Export a trained run.")
    return manifest.decision.classes


def _score(
    engine: Engine,
    cohort: Cohort,
    observations: Observations | None,
    progress: Progress | None,
    cancel: threading.Event | None,
) -> dict[Case, Result]:
    """Score the cohort, and leave out of it each case that cannot be scored. Add to `observations`, if given."""
    sources = dict(cohort.sources)
    results = engine.infer_many(sources.values(), arrays=observations is not None, progress=progress, cancel=cancel)
    scored = {}
    for case, result in zip(sources, results, strict=True):
        if not result.succeeded:
            cohort.leave_out(case, result.reasons[0])
            continue
        if observations and result.arrays:
            observations.add(result.arrays.raw_probabilities, result.arrays.features)
        scored[case] = replace(result, arrays=None)  # or memory would grow with the cohort
    if not scored:
        raise CattctlError("Nothing could be scored, so there is nothing to measure.")
    return scored


def _warn_of_absent_labels(cases: Sequence[Case], classes: Sequence[str]) -> None:
    absent = [name for name, column in zip(classes, answers_of(cases).T, strict=True) if not column.any()]
    if absent:
        log.warning("No image has %s, so mAP leaves that out.", listed(absent))


def _target_of(case: Case, classes: Sequence[str]) -> str | list[str]:
    if case.answers:
        return [name for name, is_present in zip(classes, case.answers, strict=True) if is_present]
    return case.label


def _figures(
    measurer: Measurer, classes: Sequence[str], results: Mapping[Case, Result], left_out: dict[str, Reason]
) -> Figures:
    measures = measurer(list(results), list(results.values()), classes) if results else Measures()
    return Figures(
        metrics=measures.metrics,
        confusion=measures.confusion,
        results={case.slide_id: result for case, result in results.items()},
        left_out=left_out,
    )


def _figures_by_group(
    measurer: Measurer, classes: Sequence[str], results: Mapping[Case, Result], cohort: Cohort
) -> dict[str, Figures]:
    """Return the figures of each group, if the cases have groups. Those with none make up the group ""."""
    members: dict[str, list[Case]] = {}
    for case in (*results, *cohort.dropped):
        members.setdefault(case.group or "", []).append(case)
    if not any(members):
        return {}
    groups = {}
    for name, cases in sorted(members.items()):
        scored = {case: results[case] for case in cases if case in results}
        left_out = {case.slide_id: cohort.left_out[case.slide_id] for case in cases if case not in results}
        groups[name] = _figures(measurer, classes, scored, left_out)
    return groups

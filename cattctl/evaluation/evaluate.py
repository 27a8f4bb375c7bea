"""Measuring a bundle against a label table, for slides, features and images alike."""

import logging
import os
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import get_args

from cattctl.aliases import PathLike, Progress, TaskName, Unit
from cattctl.cohort.cases import Case, Cohort
from cattctl.cohort.reading import read_cohort
from cattctl.cohort.rows import Layout
from cattctl.cohort.split_column import NO_COLUMN
from cattctl.cohort.targets import answers_of, class_numbers
from cattctl.cohort.units import choose_unit, pooled_share
from cattctl.engine.bundle.archive import Bundle
from cattctl.engine.bundle.manifest import Manifest
from cattctl.engine.engine import Engine
from cattctl.errors import CattctlError, UsageError, listed, refuse_settings
from cattctl.evaluation import recalibrate as recalibration
from cattctl.evaluation import report
from cattctl.evaluation.clinical import clinical_baselines
from cattctl.evaluation.figures import Comparison, Evaluation, Figures, Recalibrated, Target
from cattctl.evaluation.outcomes import Risks
from cattctl.evaluation.predictions import Predictions, paired_differences, predictions_of
from cattctl.evaluation.recalibrate import Observations
from cattctl.evaluation.scoring import Entry, Scored, entries_of, score_entries, with_their_patients_slides
from cattctl.evaluation.training_cases import TrainingCases, find_training_cases, leave_out_training_cases
from cattctl.results import Reason
from cattctl.threads import limited_threads

log = logging.getLogger(__name__)


def evaluate(
    labels: PathLike,
    *,
    model: PathLike | Sequence[PathLike] | None = None,
    output: PathLike | None = None,
    slides: PathLike | None = None,
    features: PathLike | None = None,
    images: PathLike | None = None,
    id_column: str | None = None,
    label_column: str | None = None,
    time_column: str | None = None,
    event_column: str | None = None,
    event_value: str | Sequence[str] | None = None,
    clinical: str | Sequence[str] | None = None,
    patient_column: str | None = None,
    site_column: str | None = None,
    slide_table: PathLike | None = None,
    unit: Unit | None = None,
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
        model: The bundle. The default is the one that the environment variable CATTCTL_MODEL names. With a list of
            two, both are measured on the cases that both can score, and the evaluation has their `comparison`.
        output: A folder for the report, the predictions as CSV, and each plot as SVG.
        slides: A folder of slides. Give one of `slides`, `features` and `images`.
        features: A folder with a feature file for each slide, or one .npz.
        images: A folder of images, for a multi-label model.
        id_column: The table's column of file names, if it is not `slide_id` (or `file`, for images).
        label_column: Its column of classes, if it is not `label`, or of values, if it is not the one of training.
        time_column: For survival, its column of times, if it is not the one of training.
        event_column: For survival, its column of events, if it is not `event`.
        event_value: The value or values in that column that mean the event, if it could be read in two ways.
        clinical: For survival, columns such as the stage, whose C-index is given alone and with the model.
        patient_column: Its column of patients, if it has none of the usual headings.
        site_column: Its column of hospitals, if it is not `site`.
        slide_table: A table of each patient's slides, if `labels` has a row for each patient.
        unit: "patient" scores all of a patient's slides as one bag, and "slide" each alone. The default is the
            unit that the model learned from.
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
    paths = _choose_models(model)
    folder = _path(output)
    copy = _path(recalibrate)
    if images:
        refuse_settings("with images", recalibrate=recalibrate, unit=unit)
    _check_settings(paths, folder, copy, unit, early_stop=early_stop)
    layout = Layout(
        id_column=id_column,
        label_column=label_column,
        time_column=time_column,
        event_column=event_column,
        event_value=_items(event_value),
        clinical=_items(clinical),
        patient_column=patient_column,
        site_column=site_column,
        slide_table=_path(slide_table),
        split_column=NO_COLUMN,
    )

    with limited_threads(threads), ExitStack() as cleanup:
        # An engine may take minutes to build for a GPU, so the table is read and checked first.
        bundles = [cleanup.enter_context(Bundle(path)) for path in paths]
        _require_usable(bundles, on_images=bool(images), recalibrating=bool(copy))
        manifest = bundles[0].manifest
        cohort = read_cohort(
            Path(labels),
            _with_trained_columns(layout, manifest),
            slides=_path(slides),
            features=_path(features),
            images=_path(images),
            slide_mpp=slide_mpp,
            group_by=by,
            classes=_classes_of(manifest),
            task=_task_name(manifest),
        )
        unit = _checked_unit(unit, bundles, cohort, early_stop=early_stop)

        engines: list[Engine] = []
        for path in paths:
            engine = Engine(
                path,
                backend=backend,
                device=device,
                precision=precision,
                early_stop=early_stop,
                batch_size=batch_size,
                threads=threads,
                isolate=True,
                share_with=engines,
            )
            engines.append(cleanup.enter_context(engine))
        learned = [_learned(*each, cohort, progress, cancel) for each in zip(bundles, engines, strict=True)]
        if not include_training:
            leave_out_training_cases(cohort, list(dict.fromkeys(case for each in learned for case in each.found)))
        entries = entries_of(cohort, unit)
        observations = None
        if copy:
            recalibration.require_enough([entry.case for entry in entries], _classes_of(manifest))  # before the work
            copy.parent.mkdir(parents=True, exist_ok=True)
            observations = Observations()
        by_model = score_entries(engines, entries, cohort, unit, observations, progress, cancel)

        scored = [entry for entry in entries if entry.name in by_model[0]]
        cases = [entry.case for entry in scored]
        predictions = [
            predictions_of(_named_as_in_table(bundle.manifest, layout), cases, list(results.values()))
            for bundle, results in zip(bundles, by_model, strict=True)
        ]
        evaluations = [
            _evaluation(name, predicted, own, scored, cohort, unit, layout.clinical)
            for name, predicted, own in zip(_names_of(bundles), predictions, learned, strict=True)
        ]
        evaluation = evaluations[0]
        if copy and observations:
            evaluation = _with_copy(evaluation, bundles[0], copy, scored, unit, observations)

    if images:
        _warn_of_absent_labels(cases, evaluation.classes)
    if len(evaluations) == 2:
        evaluation = replace(evaluation, comparison=Comparison(evaluations[1], *paired_differences(*predictions)))
    if folder:
        report.write_report(folder, evaluation, predictions, by)
    return evaluation


def _path(given: PathLike | None) -> Path | None:
    return None if given is None else Path(given)


def _items(given: str | Sequence[str] | None) -> tuple[str, ...]:
    """Return a list's items as text. It may be given as on the command line, with commas between them."""
    items = given if isinstance(given, list | tuple) else str("" if given is None else given).split(",")
    return tuple(text for item in items if (text := str(item).strip()))


def _choose_models(model: PathLike | Sequence[PathLike] | None) -> list[Path]:
    chosen = model or os.environ.get("CATTCTL_MODEL")
    if not chosen:
        raise UsageError("Give a bundle as model (--model), or name one in the environment variable CATTCTL_MODEL.")
    paths = [Path(chosen)] if isinstance(chosen, str | os.PathLike) else [Path(path) for path in chosen]
    if len(paths) > 2:
        raise UsageError("Give one bundle as model (--model), or two to compare.")
    if len(paths) == 2 and paths[0].resolve() == paths[1].resolve():
        raise UsageError(f"Both models are {paths[0]}. Give two different bundles to compare.")
    return paths


def _check_settings(
    models: Sequence[Path], folder: Path | None, copy: Path | None, unit: str | None, *, early_stop: bool
) -> None:
    """Refuse what cannot be done, whatever the bundles and the table hold."""
    if unit not in (None, *get_args(Unit)):
        raise UsageError(f"unit (--unit) must be 'slide' or 'patient', not {unit!r}.")
    if folder:
        report.require_free(folder)
        report.require_writable(folder)
    if not copy:
        return
    if early_stop:
        raise UsageError("A calibration is fitted on whole slides, so recalibrate cannot be used with early_stop.")
    if len(models) > 1:
        refuse_settings("with two bundles", recalibrate=copy)
    recalibration.require_usable_path(copy, models[0])


def _require_usable(bundles: Sequence[Bundle], *, on_images: bool, recalibrating: bool) -> None:
    """Refuse a bundle that cannot score this kind of input, and two that answer different questions."""
    for bundle in bundles:
        manifest = bundle.manifest
        if manifest.kind == "image" and not on_images:
            raise UsageError(f"{bundle.path} scores images, so it needs images (--images).")
        if manifest.kind != "image" and on_images:
            advice = "It needs slides or features (--slides or --features)."
            raise UsageError(f"{bundle.path} does not score images. {advice}")
        if manifest.kind == "encoder":
            advice = "Export a trained run."
            raise CattctlError(f"{bundle.path} only makes features, so it has nothing to measure. {advice}")
        if recalibrating:
            recalibration.require_classes(manifest)
    questions = [_question_of(bundle.manifest) for bundle in bundles]
    if len(set(questions)) > 1:
        told = [f"{bundle.path} predicts {question}" for bundle, question in zip(bundles, questions, strict=True)]
        raise UsageError(f"The two models cannot be compared: {', and '.join(told)}.")


def _question_of(manifest: Manifest) -> str:
    """Say what the model predicts. An image table is read in the order of the labels, so there the order counts."""
    if manifest.value_rule:
        return f"the value {manifest.value_rule.name}"
    if manifest.risk_rule:
        return "a risk"
    classes = _classes_of(manifest)
    return ", ".join(classes if manifest.image else sorted(classes))


def _classes_of(manifest: Manifest) -> tuple[str, ...]:
    return manifest.decision.classes if manifest.decision else ()


def _task_name(manifest: Manifest) -> TaskName:
    if manifest.value_rule:
        return "regression"
    return "survival" if manifest.risk_rule else "classification"


def _with_trained_columns(layout: Layout, manifest: Manifest) -> Layout:
    """Look for a value or a time under the heading that it had in training, unless the caller names another."""
    if manifest.value_rule:
        return replace(layout, label_column=layout.label_column or manifest.value_rule.name)
    if manifest.risk_rule:
        return replace(layout, time_column=layout.time_column or manifest.risk_rule.name)
    return layout


def _named_as_in_table(manifest: Manifest, layout: Layout) -> Manifest:
    """Name the value or the time as this table does, for the plots. Its times may be in another unit."""
    if manifest.value_rule and layout.label_column:
        return replace(manifest, value_rule=replace(manifest.value_rule, name=layout.label_column))
    if manifest.risk_rule and layout.time_column:
        return replace(manifest, risk_rule=replace(manifest.risk_rule, name=layout.time_column))
    return manifest


def _checked_unit(named: Unit | None, bundles: Sequence[Bundle], cohort: Cohort, *, early_stop: bool) -> Unit:
    """Return the unit to score by, once it is known that the table's rows can be scored in that way."""
    manifest = bundles[0].manifest
    if manifest.decision and not manifest.image:
        class_numbers(list(cohort.sources), manifest.decision.classes)
    if not named and len({bundle.manifest.unit for bundle in bundles}) > 1:
        raise UsageError(
            "One model learned from slides and the other from patients. Choose one unit (--unit) for both."
        )
    unit = choose_unit(named, manifest.unit, list(cohort.sources))
    if unit == "patient":
        refuse_settings("when a patient's slides are pooled", early_stop=early_stop or None)
    entries_of(cohort, unit)  # for its refusals
    return unit


def _learned(
    bundle: Bundle, engine: Engine, cohort: Cohort, progress: Progress | None, cancel: threading.Event | None
) -> TrainingCases:
    learned = find_training_cases(bundle, engine, cohort, progress, cancel)
    return replace(learned, found=with_their_patients_slides(learned.found, cohort))


def _names_of(bundles: Sequence[Bundle]) -> list[str]:
    names = [bundle.manifest.name for bundle in bundles]
    return names if len(set(names)) == len(names) else [str(bundle.path) for bundle in bundles]


def _evaluation(
    name: str,
    predictions: Predictions,
    learned: TrainingCases,
    scored: Sequence[Entry],
    cohort: Cohort,
    unit: Unit,
    clinical: Sequence[str],
) -> Evaluation:
    """Return one model's evaluation. Its predictions are of the `scored` entries."""
    results = {entry.name: result for entry, result in zip(scored, predictions.results, strict=True)}
    learned_slides = set(learned.found)
    baselines = []
    if clinical:
        baselines = clinical_baselines(
            predictions.cases, clinical, Risks.of_results(predictions.cases, predictions.results)
        )
    return Evaluation(
        **vars(Figures.of(predictions, results, cohort.left_out)),
        model=name,
        unit="image" if predictions.manifest.image else unit,
        classes=predictions.classes,
        targets={entry.name: _target_of(entry.case, predictions.classes) for entry in scored},
        groups=_figures_by_group(predictions.manifest, scored, results, cohort),
        scored_from_training=sum(1 for entry in scored if learned_slides.intersection(entry.slides)),
        training_doubt=learned.doubt,
        clinical=baselines,
    )


def _with_copy(
    evaluation: Evaluation, bundle: Bundle, copy: Path, scored: Sequence[Entry], unit: Unit, seen: Observations
) -> Evaluation:
    """Write the recalibrated copy, which is then for the unit that it was calibrated on."""
    share = pooled_share([len(entry.slides) for entry in scored])
    cases = [entry.case for entry in scored]
    cross_validated = recalibration.write_recalibrated(bundle, copy, cases, seen, unit=unit, pooled_share=share)
    # No fold of a model's own training slides is unseen.
    return replace(
        evaluation, recalibrated=Recalibrated(copy, {} if evaluation.scored_from_training else cross_validated)
    )


def _warn_of_absent_labels(cases: Sequence[Case], classes: Sequence[str]) -> None:
    absent = [name for name, column in zip(classes, answers_of(cases).T, strict=True) if not column.any()]
    if absent:
        log.warning("No image has %s, so mAP leaves that out.", listed(absent))


def _target_of(case: Case, classes: Sequence[str]) -> Target:
    if case.answers:
        return [name for name, is_present in zip(classes, case.answers, strict=True) if is_present]
    if case.time is not None:
        return case.time, bool(case.event)
    return case.label if case.value is None else case.value


def _figures_by_group(
    manifest: Manifest, scored: Sequence[Entry], results: Scored, cohort: Cohort
) -> dict[str, Figures]:
    """Return the figures of each group, if the cases have groups. Those with none make up the group ""."""
    names = {entry.case.group or "" for entry in scored} | {case.group or "" for case in cohort.dropped}
    if not any(names):
        return {}
    members: dict[str, list[Entry]] = {name: [] for name in sorted(names)}
    left_out: dict[str, dict[str, Reason]] = {name: {} for name in names}
    for entry in scored:
        members[entry.case.group or ""].append(entry)
    for case in cohort.dropped:
        left_out[case.group or ""][case.slide_id] = cohort.left_out[case.slide_id]
    groups = {}
    for name, entries in members.items():
        own = {entry.name: results[entry.name] for entry in entries}
        predictions = predictions_of(manifest, [entry.case for entry in entries], list(own.values()))
        groups[name] = Figures.of(predictions, own, left_out[name])
    return groups

"""Cross-validation, the final model, and the run folder that holds both."""

import json
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import count
from pathlib import Path

import numpy as np

from cattctl import metrics, runs
from cattctl.engine.files import write_text
from cattctl.engine.manifest import Decision, TissueRule
from cattctl.errors import CattctlError
from cattctl.metrics import Labels, Probabilities
from cattctl.models.aggregator import Graft
from cattctl.models.extractors import Extractor
from cattctl.models.head import HeadSpec
from cattctl.runs import Run, RunSlide
from cattctl.train.cohort import Cohort
from cattctl.train.dataset import Sample, load_samples
from cattctl.train.dictionary import default_size
from cattctl.train.fit import Fit, fit_head, predict
from cattctl.train.labels import Case, class_numbers, listed
from cattctl.train.recipe import Recipe
from cattctl.train.report import render_report
from cattctl.train.splits import assign_folds, groups_of
from cattctl.train.tables import csv_text

log = logging.getLogger(__name__)

Summary = dict[str, dict[str, float]]


@dataclass(frozen=True)
class Study:
    architecture: str
    recipe: Recipe
    folds: int = 5
    seed: int = 0
    classes: tuple[str, ...] | None = None  # None sorts the table's labels

    def partition(self, cases: Sequence[Case]) -> tuple[tuple[str, ...], Labels, Labels]:
        """The classes, each case's class, and each case's fold. It is quick: call it before any long work."""
        classes = self.classes or tuple(sorted({case.label for case in cases}, key=str.casefold))
        labels = np.array(class_numbers(cases, classes), int)
        if len(set(labels)) < max(2, len(classes)):
            found = listed([f"{number} {label}" for label, number in Counter(case.label for case in cases).items()])
            raise CattctlError(
                f"Training needs slides of every class, and two classes or more. There are {found or 0}."
            )
        if not self.folds:
            return classes, labels, np.full(len(cases), -1)
        return classes, labels, assign_folds(labels, groups_of(cases), classes, self.folds, self.seed)


def train(
    study: Study,
    features: Cohort,
    folder: Path,
    slides: Cohort | None = None,
    extractor: Extractor | None = None,
    progress: Callable[[str, int, int], None] = lambda *_: None,
) -> Summary:
    """`slides` and `extractor` are what made the features, where that is known."""
    samples = load_samples(features)
    classes, labels, fold_of = study.partition([sample.case for sample in samples])
    # The final model is the fit that holds out a fold with no slides.
    trained_on = [np.flatnonzero(fold_of != fold) for fold in range(study.folds + 1)]
    recipe = replace(study.recipe, epochs=study.recipe.epochs_for(len(samples)))
    spec = _head_spec(study, len(classes), [samples[i] for i in min(trained_on, key=len)])

    done, epochs = count(1), len(trained_on) * recipe.members * recipe.epochs_for(len(samples))
    *fold_fits, final = [
        fit_head(
            [samples[i] for i in chosen],
            labels[chosen],
            classes,
            spec,
            recipe,
            study.seed,
            lambda: progress("Training", next(done), epochs),
        )
        for chosen in trained_on
    ]
    probabilities, calls = _out_of_fold(fold_fits, samples, fold_of, classes)
    summary = _summarise([metrics.measure(labels[m], probabilities[m], calls[m]) for m in _masks(fold_of, study.folds)])

    origin = samples[0].origin
    run = Run(
        spec,
        Decision(classes, final.thresholds, spec.link),
        tuple(
            _run_slide(sample, classes[label], fold, folder, slides)
            for sample, label, fold in zip(samples, labels, fold_of.tolist(), strict=True)
        ),
        origin.fingerprint if origin else None,
        origin.tissue if origin else TissueRule(),
        {
            "folds": study.folds,
            "seed": study.seed,
            "recipe": asdict(recipe),
            "feature_precision": origin.precision if origin else None,
            "left_out": {slide_id: asdict(reason) for slide_id, reason in features.left_out.items()},
        },
    )
    _write_weights(folder, final, fold_fits, extractor)
    write_text(folder / "predictions.csv", _predictions(run, probabilities))
    write_text(folder / "metrics.json", json.dumps(summary, indent=1) + "\n")
    write_text(folder / "report.html", render_report(run, summary, labels, probabilities, calls))
    runs.save_run(folder, run)
    return summary


def _head_spec(study: Study, classes: int, smallest_fit: list[Sample]) -> HeadSpec:
    """One kind of head for every fit, so that the folds measure what is deployed."""
    recipe, (host, _, graft) = study.recipe, study.architecture.partition("-")
    means = np.stack([sample.mean for sample in smallest_fit])
    return HeadSpec(
        host,
        width=means.shape[1],
        outputs=1 if recipe.single_output and classes == 2 else classes,
        graft=Graft(recipe.dictionary_size or default_size(means)) if graft else None,
        members=recipe.members,
        link=recipe.link,
        average=recipe.average,
    )


def _masks(fold_of: Labels, folds: int) -> list[Labels]:
    return [np.flatnonzero(fold_of == fold) for fold in range(folds)]


def _out_of_fold(
    fits: list[Fit], samples: list[Sample], fold_of: Labels, classes: tuple[str, ...]
) -> tuple[Probabilities, Labels]:
    probabilities, calls = np.zeros((len(samples), len(classes)), np.float32), np.zeros(len(samples), int)
    for fit, held_out in zip(fits, _masks(fold_of, len(fits)), strict=True):
        probabilities[held_out] = predict(fit.head, [samples[i] for i in held_out])
        calls[held_out] = [Decision(classes, fit.thresholds).winner(row) for row in probabilities[held_out]]
    return probabilities, calls


def _summarise(by_fold: list[dict[str, float]]) -> Summary:
    if one_class := sum("auc" not in figures for figures in by_fold):
        log.warning("%d of %d folds hold a single class, and count for neither AUC nor mAP.", one_class, len(by_fold))
    names = max(by_fold, key=len, default={})
    values = {name: [figures[name] for figures in by_fold if name in figures] for name in names}
    return {name: {"mean": float(np.mean(found)), "std": float(np.std(found))} for name, found in values.items()}


def _run_slide(sample: Sample, label: str, fold: int, folder: Path, slides: Cohort | None) -> RunSlide:
    entry = RunSlide(sample.case.slide_id, label, fold if fold >= 0 else None)
    if slides is None:
        return entry
    slide, stored, home = slides.sources[sample.case], Path(sample.source.path).resolve(), folder.resolve()
    stored = stored.relative_to(home) if stored.is_relative_to(home) else stored
    return replace(entry, path=str(Path(slide.path).absolute()), features=str(stored), mpp=slide.slide_mpp)


def _write_weights(folder: Path, final: Fit, fold_fits: list[Fit], extractor: Extractor | None) -> None:
    """The settings go first and come last, so a run that is cut short never passes for a finished one."""
    for stale in (folder / runs.SETTINGS, folder / runs.EXTRACTOR, *folder.glob("folds/[0-9]*.safetensors")):
        stale.unlink(missing_ok=True)
    runs.save_weights(runs.head_path(folder), final.head)
    for fold, fit in enumerate(fold_fits):
        runs.save_weights(runs.head_path(folder, fold), fit.head)
    if extractor:
        runs.save_weights(folder / runs.EXTRACTOR, extractor.network)


def _predictions(run: Run, probabilities: Probabilities) -> str:
    header = ["slide_id", "fold", "label", *(f"p_{name}" for name in run.decision.classes)]
    rows = zip(run.slides, probabilities, strict=True)
    return csv_text([header, *([s.slide_id, s.fold, s.label, *row] for s, row in rows if s.fold is not None)])

"""Planning a slide run. All that can be refused is refused here, before any slide is encoded."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

import numpy as np

from cattctl.aliases import Labels, TaskName, Unit
from cattctl.cohort.cases import Case, Cohort
from cattctl.cohort.folds import Fold, Split, cross_validation, groups_of
from cattctl.cohort.outcomes import require_outcomes, strata_of
from cattctl.cohort.reading import read_cohort
from cattctl.cohort.split_files import own_splits, read_splits
from cattctl.cohort.targets import class_numbers, require_classes, warn_of_lone_labels
from cattctl.cohort.units import choose_unit, patients_among, split_of_patients
from cattctl.errors import CattctlError, listed
from cattctl.exporting.encoders import choose_encoder, read_norm
from cattctl.models.encoders.encoder import EncoderModule
from cattctl.training import overwriting
from cattctl.training.bags.deconfound import Remedies, choose_remedies
from cattctl.training.bags.recipe import DEFAULT_ARCHITECTURE, Recipe, choose_recipe, for_outcomes
from cattctl.training.options import Options
from cattctl.training.overwriting import Inputs

DEFAULT_ENCODER = "resnet18"


class Partition(NamedTuple):
    """The classes, each case's class, and the folds. Regression and survival have no classes, and strata for labels."""

    classes: tuple[str, ...]
    labels: Labels
    folds: list[Fold]


@dataclass(frozen=True)
class Study:
    """One model to train on one cohort: all that decides a run."""

    architecture: str
    recipe: Recipe
    remedies: Remedies
    folds: int
    splits: tuple[Split, ...]  # in place of `folds`
    site_folds: int
    seed: int
    classes: tuple[str, ...] | None  # None sorts the table's labels
    data_inputs: Inputs  # the cases, their files, the encoder and the splits as they were given
    task: TaskName = "classification"
    unit: Unit = "slide"
    target_name: str = ""  # the heading of a regression's values, or of the survival times
    clinical: tuple[str, ...] = ()

    def inputs(self) -> Inputs:
        """Return all that decides the run, which it records so that no other replaces it."""
        return {
            "command": "train",
            "task": None if self.task == "classification" else self.task,
            "unit": None if self.unit == "slide" else self.unit,
            "the target's column": self.target_name or None,
            "clinical": self.clinical or None,
            "architecture": self.architecture,
            **asdict(self.recipe),
            "deconfound": str(self.remedies),
            "folds": self.folds,
            "site_folds": self.site_folds,
            "seed": self.seed,
            "classes": self.classes,
            **self.data_inputs,
        }

    def partition(self, cases: Sequence[Case]) -> Partition:
        """Give each case its class, and draw the folds."""
        if self.task != "classification":
            return self._partition_by_outcome(cases)
        classes = self.classes or tuple(sorted({case.label for case in cases}, key=str.casefold))
        labels = np.array(class_numbers(cases, classes), int)
        if len(set(labels)) < max(2, len(classes)):
            counts = Counter(case.label for case in cases)
            found = listed([f"{count} {label}" for label, count in counts.items()])
            raise CattctlError(
                f"Training needs slides of every class, and two classes or more. There are {found or 0}."
            )
        return Partition(classes, labels, self._folds(cases, labels, classes))

    def _partition_by_outcome(self, cases: Sequence[Case]) -> Partition:
        require_outcomes(cases, self.target_name)
        strata = strata_of(cases)
        folds = self._folds(cases, strata, ())
        for fold in folds:
            require_outcomes([cases[number] for number in fold.training.tolist()], self.target_name)
        return Partition((), strata, folds)

    def _folds(self, cases: Sequence[Case], labels: Labels, classes: Sequence[str]) -> list[Fold]:
        if self.splits or not self.folds:
            return [split.fold(cases, labels, classes) for split in self.splits]
        return cross_validation(labels, groups_of(cases), classes, self.folds, self.seed)


def plan_studies(settings: Sequence[Options]) -> tuple[Cohort, EncoderModule | None, list[Study]]:
    """Return the cohort, the encoder if there are slides to encode, and a study for each setting.

    The settings differ only in the head's own options, so the first speaks for all in everything else.
    """
    options = settings[0]
    cohort = _read_cohort(options)
    cases = list(cohort.sources)
    splits = read_splits(options.splits, cohort.rows, options.id_column)
    splits = splits or own_splits(options.labels, cases, options.folds, options.group_by)
    named_remedies = dict.fromkeys(setting.deconfound for setting in settings)
    by_default = options.task == "classification" and not options.preset
    remedies = {named: choose_remedies(named, cases, by_default) for named in named_remedies}
    unit = choose_unit(options.unit, "patient" if options.task == "survival" else "slide", cases)
    studies = [replace(_study(setting, remedies[setting.deconfound], splits), unit=unit) for setting in settings]
    _require_enough(studies[0], cases)  # now, since the encoder may take a download

    encoder = None
    if options.slides:
        name = options.extractor or DEFAULT_ENCODER
        norm = read_norm(options.mean, options.std)
        encoder = choose_encoder(name, options.tile_size, options.weights, options.mpp, options.icc, norm)
    data_inputs = {
        **overwriting.split_inputs(splits),
        **overwriting.cohort_inputs(cohort),
        **overwriting.encoder_inputs(encoder),
        "precision": options.feature_precision,
    }
    return cohort, encoder, [replace(study, data_inputs=data_inputs) for study in studies]


def _require_enough(study: Study, slides: Sequence[Case]) -> None:
    """Refuse a cohort that is too small for the study's folds, or whose slides cannot be pooled."""
    if study.unit == "slide":
        study.partition(slides)
        return
    patients = patients_among(slides)
    splits = tuple(split_of_patients(split, patients) for split in study.splits)
    replace(study, splits=splits).partition([patient.case for patient in patients])


def _read_cohort(options: Options) -> Cohort:
    """Read the table, find each row's file, and check that any labels are classes."""
    cohort = read_cohort(
        options.labels,
        options.layout,
        slides=options.slides,
        features=options.features,
        slide_mpp=options.slide_mpp,
        group_by=options.group_by,
        classes=options.classes,
        task=options.task,
    )
    labelled = [case for case in cohort.rows if case.label]
    if not options.classes:
        require_classes(labelled, options.label_column or "label")
    warn_of_lone_labels(labelled)
    return cohort


def _study(options: Options, remedies: Remedies, splits: tuple[Split, ...]) -> Study:
    architecture = options.arch or DEFAULT_ARCHITECTURE
    recipe = choose_recipe(
        architecture,
        options.preset,
        epochs=options.epochs,
        members=options.members,
        rate=options.learning_rate,
        decay=options.weight_decay,
        feature_dropout=options.dropout,
        sample_tiles=options.sample_tiles,
        dictionary_size=options.dictionary_size,
        combine=options.combine,
        pool=options.pool,
        shared=options.parameters == "shared",
    )
    headings = {"regression": options.label_column or "label", "survival": options.time_column or "time"}
    return Study(
        architecture,
        recipe if options.task == "classification" else for_outcomes(recipe),
        remedies,
        folds=options.fold_count,
        splits=splits,
        site_folds=options.fold_count if options.site_folds is None else options.site_folds,
        seed=options.seed,
        classes=options.classes or None,
        data_inputs={},
        task=options.task,
        target_name=headings.get(options.task, ""),
        clinical=options.clinical,
    )

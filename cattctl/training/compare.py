"""Comparing several settings of a slide model, over the same folds and seeds."""

import logging
import threading
from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields, replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cattctl.aliases import PathLike, Progress
from cattctl.cohort.cases import Cohort
from cattctl.cohort.folds import patients_of
from cattctl.csv_files import csv_text
from cattctl.errors import UsageError, refuse_settings
from cattctl.evaluation import bootstrap
from cattctl.files import write_text
from cattctl.models.encoders.encoder import EncoderModule
from cattctl.results import Reason
from cattctl.training.bags.checks import check_bag_options
from cattctl.training.bags.dataset import Dataset
from cattctl.training.bags.features import make_dataset
from cattctl.training.bags.pairing import keep_shared_files, pair_datasets
from cattctl.training.bags.recipe import DEFAULT_ARCHITECTURE, unused_options
from cattctl.training.bags.run import Trained, run_study
from cattctl.training.bags.study import Study, plan_studies
from cattctl.training.checkpoints import Checkpoints
from cattctl.training.device import choose_device, own_torch_state
from cattctl.training.feature_sets import feature_sets
from cattctl.training.monitor import Monitor
from cattctl.training.options import Options, named, one_or_several, read_whole_number
from cattctl.training.overwriting import COMPARISON, SEED_SUFFIX, digest_of, require_same_comparison

log = logging.getLogger(__name__)

# The options that may be repeated beside `arch`, each with what comes before its value in a setting's name.
VARIED = {"dictionary_size": "k", "combine": "", "pool": "pool-", "parameters": "", "deconfound": "deconfound-"}


@dataclass(frozen=True)
class Row:
    """One setting's line of `comparison.csv`. Its figures are means over the seeds and the folds."""

    setting: str
    auc: float | None
    auc_std: float | None  # over all seeds' folds
    difference: float | None  # from the first setting's AUC
    low: float | None  # with `high`, the 95% interval of the difference
    high: float | None
    accuracy: float
    auc_sites_held_out: float | None
    seconds: float


@dataclass(frozen=True)
class Comparison:
    """A row for each setting, and the slides that no setting could use."""

    rows: list[Row]
    left_out: dict[str, Reason]


@dataclass(frozen=True)
class _Plan:
    """One set of features, and the settings that train on it."""

    options: Options  # those of its first setting. The others differ only in the head's own
    cohort: Cohort
    encoder: EncoderModule | None
    studies: dict[str, Study]  # by their settings' names


def compare(
    labels: PathLike,
    *,
    seeds: int | None = None,
    progress: Progress | None = None,
    cancel: threading.Event | None = None,
    **keywords: Any,
) -> Comparison:
    """Train several settings over the same folds and seeds, and measure each against the first.

    The keywords are those of `train`, for slides or features. `features`, `extractor`, `arch`, `dictionary_size`,
    `combine`, `pool`, `parameters` and `deconfound` may be lists, and every combination of their values is a setting.
    With several encoders, `weights` is a dictionary of their files. `output` gets a run for each setting and seed, and
    `comparison.csv`.

    Example:
        comparison = cattctl.compare("labels.csv", features=["uni/", "virchow2/"], output="runs/")
        print([(row.setting, row.difference, row.low, row.high) for row in comparison.rows])
    """
    seed_count = 1 if seeds is None else read_whole_number("seeds", seeds)
    refuse_settings("in a comparison, which is of slide models", images=keywords.get("images"))
    by_set = {name: _settings(own, name) for name, own in feature_sets({"labels": labels, **keywords}).items()}
    options, *others = (setting for settings in by_set.values() for setting in settings.values())
    if not others:
        raise UsageError("There is only one setting. Give an option several values, such as two architectures.")
    if options.folds == 0:
        raise UsageError(f"A comparison needs folds, so {named('folds')} cannot be 0.")

    device = choose_device(options.device)
    with own_torch_state(options.threads, device):
        return _train_and_tabulate(by_set, options, seed_count, device, Monitor(progress, cancel))


def _settings(keywords: dict[str, Any], feature_set: str) -> dict[str, Options]:
    """Return each combination's options by its name. An option that means nothing to an architecture adds none."""
    architectures = one_or_several(keywords.get("arch")) or [DEFAULT_ARCHITECTURE]
    values = {name: one_or_several(keywords.get(name)) for name in VARIED}
    never_used = set.intersection(*map(unused_options, architectures))
    refuse_settings("with these architectures", **{name: values[name] for name in sorted(never_used)})

    repeated = [name for name in VARIED if len(values[name]) > 1]
    settings = {}
    for architecture, *combination in product(architectures, *(values[name] or [None] for name in VARIED)):
        chosen = dict(zip(VARIED, combination, strict=True)) | dict.fromkeys(unused_options(architecture))
        options = Options.from_keywords(**(keywords | chosen | {"arch": architecture}))
        check_bag_options(options)
        words = [f"{VARIED[name]}{chosen[name]}" for name in repeated if chosen[name]]
        settings["_".join(filter(None, [feature_set, architecture, *words])).replace(",", "-")] = options
    return settings


def _train_and_tabulate(
    by_set: dict[str, dict[str, Options]], options: Options, seed_count: int, device: torch.device, monitor: Monitor
) -> Comparison:
    """Train a run for each setting and seed, and write the table beside them. `options` are the first setting's."""
    plans = _plan_sets(by_set)
    studies = {name: study for plan in plans.values() for name, study in plan.studies.items()}
    planned = _plan_runs(studies, seed_count, options.output)
    if not options.overwrite:
        require_same_comparison(options.output, {folder: study.inputs() for folder, (_, study) in planned.items()})
    made = {name: _make_dataset(plans.pop(name), monitor) for name in by_set}  # popping frees each encoder in turn
    paired = pair_datasets(made, next(iter(studies.values())).splits)
    datasets = {setting: paired[name] for name, settings in by_set.items() for setting in settings}
    data = next(iter(paired.values()))  # they all have the same cases

    by_setting: dict[str, list[Trained]] = {name: [] for name in studies}
    for folder, (name, study) in planned.items():
        by_setting[name].append(run_study(study, datasets[name], folder, device, monitor.renamed(folder.name)))
    rows = _tabulate(by_setting, bootstrap.draw_weights(patients_of(data.cases)))
    header = [field.name for field in fields(Row)]
    write_text(options.output / COMPARISON, csv_text([header, *map(astuple, rows)]))
    for folder in planned:
        Checkpoints(folder).clear()
    for warning in by_setting[rows[0].setting][0].audit.warnings:
        log.warning("%s", warning)
    return Comparison(rows, data.left_out)


def _plan_sets(by_set: dict[str, dict[str, Options]]) -> dict[str, _Plan]:
    """Plan each set of features. Every encoder is loaded now, so that none fails after hours of another's work."""
    planned = {name: plan_studies(list(settings.values())) for name, settings in by_set.items()}
    lacking = keep_shared_files({name: cohort for name, (cohort, _, _) in planned.items()})
    unpaired = {"the cases that other features lack": digest_of(lacking)} if lacking else {}
    _, _, first_studies = next(iter(planned.values()))
    plans = {}
    for name, (cohort, encoder, own_studies) in planned.items():
        # Some defaults follow from the cases that have files, so all sets take the first one's.
        inputs = own_studies[0].data_inputs | unpaired
        studies = [replace(study, data_inputs=inputs) for study in first_studies]
        options = next(iter(by_set[name].values()))
        plans[name] = _Plan(options, cohort, encoder, dict(zip(by_set[name], studies, strict=True)))
    return plans


def _make_dataset(plan: _Plan, monitor: Monitor) -> Dataset:
    data = make_dataset(plan.cohort, plan.encoder, list(plan.studies.values()), plan.options, monitor)
    if plan.options.weights:
        return data
    return replace(data, encoder=None)  # export fetches a published encoder by name, so each run need not hold a copy


def _plan_runs(studies: dict[str, Study], seed_count: int, output: Path) -> dict[Path, tuple[str, Study]]:
    """Return each run's folder, with its setting's name and its study, in the order of training.

    The settings take turns, so that a slow hour does not fall on one of them.
    """
    planned = {}
    for step in range(seed_count):
        for name, study in studies.items():
            seed = study.seed + step
            folder = f"{name}{SEED_SUFFIX}{seed}" if step else name
            planned[output / folder] = (name, replace(study, seed=seed))
    return planned


def _tabulate(by_setting: dict[str, list[Trained]], weights: bootstrap.Values) -> list[Row]:
    """Return a row for each setting. All meet the same draws of patients, so what they share cancels in an interval."""
    first, *others = (_row(name, by_seed) for name, by_seed in by_setting.items())
    first_draws = _drawn_aucs(by_setting[first.setting], weights)
    rows = [first]
    for row in others:
        if row.auc is None or first.auc is None:
            rows.append(row)
            continue
        differences = _drawn_aucs(by_setting[row.setting], weights) - first_draws
        low, high = bootstrap.interval(differences) or (None, None)
        rows.append(replace(row, difference=row.auc - first.auc, low=low, high=high))
    return rows


def _row(setting: str, by_seed: Sequence[Trained]) -> Row:
    """Return a setting's own figures, without its difference from the first."""
    by_fold = [fold.figures() for run in by_seed if run.held_out for fold in run.held_out.by_fold()]
    aucs = [figures["auc"] for figures in by_fold if "auc" in figures]
    at_new_sites = [run.audit.sites_held_out_auc.value for run in by_seed if run.audit.sites_held_out_auc]
    return Row(
        setting,
        auc=float(np.mean(aucs)) if aucs else None,
        auc_std=float(np.std(aucs)) if aucs else None,
        difference=None,
        low=None,
        high=None,
        accuracy=float(np.mean([figures["accuracy"] for figures in by_fold])),
        auc_sites_held_out=float(np.mean(at_new_sites)) if at_new_sites else None,
        seconds=float(np.mean([run.seconds for run in by_seed])),
    )


def _drawn_aucs(by_seed: Sequence[Trained], weights: bootstrap.Values) -> bootstrap.Values:
    """Return the AUC of each draw of patients, as a mean over the seeds."""
    draws = [bootstrap.drawn_metrics(run.held_out, weights)["auc"] for run in by_seed if run.held_out]
    return np.asarray(np.mean(draws, 0))

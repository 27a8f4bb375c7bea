"""Comparing several settings of a model, over the same folds and seeds."""

import logging
import threading
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch

from cattctl.aliases import PathLike, Progress
from cattctl.cohort.cases import Cohort
from cattctl.cohort.folds import patients_of
from cattctl.errors import refuse_settings
from cattctl.evaluation import bootstrap
from cattctl.exporting.own_encoder import OnnxEncoder
from cattctl.models.encoders.encoder import EncoderModule
from cattctl.results import Reason
from cattctl.training.bags.checks import check_bag_options
from cattctl.training.bags.dataset import Dataset
from cattctl.training.bags.features import make_dataset
from cattctl.training.bags.pairing import keep_shared_files, pair_datasets
from cattctl.training.bags.patients import in_unit
from cattctl.training.bags.recipe import DEFAULT_ARCHITECTURE, unused_options
from cattctl.training.bags.study import Study, plan_studies
from cattctl.training.checkpoints import Checkpoints
from cattctl.training.comparison import plan_folders, require_comparable, write_table
from cattctl.training.comparison_table import AnyRow, AnyTrained, tabulate
from cattctl.training.device import choose_device, own_torch_state
from cattctl.training.feature_sets import feature_sets
from cattctl.training.images.compare import ImageRow, compare_on_images, image_settings
from cattctl.training.monitor import Monitor
from cattctl.training.options import Options, one_or_several, read_whole_number
from cattctl.training.overwriting import digest_of, require_same_comparison
from cattctl.training.slides import run_task

log = logging.getLogger(__name__)

# The options that may be repeated beside `arch`, each with what comes before its value in a setting's name.
VARIED = {"dictionary_size": "k", "combine": "", "pool": "pool-", "parameters": "", "deconfound": "deconfound-"}


@dataclass(frozen=True)
class Comparison:
    """A row for each setting, and the slides or images that no setting could use."""

    rows: list[AnyRow] | list[ImageRow]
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

    The keywords are those of `train`. For slide models, `features`, `extractor`, `arch`, `dictionary_size`,
    `combine`, `pool`, `parameters` and `deconfound` may be lists, and every combination of their values is a setting.
    With several encoders, `weights` is a dictionary of their files. `output` gets a run for each setting and seed, and
    `comparison.csv`.

    With `images`, the lists are `arch` and `backbone`, and each row has `map` in place of `auc`.
    For regression it has `pearson`, and for survival `c_index`.

    Example:
        comparison = cattctl.compare("labels.csv", features=["uni/", "virchow2/"], output="runs/")
        print([(row.setting, row.difference, row.low, row.high) for row in comparison.rows])
    """
    seed_count = 1 if seeds is None else read_whole_number("seeds", seeds)
    monitor = Monitor(progress, cancel)
    if keywords.get("images"):
        return _compare_image_models({"labels": labels, **keywords}, seed_count, monitor)
    refuse_settings("without --images", backbone=one_or_several(keywords.pop("backbone", None)))
    by_set = {name: _settings(own, name) for name, own in feature_sets({"labels": labels, **keywords}).items()}
    options, *others = (setting for settings in by_set.values() for setting in settings.values())
    require_comparable([options, *others])

    device = choose_device(options.device)
    with own_torch_state(options.threads, device):
        return _train_and_tabulate(by_set, options, seed_count, device, monitor)


def _compare_image_models(keywords: dict[str, Any], seed_count: int, monitor: Monitor) -> Comparison:
    settings = image_settings(keywords)
    options, *others = settings.values()
    require_comparable([options, *others])
    device = choose_device(options.device)
    with own_torch_state(options.threads, device):
        return Comparison(*compare_on_images(settings, seed_count, device, monitor))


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
    folders = plan_folders(studies, options, seed_count)
    planned = {folder: (name, replace(studies[name], seed=seed)) for folder, (name, seed) in folders.items()}
    if not options.overwrite:
        require_same_comparison(options.output, {folder: study.inputs() for folder, (_, study) in planned.items()})
    made: dict[str, Dataset] = {}
    set_of: dict[str, str] = {}
    for name in by_set:
        for part, plan in _split_by_stain(name, plans.pop(name)).items():  # popping frees each encoder in turn
            made[part] = _make_dataset(plan, monitor)
            set_of |= dict.fromkeys(plan.studies, part)
    paired = pair_datasets(made, next(iter(studies.values())).splits)
    paired = {name: in_unit(data, next(iter(studies.values())).unit) for name, data in paired.items()}
    datasets = {setting: paired[part] for setting, part in set_of.items()}
    data = next(iter(paired.values()))  # they all have the same cases

    by_setting: dict[str, list[AnyTrained]] = {name: [] for name in studies}
    for folder, (name, study) in planned.items():
        by_setting[name].append(run_task(study, datasets[name], folder, device, monitor.renamed(folder.name)))
    rows = tabulate(options.task, by_setting, bootstrap.draw_weights(patients_of(data.cases)))
    write_table(options.output, rows)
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


def _split_by_stain(name: str, plan: _Plan) -> dict[str, _Plan]:
    """Return the plan by its name, or two if only some of its settings normalise the stain."""
    normalised = {setting: study for setting, study in plan.studies.items() if study.remedies.stain}
    as_scanned = {setting: study for setting, study in plan.studies.items() if not study.remedies.stain}
    if not (normalised and as_scanned):
        return {name: plan}
    # In a cache, the two kinds of features of a slide get different names.
    options = replace(plan.options, cache=plan.options.cache or plan.options.output / "features")
    return {
        f"{name} slides as scanned".strip(): replace(plan, options=options, studies=as_scanned),
        f"{name} normalised slides".strip(): replace(plan, options=options, studies=normalised),
    }


def _make_dataset(plan: _Plan, monitor: Monitor) -> Dataset:
    data = make_dataset(plan.cohort, plan.encoder, list(plan.studies.values()), plan.options, monitor)
    if plan.options.weights or isinstance(plan.encoder, OnnxEncoder):
        return data
    return replace(data, encoder=None)  # export fetches a published encoder by name, so each run need not hold a copy

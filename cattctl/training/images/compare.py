"""Comparing several architectures and backbones of an image model, over the same folds and seeds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
import torch

from cattctl.aliases import Floats
from cattctl.cohort.folds import patients_of
from cattctl.evaluation import bootstrap
from cattctl.results import Reason
from cattctl.training.comparison import plan_folders, write_table
from cattctl.training.feature_sets import names_of, weights_by_encoder
from cattctl.training.images import held_out
from cattctl.training.images.checks import check_image_options
from cattctl.training.images.dataset import ImageSet, load_images
from cattctl.training.images.fit import STATES_FOLDER
from cattctl.training.images.recipe import DEFAULT_ARCHITECTURE
from cattctl.training.images.run import Trained, plan_run, read_image_cohort, run_plan
from cattctl.training.monitor import Monitor
from cattctl.training.options import SWITCHES, Options, one_or_several
from cattctl.training.overwriting import require_same_comparison


@dataclass(frozen=True)
class ImageRow:
    """One setting's line of `comparison.csv`. Its figures are means over the seeds and the folds."""

    setting: str
    map: float
    map_std: float  # over all seeds' folds
    difference: float | None  # from the first setting's mAP
    low: float | None  # with `high`, the 95% interval of the difference
    high: float | None
    uncertain: float  # the share of the labels' predictions
    seconds: float


def image_settings(keywords: dict[str, Any]) -> dict[str, Options]:
    """Return the options of each combination of an architecture and a backbone, by its name."""
    given = {name: value for name, value in keywords.items() if value not in ((), [])}  # as for a flag never repeated
    architectures = one_or_several(given.get("arch")) or [DEFAULT_ARCHITECTURE]
    backbones = one_or_several(given.get("backbone"))
    weights = weights_by_encoder(given.get("weights"), backbones)
    by_name = {"": backbones[0] if backbones else None}
    if len(backbones) > 1:
        names = names_of([tuple(backbone.split("/")) for backbone in backbones], "backbone")
        by_name = dict(zip(names, backbones, strict=True))

    settings = {}
    for (name, backbone), architecture in product(by_name.items(), architectures):
        # A switch is kept from the other architectures. It is refused only if none of them is its owner.
        of_others = [switch for other in architectures if other != architecture for switch in SWITCHES.get(other, ())]
        chosen = {"arch": architecture, "backbone": backbone, "weights": weights.get(backbone)}
        options = Options.from_keywords(**(given | chosen | dict.fromkeys(of_others)))
        check_image_options(options)
        settings["_".join(filter(None, [name, architecture]))] = options
    return settings


def compare_on_images(
    settings: dict[str, Options], seed_count: int, device: torch.device, monitor: Monitor
) -> tuple[list[ImageRow], dict[str, Reason]]:
    """Train a run for each setting and seed, and write the table. Return its rows, and the images left out."""
    options = next(iter(settings.values()))
    cohort = read_image_cohort(options)
    cache = options.cache or options.output / STATES_FOLDER  # so that settings with the same states share them
    plans = {name: plan_run(replace(own, cache=cache), cohort) for name, own in settings.items()}
    planned = plan_folders(plans, options, seed_count)
    by_folder = {folder: plans[name].with_seed(seed) for folder, (name, seed) in planned.items()}
    if not options.overwrite:
        require_same_comparison(options.output, {folder: plan.inputs for folder, plan in by_folder.items()})
    data = load_images(cohort, monitor)

    by_setting: dict[str, list[Trained]] = {name: [] for name in settings}
    for folder, (name, _) in planned.items():
        by_setting[name].append(run_plan(by_folder[folder], data, folder, device, monitor.renamed(folder.name)))
    rows = _tabulate(by_setting, data)
    write_table(options.output, rows)
    for by_seed in by_setting.values():
        for trained in by_seed:
            trained.fitter.clean_up(keep_states=options.cache is not None)
    return rows, data.left_out


def _tabulate(by_setting: dict[str, list[Trained]], data: ImageSet) -> list[ImageRow]:
    """Return a row for each setting. All meet the same draws of patients, so what they share cancels in an interval."""
    weights = bootstrap.draw_weights(patients_of(data.cases))

    def drawn_maps(setting: str) -> Floats:
        draws = [held_out.drawn_metrics(data, trained.validation, weights)["map"] for trained in by_setting[setting]]
        return np.asarray(np.mean(draws, 0))

    first, *others = (_row(name, by_seed) for name, by_seed in by_setting.items())
    first_draws = drawn_maps(first.setting)
    folds = len(by_setting[first.setting][0].validation.folds)
    rows = [first]
    for row in others:
        difference = row.map - first.map
        draws = drawn_maps(row.setting) - first_draws
        low, high = bootstrap.interval_of_difference(difference, draws, folds) or (None, None)
        rows.append(replace(row, difference=difference, low=low, high=high))
    return rows


def _row(setting: str, by_seed: Sequence[Trained]) -> ImageRow:
    """Return a setting's own figures, without its difference from the first."""
    maps = [
        trained.fitter.measure(fold, fit)["map"]
        for trained in by_seed
        for fold, fit in zip(trained.validation.folds, trained.validation.fits, strict=True)
    ]
    return ImageRow(
        setting,
        map=float(np.mean(maps)),
        map_std=float(np.std(maps)),
        difference=None,
        low=None,
        high=None,
        uncertain=float(np.mean([trained.run.metrics["uncertain"]["mean"] for trained in by_seed])),
        seconds=float(np.mean([trained.run.record.training["seconds"] for trained in by_seed])),
    )

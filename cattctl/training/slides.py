"""Training on slides or their features, for any task."""

import logging
from pathlib import Path

import torch

from cattctl.runs import Run
from cattctl.training.bags.dataset import Dataset
from cattctl.training.bags.features import make_dataset
from cattctl.training.bags.patients import in_unit
from cattctl.training.bags.run import Trained, run_study
from cattctl.training.bags.study import Study, plan_studies
from cattctl.training.checkpoints import Checkpoints
from cattctl.training.monitor import Monitor
from cattctl.training.options import Options
from cattctl.training.outcomes.run import TrainedOnOutcomes, run_outcome_study
from cattctl.training.overwriting import require_same_run

log = logging.getLogger(__name__)


def train_on_bags(options: Options, device: torch.device, monitor: Monitor) -> Run:
    """Train a slide model, and write its run folder."""
    cohort, encoder, (study,) = plan_studies([options])
    if not options.overwrite:
        require_same_run(options.output, study.inputs())
    data = in_unit(make_dataset(cohort, encoder, [study], options, monitor), study.unit)
    trained = run_task(study, data, options.output, device, monitor)
    Checkpoints(options.output).clear()
    for warning in trained.audit.warnings:
        log.warning("%s", warning)
    return trained.run


def run_task(
    study: Study, data: Dataset, folder: Path, device: torch.device, monitor: Monitor
) -> Trained | TrainedOnOutcomes:
    """Fit a study's heads as its task needs, and write its run folder."""
    run = run_study if study.task == "classification" else run_outcome_study
    return run(study, data, folder, device, monitor)

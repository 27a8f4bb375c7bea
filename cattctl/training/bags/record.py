"""What the runs of all tasks on slides share: the shape of their heads, their weights, and most of `run.json`."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from cattctl import runs
from cattctl.aliases import Labels
from cattctl.cohort import recognition
from cattctl.cohort.copies import ids_of_copies
from cattctl.cohort.folds import Fold, groups_of
from cattctl.cohort.units import pooled_share
from cattctl.engine.bundle.manifest import TissueRule
from cattctl.engine.bundle.novelty import Reference
from cattctl.errors import CattctlError
from cattctl.evaluation.calibrate import fit_reference
from cattctl.models.aggregators.causal_branches import CausalBranch
from cattctl.models.head import HeadModule, HeadSpec
from cattctl.runs import RunSlide
from cattctl.training.bags import dictionary
from cattctl.training.bags.dataset import Dataset, TrainingBag
from cattctl.training.bags.recipe import Recipe, parts_of
from cattctl.training.bags.study import Study


@dataclass(frozen=True, kw_only=True)
class Heads:
    """The heads that a run keeps, and how they were made."""

    final: HeadModule
    learned: Labels  # the final head's cases, without those that a split only tests
    of_folds: Sequence[HeadModule]  # those of the folds, and then those of the inner folds
    folds: Sequence[Fold]  # that give the run's figures
    inner_folds: Sequence[Fold] = ()  # for calibration alone, if the others cannot serve
    recipe: Recipe
    device: torch.device
    seconds: float  # that the folds and the final head took

    def weights(self, data: Dataset) -> dict[str, nn.Module]:
        """Return each module that the run keeps, by the name of its file."""
        weights: dict[str, nn.Module] = {runs.HEAD: self.final}
        for number, head in enumerate(self.of_folds):
            weights[runs.fold_head(number)] = head
        if data.encoder:
            weights[runs.ENCODER] = data.encoder.network
        return weights


def head_spec(study: Study, classes: int, bags: Sequence[TrainingBag], folds: Sequence[Fold]) -> HeadSpec:
    """Return the shape of every fit's head. Its dictionary is one that the smallest of the folds can fill.

    Regression and survival have one output, and so give 1 for `classes`.
    """
    recipe = study.recipe
    aggregator, method = parts_of(study.architecture)
    smallest = min((fold.training for fold in folds), key=len)
    means = np.stack([bags[number].mean for number in smallest.tolist()])
    width = means.shape[1]
    branch = None
    if method:
        size = recipe.dictionary_size or dictionary.default_size(method, means)
        dictionary.require_size(size, means)
        pool = "mean" if aggregator == "transmil" else recipe.pool
        if method == "ibmil":
            branch = CausalBranch(size, method="ibmil")
        else:
            branch = CausalBranch(size, recipe.combine, pool, recipe.shared)
    spec = HeadSpec(
        aggregator,
        width=width,
        outputs=1 if recipe.single_output and classes == 2 else classes,
        graft=branch,
        members=recipe.members,
        link=recipe.link,
        average=recipe.average,
    )
    if spec.ordered and len({slide.has_positions for bag in bags for slide in bag.slides}) > 1:
        raise CattctlError("TransMIL depends on the order of the tiles, and only some of the files have coordinates.")
    return spec


def record_fields(
    study: Study, data: Dataset, heads: Heads, labels: Sequence[str | None], folder: Path
) -> dict[str, Any]:
    """Return the fields of a `SlideRun` that do not depend on its task. `labels` has each case's class, if any."""
    first = data.bags[0]  # all were made alike
    return {
        "head": heads.final.spec,
        "slides": _run_slides(data.bags, labels, heads, folder),
        "unit": data.unit,
        "pooled_share": pooled_share([len(bag.slides) for bag in data.chosen(heads.learned)]),
        "fingerprint": first.origin.fingerprint if first.origin else None,
        "claim": first.claim,
        "sorted_tiles": first.has_positions,
        "tissue": first.origin.tissue if first.origin else TissueRule(),
        "reference": _reference_of(data.chosen(heads.learned)),
        "training": _how_it_was_trained(study, data, heads),
    }


def _reference_of(bags: Sequence[TrainingBag]) -> Reference | None:
    means = np.stack([bag.mean for bag in bags])
    variances = np.stack([bag.variance for bag in bags])
    return fit_reference(means, groups_of([bag.case for bag in bags]), variances)


def _how_it_was_trained(study: Study, data: Dataset, heads: Heads) -> dict[str, Any]:
    """Return what the report and the model card say of the training."""
    learned = [slide.case for bag in data.chosen(heads.learned) for slide in bag.slides]
    origin = data.bags[0].origin
    return {
        "patients": len({case.patient for case in learned} - {None}),
        "sites": len({case.site for case in learned} - {None}),
        "folds": len(heads.folds),
        "splits": [split.source for split in study.splits],
        "final_slides": len(learned),
        "seed": study.seed,
        "recipe": asdict(heads.recipe),
        "deconfound": str(study.remedies),
        "device": heads.device.type,
        "seconds": round(heads.seconds, 1),
        "feature_precision": origin.precision if origin else None,
        "left_out": {slide_id: asdict(reason) for slide_id, reason in data.left_out.items()},
        "review": {bag.case.slide_id: list(map(asdict, bag.reasons)) for bag in data.slides if bag.reasons},
        "copies": ids_of_copies([slide.case for slide in data.slides]),
        "unnamed_files": data.unnamed,
        "inputs": study.inputs(),
    }


def _run_slides(
    bags: Sequence[TrainingBag], labels: Sequence[str | None], heads: Heads, folder: Path
) -> tuple[RunSlide, ...]:
    """Record each slide, and which fits saw it. The inner folds are numbered on from the outer, as their heads are."""
    outer_fold_of = _fold_of(heads.folds, first=0)
    inner_fold_of = _fold_of(heads.inner_folds, first=len(heads.folds))
    learned = set(heads.learned.tolist())
    slides = []
    for number, bag in ((number, slide) for number, case in enumerate(bags) for slide in case.slides):
        content_id = bag.origin.content_id if bag.origin else None
        slide = RunSlide(
            bag.case.slide_id,
            labels[number],
            fold=outer_fold_of.get(number),
            inner_fold=inner_fold_of.get(number),
            test_only=number not in learned,
            path=str(Path(bag.slide.path).absolute()) if bag.slide else None,
            features=_feature_file(bag, folder),
            mpp=bag.case.mpp,
            sketch=bag.sketch,
            content_id=content_id or None,
            marks=recognition.marks_of(recognition.bag_traits(bag.tiles, bag.mean, bag.variance)),
        )
        slides.append(slide)
    return tuple(slides)


def _fold_of(folds: Sequence[Fold], first: int) -> dict[int, int]:
    """Return, for each slide that is tested, the number of a fold that tests it."""
    return {slide: number for number, fold in enumerate(folds, first) for slide in fold.test.tolist()}


def _feature_file(bag: TrainingBag, folder: Path) -> str | None:
    """Return the path of the bag's file, relative to the run if it lies there. An array of an .npz file has none."""
    if bag.source.key:
        return None
    path = Path(bag.source.path).resolve()
    run = folder.resolve()
    return str(path.relative_to(run) if path.is_relative_to(run) else path)

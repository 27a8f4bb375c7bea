"""The one scale on which all of a model's heatmaps are coloured."""

from collections.abc import Sequence

import numpy as np
import torch

from cattctl.aliases import Evidence, Labels
from cattctl.engine.head import whole_evidence
from cattctl.engine.outputs.colours import densities
from cattctl.models.head import FoldedHead, HeadModule
from cattctl.training.bags.dataset import TrainingBag

SLIDES_OF_A_CLASS = 25


@torch.inference_mode()
def fit_evidence_scale(head: HeadModule, bags: Sequence[TrainingBag], labels: Labels) -> float | None:
    """Return the density of the tiles that carry a typical slide's score, in the class where that is highest."""
    folded = FoldedHead(head)
    by_class = []
    for number in np.unique(labels).tolist():
        shuffled = np.random.default_rng(0).permutation(np.flatnonzero(labels == number))
        by_slide = []
        for index in shuffled[:SLIDES_OF_A_CLASS].tolist():
            outputs = {name: value.numpy() for name, value in folded(bags[index].features()).items()}
            evidence = outputs["evidence"]
            if head.spec.link == "identity":  # a heatmap has one scale for what raises the score and what lowers it
                evidence = np.hstack([np.abs(evidence), -np.abs(evidence)])
            elif head.spec.has_two_streams:
                evidence = whole_evidence(outputs, head.spec.link)
            by_slide.append(_carrying_density(evidence, number))
        by_class.append(np.median(by_slide))
    scale = float(f"{max(by_class):.3g}")
    return scale or None


def _carrying_density(evidence: Evidence, number: int) -> float:
    """Return the density above which lies half of the slide's evidence for a class."""
    density = np.sort(densities(evidence)[:, number].clip(0))
    so_far = np.cumsum(density)
    return float(density[np.searchsorted(so_far, so_far[-1] / 2)])

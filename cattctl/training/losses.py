"""The loss of each task: classification, regression, survival and multi-label prediction."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, huber_loss

from cattctl.aliases import Labels
from cattctl.models.multilabel.model import ImageModel

Shares = NDArray[np.float64]  # a row for each slide, and a column for each class
Sites = Sequence[str | None]

OUTLIER = 2.0  # An error beyond this many standard deviations of the values pulls no harder.
STEEPEST = 3.0  # the log hazard ratio beyond which the loss grows only linearly


def classification_loss(streams: Sequence[Tensor], labels: Labels, shares: Shares | None, link: str) -> Tensor:
    """Return the mean cross-entropy of an aggregator's streams of logits, each with a row for each slide.

    `shares` are what is known of each label without looking at the slide. They are added to the logits in the loss
    alone, so that the model gains nothing by learning them. A single output stands for the second of two classes.
    """
    outputs = streams[0].shape[1]

    def as_tensor(columns: NDArray[np.float64]) -> Tensor:
        return torch.from_numpy(columns[:, -outputs:]).to(streams[0].device, torch.float32)

    targets = as_tensor(np.eye(max(2, outputs))[labels])
    if shares is not None:
        odds = shares if link == "softmax" else shares / (1 - shares)
        offset = as_tensor(np.log(odds))
        streams = [logits + offset for logits in streams]
    loss = cross_entropy if link == "softmax" else binary_cross_entropy_with_logits
    return torch.stack([loss(logits, targets) for logits in streams]).mean()


def regression_losses(scores: Tensor, values: Tensor) -> Tensor:
    """Return each score's Huber loss. The values are standardised."""
    return huber_loss(scores, values.expand_as(scores), reduction="none", delta=OUTLIER)


def survival_losses(scores: Tensor, events: Tensor, exposures: Tensor) -> Tensor:
    """Return each score's negative log-likelihood under proportional hazards.

    `exposures` are the baseline's cumulative hazard at each patient's time. With them fixed, a patient's loss does not
    depend on the others', as Cox's does, and so a step may hold few bags.
    """
    capped = scores.clamp(max=STEEPEST)
    hazard_ratios = capped.exp() * (1 + scores - capped)
    return exposures * hazard_ratios - events * scores


def multi_label_loss(model: ImageModel, states: Tensor, targets: Tensor, summed: bool) -> Tensor:
    """Return the loss of a batch of images, as its mean or its sum. Each architecture has terms of its own."""
    mean = model.head.loss(states, targets)
    return mean * len(targets) if summed else mean


def class_shares(labels: Labels, sites: Sites, classes: int, at: Sites) -> Shares:
    """Return p(class | site) for each site of `at`, as if every site had one more slide, of the whole cohort's mix."""
    prior = np.bincount(labels, minlength=classes) / len(labels)
    counts = {site: prior.copy() for site in {*sites, *at}}
    for site, label in zip(sites, labels, strict=True):
        if site is not None:
            counts[site][label] += 1
    return np.stack([counts[site] / counts[site].sum() for site in at])

"""Comparing each graph with PyTorch, from pixels to probabilities."""

import numpy as np
import torch
from numpy.typing import NDArray

from cattctl.aliases import Pixels
from cattctl.engine.backends import Runner
from cattctl.engine.backends.graphs import relative_error
from cattctl.engine.image_head import Row
from cattctl.errors import CattctlError
from cattctl.models.head import HeadModule
from cattctl.synthetic import draw_tissue

LIMITED = ("feature_error", "logit_error", "probability_error", "output_error")  # the limits apply to these
FLOAT_LIMIT = 1e-4
HALF_LIMIT = 1e-2
BAG_SIZES = (1, 7, 1000)
BATCH = 7  # not the size that was traced

Features = NDArray[np.float32]


def probe_tiles(size: int) -> Pixels:
    """Return two kinds of drawn tissue, and noise at full contrast, which overflows a CPU whose sums saturate."""
    rng = np.random.default_rng(0)
    noise = (255 * rng.integers(2, size=(size, size, 3))).astype(np.uint8)
    return np.stack([draw_tissue(rng, size, crowded=False), draw_tissue(rng, size, crowded=True), noise])


def probe_bag(head: HeadModule, tiles: int) -> Features:
    """Return a random bag with the mean and the deviation of the head's training features."""
    noise = np.random.default_rng(tiles).standard_normal((tiles, head.spec.width), np.float32)
    bag: Features = head.standardiser.mean.numpy() + head.standardiser.std.numpy() * noise
    return bag


def encode(encoder: Runner, tiles: Pixels) -> Features:
    """Return the features that a graph gives for some tiles."""
    batches = [tiles[start : start + BATCH] for start in range(0, len(tiles), BATCH)]
    return np.concatenate([encoder(batch)["features"] for batch in batches])


@torch.inference_mode()
def reference_features(encoder: torch.nn.Module, tiles: Pixels) -> Features:
    """Return the features that PyTorch gives for some tiles."""
    return torch.cat([encoder(batch) for batch in torch.from_numpy(tiles).split(BATCH)]).numpy()


def feature_parity(found: Features, expected: Features) -> dict[str, float]:
    """Return the relative error and the cosine of the worst row."""
    cosines = torch.cosine_similarity(torch.from_numpy(found).double(), torch.from_numpy(expected).double())
    return {"feature_error": relative_error(found, expected), "min_cosine": float(cosines.min())}


@torch.inference_mode()
def score_parity(graph: Runner, found: Features, head: HeadModule, expected: Features) -> dict[str, float]:
    """Compare the head's graph on the bag `found` with the head as it was trained on the bag `expected`."""
    outputs = graph(found)
    bag = torch.from_numpy(expected)
    logits = torch.cat([member.bag for member in head.member_logits(bag)]).numpy()
    if "score" not in outputs:
        return _score_figures(outputs["logits"], logits, outputs["probabilities"], head(bag).numpy())
    score = head(bag).numpy()
    return {
        "logit_error": relative_error(outputs["logits"], logits),
        "output_move": float(np.abs(outputs["score"] - score).max()),
        "output_error": relative_error(outputs["score"], score),
    }


def label_parity(found: Features, expected: Features, labels: int) -> dict[str, float]:
    """Compare the scores in two sets of an image model's rows."""
    ours = Row(found, labels)
    theirs = Row(expected, labels)
    return _score_figures(ours.logits, theirs.logits, ours.probabilities, theirs.probabilities)


def _score_figures(
    logits: Features, expected_logits: Features, probabilities: Features, expected_probabilities: Features
) -> dict[str, float]:
    """Return the errors of some scores. Logits show what a probability near 0 or 1 hides."""
    return {
        "logit_error": relative_error(logits, expected_logits),
        "logit_move": float(np.abs(logits - expected_logits).max()),
        "probability_error": float(np.abs(probabilities - expected_probabilities).max()),
    }


def head_parity(graph: Runner, head: HeadModule) -> dict[str, float]:
    """Return the worst errors of a head's graph over random bags of several sizes."""
    bags = [probe_bag(head, tiles) for tiles in BAG_SIZES]
    by_bag = [score_parity(graph, bag, head, bag) for bag in bags]
    return {name: float(np.max([figures[name] for figures in by_bag])) for name in by_bag[0]}


def shortfall(figures: dict[str, float], limit: float) -> str | None:
    """Say which figure is over the limit, if any is. NaN counts as over it."""
    for name in LIMITED:
        if name in figures and not figures[name] <= limit:
            return f"{name} is {figures[name]:.2g}, over {limit:g}"
    return None


def require_parity(graph_name: str, figures: dict[str, float]) -> None:
    """Raise CattctlError unless a float32 graph matches PyTorch."""
    if problem := shortfall(figures, FLOAT_LIMIT):
        raise CattctlError(f"The {graph_name} graph does not match PyTorch: {problem}. No bundle was written.")


def half_score_error(figures: dict[str, float]) -> float:
    """Return how far fp16 may move a probability: the limit, plus the most that its logits' moves can amount to.

    A regression or survival model's output has no link to flatten its move, which therefore counts in full.
    """
    return HALF_LIMIT + figures.get("logit_move", 0) / 2 + figures.get("output_move", 0)

"""Checking an encoder in bfloat16. It has the range of float32, so it needs no slides to set its scales."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cattctl.aliases import Array, Pixels
from cattctl.engine.backends import Runner
from cattctl.engine.image_head import Row
from cattctl.exporting.parity import Features, reference_features
from cattctl.odds import log_odds
from cattctl.synthetic import draw_tissue

LIMIT = 8e-2  # that of fp16, for three bits fewer
DRAWN_TILES = 16
MARGIN = 2  # on the largest shift, which is that of only a few tiles
LEAST_PROBABILITY = 1e-4  # nearer to 0 or 1, the logits are more exact


def simulated(model: nn.Module) -> Runner:
    """Return a runner that rounds the model's weights, and each layer's output, to bfloat16. It works on any CPU."""
    rounded = copy.deepcopy(model)
    for weight in rounded.parameters():
        weight.data = _rounded(weight.data)
    for layer in rounded.modules():
        layer.register_forward_hook(_round_output)

    def run(tiles: Array) -> dict[str, Array]:
        return {"features": reference_features(rounded, tiles)}

    return run


def drawn_tiles(size: int) -> Pixels:
    """Return tiles to measure on where the user has given none."""
    rng = np.random.default_rng(1)
    return np.stack([draw_tissue(rng, size, crowded=number % 2 == 1) for number in range(DRAWN_TILES)])


def bag_shift(head: Runner, found: Features, expected: Features) -> float:
    """Return the most that the log-odds or the score move: for each tile alone, for each pair of neighbours, and all.

    In a slide the tiles' errors partly cancel. In these bags they hardly can, and a pair also moves by its attention.
    """
    bags = [slice(start, start + size) for size in (1, 2) for start in range(len(found) - size + 1)]
    shifts = []
    for rows in [*bags, slice(None)]:
        ours = head(found[rows])
        theirs = head(expected[rows])
        if "score" in ours:
            shifts.append(np.abs(ours["score"] - theirs["score"]).max())
            continue
        moves = (ours["logits"] - theirs["logits"]).mean(0)  # over the members
        # Under a softmax, log-odds are differences of logits. DSMIL's strongest tile is only in the probabilities.
        odds = [log_odds(outputs["probabilities"], LEAST_PROBABILITY) for outputs in (ours, theirs)]
        shifts += [np.abs(moves).max(), np.ptp(moves), np.ptp(odds, axis=0).max()]
    return float(np.max(shifts))


def image_shift(found: Features, expected: Features, labels: int) -> float:
    """Return the most that any label's log-odds move, in two sets of an image model's rows."""
    return float(np.abs(Row(found, labels).logits - Row(expected, labels).logits).max())


def _round_output(_: nn.Module, __: Any, output: Any) -> Any:
    return _rounded(output) if isinstance(output, Tensor) and output.is_floating_point() else output


def _rounded(values: Tensor) -> Tensor:
    return values.to(torch.bfloat16).to(values.dtype)

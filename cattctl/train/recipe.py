"""How a head is trained: our default, and the CATT paper's settings."""

from dataclasses import dataclass, replace
from typing import Literal

ARCHITECTURES = ("dsmil-catt", "dsmil")


@dataclass(frozen=True)
class Recipe:
    members: int = 5
    epochs: int | None = None  # None suits the cohort
    dictionary_size: int | None = None  # None suits the cohort
    standardise: bool = True
    link: Literal["softmax", "sigmoid"] = "softmax"
    single_output: bool = False  # with two classes, one sigmoid for the second
    average: bool = True
    balance: bool = True  # add each class's log share to its logit in the loss
    orthogonal: bool = False
    batch: int = 16
    tile_dropout: float = 0.25
    feature_dropout: float = 0.5
    optimiser: Literal["adamw", "adam"] = "adamw"
    rate: float = 1e-3
    final_rate: float = 0.0
    decay: float = 0.05
    betas: tuple[float, float] = (0.9, 0.999)
    epsilon: float = 1e-8
    validate: bool = False  # hold out patients within each fit, to pick the epoch and the thresholds

    def epochs_for(self, slides: int) -> int:
        return self.epochs or min(30, max(15, 6000 // slides))

    def steps_an_epoch(self, slides: int) -> int:
        """A small cohort gets smaller batches, or it would be left with too few steps to learn."""
        return min(slides, max(6, -(-slides // self.batch)))


_PAPER = Recipe(
    members=1,
    epochs=50,
    standardise=False,
    link="sigmoid",
    average=False,
    balance=False,
    orthogonal=True,
    batch=1,
    tile_dropout=0.0,
    feature_dropout=0.0,
    optimiser="adam",
    rate=1e-4,
    final_rate=5e-6,
    decay=1e-4,
    validate=True,
)
PRESETS = {
    "tcga": replace(_PAPER, dictionary_size=32, betas=(0.9, 0.99), epsilon=1e-4),
    "camelyon16": replace(_PAPER, dictionary_size=16, betas=(0.9, 0.95), single_output=True),
}


def choose_recipe(architecture: str, preset: str | None, **overrides: int | None) -> Recipe:
    recipe = PRESETS[preset] if preset else Recipe()
    if preset and architecture == "dsmil":  # the paper tunes Adam only for the graft
        recipe = replace(recipe, betas=(0.5, 0.9), epsilon=1e-8)
    return replace(recipe, **{name: value for name, value in overrides.items() if value is not None})  # type: ignore[arg-type]

"""Which head is trained, and how: our default, and the CATT paper's settings."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

ARCHITECTURES = (
    *("mean", "max"),
    *("abmil", "abmil-catt", "abmil-ibmil"),
    *("dsmil", "dsmil-catt", "dsmil-ibmil"),
    *("transmil", "transmil-catt", "transmil-ibmil"),
)
DEFAULT_ARCHITECTURE = "dsmil-catt"
PRESETS = ("tcga", "camelyon16")
IBMIL_ENTRIES = 8
DSMIL_SAMPLE_TILES = 2048  # Only DSMIL scores single tiles, so only its samples can keep a small lesion.

# By default a member is shown about this many slides in all, within these numbers of epochs.
SLIDES_SHOWN = 6000
FEWEST_EPOCHS = 15
MOST_EPOCHS = 30
FEWEST_STEPS = 6  # in an epoch


@dataclass(frozen=True)
class Recipe:
    """The settings of a head and of its training. `run.json` records them under these names."""

    members: int = 5
    epochs: int | None = None  # None suits the cohort
    dictionary_size: int | None = None  # None suits the cohort
    combine: Literal["concat", "add", "sub"] = "concat"
    pool: Literal["host", "mean", "critical"] = "host"
    shared: bool = False  # CATT uses the aggregator's query and key maps
    standardise: bool = True
    link: Literal["softmax", "sigmoid", "identity"] = "softmax"
    single_output: bool = False  # with two classes, one sigmoid for the second
    average: bool = True  # the probabilities of DSMIL's two streams
    balance: bool = True  # add each class's log share to its logit in the loss
    orthogonal: bool = False  # the linear layers' first weights
    batch: int = 16
    tile_dropout: float = 0.25
    feature_dropout: float = 0.5
    sample_tiles: int = 0  # the most that a step takes of one bag. 0 takes them all
    optimiser: Literal["adamw", "adam", "lookahead"] = "adamw"
    rate: float = 1e-3
    final_rate: float = 0.0
    decay: float = 0.05
    betas: tuple[float, float] = (0.9, 0.999)
    epsilon: float = 1e-8
    validate: bool = False  # hold out patients within each fit, to pick the epoch and the thresholds

    def epochs_for(self, slides: int) -> int:
        """Return the number of epochs for a cohort of so many slides."""
        return self.epochs or min(MOST_EPOCHS, max(FEWEST_EPOCHS, SLIDES_SHOWN // slides))

    def steps_an_epoch(self, slides: int) -> int:
        """Return the number of batches. A small cohort gets smaller ones, or it would have too few steps to learn."""
        return min(slides, max(FEWEST_STEPS, math.ceil(slides / self.batch)))


_DEFAULT_BY_AGGREGATOR = {"dsmil": Recipe(sample_tiles=DSMIL_SAMPLE_TILES), "transmil": Recipe(members=1, rate=2e-4)}
_PAPER = Recipe(
    members=1,
    epochs=50,
    standardise=False,
    average=False,
    balance=False,
    batch=1,
    tile_dropout=0.0,
    feature_dropout=0.0,
    optimiser="adam",
    rate=2e-4,
    final_rate=5e-6,
    decay=1e-5,
    validate=True,
)
_PAPER_BY_AGGREGATOR = {
    "dsmil": replace(_PAPER, link="sigmoid", orthogonal=True, rate=1e-4, decay=1e-4, betas=(0.5, 0.9)),
    "transmil": replace(_PAPER, optimiser="lookahead"),
}
# What the paper changes for one data set and one architecture.
_PAPER_CHANGES: dict[tuple[str, str], dict[str, Any]] = {
    ("tcga", "dsmil-catt"): {"betas": (0.9, 0.99), "epsilon": 1e-4},
    ("tcga", "transmil-catt"): {"rate": 5e-5},
    ("camelyon16", "dsmil-catt"): {"betas": (0.9, 0.95)},
    ("camelyon16", "transmil-catt"): {"rate": 1e-4, "decay": 1e-8},
}
_PAPER_CATT_ENTRIES = {"tcga": 32, "camelyon16": 16}


def choose_recipe(architecture: str, preset: str | None, **changes: Any) -> Recipe:
    """Return the architecture's recipe, with each change that is not None."""
    if preset:
        recipe = _paper_recipe(architecture, preset)
    else:
        aggregator, _ = parts_of(architecture)
        recipe = _DEFAULT_BY_AGGREGATOR.get(aggregator, Recipe())
    return replace(recipe, **{name: value for name, value in changes.items() if value is not None})


def for_outcomes(recipe: Recipe) -> Recipe:
    """Return the recipe for regression or survival, whose head gives one score: the bag's."""
    return replace(recipe, link="identity", average=False, balance=False)


def parts_of(architecture: str) -> tuple[str, str]:
    """Return the architecture's aggregator, and its causal branch: "catt", "ibmil" or "" for none."""
    aggregator, _, branch = architecture.partition("-")
    return aggregator, branch


def unused_options(architecture: str) -> set[str]:
    """Return the options of `train` that mean nothing to this architecture."""
    _, branch = parts_of(architecture)
    if branch == "catt":
        return set()
    if branch == "ibmil":
        return {"combine", "pool", "parameters"}
    return {"combine", "pool", "parameters", "dictionary_size"}


def _paper_recipe(architecture: str, preset: str) -> Recipe:
    aggregator, branch = parts_of(architecture)
    entries = {"ibmil": IBMIL_ENTRIES, "catt": _PAPER_CATT_ENTRIES[preset]}
    return replace(
        _PAPER_BY_AGGREGATOR.get(aggregator, _PAPER),
        **_PAPER_CHANGES.get((preset, architecture), {}),
        dictionary_size=entries.get(branch),
        single_output=preset == "camelyon16" and aggregator == "dsmil",
    )

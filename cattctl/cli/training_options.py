"""The flags that `train` and `compare` share. Their choices, ranges and defaults are those of the library."""

from collections.abc import Callable, Mapping
from typing import Any

import click

from cattctl.cli import options
from cattctl.cli.table_options import survival_options, table_options
from cattctl.cohort.cases import failures
from cattctl.results import Reason
from cattctl.training.bags.recipe import DSMIL_SAMPLE_TILES, Recipe
from cattctl.training.options import CHOICES, DEFAULT_FOLDS, RANGES, Options

Decorator = Callable[[options.Command], options.Command]


def flag(name: str, help_text: str, default: object = None, **settings: Any) -> Decorator[Any]:
    """Return the flag for one of the library's options. `default` says what the library does without it."""
    if name in CHOICES:
        settings["type"] = click.Choice(CHOICES[name])
    if name in RANGES:
        settings["type"] = click.IntRange(*RANGES[name])
    if default is not None:
        help_text += f"  [default: {default}]"
    return click.option("--" + name.replace("_", "-"), help=help_text, **settings)


def head_options(*, multiple: bool) -> Decorator[Any]:
    """Return the flags that tell one head from another. `compare` lets each be repeated."""
    return options.together(
        flag(
            "dictionary_size",
            "The number of entries in CATT's or IBMIL's dictionary.",
            "32 for CATT, 8 for IBMIL, or fewer for a small cohort",
            multiple=multiple,
        ),
        flag("combine", "How CATT's vector is joined to the aggregator's.", "concat", multiple=multiple),
        flag(
            "pool",
            "How CATT weighs the tiles: by the aggregator's attention (host), equally (mean), "
            "or by taking only DSMIL's strongest tile (critical).",
            "host",
            multiple=multiple,
        ),
        flag(
            "parameters",
            "Whether CATT's attention has weight matrices of its own, or shares the aggregator's.",
            "separate",
            multiple=multiple,
        ),
        flag(
            "deconfound",
            "What to keep the model from learning: each site's mix of classes, the stain, or both.",
            "site, if the table has sites with several classes",
            multiple=multiple,
        ),
    )


cohort_options = options.together(
    flag("task", "What a slide model predicts: a class, a number, or the risk of an event.", Options.task),
    flag(
        "unit",
        "Learn from each slide alone, or from all of a patient's slides as one bag.",
        "slide, or patient for survival",
    ),
    table_options,
    survival_options,
    flag("folds", "The number of cross-validation folds. 0 fits only the final model.", DEFAULT_FOLDS),
    flag("group_by", "Keep the rows that share a value of this column in one fold.", "patient_id", metavar="COLUMN"),
    flag(
        "splits",
        "Use these splits in place of folds: CLAM's or STAMP's files, or a table of slide_id and fold. Repeatable.",
        type=options.FILE_OR_FOLDER,
        multiple=True,
    ),
    flag(
        "split_column",
        "The table's own column of train, val and test, or of folds. Give none to ignore such a column.",
        "split or fold",
        metavar="COLUMN",
    ),
    flag(
        "site_folds",
        "The number of extra folds that test the model on sites it has not seen. 0 turns them off.",
        "the same as --folds",
    ),
    flag("classes", "The classes in order, with the positive one last.", "sorted by name", metavar="A,B"),
    flag("epochs", "The number of passes over the training cases.", "for slides, 15 to 30 by the cohort's size"),
    flag("learning_rate", "The optimiser's learning rate, above 0 and at most 1.", "by --arch", type=float),
    flag("weight_decay", "For slides: the optimiser's weight decay.", Recipe.decay, type=float),
    flag(
        "dropout",
        "For slides: the share of a bag's features that each training step hides, from 0 to below 1.",
        Recipe.feature_dropout,
        type=float,
    ),
    flag(
        "sample_tiles",
        "For slides: the most tiles of one bag that a training step takes. 0 takes them all. Scoring takes every tile.",
        f"{DSMIL_SAMPLE_TILES} for DSMIL, or else 0",
    ),
    flag("members", "The number of models that a slide model's head averages.", "5, or 1 for TransMIL"),
    click.option(
        "--seed",
        type=click.IntRange(*RANGES["seed"]),
        default=Options.seed,
        help="The seed of the folds and of the training's random numbers.",
    ),
    flag(
        "cache",
        "Keep the features in this folder, which any runs may share.",
        "OUTPUT/features",
        type=options.OUTPUT_FOLDER,
    ),
    flag("overwrite", "Replace a finished run that has other settings or data.", is_flag=True),
    options.slide_mpp,
    options.runtime,
)


def fail_if_left_out(left_out: Mapping[str, Reason], cases: str) -> None:
    """Exit with status 1 if some of the table's `cases`, such as "slides", should have been used and were not."""
    if failed := failures(left_out):
        raise click.ClickException(f"The work is complete, but {len(failed)} of the table's {cases} were left out.")

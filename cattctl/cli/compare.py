"""`cattctl compare`."""

import json
from dataclasses import asdict, astuple
from typing import TYPE_CHECKING, Any, cast

import click

from cattctl.cli import options
from cattctl.cli.console import ProgressBar, print_table
from cattctl.cli.training_options import cohort_options, fail_if_left_out, flag, head_options
from cattctl.errors import require_extra
from cattctl.training.bags.recipe import ARCHITECTURES, DEFAULT_ARCHITECTURE, PRESETS
from cattctl.training.images import recipe as image_recipe

if TYPE_CHECKING:
    from cattctl.training.comparison_table import AnyRow
    from cattctl.training.images.compare import ImageRow

# The figure by which each task's settings are compared, and the one beside it.
FIGURES = {
    "classification": ("AUC", "Accuracy"),
    "regression": ("Pearson", "MAE"),
    "survival": ("C-index", "Members' share"),
}
IMAGE_HEADER = ["Setting", "mAP", "Difference (95% interval)", "Uncertain", "Seconds"]


@click.command()
@click.argument("labels", type=options.FILE)
@options.slides
@options.images
@click.option(
    "--output",
    "-o",
    type=options.OUTPUT_FOLDER,
    required=True,
    help="The folder for the table, and for a run of each setting and seed.",
)
@flag(
    "features",
    "A folder with a feature file for each slide, or one .npz of them all.",
    type=options.FILE_OR_FOLDER,
    multiple=True,
)
@flag("extractor", "For --slides: an encoder, named as for `train`.", "resnet18", metavar="NAME", multiple=True)
@flag("backbone", "For --images: a network that reads them.", "by --arch", metavar="NAME", multiple=True)
@flag(
    "arch",
    "An architecture to train. multilevel and the choices after it are for --images.",
    f"{DEFAULT_ARCHITECTURE}; with --images, {image_recipe.DEFAULT_ARCHITECTURE}",
    type=click.Choice(ARCHITECTURES + image_recipe.ARCHITECTURES),
    multiple=True,
)
@head_options(multiple=True)
@flag("seeds", "Train each setting with this many seeds, each with its own folds.", 1)
@flag("preset", "Use a published recipe, as for `train`.", type=click.Choice(PRESETS + image_recipe.PRESETS))
@flag("image_size", "For --images: the side to resize them to, in pixels.", image_recipe.DEFAULT_IMAGE_SIZE)
@options.as_json
@flag(
    "weights",
    "A file with an encoder's weights, in place of a download. With several encoders, give ENCODER=FILE for each.",
    metavar="FILE",
    multiple=True,
)
@options.tiles
@cohort_options
def compare(*, as_json: bool, **keywords: Any) -> None:
    """Train several settings over the same folds and seeds, and measure each against the first.

    Repeat any option from --features to --deconfound: every combination of their values is a setting.
    """
    require_extra("train", "A comparison")
    from cattctl.training.compare import compare as compare_settings

    with ProgressBar() as bar:
        comparison = compare_settings(**keywords, progress=bar)
    if as_json:
        click.echo(json.dumps([asdict(row) for row in comparison.rows]))
    elif keywords["images"]:
        print_table([IMAGE_HEADER, *map(_image_cells, cast("list[ImageRow]", comparison.rows))])
    else:
        header = _header(keywords["task"] or "classification")
        print_table([header, *map(_cells, cast("list[AnyRow]", comparison.rows))])
    fail_if_left_out(comparison.left_out, "images" if keywords["images"] else "slides")


def _difference(row: "AnyRow | ImageRow") -> str:
    return "" if row.low is None else f"{row.difference:+.3f} ({row.low:+.3f} to {row.high:+.3f})"


def _image_cells(row: "ImageRow") -> list[str]:
    mean = f"{row.map:.3f} ± {row.map_std:.3f}"
    return [row.setting, mean, _difference(row), f"{row.uncertain:.0%}", f"{row.seconds:.1f}"]


def _header(task: str) -> list[str]:
    main, second = FIGURES[task]
    return ["Setting", main, "Difference (95% interval)", second, f"{main}, sites held out", "Seconds"]


def _cells(row: "AnyRow") -> list[str]:
    from cattctl.evaluation.exhibits import with_interval

    _, mean, deviation, *_, second, at_new_sites, _ = astuple(row)  # each task names these after its own figures
    return [
        row.setting,
        "" if mean is None else f"{mean:.3f} ± {deviation:.3f}",
        _difference(row),
        with_interval(second, None),
        "" if at_new_sites is None else f"{at_new_sites:.3f}",
        f"{row.seconds:.1f}",
    ]

"""`cattctl train --images`."""

from pathlib import Path
from typing import Any

import click

from cattctl.cli import options
from cattctl.cli.console import ProgressBar, print_fields
from cattctl.cli.table_options import take_layout
from cattctl.errors import listed
from cattctl.train.images.recipe import ARCHITECTURES, DEFAULT_ARCHITECTURE, choose_recipe

# The options that belong to one architecture.
SWITCHES = {
    "multilevel": ("mode", "sample", "attention", "modulate", "class_tokens", "levels"),
    "ts-former": ("start_depth",),
    "ida": ("heavy",),
}
OWN = (
    "backbone",
    "freeze_backbone",
    "image_size",
    "learning_rate",
    *(name for names in SWITCHES.values() for name in names),
)
SHARED = (
    *("labels", "images", "output", "arch", "folds", "group_by", "splits", "classes", "epochs", "seed"),
    *("weights", "cache", "device", "batch_size", "threads"),
)

image_options = options.together(
    click.option(
        "--backbone", metavar="NAME", help="For --images: a timm model, or see the manual.  [default: by --arch]"
    ),
    click.option("--freeze-backbone", is_flag=True, default=None, help="Run it once, and train only the head."),
    click.option("--image-size", type=click.IntRange(32, 1024), help="In pixels.  [default: 224]"),
    click.option("--learning-rate", type=click.FloatRange(0, 1, min_open=True), help="[default: by --arch]"),
    click.option("--mode", type=click.Choice(["paper", "released"]), help="Of multilevel.  [default: paper]"),
    click.option(
        "--sample/--no-sample", default=None, help="Its sampling of the patches. Without it, there is no more."
    ),
    click.option("--attention/--no-attention", default=None, help="Its re-weighting."),
    click.option("--modulate/--no-modulate", default=None, help="Its variance modulation."),
    click.option("--class-tokens", type=click.Choice(["each", "single"]), help="Its class tokens.  [default: each]"),
    click.option("--levels", type=options.COUNT, help="How many of the last blocks it reads.  [default: all]"),
    click.option(
        "--start-depth", type=click.IntRange(min=0), help="The first block that ts-former reads.  [default: 4]"
    ),
    click.option("--heavy", is_flag=True, default=None, help="The heavy variant of ida."),
)


def train_images(given: dict[str, Any]) -> None:
    architecture, frozen = given["arch"] or DEFAULT_ARCHITECTURE, bool(given["freeze_backbone"])
    layout = take_layout(given, images=True)
    switches = _switches(architecture, given)
    import torch

    from cattctl.models.multilabel.backbone import default_backbone, find_backbone
    from cattctl.models.multilabel.model import pretrained_model
    from cattctl.models.multilabel.spec import ImageSpec
    from cattctl.train.cohort import files_checked_too, find_images
    from cattctl.train.images import training
    from cattctl.train.images.dataset import load_images
    from cattctl.train.images.table import read_image_table
    from cattctl.train.optimise import choose_device
    from cattctl.train.split_files import read_splits

    device, output = choose_device(given["device"]), Path(given["output"])
    if given["threads"]:
        torch.set_num_threads(given["threads"])
    named = [name.strip() for name in given["classes"].split(",")] if given["classes"] else []
    with files_checked_too(find_images, given["images"]):
        table = read_image_table(given["labels"], named, given["group_by"], layout)
    find_images(list(table.rows), given["images"])  # ids that clash are refused before any weights are fetched
    splits = read_splits(given["splits"], list(table.rows), layout.id_column)
    click.echo(f"The labels are {listed(table.labels)}.", err=True)
    if table.states_split and not given["splits"]:
        click.echo("The table's own split is not used. To use it, give the table to --splits as well.", err=True)
    backbone = find_backbone(given["backbone"] or default_backbone(architecture))[0]
    try:
        spec = ImageSpec(architecture, backbone, len(table.labels), given["image_size"] or 224, frozen, **switches)
    except ValueError as error:
        raise click.UsageError(f"{architecture} cannot be trained so: {error}.") from error
    choices = {"epochs": given["epochs"], "rate": given["learning_rate"], "batch": given["batch_size"]}
    study = training.Study(
        choose_recipe(architecture, spec.mode, frozen, **choices),
        5 if given["folds"] is None else given["folds"],
        splits,
        given["seed"],
        given["cache"],
    )
    start = pretrained_model(spec, given["weights"])
    with ProgressBar() as bar:
        summary = training.train(start, study, data := load_images(table, given["images"], bar), output, device, bar)
    click.echo(f"Trained {architecture} on {len(data.cases)} images, with {backbone}{', frozen' * frozen}.")
    print_fields((f"  {name}", f"{x['mean']:.3f} (deviation {x['std']:.3f})") for name, x in summary.items())
    click.echo(f"The report is {output / 'report.html'}")
    if data.left_out:
        raise click.ClickException(
            f"The work is complete, but {len(data.left_out)} of the table's images were left out."
        )


def _switches(architecture: str, given: dict[str, Any]) -> dict[str, Any]:
    """It refuses every option that would be ignored. A switch that is off takes with it those that need it."""
    if architecture not in ARCHITECTURES:
        raise click.UsageError(f"{architecture} is for slides. With --images, use {', '.join(ARCHITECTURES)}.")
    options.refuse("with --images", **{name: value for name, value in given.items() if name not in (*OWN, *SHARED)})
    others = (name for owner, names in SWITCHES.items() if owner != architecture for name in names)
    options.refuse(f"with {architecture}", **{name: given[name] for name in others})
    if not given["freeze_backbone"]:
        options.refuse("without --freeze-backbone", cache=given["cache"])
    if given["splits"]:
        options.refuse("with --splits", folds=given["folds"], group_by=given["group_by"])
    if given["folds"] == 1:
        raise click.UsageError("--folds must be 0, or at least 2.")
    chosen = {name: given[name] for name in SWITCHES.get(architecture, ()) if given[name] is not None}
    if chosen.get("sample") is False:
        options.refuse("with --no-sample", levels=given["levels"])
        return {"attention": False, "modulate": False} | chosen
    return {"modulate": False} | chosen if chosen.get("class_tokens") == "single" else chosen

"""`cattctl train`."""

from typing import TYPE_CHECKING, Any

import click

from cattctl.cli import options
from cattctl.cli.console import ProgressBar, print_fields
from cattctl.cli.training_options import cohort_options, fail_if_left_out, flag, head_options
from cattctl.errors import require_extra
from cattctl.training.bags import recipe as bag_recipe
from cattctl.training.images import recipe as image_recipe

if TYPE_CHECKING:
    from cattctl.runs import ImageRun, Run

image_options = options.together(
    flag("backbone", "For --images: the network that reads them, such as a timm model.", "by --arch", metavar="NAME"),
    flag("freeze_backbone", "For --images: train only the head. This is the default.", is_flag=True),
    flag(
        "fine_tune",
        "For --images: after the head, train the backbone too. "
        "The tuned model is kept only if it does clearly better in validation.",
        is_flag=True,
    ),
    flag("fine_tune_epochs", "For --fine-tune: its number of epochs.", image_recipe.FINE_TUNING.epochs),
    flag("fine_tune_rate", "For --fine-tune: its learning rate.", image_recipe.FINE_TUNING.rate, type=float),
    flag("image_size", "For --images: the side to resize them to, in pixels.", image_recipe.DEFAULT_IMAGE_SIZE),
    flag("mode", "For --arch multilevel: build the head as in its paper, or as in its authors' code.", "paper"),
    click.option(
        "--sample/--no-sample",
        default=None,
        help="For --arch multilevel: pool the patches of each block for each label. "
        "--no-sample also turns off re-weighting and modulation.",
    ),
    click.option(
        "--attention/--no-attention", default=None, help="For --arch multilevel: re-weight the pooled patches."
    ),
    click.option(
        "--modulate/--no-modulate", default=None, help="For --arch multilevel: damp the channels that vary most."
    ),
    flag("class_tokens", "For --arch multilevel: a class token for each label, or a single one for all.", "each"),
    flag("levels", "For --arch multilevel: read only this many of the backbone's last blocks.", "all"),
    flag("start_depth", "For --arch ts-former: the first of the backbone's blocks that it reads.", 4),
    flag(
        "heavy",
        "For --arch ida: re-weight with two full transformer layers, in place of one attention head.",
        is_flag=True,
    ),
)


@click.command()
@click.argument("labels", type=options.FILE)
@options.inputs
@options.images
@click.option("--output", "-o", type=options.OUTPUT_FOLDER, required=True, help="The run folder to write.")
@flag(
    "arch",
    "The model's architecture. multilevel and the choices after it are for --images.",
    f"{bag_recipe.DEFAULT_ARCHITECTURE}; with --images, {image_recipe.DEFAULT_ARCHITECTURE}",
    type=click.Choice(bag_recipe.ARCHITECTURES + image_recipe.ARCHITECTURES),
)
@flag(
    "preset",
    "Use a published recipe. tcga and camelyon16 are the CATT paper's for those data sets. "
    "With --images, paper is the recipe of the architecture's own paper.",
    type=click.Choice(bag_recipe.PRESETS + image_recipe.PRESETS),
)
@head_options(multiple=False)
@options.extractor
@cohort_options
@image_options
def train(**keywords: Any) -> None:
    """Cross-validate a model, and fit the final one. If it is interrupted, run it again to resume.

    LABELS is a table with the columns slide_id and label or, for --images, file and a 0/1 column for each label.
    With --task regression, the label is a number. With --task survival, a time and an event take its place.
    With --images, --weights are the backbone's, and --batch-size is the number of images in a training step.
    """
    require_extra("train", "Training")
    from cattctl.training.train import train as train_model

    with ProgressBar() as bar:
        run = train_model(**keywords, progress=bar)
    click.echo(_what_was_trained(run))
    print_fields((f"  {name}", text) for name, text in _figures(run).items())
    click.echo(f"The report is {run.path / 'report.html'}")
    fail_if_left_out(run.left_out, "images" if keywords["images"] else "slides")


def _what_was_trained(run: "Run") -> str:
    from cattctl.runs import ImageRun  # it needs PyTorch, which the command line does not load to start

    record = run.record
    if isinstance(record, ImageRun):
        return f"Trained {record.model.architecture} on {len(record.images)} images, with {_backbone_of(record)}."
    remedies = record.training["deconfound"]
    pooled = ", pooled by patient" if record.unit == "patient" else ""
    return f"Trained {record.head.architecture} on {len(record.learned)} slides{pooled}, with --deconfound {remedies}."


def _backbone_of(record: "ImageRun") -> str:
    """Name the final model's backbone, and say whether it learned."""
    name = record.model.backbone
    if "tuning" not in record.training:
        return f"{name}, frozen" if record.model.frozen else name
    verdict = record.training["tuning"]["final"]
    change = f"validation mAP went from {verdict['frozen_map']:.3f} to {verdict['tuned_map']:.3f}"
    if verdict["kept"]:
        return f"{name}, fine-tuned: {change}"
    return f"{name}, frozen: fine-tuning gave no clear gain ({change})"


def _figures(run: "Run") -> dict[str, str]:
    """Return each figure as it is printed. A single split has no deviation."""
    from cattctl.engine.bundle.rules import places_for

    figures = {}
    for name, figure in run.metrics.items():
        places = places_for([figure["mean"]])
        figures[name] = f"{figure['mean']:.{places}f}"
        if run.record.training["folds"] > 1:
            figures[name] += f" (deviation {figure['std']:.{places}f})"
    if run.auc_sites_held_out is not None:
        figures["auc, sites held out"] = f"{run.auc_sites_held_out:.3f}"
    if "members_share" in run.record.training:
        figures |= _outcome_figures(run)
    return figures


def _outcome_figures(run: "Run") -> dict[str, str]:
    """Return what a regression or survival run has beside its metrics."""
    from cattctl.runs import AUDIT, read_json

    audit = read_json(run.path / AUDIT)
    figures = {}
    if audit["sites_held_out"]:
        main = "pearson" if "mae" in run.metrics else "c_index"
        figures[f"{main}, sites held out"] = f"{audit['sites_held_out']['value']:.3f}"
    for baseline in audit["clinical"]:
        text = f"{baseline['alone']['value']:.3f} alone, {baseline['with_model']['value']:.3f} with the model"
        figures[f"c_index of {', '.join(baseline['columns'])}"] = text
    share = run.record.training["members_share"]
    figures["score"] = f"{share:.0%} from the aggregator, {1 - share:.0%} from a linear model of the mean features"
    return figures

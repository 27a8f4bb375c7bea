"""`cattctl import`."""

from typing import Any

import click

from cattctl.cli import options
from cattctl.cli.console import ProgressBar
from cattctl.errors import require_extra
from cattctl.training.options import CHOICES


@click.command("import")
@click.argument("checkpoint", type=options.FILE)
@click.option(
    "--classes",
    metavar="A,B",
    required=True,
    help="The classes, in the order of the checkpoint's outputs. A single output stands for the last of two.",
)
@click.option("--output", "-o", type=options.OUTPUT_FOLDER, required=True, help="The run folder to write.")
@click.option(
    "--thresholds",
    metavar="T,T",
    help="A threshold for each output, as your training code saved them.  [default: the likeliest class wins]",
)
@click.option(
    "--keep",
    type=click.Choice(CHOICES["keep"]),
    help="For TransMIL: first if it was trained with nystrom-attention 0.0.9, and otherwise last.",
)
@click.option(
    "--value-relu",
    is_flag=True,
    help="For DSMIL with a linear query: give this if it was trained with code from September 2022 or later.",
)
@click.option(
    "--average",
    is_flag=True,
    help="For DSMIL: it was trained with dsmil-wsi's --average. "
    "--thresholds are then for the sum of two probabilities, from 0 to 2.",
)
@options.extractor
@click.option("--overwrite", is_flag=True, help="Replace a finished run that has other settings or weights.")
def import_(**keywords: Any) -> None:
    """Turn a DSMIL, CLAM, MIL-Lab ABMIL or TransMIL checkpoint into a run folder, ready to export."""
    require_extra("train", "Importing a checkpoint")
    from cattctl.runs import SlideRun
    from cattctl.training.importing import import_checkpoint

    with ProgressBar() as bar:
        run = import_checkpoint(**keywords, progress=bar)
    record = run.record
    assert isinstance(record, SlideRun) and record.decision
    classes = ", ".join(record.decision.classes)
    click.echo(f"Imported {record.head.architecture}, on {record.head.width} features, for {classes}, into {run.path}")
    next_steps = "matched it with --check-slides and --check-predictions"
    if not record.fingerprint:
        next_steps = f"joined an --extractor to it, and {next_steps}"
    click.echo(f"Its results will be `review` until `cattctl export` has {next_steps}.", err=True)

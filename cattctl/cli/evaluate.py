"""`cattctl evaluate`."""

import json
import logging
from pathlib import Path
from typing import Any, get_args

import click

import cattctl
from cattctl.aliases import Unit
from cattctl.cli import options
from cattctl.cli.console import ProgressBar
from cattctl.cli.table_options import survival_options, table_options
from cattctl.cohort.cases import failures

log = logging.getLogger(__name__)


@click.command()
@click.argument("labels", type=options.FILE)
@click.option(
    "--model",
    "-m",
    type=options.BUNDLES,
    multiple=True,
    required=True,
    envvar="CATTCTL_MODEL",
    show_envvar=True,
    help="The bundle: a .catt file that `cattctl export` wrote. Give a second to measure both on the same cases, and "
    "to get their difference.",
)
@click.option(
    "--output",
    "-o",
    type=options.OUTPUT_FOLDER,
    help="Write a report here, with the predictions as CSV and each plot as an SVG file.",
)
@options.inputs
@options.images
@table_options
@survival_options
@click.option(
    "--unit",
    type=click.Choice(get_args(Unit)),
    help="Score each slide alone, or all of a patient's slides as one bag.  [default: as the model was trained]",
)
@click.option("--by", metavar="COLUMN", help="Also give the figures for each value of this column, such as a scanner.")
@click.option(
    "--recalibrate",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write a copy of the bundle to this file, calibrated on these slides.",
)
@click.option(
    "--include-training",
    is_flag=True,
    help="Also count the slides or images that the model learned from. They make its figures too high.",
)
@options.as_json
@options.slide_mpp
@options.runtime
@options.early_stop
def evaluate(labels: Path, as_json: bool, **settings: Any) -> None:
    """Measure a bundle against the label table LABELS, leaving out what it learned from."""
    # These need scikit-learn, which other commands should not have to wait for.
    from cattctl.cli.evaluation_text import print_evaluation
    from cattctl.evaluation.report import REPORT

    with ProgressBar() as bar:
        evaluation = cattctl.evaluate(labels, progress=bar, **settings)
    if as_json:
        click.echo(json.dumps(evaluation.to_dict()))
    else:
        print_evaluation(evaluation, settings["by"], early_stop=settings["early_stop"])
    if settings["output"]:
        log.info("The report is %s", settings["output"] / REPORT)
    if failures(evaluation.left_out):
        raise click.exceptions.Exit(1)

"""`cattctl export`."""

from pathlib import Path
from typing import Any, get_args

import click

from cattctl.aliases import Precision
from cattctl.cli import options
from cattctl.cli.console import ProgressBar, print_fields
from cattctl.engine.bundle.manifest import Target
from cattctl.engine.bundle.model_card import ModelCard
from cattctl.errors import require_extra


class _ExportCommand(click.Command):
    def parse_args(self, context: click.Context, arguments: list[str]) -> list[str]:
        """Read `--calibrate a b c`, which is what a shell makes of `*.svs`, as that option once for each."""
        spread: list[str] = []
        last_option = None
        for word in arguments:
            if word.startswith("-"):
                last_option = word
            elif last_option == "--calibrate" and spread[-1] != "--calibrate":
                spread.append("--calibrate")
            spread.append(word)
        return super().parse_args(context, spread)


@click.command(cls=_ExportCommand)
@click.argument("run", type=options.FOLDER, required=False)
@click.option(
    "--output", "-o", type=click.Path(dir_okay=False, path_type=Path), default="model.catt", help="The bundle to write."
)
@click.option(
    "--precision",
    type=click.Choice(get_args(Precision)),
    multiple=True,
    help="A precision to write the encoder in. Repeatable; fp32 is always written.  "
    "[default: each that suits a target and passes its checks]",
)
@click.option(
    "--target",
    type=click.Choice(get_args(Target)),
    multiple=True,
    default=["cpu"],
    help="What will run the bundle. Repeatable; every bundle runs on the CPU in fp32.",
)
@click.option(
    "--calibrate",
    type=options.FILE_OR_FOLDER,
    multiple=True,
    metavar="SLIDE...",
    help="The slides or images from which INT8 learns each layer's range of values.  [default: a sample of the run's]",
)
@click.option(
    "--check-slides",
    type=options.FOLDER,
    help="A folder of slides on which to show that the encoder made the model's training features.",
)
@click.option(
    "--check-features",
    type=options.FOLDER,
    help="The folder with the feature files of --check-slides.  [default: the run's, or those among the slides]",
)
@click.option(
    "--check-predictions",
    type=options.FILE,
    help="A table of what your own code predicted for --check-slides, with slide_id and p_<class> columns.",
)
@options.slide_mpp
@click.option(
    "--prevalence",
    multiple=True,
    metavar="CLASS=SHARE",
    help="How common a class is where the model will be used, such as tumour=0.05. Repeatable. "
    "It changes the probabilities, but no prediction.  [default: as in the training slides]",
)
@click.option(
    "--sensitivity",
    metavar="[CLASS=]SHARE",
    help="Set the threshold, on the out-of-fold predictions, so that this share of a class's patients is found, such "
    "as 0.95 or tumour=0.95.  [default: the classes weigh the same]",
)
@click.option(
    "--specificity",
    metavar="[CLASS=]SHARE",
    help="Set the threshold, on the out-of-fold predictions, so that this share of the patients without a class is "
    "cleared of it, such as 0.95 or tumour=0.95.",
)
@click.option("--name", help="The model's name in results.  [default: the bundle's file name]")
@click.option("--note", help="A notice to show whenever the model is loaded.")
@click.option(
    "--intended-use",
    help="What the model is for: the specimens, the stain, the question and the user. Each report states it.",
)
@options.threads
@click.option(
    "--encoder-from",
    type=options.FILE,
    metavar="BUNDLE",
    help="Take the encoder's graphs from this bundle, so that both models can share one pass over each slide.",
)
@options.extractor
def export(run: Path | None, **settings: Any) -> None:
    """Write a RUN as a bundle, which is the one file that scoring needs.

    With --extractor and no RUN, write an encoder that only makes features.
    """
    require_extra("train", "Exporting")
    from cattctl.exporting.export import export as export_bundle

    with ProgressBar() as bar:
        bundle = export_bundle(run, progress=bar, **settings)
    print_fields([("Wrote", bundle), *ModelCard.read(bundle).lines()])

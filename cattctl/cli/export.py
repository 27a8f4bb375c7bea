"""`cattctl export`."""

from itertools import takewhile
from pathlib import Path

import click

from cattctl.cli import options
from cattctl.cli.console import ProgressBar, print_fields
from cattctl.cli.info import manifest_fields
from cattctl.engine import slides
from cattctl.engine.manifest import Tiling
from cattctl.engine.result import Request


class _Export(click.Command):
    def parse_args(self, context: click.Context, arguments: list[str]) -> list[str]:
        """`--calibrate a b c`, as a shell's `*.svs` gives it, means the option once for each."""
        spread, rest = [], list(arguments)
        while rest:
            spread.append(rest.pop(0))
            if spread[-1] == "--calibrate" and (values := list(takewhile(lambda word: not word.startswith("-"), rest))):
                spread += [word for value in values for word in ("--calibrate", value)][1:]
                del rest[: len(values)]
        return super().parse_args(context, spread)


@click.command(cls=_Export)
@click.argument("run", type=options.FOLDER, required=False)
@click.option(
    "--output", "-o", type=click.Path(dir_okay=False, path_type=Path), default="model.catt", help="The bundle."
)
@click.option(
    "--precision",
    type=click.Choice(["fp32", "int8"]),
    multiple=True,
    help="Repeatable; fp32 is always written.  [default: fp32, and int8 if it passes]",
)
@click.option(
    "--target", type=click.Choice(["cpu"]), multiple=True, expose_value=False, help="What will run the graphs."
)
@click.option(
    "--calibrate",
    type=options.FILE_OR_FOLDER,
    multiple=True,
    metavar="SLIDE...",
    help="Slides that give INT8 its tiles.  [default: a sample of the run's]",
)
@options.slide_mpp
@click.option("--name", help="The model's name in results.  [default: the file's]")
@click.option("--note", help="A notice to show whenever the model is loaded.")
@options.extractor
def export(
    run: Path | None,
    output: Path,
    precision: tuple[str, ...],
    calibrate: tuple[Path, ...],
    slide_mpp: float | None,
    name: str | None,
    note: str | None,
    extractor: str | None,
    weights: Path | None,
    tile_size: int | None,
    mpp: float | None,
) -> None:
    """Seal a RUN as a bundle or, with --extractor alone, an encoder that only makes features."""
    if not (run or extractor):
        raise click.UsageError("Give a RUN folder, or --extractor NAME.")
    if not extractor:
        options.refuse("without --extractor: the run has its own", weights=weights, tile_size=tile_size, mpp=mpp)
    if not calibrate:
        options.refuse("without --calibrate", slide_mpp=slide_mpp)
    from cattctl.export import seal
    from cattctl.models.extractors import load_extractor
    from cattctl.runs import load_run

    trained = load_run(run).fingerprint if run else None
    tiling = trained.tiling if trained else Tiling()
    output.parent.mkdir(parents=True, exist_ok=True)
    requests = tuple(Request(path, slide_mpp=slide_mpp) for path in options.expand(calibrate, slides.SUFFIXES))
    with ProgressBar() as bar:
        settings = seal.Options(name or output.stem, precision, requests, note, bar)
        encoder = (
            (load_extractor(extractor, tile_size or tiling.size, weights), mpp or tiling.mpp) if extractor else None
        )
        if run:
            manifest = seal.export_run(run, output, settings, encoder)
        else:
            assert encoder
            manifest = seal.export_encoder(*encoder, output, settings)
    print_fields([("Wrote", output), *manifest_fields(manifest)])

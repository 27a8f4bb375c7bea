"""`cattctl infer` and `cattctl extract`."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from cattctl.cli import options
from cattctl.cli.console import ProgressBar
from cattctl.engine.engine import Engine
from cattctl.engine.result import Result

COLOURS = {"ok": "green", "review": "yellow", "rejected": "red", "error": "red"}


@click.command()
@click.argument("inputs", nargs=-1, required=True, type=options.ANY_PATH, metavar="INPUT...")
@options.model
@click.option("--output", "-o", type=options.OUTPUT_FOLDER, help="Write <slide>/result.json and heatmap.png here.")
@options.as_json
@options.slide_mpp
@options.runtime
def infer(
    inputs: tuple[Path, ...], model: Path, output: Path | None, as_json: bool, slide_mpp: float | None, **runtime: Any
) -> None:
    """Score slides, feature files, or folders of them."""
    paths = options.expand(inputs, features=True)
    with Engine(model, **runtime) as engine, ProgressBar() as bar:
        print_results(engine.infer_many(paths, slide_mpp=slide_mpp, output=output, progress=bar), bar, as_json)


@click.command()
@click.argument("inputs", nargs=-1, required=True, type=options.ANY_PATH, metavar="SLIDE...")
@options.model
@click.option("--output", "-o", type=options.OUTPUT_FOLDER, required=True, help="Write <slide>.h5 here.")
@options.as_json
@options.slide_mpp
@options.runtime
def extract(
    inputs: tuple[Path, ...], model: Path, output: Path, as_json: bool, slide_mpp: float | None, **runtime: Any
) -> None:
    """Write each slide's features. Files that are already current are kept."""
    paths = options.expand(inputs)
    with Engine(model, **options.float_unless_named(runtime)) as engine, ProgressBar() as bar:
        print_results(engine.extract_many(paths, output, slide_mpp=slide_mpp, progress=bar), bar, as_json)


def print_results(results: Iterable[Result], bar: ProgressBar, as_json: bool = False) -> None:
    failed = False
    for result in results:
        bar.clear()
        click.echo(json.dumps(result.to_dict()) if as_json else _describe(result))
        failed |= not result.succeeded
    if failed:
        raise click.exceptions.Exit(1)


def _describe(result: Result) -> str:
    runtime, status = result.runtime, click.style(result.status, COLOURS[result.status])
    call = f"{click.style(result.prediction, bold=True)}, " if result.prediction else ""
    lines = [f"{click.format_filename(result.slide)}: {call}{status}"]
    if result.probabilities:
        lines.append(", ".join(f"{name} {probability:.3f}" for name, probability in result.probabilities.items()))
    if result.succeeded:
        how = [
            f"{runtime.backend} {runtime.precision}",
            "a close call, scored again in float" if runtime.rescored else None,
            runtime.reader and f"{runtime.reader} reader",
        ]
        lines.append(f"{result.tiles:,} tiles in {result.seconds.total:.1f} s ({', '.join(filter(None, how))})")
    return "\n  ".join([*lines, *(f"{reason.code}: {reason.message}" for reason in result.reasons)])

"""`cattctl evaluate`."""

import json
from pathlib import Path
from typing import Any

import click

from cattctl.cli import options
from cattctl.cli.console import ProgressBar, print_fields
from cattctl.cli.table_options import read_cohort, table_options, take_layout
from cattctl.engine.bundle import Bundle
from cattctl.engine.engine import Engine
from cattctl.train.cohort import files_checked_too, find_images


@click.command()
@click.argument("labels", type=options.FILE)
@options.model
@options.inputs
@options.images
@table_options
@options.as_json
@options.slide_mpp
@options.runtime
def evaluate(
    labels: Path,
    model: Path,
    slides: Path | None,
    features: Path | None,
    images: Path | None,
    as_json: bool,
    slide_mpp: float | None,
    **runtime: Any,
) -> None:
    """Measure a bundle against a label table, such as the one that trains it."""
    layout = take_layout(runtime, bool(images))
    if images:
        options.refuse("with --images", slides=slides, features=features, slide_mpp=slide_mpp)
    else:
        options.require_one_input(slides, features)
    from cattctl.train import evaluate as of_slides
    from cattctl.train.images import evaluate as of_images
    from cattctl.train.images.table import read_image_table

    with Bundle(model) as bundle:  # an Engine may take minutes to build for a GPU, so the table is read first
        kind, decision = bundle.manifest.kind, bundle.manifest.decision
    if (kind == "image") != bool(images):
        raise click.UsageError(f"{model} needs {'--slides or --features' if images else '--images'}.")
    if images:
        with files_checked_too(find_images, images):
            table = read_image_table(labels, decision.classes if decision else (), layout=layout)
        cohort = find_images(list(table.rows), images).announced()
    else:
        _, cohort = read_cohort(labels, layout, slides, features, slide_mpp)
    with Engine(model, isolate=True, **runtime) as engine, ProgressBar() as bar:
        report = of_images.evaluate(engine, table, cohort, bar) if images else of_slides.evaluate(engine, cohort, bar)
    if as_json:
        click.echo(json.dumps(report))
    else:
        _print_report(report)
    if report["left_out"]:
        raise click.exceptions.Exit(1)


def _print_report(report: dict[str, Any]) -> None:
    counts = f"{report['review']} for review, {report['rescored']} scored again in float"
    fields = [
        (
            "slides" if "confusion" in report else "images",
            f"{report['scored']} scored ({counts}), {len(report['left_out'])} left out",
        )
    ]
    fields += [(name, f"{value:.3f}") for name, value in report.items() if isinstance(value, float)]
    for label, row in zip(report["classes"], report.get("confusion", ()), strict=False):
        calls = (f"{count} called {call}" for call, count in zip(report["classes"], row, strict=True))
        fields.append((f"label {label}", ", ".join(calls)))
    print_fields(fields)

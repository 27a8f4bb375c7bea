"""`cattctl extract`."""

from pathlib import Path
from typing import Any

import click

from cattctl.cli import machines, options, stores
from cattctl.cli.console import ProgressBar
from cattctl.cli.infer import is_batch, print_results, start_engine
from cattctl.cluster import shards
from cattctl.engine.panel import Panel
from cattctl.engine.search import requests_for


@click.command()
@click.argument("inputs", nargs=-1, required=True, type=stores.PATH_OR_URL, metavar="SLIDE...")
@options.model
@click.option("--output", "-o", type=options.OUTPUT_FOLDER, required=True, help="Write <slide>.h5 here.")
@options.as_json
@options.slide_mpp
@options.roi
@options.runtime
@options.isolation
@stores.download_options
@options.profile
@machines.options
def extract(
    inputs: tuple[Path | str, ...],
    model: Path,
    output: Path,
    as_json: bool,
    slide_mpp: float | None,
    roi: Path | None,
    isolate: bool | None,
    profile: bool,
    ray: str | None,
    shard: machines.Shard | None,
    **runtime: Any,
) -> None:
    """Write each slide's features. A file made from the same slide with the same settings is kept.

    A slide or a folder may also be an s3:// URL, or the URL of a DICOMweb series, study or archive.
    """
    runtime["stores"] = stores.take_stores(runtime)
    requests = requests_for(inputs, slide_mpp=slide_mpp, roi=roi, stores=runtime["stores"])
    if shard:
        requests = shards.shard(requests, *shard)
    runtime["isolate"] = is_batch(inputs) if isolate is None else isolate
    if runtime["precision"] == "auto":
        runtime["precision"] = "fp32"  # "auto" extracts in fp32 too, but would load INT8 for nothing
    with start_engine([model], runtime, ray=ray, profile=profile) as (engine, stdout), ProgressBar() as bar:
        assert not isinstance(engine, Panel)
        print_results(engine.extract_many(requests, output, progress=bar), bar, stdout, as_json=as_json)

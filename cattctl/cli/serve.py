"""`cattctl serve`."""

from pathlib import Path
from typing import Any

import click

from cattctl.cli import access_options, console, daemon, hl7_options, options, stores, viewing
from cattctl.errors import require_extra
from cattctl.service.delivery.destination import Destination


@click.command()
@click.option(
    "--model",
    "-m",
    "models",
    type=options.ANY_PATH,
    multiple=True,
    required=True,
    envvar="CATTCTL_MODEL",
    show_envvar=True,
    help="The bundle to score with. Repeat it for several: a client then chooses any by their files' names.",
)
@click.option(
    "--state",
    type=options.OUTPUT_FOLDER,
    default="cattctl-state",
    help="A private folder for the jobs, results, token and audit log.",
)
@click.option(
    "--root",
    "roots",
    type=options.FOLDER,
    multiple=True,
    help="Let clients name the slides under this folder by their paths. Repeat it for several.",
)
@click.option("--host", default="127.0.0.1", help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, help="The port to listen on. 0 takes a free one.")
@stores.serve_options
@access_options.group
@hl7_options.flags
@viewing.group
@click.option(
    "--max-queue",
    type=options.COUNT,
    default=100,
    help="The most unfinished jobs. Another is refused with status 429. Priority stat has 10 more places.",
)
@click.option(
    "--max-upload-mb",
    type=options.POSITIVE,
    default=8000,
    help="The largest upload, in megabytes. A larger one is refused with status 413.",
)
@click.option("--keep-days", type=options.POSITIVE, default=30, help="How long a finished job and its files are kept.")
@daemon.shared_options
def serve(
    models: tuple[Path, ...],
    state: Path,
    roots: tuple[Path, ...],
    max_queue: int,
    max_upload_mb: float,
    keep_days: float,
    keep_uploads: bool,
    open_slides: int,
    destinations: list[Destination],
    **settings: Any,
) -> None:
    """Keep bundles loaded, and score slides sent over HTTP or ordered by HL7."""
    require_extra("serve", "The HTTP service")
    from cattctl.service.http import server
    from cattctl.service.http.service import Settings

    access = access_options.take_access(state.resolve(), settings)
    hl7 = hl7_options.Hl7Flags.take(settings)
    destinations += hl7.destinations(access)
    real_roots = [root.resolve() for root in roots]
    settings["stores"] = stores.take_stores(settings, state.resolve())
    storage = Settings(
        state.resolve(),
        real_roots,
        max_queue,
        keep_days,
        destinations,
        keep_uploads=keep_uploads,
        open_slides=open_slides,
        stores=settings["stores"],
    )
    max_upload = round(max_upload_mb * 1e6)
    with console.timed_notices(), daemon.until_stopped():
        server.serve(models, storage, access, max_upload=max_upload, doors=hl7.doors(), **settings)

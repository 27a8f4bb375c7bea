"""`cattctl serve`."""

import logging
import os
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cattctl.cli import daemon, options
from cattctl.errors import CattctlError

if TYPE_CHECKING:
    from cattctl.service.callback import Callback

SERVE_EXTRA = "fastapi", "uvicorn", "prometheus_client"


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
    help="A bundle. Repeat it for several; clients choose by its file's name.",
)
@click.option(
    "--state", type=options.OUTPUT_FOLDER, default="cattctl-state", help="For jobs, results and the audit log."
)
@click.option("--root", "roots", type=options.FOLDER, multiple=True, help="Clients may name slides under this folder.")
@click.option("--host", default="127.0.0.1", help="Any but loopback needs a token.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, help="0 takes any that is free.")
@click.option("--token-file", type=options.FILE, help="Holds the token that clients must send. Or set CATTCTL_TOKEN.")
@click.option("--max-queue", type=options.COUNT, default=100, help="Unfinished jobs; more get 429.")
@click.option("--max-upload-mb", type=options.POSITIVE, default=8000, help="A larger upload gets 413.")
@click.option("--keep-days", type=options.POSITIVE, default=30, help="How long a finished job and its files are kept.")
@daemon.shared_options
def serve(
    models: tuple[Path, ...],
    state: Path,
    roots: tuple[Path, ...],
    host: str,
    port: int,
    token_file: Path | None,
    max_queue: int,
    max_upload_mb: float,
    keep_days: float,
    callback: "Callback | None",
    **runtime: Any,
) -> None:
    """Keep bundles loaded, and score slides sent over HTTP."""
    if missing := next((name for name in SERVE_EXTRA if not find_spec(name)), None):
        raise CattctlError(
            f'This command needs the serve extra ({missing} is missing). From the source: pip install ".[serve]"'
        )
    from cattctl.service import api, desk, scorer, server, store

    token = token_file.read_text(errors="replace").strip() if token_file else os.environ.get("CATTCTL_TOKEN")
    try:
        server.require_safe(host, token)
    except CattctlError as error:
        raise click.UsageError(str(error)) from error
    if len(bundles := {path.stem: path for path in models}) < len(models):
        raise click.UsageError("Two bundles have the same file name, so clients could not choose. Rename one.")
    settings = desk.Settings(state.resolve(), [root.resolve() for root in roots], max_queue, keep_days, callback)
    with (
        daemon.until_stopped(),
        closing(store.Store(settings.state / desk.DATABASE)) as jobs,
        scorer.loaded(bundles, **runtime) as engines,
        server.listen(host, port) as listener,
        (front := desk.Desk(jobs, engines, settings)).working(),
    ):
        logging.getLogger("cattctl.engine").setLevel(logging.ERROR)  # its notices name slides
        server.run(api.create_app(front, token, round(max_upload_mb * 1e6)), listener)

"""`cattctl serve`."""

import logging
import os
import re
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cattctl.cli import daemon, options
from cattctl.errors import CattctlError

if TYPE_CHECKING:
    from cattctl.service.callback import Callback

log = logging.getLogger(__name__)

SERVE_EXTRA = "fastapi", "uvicorn", "prometheus_client"
SHORTEST_TOKEN = 16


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
    "--state",
    type=options.OUTPUT_FOLDER,
    default="cattctl-state",
    help="A private folder for the jobs, results, token and audit log.",
)
@click.option("--root", "roots", type=options.FOLDER, multiple=True, help="Clients may name slides under this folder.")
@click.option("--host", default="127.0.0.1", help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, help="0 takes any that is free.")
@click.option(
    "--token-file",
    type=options.FILE,
    help="Holds the token that clients must send.  [default: CATTCTL_TOKEN, or else one is made in STATE/token]",
)
@click.option("--no-token", is_flag=True, help="Let every user of this machine submit slides and read results.")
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
    no_token: bool,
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

    if no_token:
        _require_no_token_is_safe(host, token_file)
    token = None if no_token else _given_token(token_file)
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
        if not token and not no_token:
            token = _stored_token(settings.state)
        logging.getLogger("cattctl.engine").setLevel(logging.ERROR)  # its notices name slides
        server.run(api.create_app(front, token, round(max_upload_mb * 1e6)), listener)


def _require_no_token_is_safe(host: str, token_file: Path | None) -> None:
    from cattctl.service.guard import is_loopback

    options.refuse("with --no-token", token_file=token_file)
    if not is_loopback(host):
        raise click.UsageError(f"Other machines could reach {host!r}, so --no-token cannot be used.")


def _given_token(token_file: Path | None) -> str | None:
    token = token_file.read_text(errors="replace").strip() if token_file else os.environ.get("CATTCTL_TOKEN")
    if token is not None:
        _require_strong(token, str(token_file or "CATTCTL_TOKEN"))
    return token


def _stored_token(folder: Path) -> str:
    from cattctl.service.state import TOKEN, own_token

    token = own_token(folder)
    _require_strong(token, str(folder / TOKEN))
    log.info("Clients must send the token that is in %s", folder / TOKEN)
    return token


def _require_strong(token: str, source: str) -> None:
    if not re.fullmatch(rf"[!-~]{{{SHORTEST_TOKEN},}}", token):
        raise click.UsageError(
            f"The token in {source} must be at least {SHORTEST_TOKEN} ASCII characters, with no spaces."
        )

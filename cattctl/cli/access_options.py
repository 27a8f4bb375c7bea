"""The options of `serve` that say who may use it."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import click

from cattctl.cli import options
from cattctl.errors import UsageError

if TYPE_CHECKING:
    from cattctl.service.http.access import Access

PUBLIC_URL = r"https?://([\w.-]+|\[[0-9a-fA-F:]+\])(:\d+)?(/[\w.%/-]*)?"

group = options.together(
    click.option(
        "--token-file",
        type=options.FILE,
        help="A file of the tokens that clients may send, with NAME TOKEN on each line. A change needs no restart.  "
        "[default: CATTCTL_TOKEN, or else one is made in STATE/token]",
    ),
    click.option("--no-token", is_flag=True, help="Let every user of this machine submit slides and read results."),
    click.option(
        "--public-url",
        metavar="URL",
        help="Where browsers reach the server, such as https://lab.example/cattctl. Links to reports start with it.",
    ),
    click.option("--link-days", type=options.POSITIVE, default=7, help="How long a link to a report lasts, at most."),
)


def take_access(state: Path, settings: dict[str, Any]) -> "Access":
    """Remove this group's options from the command's settings, and return the access that they ask for."""
    from cattctl.service.http.access import Access
    from cattctl.service.http.passes import LONGEST_DAYS
    from cattctl.service.http.tokens import Tokens

    token_file = settings.pop("token_file")
    no_token = settings.pop("no_token")
    public_url = _checked_url(settings.pop("public_url"), no_token)
    link_days = settings.pop("link_days")
    if link_days > LONGEST_DAYS:
        raise UsageError(f"--link-days may be at most {LONGEST_DAYS}.")
    if no_token:
        if token_file:
            raise UsageError("--token-file cannot be used with --no-token.")
        return Access(state, None, public_url, link_days)
    tokens = Tokens()
    if token_file:
        tokens.follow(token_file)
    elif "CATTCTL_TOKEN" in os.environ:
        tokens.load(os.environ["CATTCTL_TOKEN"], "CATTCTL_TOKEN")
    return Access(state, tokens, public_url, link_days)


def _checked_url(url: str | None, no_token: bool) -> str | None:
    from cattctl.service.http.guard import is_loopback

    if url is None:
        return None
    if not re.fullmatch(PUBLIC_URL, url, re.ASCII):
        raise UsageError("--public-url must be like https://lab.example/cattctl, with no password or query in it.")
    if no_token and not is_loopback(urlsplit(url).hostname or ""):
        raise UsageError("Other machines could reach --public-url, so a token is needed. Leave out --no-token.")
    return url.rstrip("/")

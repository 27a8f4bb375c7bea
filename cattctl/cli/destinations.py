"""The flags of `serve` and `watch` that say where results are sent."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cattctl.cli import options
from cattctl.errors import UsageError, require_extra

if TYPE_CHECKING:
    from cattctl.service.delivery.destination import Destination

_flags = options.together(
    click.option("--callback", metavar="URL", help="Post each result to this URL, again and again until it is taken."),
    click.option(
        "--stow",
        metavar="URL",
        help="Send each DICOM slide's report and map to the DICOMweb archive with this base URL.",
    ),
    click.option(
        "--c-store",
        metavar="TITLE@HOST:PORT",
        help="Send each DICOM slide's report and map to this archive by C-STORE.",
    ),
    click.option("--ae-title", default="CATTCTL", help="Our own AE title, for --c-store."),
    click.option(
        "--c-store-ca",
        type=options.FILE,
        help="Use TLS for --c-store, and trust the certificates in this PEM file.",
    ),
    click.option(
        "--c-store-cert",
        type=options.FILE,
        help="A PEM file with our own certificate and its key, if the archive asks for one.",
    ),
)


def destination_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the flags, and give the command a list of `destinations` in their place."""

    @functools.wraps(command)
    def with_destinations(
        callback: str | None,
        stow: str | None,
        c_store: str | None,
        ae_title: str,
        c_store_ca: Path | None,
        c_store_cert: Path | None,
        **others: Any,
    ) -> None:
        destinations = []
        if callback is not None:
            destinations.append(_callback(callback))
        if stow is not None:
            destinations.append(_stow(stow))
        if c_store is not None:
            destinations.append(_c_store(c_store, ae_title, c_store_ca, c_store_cert))
        elif c_store_ca or c_store_cert:
            raise UsageError("--c-store-ca and --c-store-cert need --c-store.")
        command(destinations=destinations, **others)

    return _flags(with_destinations)


def _callback(url: str) -> "Destination":
    from cattctl.service.delivery.callback import Callback

    return Callback(url, os.environ.get("CATTCTL_CALLBACK_TOKEN"))


def _stow(url: str) -> "Destination":
    require_extra("archive", "Sending results by STOW-RS")
    from cattctl.service.delivery.stow import Stow

    return Stow(url)


def _c_store(address: str, own_title: str, ca: Path | None, certificate: Path | None) -> "Destination":
    require_extra("archive", "Sending results by C-STORE")
    from cattctl.service.delivery.c_store import CStore

    return CStore(address, own_title, ca, certificate)

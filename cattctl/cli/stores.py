"""The options for slides in an S3 bucket or a DICOMweb archive."""

from pathlib import Path
from typing import Any

import click

from cattctl.cli import options
from cattctl.engine.stores.address import is_url
from cattctl.engine.stores.stores import BUDGET_GB, Stores


class _PathOrUrl(click.Path):
    """A path, or a URL, which stays text because `Path` would drop one of its slashes."""

    def convert(self, value: Any, parameter: click.Parameter | None, context: click.Context | None) -> Any:
        return value if is_url(value) else super().convert(value, parameter, context)


PATH_OR_URL = _PathOrUrl(path_type=Path, readable=False)
FOLDER_OR_URL = _PathOrUrl(exists=True, file_okay=False, path_type=Path)

download_options = options.together(
    click.option(
        "--download-dir",
        type=options.OUTPUT_FOLDER,
        help="Where slides from S3 or DICOMweb are kept while they are read.  "
        "[default: downloads, in the state folder or else in cattctl's cache]",
    ),
    click.option(
        "--download-gb",
        type=options.POSITIVE,
        default=BUDGET_GB,
        help="The most gigabytes that those slides may take together. A larger slide is rejected.",
    ),
)
serve_options = options.together(
    click.option(
        "--store",
        "store_urls",
        metavar="URL",
        multiple=True,
        help="Let clients name the slides under this s3://bucket/prefix, or in the DICOMweb archive with this base "
        "URL. Repeat it for several.",
    ),
    download_options,
)


def take_stores(settings: dict[str, Any], state: Path | None = None) -> Stores:
    """Remove these options from a command's settings, and return the stores that they describe."""
    folder = settings.pop("download_dir") or (state and state / "downloads")
    return Stores(settings.pop("store_urls", None), folder=folder, budget_gb=settings.pop("download_gb"))

"""`cattctl watch`."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from cattctl.cli import console, daemon, options
from cattctl.cli.stores import FOLDER_OR_URL, download_options, take_stores
from cattctl.service.watch.external_ids import ExternalIds, parse_pattern
from cattctl.service.watch.rules import Rule


def _parse_rules(_context: click.Context, _parameter: click.Parameter, given: tuple[str, ...]) -> list[Rule]:
    rules = []
    for text in given:
        pattern, _, bundle = text.rpartition("=")
        if not pattern:
            raise click.BadParameter("use PATTERN=BUNDLE, such as 'lung/*=lung.catt'.")
        rules.append(Rule(pattern, bundle))
    return rules


@click.command()
@click.argument("place", type=FOLDER_OR_URL, metavar="DIR|URL")
@click.option("--output", "-o", type=options.OUTPUT_FOLDER, required=True, help="Write a folder for each slide here.")
@click.option(
    "--model",
    "-m",
    "models",
    type=options.BUNDLES,
    multiple=True,
    envvar="CATTCTL_MODEL",
    show_envvar=True,
    help="The bundle for the slides that match no --rule. Repeat it for several, whose results then go in "
    "OUTPUT/<slide>/<model>/.",
)
@click.option(
    "--rule",
    "rules",
    multiple=True,
    metavar="PATTERN=BUNDLE",
    callback=_parse_rules,
    help="Score the slides whose paths below DIR match PATTERN with BUNDLE, or leave them alone if BUNDLE is empty. "
    "In a DICOMweb archive, PATTERN is matched against ACCESSION/DESCRIPTION. "
    "Repeat it for several rules: the first that matches counts, with any others of the same PATTERN.",
)
@click.option(
    "--settle",
    type=options.POSITIVE,
    default=60,
    help="Seconds that a slide's files must stay unchanged before it is scored.",
)
@click.option(
    "--poll",
    type=options.POSITIVE,
    help="Seconds between two looks. A store that is slow to list is asked less often.  [default: --settle / 4]",
)
@click.option(
    "--since",
    type=click.DateTime(["%Y-%m-%d"]),
    metavar="YYYY-MM-DD",
    help="Leave alone the slides from before this day.",
)
@click.option(
    "--id-pattern",
    metavar="REGEX",
    help=r"Take each slide's external_id from its file's name. REGEX must match the whole name, and have the id in "
    r"parentheses, as in '(S\d+-\d+)_.*'.",
)
@click.option(
    "--id-from-accession",
    is_flag=True,
    help="Take each DICOM slide's external_id from its accession number. This comes before --id-pattern.",
)
@click.option(
    "--state",
    type=options.OUTPUT_FOLDER,
    help="A private folder for the jobs and the audit log.  [default: OUTPUT/.cattctl]",
)
@download_options
@options.slide_mpp
@daemon.shared_options
def watch(
    place: Path | str,
    output: Path,
    models: tuple[Path, ...],
    rules: list[Rule],
    settle: float,
    poll: float | None,
    state: Path | None,
    since: datetime | None,
    id_pattern: str | None,
    id_from_accession: bool,
    slide_mpp: float | None,
    **others: Any,
) -> None:
    """Score each new slide in a folder, a bucket or an archive, once it is whole.

    URL is s3://bucket/prefix, or the base URL of a DICOMweb archive.
    """
    from cattctl.service.watch import polling, watcher

    # With rules, a variable that was set for `infer` must not catch the slides of every other organ.
    is_named = click.get_current_context().get_parameter_source("models") is ParameterSource.COMMANDLINE
    if is_named or not rules:
        rules += [Rule("*", str(model)) for model in models]
    ids = ExternalIds(None if id_pattern is None else parse_pattern(id_pattern), id_from_accession)
    settings = watcher.Settings(rules, settle, poll, since.date() if since else None, ids, slide_mpp)
    state = state or output / ".cattctl"
    others["store_urls"] = [place] if isinstance(place, str) else []
    stores = take_stores(others, state)
    with console.timed_notices(), daemon.until_stopped():
        polling.watch(place, output, settings, report=_print_job, state=state, stores=stores, **others)


def _print_job(job: dict[str, Any]) -> None:
    click.echo(json.dumps(job))

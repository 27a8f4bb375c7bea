"""`cattctl watch`."""

import json
import logging
import time
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from cattctl.cli import daemon, options
from cattctl.service.rules import Rule

if TYPE_CHECKING:
    from cattctl.service.callback import Callback

log = logging.getLogger(__name__)


def _rules(_context: click.Context, _parameter: click.Parameter, given: tuple[str, ...]) -> list[Rule]:
    rules = [Rule(*text.rpartition("=")[::2]) for text in given]
    if not all(rule.pattern for rule in rules):
        raise click.BadParameter("use PATTERN=BUNDLE, such as 'lung/*=lung.catt'.")
    return rules


def _require_reachable(rules: list[Rule]) -> None:
    """Refuse a bundle that an earlier rule would keep every slide from."""
    taken = set[str]()
    for rule in rules:
        pattern = rule.pattern.casefold()
        if rule.bundle and taken & {pattern, "*"}:
            raise click.UsageError(f"No slide would get {rule.bundle}, since an earlier rule takes all of its slides.")
        taken.add(pattern)


@click.command()
@click.argument("folder", type=options.FOLDER, metavar="DIR")
@click.option("--output", "-o", type=options.OUTPUT_FOLDER, required=True, help="Write a folder for each slide here.")
@click.option(
    "--model",
    "-m",
    type=options.ANY_PATH,
    envvar="CATTCTL_MODEL",
    show_envvar=True,
    help="The one bundle for slides that match no rule.",
)
@click.option(
    "--rule",
    "rules",
    multiple=True,
    metavar="PATTERN=BUNDLE",
    callback=_rules,
    help="The first to match a slide's path below DIR gives its bundle. With no BUNDLE, the slide is left.",
)
@click.option("--settle", type=options.POSITIVE, default=60, help="Seconds that a slide's files must be unchanged.")
@click.option("--state", type=options.OUTPUT_FOLDER, help="For jobs and the audit log.  [default: OUTPUT/.cattctl]")
@options.slide_mpp
@daemon.shared_options
def watch(
    folder: Path,
    output: Path,
    model: Path | None,
    rules: list[Rule],
    settle: float,
    state: Path | None,
    slide_mpp: float | None,
    callback: "Callback | None",
    **runtime: Any,
) -> None:
    """Score each slide that a scanner writes to a folder, once it is whole."""
    from cattctl.service import loop, scorer, store, watcher

    # With rules, a variable that was set for `infer` must not catch the slides of every other organ.
    is_named = click.get_current_context().get_parameter_source("model") is ParameterSource.COMMANDLINE
    rules += [Rule("*", str(model))] if model and (is_named or not rules) else []
    _require_reachable(rules)
    if not (bundles := {rule.bundle: Path(rule.bundle).expanduser() for rule in rules if rule.bundle}):
        raise click.UsageError("Give --model, or a --rule with a bundle.")
    if (folder := folder.resolve()).is_relative_to(output := output.resolve()):
        raise click.UsageError("The watched folder cannot be the output folder, or lie in it.")
    with (
        daemon.until_stopped(),
        closing(store.Store((state or output / ".cattctl") / watcher.DATABASE)) as jobs,
        scorer.loaded(bundles, **runtime) as engines,
    ):
        if others := [name for name, engine in engines.items() if engine.kind != "slide"]:
            raise click.UsageError(f"The watcher scores slides, and {others[0]} is not a bundle for slides.")
        eyes = watcher.Watcher(jobs, scorer.Scorer(engines, folder, output), rules, settle, _print, callback, slide_mpp)
        with eyes.runner, loop.Loop("Looking for slides", eyes.look, rest=settle / 4):
            log.info("Watching %r.", str(folder))
            while True:
                time.sleep(0.2)  # a signal that lands on another thread does not end a sleep


def _print(job: dict[str, Any]) -> None:
    click.echo(json.dumps(job))

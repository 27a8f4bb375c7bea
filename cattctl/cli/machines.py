"""The options that spread a cohort over many machines."""

import re

import click

from cattctl.cli.options import together

Shard = tuple[int, int]


def _shard(_context: click.Context, _parameter: click.Parameter, value: str | None) -> Shard | None:
    if value is None:
        return None
    parts = re.fullmatch(r"(\d{1,9})/([1-9]\d{0,8})", value)
    if not parts or int(parts[1]) > int(parts[2]):
        raise click.BadParameter("give I/N, with I from 1 to N, or from 0 to N - 1.")
    return int(parts[1]), int(parts[2])


options = together(
    click.option("--ray", metavar="ADDRESS", help="Work on the Ray cluster at HOST:PORT, or auto."),
    click.option("--shard", metavar="I/N", callback=_shard, help="Take only the Ith of N parts of the inputs."),
)

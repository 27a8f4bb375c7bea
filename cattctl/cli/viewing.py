"""The options of `serve` for zooming from a report to the cells."""

import click

from cattctl.cli import options

group = options.together(
    click.option(
        "--keep-uploads",
        is_flag=True,
        help="Keep each uploaded slide for as long as its job, so that its report can zoom to the cells.  "
        "[default: it is deleted once it is scored]",
    ),
    click.option(
        "--open-slides",
        type=options.COUNT,
        default=8,
        help="The most slides that reports may be zooming into at once. Each takes a process.",
    ),
)

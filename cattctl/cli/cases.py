"""What `cattctl infer --cases` adds to the command."""

from collections.abc import Sequence
from pathlib import Path

import click

import cattctl
from cattctl.cli import machines, options
from cattctl.cluster import shards
from cattctl.errors import UsageError, refuse_settings
from cattctl.results import CaseRequest, Request

case_options = options.together(
    click.option(
        "--cases",
        type=options.FILE,
        metavar="TABLE",
        help="Pool the slides of each patient or case, and give one result for each. TABLE has a row for each slide, "
        "with slide_id and case_id or patient_id. The slides are among the INPUTs, or else beside the table.",
    ),
    click.option("--id-column", metavar="COLUMN", help="That table's column of file names.  [default: slide_id]"),
    click.option(
        "--case-column",
        metavar="COLUMN",
        help="That table's column of cases.  [default: case_id, patient_id or the like]",
    ),
)


def cases_to_score(
    table: Path | None,
    inputs: Sequence[Path | str],
    id_column: str | None,
    case_column: str | None,
    shard: machines.Shard | None,
) -> list[CaseRequest] | None:
    """Return the table's cases that fall to this shard, or None if no table was given."""
    if table is None:
        refuse_settings("without --cases", id_column=id_column, case_column=case_column)
        if not inputs:
            raise UsageError("Missing argument 'INPUT...'. Give slides, feature files, images or folders of them.")
        return None
    cases = cattctl.read_cases(table, *inputs, id_column=id_column, case_column=case_column)
    if shard is None:
        return cases
    ours = {request.name for request in shards.shard([Request("", name=case.name) for case in cases], *shard)}
    return [case for case in cases if case.name in ours]

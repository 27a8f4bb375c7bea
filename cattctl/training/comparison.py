"""What the comparisons of slide models and of image models share."""

from collections.abc import Collection, Sequence
from dataclasses import astuple, fields
from pathlib import Path
from typing import Any

from cattctl.csv_files import csv_text
from cattctl.errors import UsageError
from cattctl.files import write_text
from cattctl.training.options import Options, named
from cattctl.training.overwriting import COMPARISON, SEED_SUFFIX


def require_comparable(settings: Sequence[Options]) -> None:
    """Raise `UsageError` unless there are several settings, and folds to compare them on."""
    if len(settings) < 2:
        raise UsageError("There is only one setting. Give an option several values, such as two architectures.")
    if settings[0].folds == 0:
        raise UsageError(f"A comparison needs folds, so {named('folds')} cannot be 0.")


def plan_folders(names: Collection[str], options: Options, seed_count: int) -> dict[Path, tuple[str, int]]:
    """Return each run's folder, with its setting's name and its seed, in the order of training.

    The settings take turns, so that a slow hour does not fall on one of them.
    """
    planned = {}
    for seed in range(options.seed, options.seed + seed_count):
        for name in names:
            folder = name if seed == options.seed else f"{name}{SEED_SUFFIX}{seed}"
            planned[options.output / folder] = (name, seed)
    return planned


def write_table(output: Path, rows: Sequence[Any]) -> None:
    """Write `comparison.csv`. Each row is a dataclass, whose fields are the columns."""
    header = [field.name for field in fields(rows[0])]
    write_text(output / COMPARISON, csv_text([header, *map(astuple, rows)]))

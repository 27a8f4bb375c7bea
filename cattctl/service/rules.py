"""Which bundle a watched slide gets."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple


class Rule(NamedTuple):
    pattern: str
    bundle: str  # empty to leave the slide


def bundle_for(slide: Path, rules: Sequence[Rule]) -> str:
    """The first rule that matches its path below the watched folder. Case is ignored, as scanners' shares ignore it."""
    text = slide.as_posix().casefold()
    return next((rule.bundle for rule in rules if fnmatchcase(text, rule.pattern.casefold())), "")

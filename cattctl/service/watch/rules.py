"""Which bundles a watched slide gets."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from cattctl import UsageError


class Rule(NamedTuple):
    """A pattern for a slide's path below the watched folder. Case is ignored, as scanners' shares ignore it."""

    pattern: str
    bundle: str  # empty to leave the slide alone


def bundles_for(label: str, rules: Sequence[Rule]) -> list[str]:
    """Return the bundles of the first pattern that matches a slide's label."""
    text = label.casefold()
    return next((bundles for pattern, bundles in by_pattern(rules).items() if fnmatchcase(text, pattern)), [])


def by_pattern(rules: Sequence[Rule]) -> dict[str, list[str]]:
    """Return the bundles of each pattern, in order. Refuse one that an earlier rule would keep every slide from."""
    found: dict[str, list[str]] = {}
    for rule in rules:
        pattern = rule.pattern.casefold()
        is_left_alone = found.get(pattern) == []
        follows_all = "*" in found and pattern != "*"
        if rule.bundle and (is_left_alone or follows_all):
            raise UsageError(f"No slide would get {rule.bundle}, since an earlier rule takes all of its slides.")
        bundles = found.setdefault(pattern, [])
        if rule.bundle and rule.bundle not in bundles:
            bundles.append(rule.bundle)
    return found


def bundles_of(rules: Sequence[Rule]) -> dict[str, Path]:
    """Return the files of the rules' bundles."""
    files = {bundle: Path(bundle).expanduser() for bundles in by_pattern(rules).values() for bundle in bundles}
    if not files:
        raise UsageError("No bundle is named. Give --model, or a --rule with a bundle.")
    return files


def folder_names(bundles: Sequence[str]) -> dict[str, str]:
    """Return the name of each bundle's folder, for a slide that gets several."""
    names = {bundle: Path(bundle).stem for bundle in bundles}
    if len(set(names.values())) < len(names):
        raise UsageError(f"Two of {', '.join(bundles)} have one name, so their results would be confused. Rename one.")
    return names

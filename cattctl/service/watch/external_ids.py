"""Where a watched slide's `external_id` comes from. A wrong one would give its result to another patient."""

import re
from dataclasses import dataclass
from pathlib import Path

from cattctl import UsageError

LONGEST = 200  # characters, as in the service
NOT_UNICODE = re.compile(r"[\ud800-\udfff]")  # what stands for a byte of a name that could not be decoded


@dataclass(frozen=True)
class ExternalIds:
    """Takes a slide's id from its accession number if that is asked for and there is one, and else from its name."""

    pattern: re.Pattern[str] | None = None
    from_accession: bool = False

    def id_for(self, path: Path, accession: str | None) -> str | None:
        """Return the id of the slide at this path below the watched place, or None if it has none."""
        if self.from_accession and accession:
            return accession
        if self.pattern is None:
            return None
        text = path.as_posix() if "/" in self.pattern.pattern else path.name
        # The whole text must match, or a pattern for four digits would take the first four of five.
        match = self.pattern.fullmatch(text)
        found = match[1] if match else None
        if not found or len(found) > LONGEST or NOT_UNICODE.search(found):
            return None
        return found

    @property
    def why_missing(self) -> str | None:
        """Say why a slide has no id, or return None if no slide is meant to have one."""
        causes = []
        if self.from_accession:
            causes.append("it has no accession number")
        if self.pattern:
            causes.append("--id-pattern finds no id in its name")
        return ", and ".join(causes) or None


def parse_pattern(text: str) -> re.Pattern[str]:
    """Compile the pattern of a slide's name. Its one group is the id."""
    try:
        pattern = re.compile(text)
    except re.error as error:
        raise UsageError(f"--id-pattern is not a regular expression: {error}.") from None
    if pattern.groups != 1:
        raise UsageError(
            r"--id-pattern needs one pair of parentheses, around the id, as in '(S\d+-\d+)_.*'. "
            "Write any other group as (?:...)."
        )
    return pattern

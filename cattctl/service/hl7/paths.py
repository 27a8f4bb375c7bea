"""From the path that a laboratory's system knows a slide by to one on this machine."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from cattctl import UsageError, is_url
from cattctl.service.hl7.refusals import Condition, Refusal

WINDOWS_START = re.compile(r"[A-Za-z]:[\\/]|\\\\")  # a drive or a network share


def parse_path_map(pairs: Sequence[str]) -> dict[str, str]:
    """Read THEIRS=OURS for each folder."""
    path_map = {}
    for pair in pairs:
        theirs, _, ours = pair.partition("=")
        if not theirs.strip("\\/") or not (is_url(ours) or Path(ours).is_absolute()):
            raise UsageError(r"Write --hl7-path-map as THEIRS=OURS, such as '\\server\scans=/mnt/scans'.")
        path_map[theirs] = ours
    return path_map


def our_path(given: str, path_map: Mapping[str, str], roots: Sequence[Path]) -> str:
    """Return the path or the address to submit. Whether it is allowed is for the service to say."""
    slashed = given.replace("\\", "/")
    for theirs in sorted(path_map, key=len, reverse=True):
        folder = theirs.replace("\\", "/").rstrip("/") + "/"
        flags = re.IGNORECASE if WINDOWS_START.match(given) else 0
        if match := re.match(re.escape(folder), slashed, flags):
            return path_map[theirs].rstrip("/") + "/" + slashed[match.end() :]
    if WINDOWS_START.match(given):
        cause = "The slide has a Windows path. Say where its folder is mounted, with --hl7-path-map."
        raise Refusal(Condition.UNKNOWN_KEY_IDENTIFIER, cause)
    if is_url(given) or (roots and os.path.lexists(roots[0] / given)):  # A name here may hold a backslash.
        return given
    return slashed

"""How much memory training may use, on the machine or in its container."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

ROOT = Path("/")
# Where each version of Linux's control groups keeps a group's limit, by the controllers that /proc/self/cgroup lists.
LIMIT_FILES = {"": ("sys/fs/cgroup", "memory.max"), "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes")}


def usable_memory(root: Path = ROOT) -> int:
    """Return the bytes that the machine has free, or the limit of this process's container or job if that is less."""
    return min([_free_memory(root), *_limits(root)])


def _free_memory(root: Path) -> int:
    """Return what Linux could give without swapping. Elsewhere it is all of the machine's memory."""
    with suppress(OSError):
        if found := re.search(r"MemAvailable:\s*(\d+) kB", (root / "proc/meminfo").read_text()):
            return int(found[1]) * 1024
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _limits(root: Path) -> Iterator[int]:
    """Yield the limit of each control group that holds this process. A scheduler sets it on a parent group."""
    try:
        memberships = (root / "proc/self/cgroup").read_text(errors="surrogateescape").splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if controllers not in LIMIT_FILES:
            continue
        mount, name = LIMIT_FILES[controllers]
        group = PurePosixPath(path.lstrip("/"))
        for folder in (group, *group.parents):
            # A container sees only its own part of the tree, and a group with no limit says "max".
            with suppress(OSError, ValueError):
                yield int((root / mount / folder / name).read_text())

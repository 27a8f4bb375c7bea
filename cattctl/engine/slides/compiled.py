"""The C core if this install has it, and otherwise the reason why it has not."""

import logging
from functools import cache
from typing import TYPE_CHECKING

log = logging.getLogger(__name__)

REMEDY = (
    "Install a wheel of cattctl. Or install a C compiler and libjpeg-turbo with its headers "
    "(Debian: gcc libjpeg-dev python3-dev), and then cattctl again"
)

core_problem: str | None = None

if TYPE_CHECKING:
    from cattctl.engine.slides import _core as core
else:
    try:
        import cattctl.engine.slides._core as core
    except ImportError as error:
        core = None
        core_problem = str(error)

__all__ = ["REMEDY", "core", "core_problem", "warn_if_missing"]


@cache  # once in a process
def warn_if_missing() -> None:
    """Log a warning if there is no C core, since pip does not show that it failed to compile."""
    if core is None:
        log.warning("The C core is missing (%s), so slides are read more slowly. %s.", core_problem, REMEDY)

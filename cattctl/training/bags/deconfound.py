"""Choosing what keeps a site's ways from passing for a diagnosis. Neither remedy needs a site after training.

The site offset is part of the loss, and the stain is normalised as tiles are read.
"""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from cattctl.cohort.cases import Case
from cattctl.errors import CattctlError

log = logging.getLogger(__name__)

ONE_CLASS_A_SITE = "Every site holds only one class, so nothing can tell a diagnosis from a site's ways."


@dataclass(frozen=True)
class Remedies:
    """Whether the site offset is used, and whether the stain is normalised."""

    site: bool = False
    stain: bool = False

    def __str__(self) -> str:
        """Return them as the option `deconfound` names them."""
        return ",".join(name for name, is_used in asdict(self).items() if is_used) or "none"


def choose_remedies(named: str | None, cases: Sequence[Case], by_default: bool) -> Remedies:
    """Return the remedies that the option `deconfound` names. If it names none, `by_default` allows the site offset."""
    sites = {case.site for case in cases if case.site}
    sites_and_labels = {(case.site, case.target) for case in cases if case.site}
    site_fixes_label = len(sites) > 1 and len(sites_and_labels) == len(sites)
    if named:
        names = named.split(",")
        remedies = Remedies(site="site" in names, stain="stain" in names)
    else:
        remedies = Remedies(site=by_default and len(sites) > 1 and not site_fixes_label)
    if remedies.site and not sites:
        raise CattctlError(
            "The site offset, which deconfound (--deconfound) asks for, needs a site column in the table."
        )
    if site_fixes_label and remedies.site:
        log.warning("%s The site offset does harm here: leave it out.", ONE_CLASS_A_SITE)
    elif site_fixes_label:
        log.warning("%s The site offset is off: it would harm.", ONE_CLASS_A_SITE)
    return remedies

"""How common each class is where a model will be used, as a user states it."""

import math
from collections.abc import Mapping, Sequence

from cattctl.engine.bundle.calibration import Calibration
from cattctl.errors import CattctlError, listed
from cattctl.runs import SlideRun

ROUNDING = 0.011  # so that three shares of 0.33 pass


def parse_shares(stated: Mapping[str, float] | str | Sequence[str]) -> dict[str, float]:
    """Return the share of each class, from a mapping or from words such as `tumour=0.05` and `tumour=5%`."""
    if isinstance(stated, Mapping):
        words = [f"{name}={share}" for name, share in stated.items()]
    else:
        words = [stated] if isinstance(stated, str) else list(stated)
    shares: dict[str, float] = {}
    for word in words:
        name, _, number = word.rpartition("=")
        share = parse_share(number)
        if not name or not 0 < share < 1:
            raise CattctlError(f"{word!r} is not a class and its share between 0 and 1, such as tumour=0.05.")
        if name.casefold() in map(str.casefold, shares):
            raise CattctlError(f"The prevalence of {name} is given twice.")
        shares[name] = share
    return shares


def parse_share(text: str) -> float:
    """Read a fraction or a percentage. Anything else gives NaN."""
    try:
        number = float(text.removesuffix("%"))
    except ValueError:
        return math.nan
    return number / 100 if text.endswith("%") else number


def at_stated_prevalence(run: SlideRun, stated: Mapping[str, float]) -> Calibration | None:
    """Return the run's calibration at these shares. Classes that are not named divide the rest as they did before."""
    calibration = run.calibration
    if not stated:
        return calibration
    if not (run.decision and calibration and calibration.prevalence):
        raise CattctlError(
            "This run has no calibration to move to another prevalence. "
            "Export it as it is, then evaluate it on your own slides with recalibrate (--recalibrate)."
        )
    classes = run.decision.classes
    shares = {class_named(name, classes, "prevalence"): share for name, share in stated.items()}
    others = {name: share for name, share in zip(classes, calibration.prevalence, strict=True) if name not in shares}
    total = sum(shares.values())
    adds_up = total < 1 if others else abs(total - 1) <= ROUNDING
    if not adds_up:
        raise CattctlError(f"The shares of {listed(classes)} must add up to 1, and those given make {total:g}.")
    for name, share in others.items():
        shares[name] = (1 - total) * share / sum(others.values())
    prevalence = tuple(shares[name] / sum(shares.values()) for name in classes)
    return calibration.at_prevalence(prevalence, run.decision.link)


def class_named(name: str, classes: Sequence[str], setting: str) -> str:
    """Return the class that a setting names, in any letter case."""
    for known in classes:
        if known.casefold() == name.strip().casefold():
            return known
    raise CattctlError(f"There is a {setting} for {name!r}, but the classes are {listed(classes)}.")

"""What the training reports share. evaluation/parts.html holds their macros."""

from collections.abc import Iterable
from typing import Any

from cattctl.evaluation import pages

SIDE = 240  # of a plot, as parts.html draws it

Points = list[tuple[float, float]]


def render(template: str, **values: object) -> str:
    """Fill in a template of this package."""
    return pages.render(template, "cattctl.training", **values)


def plot_points(xs: Iterable[Any], ys: Iterable[Any]) -> Points:
    """Return where values from 0 to 1 lie in a plot, whose y runs downwards."""
    return [(round(SIDE * float(x), 1), round(SIDE * (1 - float(y)), 1)) for x, y in zip(xs, ys, strict=True)]

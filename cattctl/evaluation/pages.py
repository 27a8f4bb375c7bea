"""Filling in the reports of `train` and `evaluate`. Each is one HTML file that works offline."""

from collections import Counter
from collections.abc import Iterable
from functools import cache

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined


def render(template: str, package: str = "cattctl.evaluation", /, **values: object) -> str:
    """Fill in a template of the package. Every value is escaped, so users' text stays text.

    A template of any package may import the macros of parts.html.
    """
    return _templates(package).get_template(template).render(**values).lstrip()


@cache
def _templates(package: str) -> Environment:
    templates = Environment(
        loader=ChoiceLoader([PackageLoader(package, "."), PackageLoader("cattctl.evaluation", ".")]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["commonest"] = _commonest
    return templates


def _commonest(values: Iterable[str | None]) -> list[tuple[str, int]]:
    return Counter(value for value in values if value).most_common()

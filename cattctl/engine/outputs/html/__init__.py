"""Pages for people. Each is one file that works offline, and escapes all that is put in it."""

from contextlib import suppress
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from cattctl.engine.bundle.validation import validation_of
from cattctl.engine.outputs import wording
from cattctl.engine.outputs.label_answers import label_answers, word_labels

if TYPE_CHECKING:
    from jinja2 import Environment

# What a page calls each status, the most urgent first.
STATUS_WORDS = {"error": "Failed", "rejected": "Not scored", "review": "Needs review", "ok": "Scored"}
OUR_MARK = b'name="generator" content="cattctl"'  # near the start of page.html


def render(page: str, **values: object) -> str:
    """Fill in one of the templates beside this module. A report is made as soon as its score is, so it is dated now."""
    now = datetime.now().astimezone()
    return _templates().get_template(page).render(words=STATUS_WORDS, now=now, **values)


def is_our_page(path: Path) -> bool:
    """Tell whether the file is a page that cattctl wrote."""
    with suppress(OSError), path.open("rb") as file:
        return OUR_MARK in file.read(200)
    return False


@cache
def _templates() -> "Environment":
    from jinja2 import Environment, PackageLoader, StrictUndefined

    templates = Environment(
        loader=PackageLoader(__name__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    for words in (wording.percent, wording.word_numbers, wording.value_text, wording.time_text, wording.few_points):
        templates.filters[words.__name__] = words
    templates.filters["label_answers"] = label_answers
    templates.filters["word_labels"] = word_labels
    templates.filters["validation"] = validation_of
    return templates

"""What the training reports share. evaluation/parts.html holds their macros."""

from cattctl.evaluation import pages


def render(template: str, **values: object) -> str:
    """Fill in a template of this package."""
    return pages.render(template, "cattctl.training", **values)

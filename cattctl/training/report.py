"""What the training reports share. evaluation/parts.html holds their macros."""

from collections.abc import Mapping

from cattctl.engine.bundle.manifest import Estimate
from cattctl.evaluation import pages
from cattctl.evaluation.exhibits import Table, with_interval
from cattctl.evaluation.held_out import Summary
from cattctl.evaluation.titles import title_of
from cattctl.runs import SlideRun


def render(template: str, **values: object) -> str:
    """Fill in a template of this package."""
    return pages.render(template, "cattctl.training", **values)


def metrics_table(run: SlideRun, summary: Summary, estimates: Mapping[str, Estimate]) -> Table:
    """Return each figure's mean over the folds, with its interval if it has one."""
    folds = run.training["folds"]
    rows = []
    for name, found in summary.items():
        interval = estimates[name].interval if name in estimates else None
        deviation = found["std"] if folds > 1 else None
        rows.append([title_of(name), with_interval(found["mean"], interval), with_interval(deviation, None)])
    return Table(
        f"Held-out {run.unit}s, {folds} {'splits' if run.training['splits'] else 'folds'}",
        ["", "Mean (95% interval)", "SD"],
        rows,
        "Intervals are from a bootstrap over patients. "
        "With several folds they are widened, because each patient also trains the other folds' models.",
    )

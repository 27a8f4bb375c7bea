"""A run's report: one HTML file that works offline."""

from jinja2 import Environment, PackageLoader, StrictUndefined
from sklearn.metrics import roc_auc_score, roc_curve

from cattctl import metrics
from cattctl.metrics import Labels, Probabilities
from cattctl.runs import Run


def render_report(
    run: Run, summary: dict[str, dict[str, float]], labels: Labels, probabilities: Probabilities, calls: Labels
) -> str:
    classes = run.decision.classes
    drawn = range(1 if len(classes) == 2 else 0, len(classes)) if summary else ()
    templates = Environment(loader=PackageLoader("cattctl.train", "."), autoescape=True, undefined=StrictUndefined)
    return templates.get_template("report.html").render(
        run=run,
        classes=classes,
        summary=summary,
        confusion=metrics.confusion(labels, calls, len(classes)),
        curves=[_curve(classes[number], labels == number, probabilities[:, number]) for number in drawn],
    )


def _curve(name: str, positive: Labels, scores: Probabilities) -> dict[str, object]:
    false, true, _ = roc_curve(positive, scores)
    points = " ".join(f"{240 * x:.1f},{240 * (1 - y):.1f}" for x, y in zip(false, true, strict=True))
    return {"name": name, "auc": roc_auc_score(positive, scores), "points": points}

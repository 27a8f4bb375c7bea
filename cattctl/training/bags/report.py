"""A slide run's report, and its figures as files."""

from dataclasses import replace

from cattctl import runs
from cattctl.aliases import Labels
from cattctl.cohort.folds import patients_of
from cattctl.evaluation.class_exhibits import Answers, class_exhibits
from cattctl.evaluation.exhibits import Exhibit, Table, figure_files, with_interval
from cattctl.evaluation.held_out import HeldOut
from cattctl.evaluation.rates import one_hot
from cattctl.evaluation.titles import title_of
from cattctl.runs import SlideRun
from cattctl.training.audit import Audit
from cattctl.training.bags.dataset import Dataset
from cattctl.training.bags.entries import describe_entries
from cattctl.training.bags.record import Heads
from cattctl.training.report import render


def report_files(run: SlideRun, held_out: HeldOut | None, audit: Audit, data: Dataset, heads: Heads) -> dict[str, str]:
    """Return the text of the report and of each figure, by their paths in the run folder."""
    assert run.decision
    results = _results(run, held_out, audit, patients_of(data.cases)) if held_out else []
    page = render(
        "bags/report.html",
        run=run,
        classes=run.decision.classes,
        cases=data.cases,
        audit=audit,
        results=results,
        entries=describe_entries(heads.final, data.chosen(heads.learned)),
    )
    return {runs.REPORT: page, **figure_files(results)}


def _results(run: SlideRun, held_out: HeldOut, audit: Audit, patients: Labels) -> list[Exhibit]:
    """Return the tables and plots of the held-out cases."""
    assert run.decision
    classes = run.decision.classes
    probabilities = held_out.probabilities
    if run.calibration:
        probabilities = run.calibration.apply(probabilities, run.decision.link)
    truth = one_hot(held_out.labels, len(classes))
    called = one_hot(held_out.predictions, len(classes))
    pooled = class_exhibits(Answers(classes, truth, probabilities, called, patients[held_out.slides]))
    return [_metrics_table(run, held_out, audit), *(replace(each, title=f"{each.title}, all folds") for each in pooled)]


def _metrics_table(run: SlideRun, held_out: HeldOut, audit: Audit) -> Table:
    folds = run.training["folds"]
    rows = []
    for name, found in held_out.summary().items():
        interval = audit.estimates[name].interval if name in audit.estimates else None
        deviation = found["std"] if folds > 1 else None
        rows.append([title_of(name), with_interval(found["mean"], interval), with_interval(deviation, None)])
    return Table(
        f"Held-out {run.unit}s, {folds} {'splits' if run.training['splits'] else 'folds'}",
        ["", "Mean (95% interval)", "SD"],
        rows,
        "Intervals are from a bootstrap over patients. They leave out the luck of training.",
    )

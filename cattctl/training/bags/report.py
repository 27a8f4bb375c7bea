"""A slide run's report, and its figures as files."""

from dataclasses import replace

from cattctl import runs
from cattctl.aliases import Labels
from cattctl.cohort.folds import patients_of
from cattctl.evaluation.class_exhibits import Answers, class_exhibits
from cattctl.evaluation.exhibits import Exhibit, figure_files
from cattctl.evaluation.held_out import HeldOut
from cattctl.evaluation.rates import one_hot
from cattctl.runs import SlideRun
from cattctl.training.audit import Audit
from cattctl.training.bags.dataset import Dataset
from cattctl.training.bags.entries import describe_entries
from cattctl.training.bags.record import Heads
from cattctl.training.report import metrics_table, render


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
    metrics = metrics_table(run, held_out.summary(), audit.estimates)
    return [metrics, *(replace(each, title=f"{each.title}, all folds") for each in pooled)]

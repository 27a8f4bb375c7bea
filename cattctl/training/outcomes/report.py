"""The report of a regression or survival run, and its figures as files."""

from cattctl import runs
from cattctl.aliases import Labels
from cattctl.engine.bundle.manifest import Estimate
from cattctl.evaluation.clinical import baseline_table
from cattctl.evaluation.exhibits import Exhibit, Table, figure_files, with_interval
from cattctl.evaluation.outcome_estimates import summary_of
from cattctl.evaluation.outcome_exhibits import outcome_exhibits
from cattctl.evaluation.outcomes import METRIC_NAMES, Outcomes
from cattctl.runs import SlideRun
from cattctl.training.outcomes.audit import OutcomeAudit
from cattctl.training.report import metrics_table, render


def report_files(run: SlideRun, held_out: Outcomes | None, audit: OutcomeAudit, patients: Labels) -> dict[str, str]:
    """Return the text of the report and of each figure, by their paths in the run folder."""
    assert run.numeric_rule
    results: list[Exhibit] = []
    sites: list[Exhibit] = []
    if held_out:
        metrics = metrics_table(run, summary_of(held_out), audit.estimates)
        results = [metrics, *outcome_exhibits(held_out, run.numeric_rule, patients)]
        if audit.clinical:
            results.append(baseline_table(audit.clinical))
        if len(audit.sites) > 1:
            sites = _site_tables(audit, METRIC_NAMES[held_out.main])
    page = render(
        "outcomes/report.html",
        run=run,
        cases=len(patients),
        audit=audit,
        results=results,
        sites=sites,
    )
    return {runs.REPORT: page, **figure_files(results)}


def _site_tables(audit: OutcomeAudit, metric: str) -> list[Exhibit]:
    overall = [
        ["The model, with whole sites held out", _estimate_text(audit.sites_held_out)],
        ["The site alone, without the slide", _estimate_text(audit.site_alone)],
    ]
    by_site = [[site.site, site.cases, with_interval(site.figure, None)] for site in audit.sites]
    return [
        Table("Sites", ["", f"{metric} (95% interval)"], overall),
        Table("Results by site", ["Site", "Cases", metric], by_site),
    ]


def _estimate_text(estimate: Estimate | None) -> str:
    return with_interval(estimate.value, estimate.interval) if estimate else "Not measured"

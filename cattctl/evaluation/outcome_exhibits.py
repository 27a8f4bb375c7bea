"""The plots and tables of a regression or survival model, for the reports of `train` and `evaluate`."""

import numpy as np

from cattctl.aliases import Labels
from cattctl.engine.bundle.rules import RiskRule, ValueRule
from cattctl.evaluation import survival
from cattctl.evaluation.bootstrap import WIDENING
from cattctl.evaluation.exhibits import Axis, Counts, Exhibit, Line, Plot, Table
from cattctl.evaluation.outcomes import Outcomes, Risks, Values

LEAST_P = 0.001  # that is given as a number


def outcome_exhibits(outcomes: Outcomes, rule: ValueRule | RiskRule, patients: Labels) -> list[Exhibit]:
    """Return what shows how the predictions agree with the outcomes, beyond the table of metrics.

    `patients` has the number of each case's patient.
    """
    if isinstance(outcomes, Values):
        return [_scatter(outcomes, rule.name), _errors(outcomes, rule.name)]
    assert isinstance(outcomes, Risks)
    assert isinstance(rule, RiskRule)
    # A patient with several slides, or in several splits, must count once, or the log-rank test would overstate.
    once = outcomes.rows(np.unique(patients[outcomes.cases], return_index=True)[1])
    groups = {name: once.rows(once.groups == name) for name in rule.groups if name in once.groups}
    return [_curves(once, groups, rule.name), _groups_table(groups, rule.name)]


def _scatter(rows: Values, name: str) -> Plot:
    ticks = Axis.spanning(name, [rows.truth, rows.values]).ticks
    return Plot(
        "predicted",
        "Predicted and true values",
        Axis(f"True {name}", ticks),
        Axis(f"Predicted {name}", ticks),
        [Line("", rows.truth, rows.values, "dots")],
        diagonal=True,
        note="Each dot is a case. On the diagonal, the prediction is exact.",
    )


def _errors(rows: Values, name: str) -> Plot:
    errors = rows.truth - rows.values
    is_outside = (rows.truth < rows.low) | (rows.truth > rows.high)
    lines = [Line("", rows.values, errors, "dots")]
    if is_outside.any():
        parts = {"Within its interval": ~is_outside, "Outside it": is_outside}
        lines = [Line(label, rows.values[part], errors[part], "dots") for label, part in parts.items()]
    return Plot(
        "errors",
        "Errors",
        Axis.spanning(f"Predicted {name}", rows.values),
        Axis.spanning("True minus predicted", errors),
        lines,
        note="Every interval is equally wide. Where the dots fan out, it holds fewer cases than it does overall.",
    )


def _curves(rows: Risks, groups: dict[str, Risks], time_name: str) -> Plot:
    axis = Axis.spanning(time_name, [0, rows.times.max()])
    labels = {name: f"{name.capitalize()} risk" for name in groups}
    highest = list(groups)[-1]
    in_key, in_note = _log_rank_texts(rows, highest)
    labels[highest] += in_key  # so that the figure's own file has it
    lines = []
    for name, group in groups.items():
        curve = survival.kaplan_meier(group.times, group.events)
        censored = group.times[~group.events]
        marks = (censored, curve.at(censored))
        lines.append(Line(labels[name], curve.times, curve.survival, "steps", marks, (curve.low, curve.high)))
    return Plot(
        "kaplan-meier",
        "Kaplan-Meier curves",
        axis,
        Axis("Share with no event"),
        lines,
        counts=Counts("At risk", [survival.at_risk(group.times, axis.ticks).tolist() for group in groups.values()]),
        note="The groups are cut at the median risk of the training patients. "
        f"A band is a 95% interval, and a stroke is a censored time.{in_note}",
    )


def _log_rank_texts(rows: Risks, group: str) -> tuple[str, str]:
    """Return what the key and the note say of the test of one group against the others."""
    cohort = rows.times, rows.events, rows.groups == group
    plain = survival.log_rank(*cohort)
    adjusted = survival.log_rank(*cohort, WIDENING)
    if plain is None or adjusted is None:
        return "", ""
    if len(set(rows.folds)) == 1:
        return f" (log-rank {_p_text(plain)})", ""
    return (
        f" (adjusted log-rank {_p_text(adjusted)})",
        f" The test is adjusted for the folds, as the intervals are. Unadjusted, it gives {_p_text(plain)}.",
    )


def _groups_table(groups: dict[str, Risks], time_name: str) -> Table:
    rows = []
    for name, group in groups.items():
        curve = survival.kaplan_meier(group.times, group.events)
        past_half = curve.times[curve.survival <= 0.5]
        median = f"{past_half[0]:.5g}" if len(past_half) else "not reached"
        rows.append([name.capitalize(), len(group.cases), int(group.events.sum()), median])
    return Table("Risk groups", ["Risk", "Patients", "Events", f"Median {time_name}"], rows)


def _p_text(p: float) -> str:
    return f"p < {LEAST_P}" if p < LEAST_P else f"p = {p:.2g}"

"""What `evaluate` returns."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from cattctl.evaluation.bootstrap import Intervals
from cattctl.evaluation.clinical import Baseline
from cattctl.evaluation.predictions import Predictions
from cattctl.results import Reason, Result

SCHEMA = 1
ID_COLUMNS = {"slide": "slide_id", "patient": "patient_id", "image": "file"}  # as in the tables
# The reasons for review that change what the figures mean.
WARNED_REASONS = {
    "incomplete_case": "were scored without some of their slides",
    "lone_slide": "were scored alone, by a model that learned from all of a patient's slides together",
    "pooled_slides": "had their slides pooled, for a model that learned from single slides",
}

Target = str | list[str] | float | tuple[float, bool]


@dataclass(frozen=True, kw_only=True)
class Figures:
    """How a model did on some of a table's cases."""

    metrics: dict[str, float]  # such as `auc`, `sensitivity_<class>`, `pearson` or `c_index`
    intervals: Intervals  # the 95% interval of each of those that has one
    confusion: list[list[int]] | None  # for slides: a row for each true class, and a column for each prediction
    results: dict[str, Result] = field(repr=False)  # of each id, or each patient, that was scored
    left_out: dict[str, Reason]  # why each of the other ids was not

    @staticmethod
    def of(predictions: Predictions, results: dict[str, Result], left_out: dict[str, Reason]) -> "Figures":
        """Measure the predictions. If there are none, there are no figures."""
        if not results:
            return Figures(metrics={}, intervals={}, confusion=None, results=results, left_out=left_out)
        measures = predictions.measures()
        drawn = predictions.intervals()
        return Figures(
            metrics=measures.metrics,
            intervals={name: drawn[name] for name in measures.metrics if name in drawn},
            confusion=measures.confusion,
            results=results,
            left_out=left_out,
        )

    @property
    def scored(self) -> int:
        """Count the cases that were scored."""
        return len(self.results)

    @property
    def review(self) -> int:
        """Count the scored cases that a person should look at."""
        return sum(1 for result in self.results.values() if result.status == "review")

    @property
    def rescored(self) -> int:
        """Count the cases that lay near a threshold, and so were scored again in float."""
        return sum(1 for result in self.results.values() if result.runtime.rescored)

    @property
    def stopped_early(self) -> int:
        """Count the slides that were scored on only some of their tiles."""
        return sum(1 for result in self.results.values() if result.stopped_early)

    @property
    def tiles(self) -> int:
        """Count the tissue tiles of the scored slides."""
        return sum(result.tiles for result in self.results.values())

    @property
    def tiles_scored(self) -> int:
        """Count those of the tiles that were encoded."""
        return sum(result.tiles_scored for result in self.results.values())

    @property
    def reasons(self) -> dict[str, int]:
        """Count the scored cases that have each reason for review."""
        return dict(Counter(code for result in self.results.values() for code in _codes_of(result)))

    def to_dict(self) -> dict[str, Any]:
        """Return the figures and the counts, as JSON holds them."""
        fields: dict[str, Any] = dict(self.metrics)
        if self.confusion:
            fields["confusion"] = self.confusion
        return fields | {
            "intervals": _as_lists(self.intervals),
            "scored": self.scored,
            "review": self.review,
            "rescored": self.rescored,
            "stopped_early": self.stopped_early,
            "tiles": self.tiles,
            "tiles_scored": self.tiles_scored,
            "reasons": self.reasons,
            "left_out": len(self.left_out),
        }


@dataclass(frozen=True)
class Recalibrated:
    """The copy of a bundle that was calibrated on the evaluated slides."""

    path: Path
    metrics: dict[str, float]  # cross-validated. There are none if the model learned from any of the slides


@dataclass(frozen=True)
class Comparison:
    """How a second model did on the very same cases."""

    other: "Evaluation"
    differences: dict[str, float]  # its figures minus the first model's
    intervals: Intervals  # the 95% interval of each difference, from a bootstrap that draws both alike

    def to_dict(self) -> dict[str, Any]:
        """Return all of it, as JSON holds it."""
        return {"differences": self.differences, "intervals": _as_lists(self.intervals), "other": self.other.to_dict()}


@dataclass(frozen=True, kw_only=True)
class Evaluation(Figures):
    """How a model did on a label table. `to_dict` returns what `cattctl evaluate --json` prints."""

    model: str  # its name, or its path if two models have the same name
    unit: Literal["slide", "patient", "image"]  # what each result is of
    classes: tuple[str, ...]  # none for regression and survival
    # Each result's true answer: a class, the labels of an image, a value, or a time and whether it ended in the event.
    targets: dict[str, Target] = field(repr=False)
    groups: dict[str, Figures]  # for each value of the column `by`
    scored_from_training: int  # the scored cases that the model learned from
    training_doubt: str | None  # why such cases may have gone unrecognised
    clinical: list[Baseline]  # for survival, the C-index of the named clinical columns, alone and with the model
    recalibrated: Recalibrated | None = None
    comparison: Comparison | None = None  # if two models were given

    @property
    def of_each_model(self) -> list["Evaluation"]:
        """Return this evaluation, and then that of the second model if there is one."""
        return [self, self.comparison.other] if self.comparison else [self]

    @property
    def warnings(self) -> list[str]:
        """Return what a reader of the figures should know."""
        warnings = []
        if self.scored_from_training:
            warnings.append(
                f"The model learned from {self.scored_from_training} of them, so these figures are too high."
            )
        if self.training_doubt:
            warnings.append(f"{self.training_doubt} If it learned from any of these, the figures are too high.")
        for code, meaning in WARNED_REASONS.items():
            if count := self.reasons.get(code):
                warnings.append(f"{count} of the {self.scored} {self.unit}s {meaning} ({code}).")
        return warnings

    def to_dict(self) -> dict[str, Any]:
        """Return all of it, with each case's result, as JSON holds it."""
        fields = {"schema": SCHEMA, "model": self.model, "unit": self.unit, **super().to_dict()}
        fields["left_out"] = {name: asdict(reason) for name, reason in self.left_out.items()}
        fields["classes"] = list(self.classes)
        if self.groups:
            fields["groups"] = {name: figures.to_dict() for name, figures in self.groups.items()}
        if self.clinical:
            fields["clinical"] = [asdict(baseline) for baseline in self.clinical]
        fields["results"] = [self._row(name) for name in self.results]
        if self.recalibrated:
            fields["recalibrated"] = {"path": str(self.recalibrated.path), **self.recalibrated.metrics}
        fields["scored_from_training"] = self.scored_from_training
        fields["training_doubt"] = self.training_doubt
        if self.comparison:
            fields["comparison"] = self.comparison.to_dict()
        return fields

    def _row(self, name: str) -> dict[str, Any]:
        target = self.targets[name]
        truth = dict(zip(("time", "event"), target, strict=True)) if isinstance(target, tuple) else {"label": target}
        return {ID_COLUMNS[self.unit]: name, **truth, **self.results[name].to_dict()}


def _codes_of(result: Result) -> list[str]:
    """Return each of the result's codes once. Several slides of a case may have the same."""
    return list(dict.fromkeys(reason.code for reason in result.reasons))


def _as_lists(intervals: Intervals) -> dict[str, list[float]]:
    return {name: list(bounds) for name, bounds in intervals.items()}

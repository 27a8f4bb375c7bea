"""A bundle's results beside the true answers, with all that `evaluate` makes of them for each task."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from cattctl.aliases import Floats, Labels, Probabilities, Targets
from cattctl.cohort.cases import Case
from cattctl.cohort.folds import patients_of
from cattctl.cohort.targets import answers_of, class_numbers
from cattctl.engine.bundle.manifest import Manifest
from cattctl.engine.bundle.tasks import task_of
from cattctl.evaluation import bootstrap, rates
from cattctl.evaluation.bootstrap import Draws, Intervals
from cattctl.evaluation.class_exhibits import Answers, class_exhibits
from cattctl.evaluation.exhibits import Exhibit
from cattctl.evaluation.held_out import HeldOut
from cattctl.evaluation.label_figures import drawn_label_metrics
from cattctl.evaluation.metrics import MEASURERS, Measures
from cattctl.evaluation.outcome_exhibits import outcome_exhibits
from cattctl.evaluation.outcomes import Outcomes, Risks, Values
from cattctl.results import Result

Columns = dict[str, list[Any]]  # of predictions.csv, by their headings


@dataclass(frozen=True)
class Predictions(ABC):
    """The results of one bundle for one or more cases."""

    manifest: Manifest
    cases: Sequence[Case]
    results: Sequence[Result]

    @property
    def classes(self) -> tuple[str, ...]:
        """The bundle's classes or labels, if it has any."""
        return self.manifest.decision.classes if self.manifest.decision else ()

    @cached_property
    def patients(self) -> Labels:
        """A number for each case, which those of one patient share."""
        return patients_of(self.cases)

    def measures(self) -> Measures:
        """Return the figures."""
        return MEASURERS[type(task_of(self.manifest))](self.cases, self.results, self.classes)

    def intervals(self) -> Intervals:
        """Return the 95% interval of each figure that has one."""
        found = bootstrap.intervals(bootstrap.draw(self.drawn, self.patients))
        # A few cases that are all right are so in every draw, which does not make the figure certain.
        return {name: (low, high) for name, (low, high) in found.items() if low < high}

    @abstractmethod
    def drawn(self, weights: Floats) -> Draws:
        """Return the figures in each draw of the bootstrap."""

    @abstractmethod
    def exhibits(self) -> list[Exhibit]:
        """Return the task's own tables and plots."""

    @abstractmethod
    def columns(self) -> Columns:
        """Return the true answers and the predictions, as `train` writes them."""


class _OfClasses(Predictions):
    """What a classifier's predictions share with those of a multi-label model."""

    @cached_property
    def probabilities(self) -> Probabilities:
        return np.array([[(result.probabilities or {})[name] for name in self.classes] for result in self.results])

    @cached_property
    def called(self) -> Targets:
        return np.array([np.isin(self.classes, result.prediction or []) for result in self.results])

    @cached_property
    def truth(self) -> Targets:
        if self.manifest.image:
            return answers_of(self.cases)
        return rates.one_hot(np.array(class_numbers(self.cases, self.classes)), len(self.classes))

    def measures(self) -> Measures:
        measures = super().measures()
        by_class = rates.measure_rates(self.truth, self.called, self.classes)
        return Measures(measures.metrics | by_class, measures.confusion)

    def intervals(self) -> Intervals:
        return super().intervals() | rates.rate_intervals(self.truth, self.called, self.classes, self.patients)

    def drawn(self, weights: Floats) -> Draws:
        draws = drawn_label_metrics(self.truth, self.probabilities, weights, self.classes)
        draws |= rates.drawn_rates(self.truth, self.called, self.classes, weights)
        if self.manifest.image:
            return draws
        numbers = np.arange(len(self.cases))
        as_one_fold = HeldOut(numbers, 0 * numbers, self.truth.argmax(1), self.probabilities, self.called.argmax(1))
        return draws | bootstrap.drawn_metrics(as_one_fold, weights)

    def exhibits(self) -> list[Exhibit]:
        are_labels = self.manifest.image is not None
        return class_exhibits(
            Answers(self.classes, self.truth, self.probabilities, self.called, self.patients, are_labels=are_labels)
        )

    def columns(self) -> Columns:
        def names_in(answers: Targets) -> list[str]:
            return [";".join(np.array(self.classes)[row]) for row in answers]

        by_class = zip(self.classes, self.probabilities.T.tolist(), strict=True)
        probabilities = {f"p_{name}": column for name, column in by_class}
        return {"label": names_in(self.truth), **probabilities, "prediction": names_in(self.called)}


class _OfNumbers(Predictions):
    """A regression's values, or a survival model's risks."""

    @cached_property
    def outcomes(self) -> Outcomes:
        if self.manifest.value_rule:
            return Values.of_results(self.cases, self.results)
        return Risks.of_results(self.cases, self.results)

    def drawn(self, weights: Floats) -> Draws:
        return self.outcomes.drawn(weights)

    def exhibits(self) -> list[Exhibit]:
        assert self.manifest.numeric_rule
        return outcome_exhibits(self.outcomes, self.manifest.numeric_rule, patients_of(self.cases))

    def columns(self) -> Columns:
        return self.outcomes.columns()


def predictions_of(manifest: Manifest, cases: Sequence[Case], results: Sequence[Result]) -> Predictions:
    """Return the predictions of the kind that the bundle's task makes."""
    kind = _OfClasses if manifest.decision else _OfNumbers
    return kind(manifest, cases, results)


def paired_differences(first: Predictions, second: Predictions) -> tuple[dict[str, float], Intervals]:
    """Return the second model's figures minus the first's, and their intervals. Both are of the same cases.

    Each draw takes the same patients for both, so what makes a patient hard for either cancels out.
    """

    def drawn_differences(weights: Floats) -> Draws:
        others = first.drawn(weights)
        return {name: draws - others[name] for name, draws in second.drawn(weights).items()}

    others = first.measures().metrics
    differences = {name: value - others[name] for name, value in second.measures().metrics.items() if name in others}
    intervals = bootstrap.intervals(bootstrap.draw(drawn_differences, first.patients))
    return differences, {name: intervals[name] for name in differences if name in intervals}

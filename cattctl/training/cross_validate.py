"""Cross-validation of either kind of model, and the two files that record it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from cattctl import runs
from cattctl.aliases import Probabilities
from cattctl.cohort.cases import Case
from cattctl.cohort.folds import Fold
from cattctl.cohort.units import WHOSE, whose
from cattctl.csv_files import csv_text
from cattctl.evaluation.held_out import Summary, summarise


class Tested(Protocol):
    """What cross-validation needs to know of one fold's model."""

    @property
    def probabilities(self) -> Probabilities:
        """A row for each of the fold's test cases, and a column for each class."""


Fit = TypeVar("Fit", bound=Tested)


class Fitter(Protocol[Fit]):
    """Fits one kind of model, in the same way for every fold."""

    def test(self, fold: Fold) -> Fit:
        """Fit a model to the fold's training cases, and score its test cases."""

    def measure(self, fold: Fold, fit: Fit) -> dict[str, float]:
        """Return the metrics of the fold's test cases."""


@dataclass(frozen=True)
class CrossValidation(Generic[Fit]):
    """The folds, the fit of each, and each metric's mean and deviation over them."""

    folds: Sequence[Fold]
    fits: Sequence[Fit]
    summary: Summary

    @classmethod
    def of(cls, fitter: Fitter[Fit], folds: Sequence[Fold], fits: Sequence[Fit]) -> "CrossValidation[Fit]":
        """Measure fits that are already made."""
        by_fold = [fitter.measure(fold, fit) for fold, fit in zip(folds, fits, strict=True)]
        return cls(folds, fits, summarise(by_fold))

    def files(
        self, id_column: str, cases: Sequence[Case], labels: Sequence[str], classes: Sequence[str]
    ) -> dict[str, str]:
        """Return the text of `predictions.csv` and of `metrics.json`. `labels` has one for each of the cases."""
        tested = {}
        for number, (fold, fit) in enumerate(zip(self.folds, self.fits, strict=True)):
            for case, probabilities in zip(fold.test.tolist(), fit.probabilities, strict=True):
                tested[case, number] = probabilities
        header = [id_column, "fold", "label", *(f"p_{name}" for name in classes), *WHOSE]
        rows = [
            [cases[case].slide_id, number, labels[case], *tested[case, number], *whose(cases[case])]
            for case, number in sorted(tested)
        ]
        return {
            runs.PREDICTIONS: csv_text([header, *rows]),
            runs.METRICS: json.dumps(self.summary, indent=1) + "\n",
        }


def cross_validate(fitter: Fitter[Fit], folds: Sequence[Fold]) -> CrossValidation[Fit]:
    """Fit a model to each fold, and measure it on the cases that the fold holds out."""
    return CrossValidation.of(fitter, folds, [fitter.test(fold) for fold in folds])

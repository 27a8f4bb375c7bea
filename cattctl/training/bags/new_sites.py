"""Measuring a slide model with whole sites held out, for any task."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

from cattctl.cohort.cases import Case
from cattctl.cohort.folds import Fold
from cattctl.errors import Cancelled, CattctlError
from cattctl.training.audit import holds_out_whole_sites, site_folds
from cattctl.training.bags.study import Partition, Study

Predictions = TypeVar("Predictions")


@dataclass(frozen=True)
class NewSites:
    """The folds that hold out whole sites. There are none if the run's own folds do so, or if the sites are too few."""

    folds: Sequence[Fold] = ()
    own_folds_serve: bool = False

    @classmethod
    def planned(cls, study: Study, cases: Sequence[Case], partition: Partition) -> Self:
        """Draw the folds for a run that has this partition."""
        classes, labels, own_folds = partition
        folds = site_folds(cases, labels, classes, study.site_folds, study.seed) if own_folds else []
        if folds and all(holds_out_whole_sites(fold, cases) for fold in own_folds):
            return cls(own_folds_serve=True)
        return cls(folds)

    def predict(
        self, of_own_folds: Predictions | None, cross_validate: Callable[[Sequence[Fold]], Predictions | None]
    ) -> tuple[Predictions | None, list[str]]:
        """Return the predictions at sites that the model has not seen, and a warning if they could not be made."""
        if self.own_folds_serve:
            return of_own_folds, []
        try:
            return cross_validate(self.folds), []
        except Cancelled:
            raise
        except CattctlError as error:  # without its largest site, a cohort may be too small for these settings
            return None, [f"Whole sites could not be held out: {error}"]

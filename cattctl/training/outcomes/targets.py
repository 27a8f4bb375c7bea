"""What training needs to know of regression and of survival. The rest of this package treats the two alike."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from cattctl.aliases import Floats, Labels, TaskName
from cattctl.cohort.cases import Case
from cattctl.cohort.folds import patients_of
from cattctl.engine.bundle.rules import RiskRule, ValueRule
from cattctl.evaluation.likelihoods import Cox, Gaussian, Likelihood
from cattctl.evaluation.outcomes import Outcomes, Risks, Values
from cattctl.training.bags.objective import HazardObjective, Objective, ValueObjective
from cattctl.training.outcomes.rules import baseline_curve, conformal_errors, round_range

SITE_PRIOR = 5  # Each site counts as if it had this many more patients, or events, that were like the whole cohort.

Rule = TypeVar("Rule", ValueRule, RiskRule)
Rows = TypeVar("Rows", bound=Outcomes)


class Targets(ABC, Generic[Rule, Rows]):
    """The outcomes of a run's cases. `training` is always the numbers of the cases that one fit may learn from.

    Args:
        cases: All of the run's cases.
        name: The heading of the table's column of values, or of times.
    """

    def __init__(self, cases: Sequence[Case], name: str) -> None:
        self.name = name
        self.patients = patients_of(cases)
        self.sites = np.array([case.site or "" for case in cases])

    def site_offsets(self, training: Labels) -> Floats:
        """Return, for every case, the score that its site alone suggests."""
        offsets = np.zeros(len(self.sites))
        for site in set(self.sites[training]) - {""}:
            offsets[self.sites == site] = self._site_score(training, self.sites[training] == site)
        return offsets

    def weights(self, training: Labels) -> Floats:
        """Return a weight for each training case, so that a patient with several slides counts once."""
        _, patient_of_case, counts = np.unique(self.patients[training], return_inverse=True, return_counts=True)
        return np.asarray(1 / counts[patient_of_case])

    @abstractmethod
    def likelihood(self, training: Labels, offsets: Floats) -> Likelihood:
        """Return the likelihood of the training cases. `offsets` has a score for every case."""

    @abstractmethod
    def objective(self, training: Labels, offsets: Floats, linear_scores: Floats, weights: Floats) -> Objective:
        """Return what a member minimises. `linear_scores` and `weights` are those of the training cases."""

    @abstractmethod
    def first_rule(self, training: Labels, scores: Floats) -> Rule:
        """Return what a head's output means, given its scores of the training cases. `finished_rule` completes it."""

    @abstractmethod
    def finished_rule(self, rule: Rule, training: Labels, held_out: Rows) -> Rule:
        """Add what only held-out predictions of training cases can show: the interval, or the survival curve."""

    @abstractmethod
    def predictions(self, rule: Rule, numbers: Labels, scores: Floats) -> Rows:
        """Return what a head's scores of these cases mean, as a single fold."""

    @abstractmethod
    def _site_score(self, training: Labels, is_of_site: NDArray[np.bool_]) -> float:
        """Return the score of one site's training cases, drawn towards 0."""

    def _of_every_case(self, training: Labels, values: Floats) -> Floats:
        """Return the training cases' values in their places among all cases. The others have 0."""
        spread_out = np.zeros(len(self.patients))
        spread_out[training] = values
        return spread_out


class ValueTargets(Targets[ValueRule, Values]):
    """A regression's values. A head's score is in standard deviations of the training values."""

    def __init__(self, cases: Sequence[Case], name: str) -> None:
        super().__init__(cases, name)
        self.values = np.array([case.value for case in cases], float)

    def likelihood(self, training: Labels, offsets: Floats) -> Gaussian:
        return Gaussian(self._standardised(training), self.weights(training), offsets[training])

    def objective(self, training: Labels, offsets: Floats, linear_scores: Floats, weights: Floats) -> Objective:
        unexplained = self._of_every_case(training, self._standardised(training)) - offsets
        return ValueObjective(unexplained, self._of_every_case(training, weights))

    def first_rule(self, training: Labels, scores: Floats) -> ValueRule:
        centre, deviation = self._moments(training)
        lowest, highest = round_range(self.values[training], deviation)
        return ValueRule(
            name=self.name,
            centre=centre,
            scale=deviation,
            lowest=lowest,
            highest=highest,
            spread=deviation,
        )

    def finished_rule(self, rule: ValueRule, training: Labels, held_out: Values) -> ValueRule:
        patients = len(set(self.patients[held_out.cases]))
        return replace(rule, errors=conformal_errors(held_out.truth - held_out.values, patients, rule.coverage))

    def predictions(self, rule: ValueRule, numbers: Labels, scores: Floats) -> Values:
        values = np.array([rule.value(score) for score in scores])
        ends = np.array([rule.interval(value) or (np.nan, np.nan) for value in values])
        return Values(numbers, np.zeros_like(numbers), self.values[numbers], values, *ends.T)

    def _site_score(self, training: Labels, is_of_site: NDArray[np.bool_]) -> float:
        weights = self.weights(training)[is_of_site]
        return float(weights @ self._standardised(training)[is_of_site] / (weights.sum() + SITE_PRIOR))

    def _moments(self, training: Labels) -> tuple[float, float]:
        values = self.values[training]
        weights = self.weights(training)
        centre = np.average(values, weights=weights)
        return float(centre), float(np.sqrt(np.average((values - centre) ** 2, weights=weights)))

    def _standardised(self, training: Labels) -> Floats:
        centre, deviation = self._moments(training)
        return np.asarray((self.values[training] - centre) / deviation)


class SurvivalTargets(Targets[RiskRule, Risks]):
    """Censored times. A head's score is the log of a hazard ratio."""

    def __init__(self, cases: Sequence[Case], name: str) -> None:
        super().__init__(cases, name)
        self.times = np.array([case.time for case in cases], float)
        self.events = np.array([case.event for case in cases], bool)

    def likelihood(self, training: Labels, offsets: Floats) -> Cox:
        return Cox(self.times[training], self.events[training], self.weights(training), offsets[training])

    def objective(self, training: Labels, offsets: Floats, linear_scores: Floats, weights: Floats) -> Objective:
        exposures = self.likelihood(training, offsets).exposures(linear_scores)
        return HazardObjective(
            self.events.astype(float), self._of_every_case(training, exposures), self._of_every_case(training, weights)
        )

    def first_rule(self, training: Labels, scores: Floats) -> RiskRule:
        _, patient_of_case = np.unique(self.patients[training], return_inverse=True)
        by_patient = np.bincount(patient_of_case, scores * self.weights(training))
        centre = float(np.median(by_patient))
        return RiskRule(
            name=self.name, centre=centre, scale=1.0, spread=float(by_patient.std()), times=(0.0,), survival=(1.0,)
        )

    def finished_rule(self, rule: RiskRule, training: Labels, held_out: Risks) -> RiskRule:
        once = training[np.unique(self.patients[training], return_index=True)[1]]
        times, survival = baseline_curve(self.times[once], self.events[once], held_out.risks, self.name)
        return replace(rule, times=times, survival=survival)

    def predictions(self, rule: RiskRule, numbers: Labels, scores: Floats) -> Risks:
        risks = np.array([rule.risk(score) for score in scores])
        groups = np.array([rule.group(risk) for risk in risks])
        return Risks(numbers, np.zeros_like(numbers), self.times[numbers], self.events[numbers], risks, groups)

    def _site_score(self, training: Labels, is_of_site: NDArray[np.bool_]) -> float:
        cox = self.likelihood(training, np.zeros(len(self.times)))
        weights = cox.weights * is_of_site
        expected = weights @ cox.exposures(np.zeros(len(training)))
        return float(np.log((weights @ cox.events + SITE_PRIOR) / (expected + SITE_PRIOR)))


def targets_of(task: TaskName, cases: Sequence[Case], name: str) -> Targets[Any, Any]:
    """Return the outcomes of these cases."""
    return SurvivalTargets(cases, name) if task == "survival" else ValueTargets(cases, name)

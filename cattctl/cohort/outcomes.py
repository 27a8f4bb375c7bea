"""How cases with values or censored times are shared among folds, and how few of them a model can learn from."""

from collections.abc import Sequence

import numpy as np
from scipy.stats import rankdata

from cattctl.aliases import Labels
from cattctl.cohort.cases import Case
from cattctl.cohort.folds import patients_of
from cattctl.errors import CattctlError

FEWEST_PATIENTS = 5
FEWEST_EVENTS = 2
MOST_STRATA = 5  # of values
CASES_A_STRATUM = 20


def strata_of(cases: Sequence[Case]) -> Labels:
    """Return the kind of each case: how high its value is, or whether it had the event and how late."""
    count = int(np.clip(len(cases) // CASES_A_STRATUM, 1, MOST_STRATA))
    if cases[0].time is None:
        ranks = rankdata([case.value for case in cases], "min") - 1
        return np.asarray(ranks * count // len(cases), int)
    events = np.array([case.event for case in cases], int)
    if count == 1:
        return events
    times = np.array([case.time for case in cases], float)
    return np.where(times > np.median(times), events + 2, events)


def require_outcomes(cases: Sequence[Case], heading: str) -> None:
    """Refuse cases from which nothing can be learned. `heading` is that of their values or times."""
    patients = patients_of(cases).tolist()
    if len(set(patients)) < FEWEST_PATIENTS:
        raise CattctlError(
            f"Each fit needs {FEWEST_PATIENTS} patients to learn from, and one has {len(set(patients))}."
        )
    if len({(case.value, case.time) for case in cases}) == 1:
        raise CattctlError(f"All the cases that a fit learns from have the same {heading}.")
    events = len({patient for patient, case in zip(patients, cases, strict=True) if case.event})
    if cases[0].time is not None and events < FEWEST_EVENTS:
        raise CattctlError(
            f"Each fit needs {FEWEST_EVENTS} patients with an event to learn from, and one has {events}. "
            "Check the column of events."
        )

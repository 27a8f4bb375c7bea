"""A table's rows as cases, and the cohort that they make once each has a file."""

import logging
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from cattctl.results import Reason, Request

log = logging.getLogger(__name__)

NO_LABEL = Reason("no_label", "The table gives it no label.")
IN_TRAINING = Reason(
    "in_training",
    "The model learned from it, or from its patient. Set include_training (--include-training) to count it anyway.",
)


@dataclass(frozen=True)
class Case:
    """One slide or image, as its row describes it."""

    slide_id: str  # for an image, its file
    label: str  # a slide's class. It is empty if the table gives none, and for every other task
    patient: str | None = None
    group: str | None = None
    mpp: float | None = None
    site: str | None = None
    content: str | None = None  # copies of one slide or image share it
    split: str | None = None  # its part or fold, if the table has such a column
    answers: tuple[bool, ...] = ()  # whether an image has each of the table's labels
    value: float | None = None  # what a regression predicts
    time: float | None = None  # to the event, or to the end of follow-up
    event: bool | None = None  # False if the time is censored
    clinical: tuple[float | str | None, ...] = ()  # its cell in each clinical column: a number, a category or missing
    # As the table spells it. `patient` has no capitals, so that it can be compared.
    patient_name: str | None = field(default=None, compare=False, repr=False)

    @property
    def target(self) -> Hashable:
        """Its true answer, whatever the task, or None if the table gives none."""
        if self.time is not None:
            return self.time, self.event
        if self.value is not None:
            return self.value
        return self.answers or self.label or None

    @property
    def has_target(self) -> bool:
        """Tell whether the table gives its true answer."""
        return self.target is not None


@dataclass(frozen=True)
class Table:
    """What a label table says."""

    cases: list[Case]  # one for each row, with or without a target
    labels: tuple[str, ...] = ()  # the names of an image table's 0/1 columns


@dataclass
class Cohort:
    """The cases that can be used, with where each is, and why each of the others cannot."""

    sources: dict[Case, Request] = field(default_factory=dict)
    left_out: dict[str, Reason] = field(default_factory=dict)
    dropped: list[Case] = field(default_factory=list)  # those of `left_out` that have a file
    unnamed: list[str] = field(default_factory=list)  # the files that no row names
    rows: list[Case] = field(default_factory=list)  # all of the table's cases, used or not
    labels: tuple[str, ...] = ()  # the names of an image table's 0/1 columns

    def leave_out(self, case: Case, reason: Reason, *, notice: bool = True) -> None:
        """Stop using a case, and record why."""
        if notice:
            log.warning("Leaving out %s: %s", case.slide_id, reason.message)
        self.sources.pop(case, None)
        self.dropped.append(case)
        self.left_out[case.slide_id] = reason


def failures(left_out: Mapping[str, Reason]) -> set[str]:
    """Return the ids that should have been used. A row with no label is not one, and nor is a training case."""
    expected = (NO_LABEL.code, IN_TRAINING.code)
    return {slide_id for slide_id, reason in left_out.items() if reason.code not in expected}

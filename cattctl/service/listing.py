"""A page of the list of jobs, in a time that does not grow with the number of jobs.

The jobs fall into a few groups, one for each priority and outcome. An index holds each group in order of time. So a
page, whatever its filters, is a merge of the next few entries of each group that it may show.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from cattctl import Status
from cattctl.service.database import Database
from cattctl.service.job import PRIORITIES, Job, Priority, State

Order = Literal["newest", "urgent"]


class Group(NamedTuple):
    """The jobs of one priority and outcome."""

    priority: Priority
    state: State
    status: Status | None


# The most urgent first: those that need a person, as index.html orders them, then those still to come.
OUTCOMES: tuple[tuple[State, Status | None], ...] = (
    ("done", "error"),
    ("done", "rejected"),
    ("done", "review"),
    ("running", None),
    ("queued", None),
    ("done", "ok"),
    ("cancelled", None),
)
GROUPS = [Group(priority, state, status) for priority in PRIORITIES for state, status in OUTCOMES]


@dataclass(frozen=True, kw_only=True)
class Filter:
    """What every job of a list must have. None allows anything, and text must match whole."""

    state: State | None = None
    status: Status | None = None
    priority: Priority | None = None
    model: str | None = None
    external_id: str | None = None
    accession: str | None = None
    identifier: str | None = None  # its external id or its accession number
    since: float | None = None  # created at this time or later
    before: float | None = None  # created before this time

    def allows(self, group: Group) -> bool:
        """Tell whether the list may show the group's jobs."""
        wanted = (self.priority, self.state, self.status)
        return all(value in (None, actual) for value, actual in zip(wanted, group, strict=True))


class Page(NamedTuple):
    """Some jobs of a list, and the cursor of its next page if there is one."""

    jobs: list[Job]
    next: str | None


class Place(NamedTuple):
    """Where a job stands in a list. The greatest comes first."""

    urgency: int
    created: float
    number: int

    @property
    def cursor(self) -> str:
        """Return the text that asks for the jobs after this one. It works even once this one is deleted."""
        return f"{self.urgency}_{self.created!r}_{self.number}"


def place_of(cursor: str) -> Place:
    """Return the place that a cursor stands for, or raise ValueError."""
    urgency, created, number = cursor.split("_")
    place = Place(int(urgency), float(created), int(number))
    if not (math.isfinite(place.created) and 0 <= place.number < 2**63):
        raise ValueError(cursor)
    return place


def first_places(database: Database, wanted: Filter, order: Order, after: Place | None, count: int) -> list[Place]:
    """Return the places of the list's first `count` jobs, or of the first that come after a place."""
    places: set[Place] = set()
    for rank, group in enumerate(GROUPS):
        urgency = len(GROUPS) - rank if order == "urgent" else 0
        if not wanted.allows(group) or (after and urgency > after.urgency):
            continue
        end = (math.inf if wanted.before is None else wanted.before, 0)
        if after and urgency == after.urgency:
            end = min(end, (after.created, after.number))
        for texts in _texts_to_match(wanted):
            rows = _newest(database, group, texts, wanted.since or 0, end, count)
            places.update(Place(urgency, created, number) for created, number in rows)
        if order == "urgent" and len(places) >= count:
            break
    return sorted(places, reverse=True)[:count]


def _texts_to_match(wanted: Filter) -> list[list[tuple[str, str]]]:
    """Return each way to match the filter's texts, as columns and values. The rarest kind of text comes first."""
    given = (("external_id", wanted.external_id), ("accession", wanted.accession), ("model", wanted.model))
    texts = [(column, value) for column, value in given if value is not None]
    if wanted.identifier is None:
        return [texts]
    return [[(column, wanted.identifier), *texts] for column in ("external_id", "accession")]


def _newest(
    database: Database, group: Group, texts: list[tuple[str, str]], since: float, end: tuple[float, int], count: int
) -> list[tuple[float, int]]:
    """Return the time and number of the group's newest jobs that have these texts, and come before `end`."""
    index = f"by_{texts[0][0]}" if texts else "by_group"
    matches = "".join(f"{column} = ? AND " for column, _ in texts)
    statement = f"""
        SELECT created, number FROM jobs INDEXED BY {index}
        WHERE {matches} priority = ? AND state = ? AND status IS ? AND created >= ? AND (created, number) < (?, ?)
        ORDER BY created DESC, number DESC LIMIT ?
    """
    return database.run(statement, *(value for _, value in texts), *group, since, *end, count)

"""A page of the list of jobs, in a time that does not grow with the number of jobs.

The jobs fall into a few groups, one for each priority and outcome. An index holds each group in order of time. So a
page, whatever its filters, is a merge of the next few entries of each group that it may show.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from cattctl import Status
from cattctl.service.database import Database
from cattctl.service.job import DAY, PRIORITIES, Job, Priority, State

Order = Literal["newest", "urgent"]

RECENT = DAY  # A job that has ended is urgent for no longer than this after it was received
IDENTIFIERS = ("external_id", "accession")
LAST_CHARACTER = "\U0010ffff"


class Group(NamedTuple):
    """The jobs of one priority and outcome."""

    priority: Priority
    state: State
    status: Status | None


class Stretch(NamedTuple):
    """The jobs of a group that were created from `since` until `before`. They all have one urgency."""

    urgency: int
    group: Group
    since: float = 0
    before: float = math.inf


class Match(NamedTuple):
    """A condition on a column of text."""

    column: str
    test: str  # in SQL
    values: tuple[str, ...]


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
    """What every job of a list must have. None allows anything. Text must match whole, apart from `prefix`."""

    state: State | None = None
    status: Status | None = None
    priority: Priority | None = None
    model: str | None = None
    external_id: str | None = None
    accession: str | None = None
    identifier: str | None = None  # its external id or its accession number
    prefix: str | None = None  # the start of either. Each job that has it is read, so count them first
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


def first_places(
    database: Database, wanted: Filter, order: Order, after: Place | None, count: int, now: float
) -> list[Place]:
    """Return the places of the list's first `count` jobs, or of the first that come after a place."""
    places: set[Place] = set()
    for urgency, group, since, before in _stretches(order, now):
        if len(places) >= count and urgency < min(places).urgency:
            break
        if not wanted.allows(group) or (after and urgency > after.urgency):
            continue
        start = max(since, wanted.since or 0)
        end = (before if wanted.before is None else min(before, wanted.before), 0)
        if after and urgency == after.urgency:
            end = min(end, (after.created, after.number))
        for matches in _ways_to_match(wanted):
            rows = _newest(database, group, matches, start, end, count)
            places.update(Place(urgency, created, number) for created, number in rows)
    return sorted(places, reverse=True)[:count]


def is_earlier_work(job: Job, now: float) -> bool:
    """Tell whether a job is no longer urgent, so that the urgent order has it below all that are."""
    return job.finished is not None and job.created < now - RECENT


def count_starting_with(database: Database, prefix: str, most: int) -> int:
    """Count the jobs whose external id or accession number starts so. Counting stops at `most`."""
    found = set()
    for column in IDENTIFIERS:
        match = _starts_with(column, prefix)
        statement = f"SELECT number FROM jobs INDEXED BY by_{column} WHERE {match.test} LIMIT ?"
        found.update(database.run(statement, *match.values, most))
    return min(len(found), most)


def _stretches(order: Order, now: float) -> Iterator[Stretch]:
    """Yield stretches that hold each job once, the most urgent first."""
    if order == "newest":
        yield from (Stretch(0, group) for group in GROUPS)
        return
    ended = [group for group in GROUPS if group.state in ("done", "cancelled")]
    for rank, group in enumerate(GROUPS):
        yield Stretch(len(GROUPS) - rank, group, since=now - RECENT if group in ended else 0)
    yield from (Stretch(0, group, before=now - RECENT) for group in ended)


def _ways_to_match(wanted: Filter) -> list[list[Match]]:
    """Return each way to match the filter's texts. In each, the rarest kind of text comes first."""
    given = (("external_id", wanted.external_id), ("accession", wanted.accession), ("model", wanted.model))
    ways = [[_equals(column, text) for column, text in given if text is not None]]
    for match, text in ((_starts_with, wanted.prefix), (_equals, wanted.identifier)):
        if text is not None:
            ways = [[match(column, text), *way] for column in IDENTIFIERS for way in ways]
    return ways


def _equals(column: str, text: str) -> Match:
    return Match(column, f"{column} = ?", (text,))


def _starts_with(column: str, text: str) -> Match:
    return Match(column, f"{column} BETWEEN ? AND ?", (text, text + LAST_CHARACTER))  # which an index can answer


def _newest(
    database: Database, group: Group, matches: list[Match], since: float, end: tuple[float, int], count: int
) -> list[tuple[float, int]]:
    """Return the time and number of the group's newest jobs that match, and come before `end`."""
    index = f"by_{matches[0].column}" if matches else "by_group"
    tests = "".join(f"{match.test} AND " for match in matches)
    values = [value for match in matches for value in match.values]
    statement = f"""
        SELECT created, number FROM jobs INDEXED BY {index}
        WHERE {tests} priority = ? AND state = ? AND status IS ? AND created >= ? AND (created, number) < (?, ?)
        ORDER BY created DESC, number DESC LIMIT ?
    """
    return database.run(statement, *values, *group, since, *end, count)

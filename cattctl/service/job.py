"""One entry in the queue: a slide to score with one model, and what a client is told of it."""

import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple

State = Literal["queued", "running", "done", "cancelled"]
Priority = Literal["stat", "urgent", "routine"]

PRIORITIES: tuple[Priority, ...] = ("stat", "urgent", "routine")  # in the order in which they are scored
ID_PATTERN = "[0-9a-f]{32}"
MOST_STARTS = 3
DAY = 24 * 3600  # seconds
NO_SLIDE = "no slide"  # the stamp of an order's job, if there was nothing at its path


class Postponed(Exception):
    """A job cannot be scored yet, and is to stay in the queue until a time."""

    def __init__(self, until: float) -> None:
        super().__init__(until)
        self.until = until


class Encoded(NamedTuple):
    """How many tiles have been encoded, and of how many. A video counts its seconds."""

    done: int
    total: int


def new_id() -> str:
    """Return an id that no other job has."""
    return uuid.uuid4().hex


@dataclass(frozen=True, kw_only=True)
class Job:
    """A row of the database. Paths are relative where they can be, so that folders may be moved."""

    id: str = field(default_factory=new_id)
    model: str
    path: Path
    url: str | None = None  # of a slide that is not on a disk. It is text, since a Path would drop one of its slashes
    folder: Path  # of its result, and named as the result is
    digest: str  # of what was asked, to know the same request again
    key: str | None = None  # the client's Idempotency-Key
    stamp: str | None = None  # of its files. None for an upload, which nobody else can change
    version: str | None = None  # of those files, when they were last known to hold the same bytes
    sha256: str | None = None  # of those bytes, or an upload's
    slide_mpp: float | None = None
    roi: dict[str, Any] | list[Any] | None = None  # the region to score, as GeoJSON
    external_id: str | None = None
    accession: str | None = None
    submitter: str | None = None  # the name of the token that it was sent with
    order: dict[str, Any] | None = None  # what its HL7 result must repeat, if it came as an order
    priority: Priority = "routine"
    panel: str | None = None  # if several models were asked for the slide: the id of the first of their jobs
    state: State = "queued"
    starts: int = 0  # times that scoring began, and was not stopped in good order
    waits: int = 0  # times that it was postponed
    not_before: float | None = None  # the time that it was last postponed to
    created: float = field(default_factory=time.time)
    started: float | None = None  # the last time that scoring began
    finished: float | None = None
    result: dict[str, Any] | None = None

    @property
    def submission(self) -> str:
        """Return the id that the jobs of one submission share."""
        return self.panel or self.id

    @property
    def slide_folder(self) -> Path:
        """Return the slide's folder. In a panel, each job's folder lies within that."""
        return self.folder.parent if self.panel else self.folder

    @property
    def status(self) -> str | None:
        """Return the result's status, if there is a result."""
        return str(self.result["status"]) if self.result else None

    @property
    def outcome(self) -> str:
        """Return the result's status, or the job's state if it has no result."""
        return self.status or self.state

    @property
    def codes(self) -> list[str]:
        """Return the codes of the result's reasons."""
        return [reason["code"] for reason in self.result["reasons"]] if self.result else []

    def describe(self) -> dict[str, Any]:
        """Return what a client is told of the job."""
        return {
            "id": self.id,
            "state": self.state,
            "priority": self.priority,
            "external_id": self.external_id,
            "accession": self.accession,
            "created": iso_time(self.created),
            "started": iso_time(self.started) if self.started else None,
            "finished": iso_time(self.finished) if self.finished else None,
            "result": self.result,
        }


def for_each_model(job: Job, models: Mapping[str, str], panel: str | None = None) -> list[Job]:
    """Turn the job for one model into a panel of jobs. `models` gives each model the name of its result's folder."""
    job = replace(job, panel=panel or job.id)
    first, *others = [replace(job, model=model, folder=job.folder / name) for model, name in models.items()]
    return [first, *(replace(other, id=new_id(), key=None) for other in others)]


def iso_time(seconds: float) -> str:
    """Write a Unix time in ISO 8601, in UTC."""
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")

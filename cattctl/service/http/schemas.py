"""What the API takes and gives. The OpenAPI document is made of these."""

import json
import re
from contextlib import suppress
from datetime import datetime
from typing import Annotated, Any

from fastapi import Header, Path
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter

from cattctl import Status
from cattctl.service.delivery.ledger import State as DeliveryState
from cattctl.service.job import Priority, State
from cattctl.service.listing import Filter, Order

LONGEST_PAGE = 500
LONGEST_REGION = 64_000  # characters, as many as a body may have
REGION = "The region to score, as GeoJSON in level-0 pixels."
GeoJson = dict[str, Any] | list[Any]
# In a query, a bare + stands for a space. This finds the one that was a zone's sign.
LOST_PLUS = re.compile(r"(:\d\d(?:\.\d+)?) (?=\d\d(:?\d\d)?$)")
ANY_JSON = TypeAdapter[Any](Any)  # its parser has a limit to the depth, which json's leaves to the stack

JobId = Annotated[str, Path(alias="id")]
Key = Annotated[
    str | None,
    Header(alias="Idempotency-Key", min_length=1, max_length=200, description="Makes it safe to send a request again."),
]


def _plain_json(value: Any) -> Any:
    """Return JSON, or its text, unless it could not be stored and read back, as when it is nested very deep."""
    ANY_JSON.validate_json(value if isinstance(value, str) else json.dumps(value))
    return value


def _time_with_zone(text: str) -> datetime:
    """Read a time in ISO 8601. pydantic itself would take the day 20260302 for a count of seconds since 1970."""
    with suppress(ValueError):
        time = datetime.fromisoformat(LOST_PLUS.sub(r"\1+", text))
        if time.tzinfo:
            return time
    raise ValueError("Give a time with its zone, as in 2026-03-02T00:00Z or 2026-03-02T09:00-05:00")


Time = Annotated[datetime, BeforeValidator(_time_with_zone)]


class Submission(BaseModel):
    """What any request for a score may say."""

    model_config = ConfigDict(extra="forbid")  # a misspelt slide_mpp must not be ignored

    model: str | None = Field(
        None, max_length=255, description="The bundle's name, which is needed if the server has several."
    )
    models: list[Annotated[str, Field(max_length=255)]] | None = Field(
        None,
        min_length=1,
        description="In place of model, the names of several bundles. Each gets a job, and the answer is the first.",
    )
    slide_mpp: float | None = Field(
        None, gt=0, allow_inf_nan=False, description="Microns per pixel, in place of what the slide states."
    )
    external_id: str | None = Field(None, max_length=200, description="The caller's own id, which the result repeats.")
    accession: str | None = Field(None, max_length=200, description="The case's accession number, to find it by.")
    priority: Priority | None = Field(None, description="Jobs are scored in this order. The default is routine.")


class ByPath(Submission):
    """A request to score a slide that the server can read."""

    model_config = ConfigDict(strict=True)

    path: str = Field(
        min_length=1,
        max_length=4096,
        description="The slide's path under a root: absolute, or relative to the first root. Or its URL in a store "
        "that the server was given: s3://bucket/key, or that of a DICOMweb series.",
    )
    roi: Annotated[GeoJson, AfterValidator(_plain_json)] | None = Field(None, description=REGION)

    @property
    def region(self) -> Any:
        """Return the region's GeoJSON, or None."""
        return self.roi


class ByUpload(Submission):
    """A request to score the slide that is its body."""

    name: str = Field(
        min_length=1, max_length=200, pattern=r"^[^/\\\x00-\x1f]+$", description="The file's name, with its extension."
    )
    roi: Annotated[str, AfterValidator(_plain_json)] | None = Field(None, max_length=LONGEST_REGION, description=REGION)

    @property
    def region(self) -> Any:
        """Return the region's GeoJSON, or None."""
        return None if self.roi is None else json.loads(self.roi)


class Change(BaseModel):
    """What may be changed in a job that has not ended."""

    model_config = ConfigDict(extra="forbid")

    priority: Priority


class Listing(BaseModel):
    """Which jobs to list. A text must match whole."""

    model_config = ConfigDict(extra="forbid")  # a misspelt filter must not be ignored

    state: State | None = None
    status: Status | None = Field(None, description="That of the job's result.")
    priority: Priority | None = None
    model: str | None = None
    external_id: str | None = None
    accession: str | None = None
    identifier: str | None = Field(None, description="The job's external_id or its accession number.")
    since: Time | None = Field(None, description="The jobs that were created at this time or later.")
    before: Time | None = Field(None, description="The jobs that were created before this time.")
    order: Order = Field("newest", description="urgent is by priority, and then puts first what needs a person.")
    limit: int = Field(50, ge=1, le=LONGEST_PAGE, description="The most jobs on a page.")
    cursor: str | None = Field(None, max_length=100, description="The `next` of the page before.")

    def filter(self) -> Filter:
        """Return what the jobs must have."""
        return Filter(
            **self.model_dump(exclude={"since", "before", "order", "limit", "cursor"}),
            since=self.since.timestamp() if self.since else None,
            before=self.before.timestamp() if self.before else None,
        )


class Delivery(BaseModel):
    """How far a result has got on its way to one destination."""

    state: DeliveryState
    failures: int = Field(description="The tries that have failed.")
    problem: str | None = Field(description="Why the last try failed, unless the result has been delivered since.")
    ended: datetime | None = Field(description="When it was delivered or given up.")


class Progress(BaseModel):
    """How many tiles have been encoded, and of how many. A video counts its seconds."""

    done: int
    total: int


class JobFields(BaseModel):
    """What is told of a job, whether alone or in a list."""

    id: str
    state: State
    priority: Priority
    external_id: str | None
    accession: str | None
    created: datetime
    started: datetime | None
    finished: datetime | None
    progress: Progress | None = Field(description="Only while the job is running, once its encoding has begun.")
    result: dict[str, Any] | None = Field(description="Once the job is done, what `cattctl infer --json` prints.")


class ListedJob(JobFields):
    """A job in a list."""

    model: str


class Jobs(BaseModel):
    """A page of a list of jobs."""

    jobs: list[ListedJob]
    next: str | None = Field(description="The cursor of the next page, or null if this is the last.")


class Job(JobFields):
    """One entry in the queue."""

    files: list[str] = Field(description="The result's files. Each is at /v1/jobs/{id}/files/{name}.")
    model: str | None = Field(None, description="Only if the submission gave models: the one that this job is for.")
    jobs: dict[str, str] | None = Field(None, description="Only if it gave models: the id of each one's job.")


class Model(BaseModel):
    """A bundle that the server has loaded."""

    name: str
    sha256: str
    kind: str
    task: str | None = Field(description="classification, multilabel, regression or survival.")
    classes: list[str]


class Problem(BaseModel):
    """Why a request was refused."""

    detail: str

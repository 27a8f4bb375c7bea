"""What the API takes and gives. The OpenAPI document is made of these."""

from datetime import datetime
from typing import Annotated, Any

from fastapi import Header
from pydantic import BaseModel, ConfigDict, Field

from cattctl.service.delivery.ledger import State as DeliveryState
from cattctl.service.job import Priority, State

Key = Annotated[
    str | None,
    Header(alias="Idempotency-Key", min_length=1, max_length=200, description="Makes it safe to send a request again."),
]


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


class ByUpload(Submission):
    """A request to score the slide that is its body."""

    name: str = Field(
        min_length=1, max_length=200, pattern=r"^[^/\\\x00-\x1f]+$", description="The file's name, with its extension."
    )


class Delivery(BaseModel):
    """How far a result has got on its way to one destination."""

    state: DeliveryState
    failures: int = Field(description="The tries that have failed.")
    problem: str | None = Field(description="Why the last try failed, unless the result has been delivered since.")
    ended: datetime | None = Field(description="When it was delivered or given up.")


class Job(BaseModel):
    """One entry in the queue."""

    id: str
    state: State
    priority: Priority
    external_id: str | None
    accession: str | None
    created: datetime
    started: datetime | None
    finished: datetime | None
    result: dict[str, Any] | None = Field(description="Once the job is done, what `cattctl infer --json` prints.")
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

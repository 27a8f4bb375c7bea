"""What the API takes and gives. The OpenAPI document is made of these."""

from datetime import datetime
from typing import Annotated, Any

from fastapi import Header
from pydantic import BaseModel, ConfigDict, Field

from cattctl.service.job import State

Key = Annotated[
    str | None,
    Header(alias="Idempotency-Key", min_length=1, max_length=200, description="Makes it safe to send a request again."),
]


class Submission(BaseModel):
    model_config = ConfigDict(extra="forbid")  # a misspelt slide_mpp must not be ignored

    model: str | None = Field(None, max_length=255, description="Needed if the server has several.")
    slide_mpp: float | None = Field(None, gt=0, allow_inf_nan=False, description="In place of what the slide states.")
    external_id: str | None = Field(None, max_length=200, description="Passed through to the result.")


class ByPath(Submission):
    model_config = ConfigDict(strict=True)

    path: str = Field(min_length=1, max_length=4096, description="Under a root: absolute, or relative to the first.")


class ByUpload(Submission):
    name: str = Field(min_length=1, max_length=200, pattern=r"^[^/\\\x00-\x1f]+$", description="With its extension.")


class Job(BaseModel):
    id: str
    state: State
    external_id: str | None
    created: datetime
    finished: datetime | None
    result: dict[str, Any] | None = Field(description="As `cattctl infer --json` prints it, once the job is done.")
    files: list[str] = Field(description="Each is at /v1/jobs/{id}/files/{name}.")


class Model(BaseModel):
    name: str
    sha256: str
    kind: str
    classes: list[str]


class Problem(BaseModel):
    detail: str

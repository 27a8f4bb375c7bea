"""The routes that list and manage jobs. Each one's name and docstring are shown in the OpenAPI document."""

import json
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Query, Response
from fastapi.responses import FileResponse

from cattctl.service.http import queries, schemas
from cattctl.service.http.access import Asking
from cattctl.service.http.job_files import REPORT
from cattctl.service.http.schemas import JobId
from cattctl.service.http.service import Service

# Parts of the OpenAPI document.
Responses = dict[int | str, dict[str, Any]]
BYTES = {"schema": {"type": "string", "format": "binary"}}
GIVES_BYTES: Responses = {200: {"content": {"*/*": BYTES}}}
NOT_YET_GONE: Responses = {202: {"description": "The job is gone, and its files will follow once nothing uses them."}}

Force = Annotated[bool, Query(description="Delete it even though its result is still owed to someone.")]


def add_job_routes(router: APIRouter, service: Service) -> None:
    """Add the routes for the jobs that have been submitted."""

    @router.get("/v1/jobs", response_model=schemas.Jobs, dependencies=[Depends(queries.each_once)])
    def jobs(asked: Annotated[schemas.Listing, Query()]) -> Response:
        """List the jobs that pass every filter given, a page at a time."""
        page = service.list_jobs(asked.filter(), asked.order, asked.cursor, asked.limit)
        return as_json({"jobs": [service.summarise(job) for job in page.jobs], "next": page.next})

    @router.get("/v1/jobs/{id}", response_model=schemas.Job)
    def job(job_id: JobId) -> Response:
        """Get a job's state, its progress and, once it is done, its result."""
        return as_json(service.describe(service.find(job_id)))

    @router.patch("/v1/jobs/{id}", response_model=schemas.Job)
    def prioritise(job_id: JobId, change: schemas.Change, caller: Asking) -> Response:
        """Change the priority of a job that has not ended, and of the others of its submission."""
        job = service.prioritise(job_id, change.priority)
        caller.did("prioritised", job.id)
        return as_json(service.describe(job))

    @router.delete("/v1/jobs/{id}", status_code=204, responses=NOT_YET_GONE)
    def delete(job_id: JobId, caller: Asking, force: Force = False) -> Response:
        """Delete a job with all its files. One that has not ended is cancelled first."""
        is_all_gone = service.delete(job_id, force, on_deleted=lambda: caller.did("deleted", job_id))
        return Response(status_code=204 if is_all_gone else 202)

    @router.post("/v1/jobs/{id}/cancel", response_model=schemas.Job)
    def cancel(job_id: JobId, caller: Asking) -> Response:
        """Stop a job that is queued or running."""
        job = service.cancel(job_id)
        caller.did("cancelled", job.id)
        return as_json(service.describe(job))

    @router.get("/v1/jobs/{id}/files/{name:path}", response_class=Response, responses=GIVES_BYTES)
    def file(job_id: JobId, name: str, caller: Asking) -> Response:
        """Get one of the files that the job lists."""
        files = service.files(service.find(job_id))
        if name not in files:
            raise HTTPException(404, "The job has no such file.")
        if name == REPORT:
            caller.did("opened", job_id)
        return FileResponse(files[name])


def as_json(body: dict[str, Any], status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """Answer with JSON in ASCII, since a file's name need not be valid Unicode."""
    return Response(json.dumps(body), status, headers, "application/json")

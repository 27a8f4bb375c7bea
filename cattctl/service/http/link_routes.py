"""Making and revoking links to a job's report, through the API and from the worklist."""

from datetime import datetime
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Request, Response
from pydantic import BaseModel, Field

from cattctl.service.http import pages
from cattctl.service.http.access import Access, Asking
from cattctl.service.http.schemas import JobId
from cattctl.service.http.service import Service
from cattctl.service.job import iso_time

Days = Annotated[
    float | None,
    Query(gt=0, allow_inf_nan=False, description="How long the link lasts. The most, and the default, is --link-days."),
]


class Link(BaseModel):
    """A link that opens one job's report in a browser, for anyone who has it."""

    url: str = Field(description="It starts with --public-url, or else with the address that this request was sent to.")
    path: str = Field(description="The same, relative to the server's root.")
    expires: datetime


def add_link_routes(router: APIRouter, service: Service, access: Access) -> None:
    """Add the API's routes, and the worklist's."""

    @router.post("/v1/jobs/{id}/links", status_code=201, response_model=Link)
    def link(request: Request, job_id: JobId, caller: Asking, days: Days = None) -> dict[str, str]:
        """Make a signed link to the job's report. The job need not be done yet."""
        if days and days > access.link_days:
            raise HTTPException(422, f"A link may last at most {access.link_days:g} days.")
        made = access.new_link(service.find(job_id).id, caller, days)
        root = access.public_url or str(request.base_url).rstrip("/")
        return {"url": f"{root}/{made.path}", "path": made.path, "expires": iso_time(made.expires)}

    @router.post("/v1/jobs/{id}/revoke-links", status_code=204)
    def revoke_links(job_id: JobId, caller: Asking) -> None:
        """End every link that has been made to the job's report."""
        access.revoke_links(service.find(job_id).id, caller)

    @router.post("/worklist/{id}/link", include_in_schema=False)
    def link_page(request: Request, job_id: JobId, caller: Asking) -> Response:
        job = service.find(job_id)
        made = access.new_link(job.id, caller)
        return pages.render(request, "link.html", job=job, link=made, public_url=access.public_url)

    @router.post("/worklist/{id}/revoke-links", include_in_schema=False)
    def revoked_page(request: Request, job_id: JobId, caller: Asking) -> Response:
        job = service.find(job_id)
        access.revoke_links(job.id, caller)
        return pages.render(request, "link.html", job=job, link=None)

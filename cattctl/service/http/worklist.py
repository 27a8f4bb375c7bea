"""The worklist: the jobs in a browser, the most urgent first."""

import time
from dataclasses import dataclass
from typing import Annotated, Literal
from urllib.parse import urlencode

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field

from cattctl import Result, Status, Summary, summarise
from cattctl.service.http import pages
from cattctl.service.http.access import Asking, report_path
from cattctl.service.http.passes import DAY
from cattctl.service.http.reports import has_thumbnail
from cattctl.service.http.service import Service
from cattctl.service.job import Encoded, Job, State
from cattctl.service.listing import Filter

PAGE_SIZE = 25


class Search(BaseModel):
    """The filter, as its form sends it. An empty field allows anything."""

    q: str = Field("", max_length=200)  # an accession number or an external id
    status: Status | Literal[""] = ""
    state: State | Literal[""] = ""
    days: Literal["", "1", "3", "7"] = ""
    after: str = Field("", max_length=200)  # the cursor of a later page

    def url(self, after: str = "") -> str:
        """Return the address of this search's first page, or of a later one."""
        fields = {**self.model_dump(), "after": after}
        query = urlencode({name: value for name, value in fields.items() if value})
        return f"worklist?{query}" if query else "worklist"

    @property
    def is_filtered(self) -> bool:
        return any((self.q, self.status, self.state, self.days))


@dataclass(frozen=True)
class Row:
    """What the worklist shows of a job. Its URLs are relative to the server's root."""

    job: Job
    summary: Summary | None
    progress: Encoded | None
    report: str | None
    thumbnail: str | None


def worklist_routes(service: Service) -> APIRouter:
    """Return the worklist's route."""
    router = APIRouter(include_in_schema=False)

    @router.get(pages.WORKLIST)
    def worklist(request: Request, search: Annotated[Search, Query()], caller: Asking) -> Response:
        wanted = Filter(
            identifier=_identifier(service, search.q),
            status=search.status or None,
            state=search.state or None,
            since=time.time() - int(search.days) * DAY if search.days else None,
        )
        page = service.list_jobs(wanted, "urgent", search.after or None, PAGE_SIZE)
        rows = [_row(service, job) for job in page.jobs]
        return pages.render(
            request, "worklist.html", search=search, rows=rows, next=page.next, caller=caller, now=time.time()
        )

    return router


def _identifier(service: Service, typed: str) -> str | None:
    """Return the spelling that a job has. A pasted number often has spaces round it, and a typed one lower case."""
    trimmed = typed.strip()
    if not trimmed:
        return None
    spellings = dict.fromkeys([typed, trimmed, trimmed.upper()])
    return next((each for each in spellings if service.list_jobs(Filter(identifier=each), limit=1).jobs), trimmed)


def _row(service: Service, job: Job) -> Row:
    if job.result is None:
        return Row(job, None, service.progress(job), None, None)
    thumbnail = report_path(job.id, name="thumbnail") if has_thumbnail(job) else None
    return Row(job, summarise(Result.from_dict(job.result)), None, report_path(job.id), thumbnail)

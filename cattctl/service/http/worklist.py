"""The worklist: the jobs in a browser, the most urgent first."""

import time
from dataclasses import dataclass, replace
from typing import Annotated, Literal
from urllib.parse import urlencode

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field

from cattctl import Result, Status, Summary, summarise
from cattctl.service.http import pages
from cattctl.service.http.access import Asking, report_path
from cattctl.service.http.reports import has_thumbnail
from cattctl.service.http.service import Service
from cattctl.service.job import DAY, Encoded, Job, State
from cattctl.service.listing import Filter, Page, is_earlier_work

PAGE_SIZE = 25
MOST_BY_PREFIX = 1000  # jobs. If more have a number that starts as was typed, the page asks for more of it


class Search(BaseModel):
    """The filter, as its form sends it. An empty field allows anything."""

    q: str = Field("", max_length=200)  # an accession number or an external id, or the start of one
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
    is_earlier_work: bool


def worklist_routes(service: Service) -> APIRouter:
    """Return the worklist's route."""
    router = APIRouter(include_in_schema=False)

    @router.get(pages.WORKLIST)
    def worklist(request: Request, search: Annotated[Search, Query()], caller: Asking) -> Response:
        now = time.time()
        wanted = replace(
            _filter_by_number(service, search.q),
            status=search.status or None,
            state=search.state or None,
            since=now - int(search.days) * DAY if search.days else None,
        )
        is_too_broad = wanted.prefix and service.count_starting_with(wanted.prefix, MOST_BY_PREFIX + 1) > MOST_BY_PREFIX
        page = Page([], None) if is_too_broad else service.list_jobs(wanted, "urgent", search.after or None, PAGE_SIZE)
        return pages.render(
            request,
            "worklist.html",
            search=search,
            prefix=wanted.prefix,
            is_too_broad=is_too_broad,
            rows=[_row(service, job, now) for job in page.jobs],
            next=page.next,
            caller=caller,
            now=now,
        )

    return router


def _filter_by_number(service: Service, typed: str) -> Filter:
    """Return the filter for the jobs that have this number or, if there are none, for those whose number starts so.

    A whole number comes first, so that the barcode S26-104 does not also list another patient's S26-1042.
    """
    trimmed = typed.strip()
    if not trimmed:
        return Filter()
    # A pasted number often has spaces round it, and a typed one lower case.
    spellings = dict.fromkeys([typed, trimmed, trimmed.upper()])
    for spelling in spellings:
        if service.list_jobs(Filter(identifier=spelling), limit=1).jobs:
            return Filter(identifier=spelling)
    return Filter(prefix=next((each for each in spellings if service.count_starting_with(each, 1)), trimmed))


def _row(service: Service, job: Job, now: float) -> Row:
    is_earlier = is_earlier_work(job, now)
    if job.result is None:
        return Row(job, None, service.progress(job), None, None, is_earlier)
    thumbnail = report_path(job.id, name="thumbnail") if has_thumbnail(job) else None
    return Row(job, summarise(Result.from_dict(job.result)), None, report_path(job.id), thumbnail, is_earlier)

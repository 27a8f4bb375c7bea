"""A job's report for a browser, with the tiles that it zooms to. The guard has admitted whoever asks."""

import asyncio
from concurrent.futures import Future
from pathlib import Path as File
from typing import Any

from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import HTMLResponse, JSONResponse

from cattctl import CattctlError, report_thumbnail, served_report
from cattctl.service.http.access import NO_KEY, REPORTS, Asking
from cattctl.service.http.job_files import REPORT
from cattctl.service.http.originals import CannotZoom
from cattctl.service.http.schemas import JobId
from cattctl.service.http.service import Service
from cattctl.service.http.views import TryAgain, View
from cattctl.service.job import Job

WORKLIST = "../../../worklist"  # from a report
PATIENCE = 3.0  # seconds that a request waits for a slide to open
OPENING = "The slide is being fetched and checked. Its cells will be shown as soon as that is done."
NO_SLIDE = "it is not that of a scored slide."
NO_JOB = "its job has been deleted, or has expired."
DAMAGED = "There is no such tile, or it is damaged."
NO_REPORT_YET = {
    "queued": "This slide is waiting to be scored. Load the page again in a while.",
    "running": "This slide is being scored. Load the page again in a moment.",
    "cancelled": "This job was cancelled, so it has no report.",
}


def has_thumbnail(job: Job) -> bool:
    """Tell, without reading the disk, whether the job's report has a picture."""
    if job.outcome not in ("ok", "review"):
        return False
    assert job.result
    if job.result.get("video"):
        return bool(job.result["episodes"])
    is_image = isinstance(job.result["prediction"], list)
    return is_image or _is_of_a_slide(job)


def report_routes(service: Service) -> APIRouter:
    """Return the routes of a report, and of all that it loads."""
    router = APIRouter(prefix=REPORTS, include_in_schema=False)

    @router.get("/report")
    def report(job_id: JobId, key: str, caller: Asking) -> Response:
        job = service.find(job_id)
        back = WORKLIST if key == NO_KEY else None
        page = served_report(_stored_report(service, job), back=back, accession=job.accession)
        caller.did("opened", job.id)
        return HTMLResponse(page.html.encode(errors="replace"), headers={"Content-Security-Policy": page.policy})

    @router.get("/thumbnail")
    def thumbnail(job_id: JobId) -> Response:
        jpeg = report_thumbnail(_stored_report(service, service.find(job_id)))
        if jpeg is None:
            raise HTTPException(404, "This job's report has no picture.")
        return Response(jpeg, headers={"Cache-Control": "private, max-age=3600"}, media_type="image/jpeg")

    @router.get("/slide")
    async def slide(job_id: JobId) -> Response:
        try:
            return await _describe(service, job_id)
        except (CannotZoom, TryAgain) as error:
            return _refusal(error)

    @router.get("/tiles/{level}/{column}_{row}.jpg")
    async def tile(job_id: JobId, level: int, column: int, row: int) -> Response:
        try:
            view = await asyncio.to_thread(_view, service, job_id)
            if not await _is_soon_done(view.opened):
                raise TryAgain(OPENING)
            return Response(await asyncio.wrap_future(view.tile(level, column, row)), media_type="image/jpeg")
        except (CannotZoom, TryAgain) as error:
            return _refusal(error)
        except (CattctlError, OSError, RuntimeError):  # from the decoder, whose message may hold a path
            return JSONResponse({"detail": DAMAGED}, 422)

    return router


def _is_of_a_slide(job: Job) -> bool:
    """Tell whether the job gave a score from a slide's pixels, and not from features, an image or a video."""
    if job.outcome not in ("ok", "review"):
        return False
    assert job.result
    is_features = File(job.url or job.path).suffix.lower() == ".h5"  # which recall the reader of their slide
    return bool(job.result["runtime"].get("reader")) and not is_features


def _stored_report(service: Service, job: Job) -> File:
    if job.state in NO_REPORT_YET:
        raise HTTPException(409, NO_REPORT_YET[job.state])
    path = service.settings.state / job.folder / REPORT
    if not path.is_file():
        raise HTTPException(404, f"This job has no report. Its status is {job.outcome}.")
    return path


def _view(service: Service, job_id: str) -> View:
    try:
        job = service.find(job_id)
    except HTTPException:
        raise CannotZoom(NO_JOB) from None
    if not _is_of_a_slide(job):
        raise CannotZoom(NO_SLIDE)
    return service.views.of(job)


def _checked_view(service: Service, job_id: str) -> View:
    """Return a view of the slide as it is now. One that was opened earlier may have been touched since."""
    _view(service, job_id).check()
    return _view(service, job_id)


async def _describe(service: Service, job_id: str) -> Response:
    view = await asyncio.to_thread(_checked_view, service, job_id)
    if not await _is_soon_done(view.opened):
        return JSONResponse({"detail": OPENING}, 202)
    if view.has_failed:
        service.views.close(view)  # The page is told once, and tries afresh when it is loaded again.
    if view.refusal:
        raise CannotZoom(view.refusal)
    return JSONResponse(view.opened.result())


async def _is_soon_done(future: Future[Any]) -> bool:
    """Wait a little for a future, without holding a thread, and without cancelling it."""
    deadline = asyncio.get_running_loop().time() + PATIENCE
    while not future.done() and asyncio.get_running_loop().time() < deadline:
        await asyncio.sleep(0.02)
    return future.done()


def _refusal(error: CattctlError) -> Response:
    """Answer the page's script in JSON. An `HTTPException` would be shown as a page."""
    return JSONResponse({"detail": str(error)}, 503 if isinstance(error, TryAgain) else 409)

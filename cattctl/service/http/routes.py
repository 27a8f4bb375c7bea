"""The routes. Each one's name and docstring are shown in the OpenAPI document."""

import asyncio
import logging
import sqlite3
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import PlainTextResponse
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException as Refused
from starlette.requests import ClientDisconnect

from cattctl import __version__
from cattctl.service.http import pages, queries, schemas
from cattctl.service.http.access import REPORTS, Access, Asking
from cattctl.service.http.admissions import Admission
from cattctl.service.http.guard import UPLOAD_ROUTE, Guard
from cattctl.service.http.job_routes import BYTES, Responses, add_job_routes, as_json
from cattctl.service.http.link_routes import add_link_routes
from cattctl.service.http.refusals import Refusals
from cattctl.service.http.reports import report_routes
from cattctl.service.http.schemas import JobId
from cattctl.service.http.service import Service
from cattctl.service.http.sign_in import sign_in_routes
from cattctl.service.http.worklist import worklist_routes

log = logging.getLogger(__name__)

MOST_FAULTS_NAMED = 5  # of a request that is not valid
NO_TELEMETRY: Any = {"tracing": False, "metrics": False, "logs": False, "auto_configure": False}

# Parts of the OpenAPI document.
PROBLEMS: Responses = {"4XX": {"model": schemas.Problem}, 503: {"model": schemas.Problem}}
REPEATED: Responses = {200: {"model": schemas.Job, "description": "The job that this Idempotency-Key made before."}}
TAKES_BYTES = {"requestBody": {"required": True, "content": {"application/octet-stream": BYTES}}}


def create_app(service: Service, access: Access, max_upload: int) -> FastAPI:
    """Make the app that answers requests."""
    # FastAPI's own pages are off, since they load their scripts from the internet.
    app = FastAPI(
        title="cattctl",
        version=__version__,
        description="Scores slides. Research software, not a cleared medical device.",
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        responses=PROBLEMS,
        telemetry=NO_TELEMETRY,
        generate_unique_id_function=lambda route: route.name,
    )
    refusals = Refusals(lambda: [*app.openapi()["paths"], "/openapi.json", *pages.ROUTES, REPORTS + "/{name}"])
    app.add_middleware(Guard, access=access, max_upload=max_upload, refusals=refusals)
    for kind in (Refused, RequestValidationError, ClientDisconnect, OSError, sqlite3.Error):
        app.add_exception_handler(kind, _explain)
    # The guard checks the token. This dependency only puts it in the document.
    guarded = APIRouter(dependencies=[Depends(HTTPBearer(auto_error=False))])
    _add_submissions(guarded, service)
    add_job_routes(guarded, service)
    _add_enquiries(guarded, service)
    add_link_routes(guarded, service, access)
    app.include_router(guarded)
    app.include_router(sign_in_routes(access))
    app.include_router(worklist_routes(service))
    app.include_router(report_routes(service))

    @app.get("/healthz")
    async def health() -> dict[str, str]:
        """Check that the process answers."""
        return {"status": "ok"}

    @app.get("/readyz")
    def readiness() -> dict[str, str]:
        """Check that the server is scoring, can write its state folder, and has room for a job."""
        service.require_ready()
        return {"status": "ok"}

    return app


def _add_submissions(router: APIRouter, service: Service) -> None:
    def answer(admission: Admission, caller: Asking) -> Response:
        job, is_new = admission
        if is_new:
            caller.did("submitted", job.id)
        status = 202 if is_new else 200
        return as_json(service.describe(job), status, {"Location": f"/v1/jobs/{job.id}"})

    @router.post(
        "/v1/jobs",
        status_code=202,
        response_model=schemas.Job,
        responses=REPEATED,
        dependencies=[Depends(queries.none_of_the_body)],
    )
    def submit(asked: schemas.ByPath, caller: Asking, key: schemas.Key = None) -> Response:
        """Score a slide that the server can read."""
        return answer(service.admissions.submit(asked, key, caller.name), caller)

    @router.post(
        UPLOAD_ROUTE,
        status_code=202,
        response_model=schemas.Job,
        responses=REPEATED,
        openapi_extra=TAKES_BYTES,
        dependencies=[Depends(queries.each_once)],
    )
    async def upload(
        request: Request, asked: Annotated[schemas.ByUpload, Query()], caller: Asking, key: schemas.Key = None
    ) -> Response:
        """Score the slide that is the request's body."""
        if request.headers.get("content-type", "").lower().startswith("multipart/"):
            raise HTTPException(415, "Send the slide's bytes as the body, not in a form.")
        try:
            admission = await service.admissions.upload(asked, key, request.stream(), caller.name)
            return await asyncio.to_thread(answer, admission, caller)
        except asyncio.CancelledError:
            raise HTTPException(503, "The server is stopping. Send it again later.") from None


def _add_enquiries(router: APIRouter, service: Service) -> None:
    @router.get("/v1/jobs/{id}/deliveries", response_model=dict[str, schemas.Delivery])
    def deliveries(job_id: JobId) -> Response:
        """Get how far an ended job has got on its way to each destination."""
        return as_json(service.dispatch.describe(service.find(job_id)))

    @router.get("/v1/models")
    def models() -> list[schemas.Model]:
        """List the bundles that are loaded."""
        return [
            schemas.Model(
                name=name,
                sha256=engine.model.sha256,
                kind=engine.kind,
                task=engine.card.task,
                classes=list(engine.classes),
            )
            for name, engine in service.engines.items()
        ]

    @router.get("/metrics", response_class=PlainTextResponse)
    def metrics() -> Response:
        """Get the server's metrics, for Prometheus."""
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)


async def _explain(request: Request, error: Exception) -> Response:
    """Answer a request that is refused, not valid or cut short, or that the state folder failed."""
    return pages.refusal(request, error if isinstance(error, Refused) else _as_refusal(error))


def _as_refusal(error: Exception) -> HTTPException:
    if isinstance(error, RequestValidationError):
        faults = []
        for fault in error.errors()[:MOST_FAULTS_NAMED]:
            field = ".".join(map(str, fault["loc"]))
            cause = fault["msg"].removeprefix("Value error, ")  # which pydantic puts before our own words
            faults.append(f"{field:.80}: {cause}")
        return HTTPException(422, "; ".join(faults))
    if isinstance(error, ClientDisconnect):
        return HTTPException(400, "The body was cut short.")
    log.error("The state folder failed: %r", error)
    return HTTPException(503, "The server's storage failed. Try again later.", {"Retry-After": "30"})

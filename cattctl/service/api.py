"""The routes."""

import asyncio
import json
import logging
import sqlite3
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, PlainTextResponse
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import ClientDisconnect

from cattctl import __version__
from cattctl.service import schemas
from cattctl.service.desk import Desk
from cattctl.service.guard import UPLOAD, Guard
from cattctl.service.job import Job

log = logging.getLogger(__name__)

Responses = dict[int | str, dict[str, Any]]
PROBLEMS: Responses = {"4XX": {"model": schemas.Problem}, 503: {"model": schemas.Problem}}
REPEATED: Responses = {200: {"model": schemas.Job, "description": "The job that this Idempotency-Key made before."}}
BYTES = {"schema": {"type": "string", "format": "binary"}}
NO_TELEMETRY: Any = dict.fromkeys(("tracing", "metrics", "logs", "auto_configure"), False)


def create_app(desk: Desk, token: str | None, max_upload: int) -> FastAPI:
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
    app.add_middleware(Guard, token=token, max_upload=max_upload)
    for kind in (RequestValidationError, ClientDisconnect, OSError, sqlite3.Error):
        app.add_exception_handler(kind, _explain)
    app.include_router(_routes(desk), dependencies=[Depends(HTTPBearer(auto_error=False))])  # for the document only

    @app.get("/healthz")
    async def health() -> dict[str, str]:
        """The process answers."""
        return {"status": "ok"}

    @app.get("/readyz")
    def readiness() -> dict[str, str]:
        """It is scoring, can write its state folder, and has room for a job."""
        desk.require_ready()
        return {"status": "ok"}

    return app


def _routes(desk: Desk) -> APIRouter:
    router = APIRouter()
    submits: dict[str, Any] = {"status_code": 202, "response_model": schemas.Job, "responses": REPEATED}
    takes_bytes = {"requestBody": {"required": True, "content": {"application/octet-stream": BYTES}}}

    def accepted(job: Job, is_new: bool) -> Response:
        return _json(desk.view(job), 202 if is_new else 200, {"Location": f"/v1/jobs/{job.id}"})

    @router.post("/v1/jobs", **submits)
    def submit(asked: schemas.ByPath, key: schemas.Key = None) -> Response:
        """Score a slide that the server can read."""
        return accepted(*desk.submit(asked, key))

    @router.post(UPLOAD, **submits, openapi_extra=takes_bytes)
    async def upload(
        request: Request, asked: Annotated[schemas.ByUpload, Query()], key: schemas.Key = None
    ) -> Response:
        """Score the slide that is the request's body."""
        if request.headers.get("content-type", "").lower().startswith("multipart/"):
            raise HTTPException(415, "Send the slide's bytes as the body, not in a form.")
        try:
            return accepted(*await desk.upload(asked, key, request.stream()))
        except asyncio.CancelledError:
            raise HTTPException(503, "The server is stopping. Send it again later.") from None

    @router.get("/v1/jobs/{id}", response_model=schemas.Job)
    def job(id: str) -> Response:
        """Its state and, once it is done, its result."""
        return _json(desk.view(desk.find(id)))

    @router.post("/v1/jobs/{id}/cancel", response_model=schemas.Job)
    def cancel(id: str) -> Response:
        """Stop a job that is queued or running."""
        return _json(desk.view(desk.cancel(id)))

    @router.get(
        "/v1/jobs/{id}/files/{name:path}", response_class=Response, responses={200: {"content": {"*/*": BYTES}}}
    )
    def file(id: str, name: str) -> Response:
        """One of the files that the job lists."""
        if not (path := desk.files(desk.find(id)).get(name)):
            raise HTTPException(404, "The job has no such file.")
        return FileResponse(path)

    @router.get("/v1/models")
    def models() -> list[schemas.Model]:
        """The bundles that are loaded."""
        return [
            schemas.Model(name=name, sha256=engine.model.sha256, kind=engine.kind, classes=list(engine.classes))
            for name, engine in desk.engines.items()
        ]

    @router.get("/metrics", response_class=PlainTextResponse)
    def metrics() -> Response:
        """For Prometheus."""
        return Response(generate_latest(desk.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return router


def _json(body: dict[str, Any], status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """As ASCII, since a file's name need not be valid Unicode."""
    return Response(json.dumps(body), status, headers, "application/json")


async def _explain(_: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        faults = (f"{'.'.join(map(str, fault['loc'])):.80}: {fault['msg']}" for fault in error.errors()[:5])
        return _json({"detail": "; ".join(faults)}, 422)
    if isinstance(error, ClientDisconnect):
        return _json({"detail": "The body was cut short."}, 400)
    log.error("The state folder failed: %r", error)
    return _json({"detail": "The server's storage failed. Try again later."}, 503, {"Retry-After": "30"})

"""The pages that the service shows a browser. Every URL in them is relative, so a proxy may add a prefix."""

import base64
import hashlib
import json
from datetime import UTC, datetime
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from cattctl.service.job import iso_time

WORKLIST = "/worklist"
SIGN_IN = "/sign-in"
SIGN_OUT = "/sign-out"
ROUTES = ("/", SIGN_IN, SIGN_OUT, WORKLIST, "/worklist/{id}/link", "/worklist/{id}/revoke-links")
STYLE = (files(__name__) / "style.css").read_text("utf-8")
SCRIPT = (files(__name__) / "script.js").read_text("utf-8")


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


POLICY = (
    f"default-src 'none'; style-src {_hash(STYLE)}; script-src {_hash(SCRIPT)}; img-src 'self' data:; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)

_TEMPLATES = Environment(
    loader=PackageLoader(__name__, "."),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["iso_time"] = iso_time
_TEMPLATES.filters["utc_time"] = lambda seconds: f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M} UTC"


def is_page(path: str) -> bool:
    """Tell whether a path is meant for a browser, and not part of the API."""
    return path in ("/", WORKLIST, SIGN_IN, SIGN_OUT) or path.startswith((f"{WORKLIST}/", "/reports/"))


def root_from(request: Request) -> str:
    """Return the server's root, relative to the page that was asked for."""
    return "../" * (int(request.scope["raw_path"].count(b"/")) - 1) or "./"


def render(request: Request, page: str, status: int = 200, **values: object) -> Response:
    """Answer with one of the templates beside this module."""
    text = _TEMPLATES.get_template(page).render(root=root_from(request), style=STYLE, script=SCRIPT, **values)
    body = text.encode(errors="replace")  # a file's name need not be valid Unicode
    return Response(body, status, {"Content-Security-Policy": POLICY}, "text/html")


def refusal(request: Request, error: HTTPException) -> Response:
    """Answer with an error: as a page for a browser, and as JSON for a program."""
    if not is_page(request.scope["path"]):
        body = json.dumps({"detail": error.detail})  # in ASCII, since a name need not be valid Unicode
        return Response(body, error.status_code, error.headers, "application/json")
    if error.status_code == 401:
        response = render(request, "sign_in.html", 401, back=_way_back(request), was_wrong=False)
    else:
        response = render(request, "notice.html", error.status_code, message=error.detail)
    response.headers.update(error.headers or {})
    return response


def _way_back(request: Request) -> str:
    """Return the page to show once the browser has signed in, relative to the root."""
    if request.method != "GET":
        return ""
    path: str = request.scope["raw_path"].decode("latin-1").removeprefix("/")
    query: str = request.scope["query_string"].decode("latin-1")
    return f"{path}?{query}" if query else path

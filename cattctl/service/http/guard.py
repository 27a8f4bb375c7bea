"""What is refused before a route sees it: strangers, other sites' pages, and bodies that are too large."""

import ipaddress
import re

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cattctl.service.http import pages
from cattctl.service.http.access import NO_KEY, Access, BadLink, Caller
from cattctl.service.http.refusals import Refusals

UPLOAD_ROUTE = "/v1/uploads"
OPEN_ROUTES = ("/healthz", "/readyz")
REPORT_PATH = re.compile(r"/reports/(?P<id>[^/]+)/(?P<key>[^/]+)")
READING = ("GET", "HEAD")
MAX_BODY = 64_000  # bytes, of anything but an upload
NO_TOKEN = "Send Authorization: Bearer TOKEN. Unless the server was given a token, it is in its state folder."
NOT_LOCAL = "This server has no token, so it answers no other site's page, and only requests addressed to localhost."
OTHER_SITE = "That form was sent from another site. Open the worklist, and try again from there."
# A route may give any of these another value.
SAFE_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "sandbox allow-scripts",  # a stored report's script runs, but not as this server's own
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",  # a URL may be a signed link
    "X-Content-Type-Options": "nosniff",
}


def is_loopback(host: str) -> bool:
    """Tell whether a name or an address can only mean this machine."""
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


class Guard:
    """ASGI middleware that checks who asks and how much they send, and adds `SAFE_HEADERS` to every answer.

    A token opens every route. A browser's session opens only pages, so no page can act on the API through it. A link
    opens only what lies under its own path.
    """

    def __init__(self, app: ASGIApp, access: Access, max_upload: int, refusals: Refusals) -> None:
        self._app = app
        self._access = access
        self._max_upload = max_upload
        self._refusals = refusals

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Refuse a request, or pass it to the app."""
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        scope.setdefault("state", {})
        limit = self._max_upload if scope["path"] == UPLOAD_ROUTE else MAX_BODY
        too_large = f"The body is over the limit of {limit:,} bytes."
        received = 0

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > limit:
                raise HTTPException(413, too_large)
            return message

        async def send_with_safe_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in SAFE_HEADERS.items():
                    headers.setdefault(name, value)
                if message["status"] >= 400:
                    self._refusals.record(scope, message["status"])
            await send(message)

        request = Request(scope)
        refusal = None if scope["path"] in OPEN_ROUTES else self._admit(request)
        if refusal is None and int(request.headers.get("content-length", 0)) > limit:
            refusal = JSONResponse({"detail": too_large}, 413)
        answer = refusal or self._app
        await answer(scope, receive_within_limit, send_with_safe_headers)

    def _admit(self, request: Request) -> Response | None:
        """Note who asks, for the route to find. Return the answer to someone who may not ask this."""
        try:
            request.state.caller = self._identify(request)
        except BadLink as error:
            return pages.render(request, "bad_link.html", 403, fault=str(error))
        except HTTPException as error:
            return pages.refusal(request, error)
        except OSError as error:
            fault = f"The server cannot read its tokens or its key: {error.strerror}."
            return pages.refusal(request, HTTPException(503, fault))
        return None

    def _identify(self, request: Request) -> Caller | None:
        """Return who asks, which is None for a browser that is signing in or out. Raise for a stranger."""
        path = request.scope["path"]
        report = REPORT_PATH.match(path)
        if report and report["key"] != NO_KEY and request.method in READING:
            return self._access.by_link(report["id"], report["key"])
        is_page = pages.is_page(path)
        if is_page and request.method not in READING and _is_from_other_site(request.headers):
            raise HTTPException(403, OTHER_SITE)
        if self._access.tokens is None:
            _require_local(request, is_page)
            return self._access.local_caller()
        if path in (pages.SIGN_IN, pages.SIGN_OUT):
            return None
        scheme, _, secret = request.headers.get("authorization", "").partition(" ")
        caller = self._access.by_token(secret) if scheme.lower() == "bearer" else None
        if caller is None and is_page:
            caller = self._access.by_session(request.cookies)
        if caller is None:
            raise HTTPException(401, NO_TOKEN, {"WWW-Authenticate": "Bearer"})
        return caller


def _is_from_other_site(headers: Headers) -> bool:
    return headers.get("sec-fetch-site", "none") not in ("none", "same-origin")


def _is_followed_link(request: Request) -> bool:
    """Tell whether a person is opening a page in a tab, where the site that had the link cannot read it."""
    headers = request.headers
    is_clicked = headers.get("sec-fetch-user") == "?1" and headers.get("sec-fetch-dest") == "document"
    return is_clicked and request.method in READING


def _require_local(request: Request, is_page: bool) -> None:
    """Refuse all but a program on this machine, and a person or the server's own pages asking for pages."""
    headers = request.headers
    # Any page can make a browser post to loopback, and one whose name is rebound to it can read the answers too.
    is_own_page = is_page and headers.get("sec-fetch-site") == "same-origin"
    is_foreign = _is_from_other_site(headers) or ("origin" in headers and not is_own_page)
    is_visit = is_page and _is_followed_link(request)  # as from a sandboxed report, which counts as another site
    host_without_port = re.sub(r":\d+$", "", headers.get("host", ""))
    if (is_foreign and not is_visit) or not is_loopback(host_without_port):
        raise HTTPException(403, NOT_LOCAL)

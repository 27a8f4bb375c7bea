"""What is refused before a route sees it: strangers, other sites' pages, and bodies that are too large."""

import hmac
import ipaddress
import re

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

UPLOAD, OPEN = "/v1/uploads", ("/healthz", "/readyz")
MAX_BODY = 64_000  # bytes, of anything but an upload
NO_TOKEN = "Send Authorization: Bearer TOKEN. Unless the server was given a token, it is in its state folder."
SAFE_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "sandbox allow-scripts",  # a report's script runs, but not as this server's own
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


class Guard:
    def __init__(self, app: ASGIApp, token: str | None, max_upload: int) -> None:
        self._app, self._token, self._max_upload = app, token, max_upload

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        limit, received = self._max_upload if scope["path"] == UPLOAD else MAX_BODY, 0
        headers, too_large = Headers(scope=scope), f"The body is over the limit of {limit:,} bytes."

        async def counting() -> Message:
            nonlocal received
            message = await receive()
            if (received := received + len(message.get("body", b""))) > limit:
                raise HTTPException(413, too_large)
            return message

        async def sending(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(SAFE_HEADERS)
            await send(message)

        refusal = None if scope["path"] in OPEN else self._stranger(headers)
        if not refusal and int(headers.get("content-length", 0)) > limit:
            refusal = JSONResponse({"detail": too_large}, 413)
        await (refusal or self._app)(scope, counting, sending)

    def _stranger(self, headers: Headers) -> JSONResponse | None:
        if self._token:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() == "bearer" and hmac.compare_digest(given.encode(), self._token.encode()):
                return None
            return JSONResponse({"detail": NO_TOKEN}, 401, {"WWW-Authenticate": "Bearer"})
        # Any page can make a browser post to loopback, and one whose name is rebound to it can read the answers too.
        is_page = "origin" in headers or headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
        if is_page or not is_loopback(re.sub(r":\d+$", "", headers.get("host", ""))):
            return JSONResponse({"detail": "With no token, this server answers no web page and no other name."}, 403)
        return None

"""Signing a browser in and out."""

import re
from typing import Annotated
from urllib.parse import parse_qsl

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import RedirectResponse

from cattctl.service.http import pages
from cattctl.service.http.access import Access

WAY_BACK = re.compile(r"(worklist|reports/)[\w/.-]*(\?[!-~]*)?", re.ASCII)  # never another site


async def _form(request: Request) -> dict[str, str]:
    return dict(parse_qsl((await request.body()).decode("latin-1")))


Form = Annotated[dict[str, str], Depends(_form)]


def sign_in_routes(access: Access) -> APIRouter:
    """Return the routes that set and clear the session's cookie."""
    router = APIRouter(include_in_schema=False)

    def go_to(page: str, request: Request, cookie: str) -> Response:
        # With no Path, a browser keeps the cookie to this route's folder, which is the root behind any prefix. With no
        # Max-Age, it drops the cookie when it is closed.
        cookie = f"{access.cookie_name}={cookie}; HttpOnly; SameSite=Lax"
        if request.scope["scheme"] == "https":
            cookie += "; Secure"
        return RedirectResponse(page, 303, {"Set-Cookie": cookie})

    @router.get("/")
    @router.get(pages.SIGN_IN)
    def home() -> Response:
        return RedirectResponse("worklist", 303)

    @router.post(pages.SIGN_IN)
    def sign_in(request: Request, form: Form) -> Response:
        back = form.get("back", "")
        if not WAY_BACK.fullmatch(back):
            back = "worklist"
        caller = access.by_token(form.get("token", "").strip())
        if caller is None:
            return pages.render(request, "sign_in.html", 403, back=back, was_wrong=True)
        return go_to(back, request, access.new_session(caller))

    @router.post(pages.SIGN_OUT)
    def sign_out(request: Request) -> Response:
        access.end_session(request.cookies)
        return go_to("worklist", request, "; Max-Age=0")

    return router

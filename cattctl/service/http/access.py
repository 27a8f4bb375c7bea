"""Who may ask for what: the holder of a token, a browser that signed in with one, or the holder of a link."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple

from fastapi import Depends, Request

from cattctl.service import state
from cattctl.service.actions import Action, Actions, Via
from cattctl.service.http.passes import LONGEST_DAYS, NO_TOKEN, Pass, Passes
from cattctl.service.http.tokens import Token, Tokens
from cattctl.service.job import DAY

log = logging.getLogger(__name__)

# A job's report, and all that it loads, lie under this. The key is in the path, so that relative URLs carry it.
REPORTS = "/reports/{id}/{key}"
NO_KEY = "-"  # in place of a link's key, for a caller who has a token or has signed in
SESSION = "session"  # the subject of a cookie's pass
SESSION_SECONDS = 12 * 3600
LINK_DAYS = 7.0


@dataclass(frozen=True)
class Caller:
    """Who a request is from. For a link, `token` is the one that the link was made with."""

    token: Token | None
    via: Via
    actions: Actions

    @property
    def name(self) -> str | None:
        return self.token.name if self.token else None

    def did(self, action: Action, job_id: str | None = None) -> None:
        """Record in the audit log what the caller has done."""
        self.actions.record(action, job_id, self.name, self.via)


def _caller(request: Request) -> Caller:
    caller: Caller = request.state.caller  # from the guard
    return caller


Asking = Annotated[Caller, Depends(_caller)]


class Link(NamedTuple):
    """A way to one job's report."""

    path: str  # relative to the server's root
    expires: float


class BadLink(Exception):
    """A link opens nothing. Its argument is "altered", "expired" or "revoked"."""


class Access:
    """The server's tokens, and the sessions and links that are made with them.

    Args:
        folder: The state folder.
        tokens: None lets in every program on this machine. If they are not yet loaded, `prepare` takes the folder's.
        public_url: Where browsers reach the server, with no slash at its end.
        link_days: How long a link lasts, unless less is asked for.
    """

    def __init__(
        self, folder: Path, tokens: Tokens | None, public_url: str | None = None, link_days: float = LINK_DAYS
    ) -> None:
        self.tokens = tokens
        self.public_url = public_url
        self.link_days = link_days
        self._folder = folder
        self._passes = Passes(folder)
        self._actions = Actions(folder / state.ACTIONS_LOG)

    def prepare(self) -> None:
        """Make the secrets that the state folder lacks. This process must have the folder's lock."""
        state.own_secret(self._folder / state.SIGNING_KEY)
        if self.tokens and not self.tokens.is_loaded:
            file = self._folder / state.TOKEN
            state.own_secret(file)
            self.tokens.follow(file)
            log.info("Clients must send the token that is in %s", file)

    def local_caller(self) -> Caller:
        """Return the caller of a server that has no tokens."""
        return Caller(None, "local", self._actions)

    def by_token(self, secret: str) -> Caller | None:
        """Return the holder of a token, or None if it is not valid."""
        token = self.tokens.find(secret) if self.tokens else None
        return Caller(token, "token", self._actions) if token else None

    @property
    def cookie_name(self) -> str:
        """Return a name that no other server has, since a host's ports share their cookies."""
        return f"cattctl-{self._passes.fingerprint(SESSION)}"

    def new_session(self, caller: Caller) -> str:
        """Return the cookie's value for a browser that has signed in."""
        text, _ = self._passes.make(SESSION, SESSION_SECONDS, caller.token)
        caller.did("signed_in")
        return text

    def by_session(self, cookies: Mapping[str, str]) -> Caller | None:
        """Return who has signed in, or None if there is no session or it has ended."""
        session = self._session(cookies)
        token = self._token_of(session) if session else None
        return Caller(token, "session", self._actions) if token else None

    def end_session(self, cookies: Mapping[str, str]) -> None:
        """End a browser's session, so that a copy of its cookie is of no use."""
        session = self._session(cookies)
        if session:
            self._passes.revoke(_session_subject(session), SESSION_SECONDS)

    def new_link(self, job_id: str, caller: Caller, days: float | None = None) -> Link:
        """Make a link to a job's report. It ends early if the caller's token is withdrawn."""
        link = self._link(job_id, caller.token, days or self.link_days)
        caller.did("linked", job_id)
        return link

    def public_link(self, job_id: str, by: str) -> str | None:
        """Return the URL of a new link for the server itself to send, or None if its address is not known."""
        if self.public_url is None:
            return None
        link = self._link(job_id, None, self.link_days)
        self._actions.record("linked", job_id, by, "server")
        return f"{self.public_url}/{link.path}"

    def by_link(self, job_id: str, key: str) -> Caller:
        """Return the holder of a link to this job, or raise `BadLink`."""
        subject = _subject(job_id)
        link = self._passes.read(subject, key)
        if link is None:
            raise BadLink("altered")
        if link.has_expired:
            raise BadLink("expired")
        token = self._token_of(link)
        if self._passes.is_revoked(subject, link) or (token is None and link.token != NO_TOKEN):
            raise BadLink("revoked")
        return Caller(token, "link", self._actions)

    def revoke_links(self, job_id: str, caller: Caller) -> None:
        """End every link that has been made to a job."""
        self._passes.revoke(_subject(job_id), LONGEST_DAYS * DAY)
        caller.did("revoked_links", job_id)

    def _session(self, cookies: Mapping[str, str]) -> Pass | None:
        session = self._passes.read(SESSION, cookies.get(self.cookie_name, ""))
        if session is None or session.has_expired or self._passes.is_revoked(_session_subject(session), session):
            return None
        return session

    def _link(self, job_id: str, token: Token | None, days: float) -> Link:
        key, link = self._passes.make(_subject(job_id), days * DAY, token)
        return Link(report_path(job_id, key), link.expires)

    def _token_of(self, given: Pass) -> Token | None:
        tokens = self.tokens.current() if self.tokens else []
        return self._passes.token_of(given, tokens)


def report_path(job_id: str, key: str = NO_KEY, name: str = "report") -> str:
    """Return where a job's report is, or something that it loads, relative to the server's root."""
    return f"{REPORTS.format(id=job_id, key=key)}/{name}".removeprefix("/")


def _subject(job_id: str) -> str:
    return f"job {job_id}"


def _session_subject(session: Pass) -> str:
    return f"{SESSION} {session.made} {session.token}"

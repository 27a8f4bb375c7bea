"""A connection to one DICOMweb archive, with the credentials that were given for that archive and no others."""

import logging
import os
import re
import tomllib
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import requests
from dicomweb_client.web import DICOMwebClient

from cattctl.engine.stores.address import Address, parse
from cattctl.engine.stores.contents import CONNECT_TIMEOUT
from cattctl.errors import StoreError, UsageError

READ_TIMEOUT = 60  # seconds of silence
VARIABLE = "CATTCTL_DICOMWEB_"
FILE_VARIABLE = VARIABLE + "CREDENTIALS"

# The library logs each URL, and what a server says in a warning.
logging.getLogger("dicomweb_client").setLevel(logging.CRITICAL)


@dataclass(frozen=True)
class Access:
    """What an archive is asked with."""

    token: str = field(default="", repr=False)
    user: str = field(default="", repr=False)
    password: str = field(default="", repr=False)
    ca: str = ""  # a file of certificates


class ArchiveSession(requests.Session):
    """A session that asks only its own archive. It reads no proxy setting or .netrc, and follows no redirect."""

    def __init__(self, base: Address, access: Access) -> None:
        super().__init__()
        self._base = str(base)
        self.trust_env = False
        self.verify = access.ca or os.environ.get("SSL_CERT_FILE") or True
        if access.token:
            self.headers["Authorization"] = f"Bearer {access.token}"
        elif access.user:
            self.auth = requests.auth.HTTPBasicAuth(access.user.encode(), access.password.encode())

    @property
    def has_credentials(self) -> bool:
        return bool(self.auth) or "Authorization" in self.headers

    def get_redirect_target(self, resp: requests.Response) -> None:
        return None

    def send(self, request: requests.PreparedRequest, **settings: Any) -> requests.Response:
        if not f"{request.url}/".startswith(f"{self._base}/"):
            raise requests.exceptions.InvalidURL("That address is outside the archive.")
        request.headers.pop("Host", None)  # the library sets one that lacks the port
        settings["timeout"] = settings.get("timeout") or (CONNECT_TIMEOUT, READ_TIMEOUT)
        return super().send(request, **settings)


def session_for(url: str) -> ArchiveSession:
    """Return a session for the archive with this base URL."""
    base = _base_of(url, "A DICOMweb archive's address")
    return ArchiveSession(base, access_for(base))


def client_for(url: str, session: ArchiveSession) -> DICOMwebClient:
    """Return the library's client on that session."""
    base = str(parse(url))
    client = DICOMwebClient(base, session, permissive_uid=True, timeout=(CONNECT_TIMEOUT, READ_TIMEOUT))
    client.set_http_retry_params(retry=False)
    return client


def access_for(base: Address) -> Access:
    """Return what was given for the nearest address that the archive lies in. The environment comes before the file."""
    given = _from_file() | _from_environment()
    around = [address for address in given if base.lies_in(address)]
    return given[max(around, key=lambda address: len(address.parts))] if around else Access()


def _from_environment() -> dict[Address, Access]:
    values = {each.name: os.environ.get(VARIABLE + each.name.upper(), "") for each in fields(Access)}
    if not any(values.values()):
        return {}
    url = os.environ.get(f"{VARIABLE}URL")
    if not url:
        raise UsageError(f"Set {VARIABLE}URL to the archive that the other {VARIABLE} variables are for.")
    return {_base_of(url, f"{VARIABLE}URL"): _checked(values, f"the {VARIABLE} variables")}


def _from_file() -> dict[Address, Access]:
    path = os.environ.get(FILE_VARIABLE)
    if not path:
        return {}
    where = f"the file that {FILE_VARIABLE} names"
    try:
        tables = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"The file that {FILE_VARIABLE} names cannot be read: {error.strerror}.") from None
    except ValueError:  # whose message may quote a secret
        raise UsageError(f"The file that {FILE_VARIABLE} names is not TOML.") from None
    return {_base_of(url, f"Each heading in {where}"): _checked(values, where) for url, values in tables.items()}


def _checked(values: object, where: str) -> Access:
    known = {each.name for each in fields(Access)}
    is_table = isinstance(values, dict) and all(key in known and isinstance(text, str) for key, text in values.items())
    if not is_table:
        raise UsageError(f"In {where}, an archive takes only token, user, password and ca, each as text.")
    assert isinstance(values, dict)
    access = Access(**values)
    if (access.token and access.user) or (access.password and not access.user):
        raise UsageError(f"In {where}, give an archive either a token, or a user and a password.")
    if not re.fullmatch(r"[!-~]*", access.token):
        raise UsageError(f"In {where}, a token must be in ASCII, with no spaces.")
    if access.ca and not Path(access.ca).exists():
        raise UsageError(f"In {where}, the file of certificates (ca) does not exist.")
    return access


def _base_of(url: str, what: str) -> Address:
    try:
        base = parse(url)
    except StoreError:
        base = None
    if base is None or base.is_s3:
        raise UsageError(f"{what} must be an http:// or https:// base URL, with no password, query or /studies.")
    return base

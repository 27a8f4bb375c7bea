"""Reading a store's URL. Only plain forms are taken, so that the place that is checked is the place that is asked."""

import re
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Self

from cattctl.errors import StoreError, require_extra

# A Path made of a URL has lost one of its slashes. That is still taken for a URL, and refused as a bad one.
SCHEME = re.compile(r"(s3|https?):/", re.IGNORECASE | re.ASCII)
S3_URL = re.compile(r"s3://(?P<bucket>[a-z0-9][\w.-]{0,254})(?P<path>/.*)?", re.IGNORECASE | re.ASCII)
WEB_URL = re.compile(
    r"(?P<scheme>https?)://(?P<host>[\w.-]+|\[[0-9a-f:]+\])(:(?P<port>\d{1,5}))?(?P<path>/[\w.~/-]*)?",
    re.IGNORECASE | re.ASCII,
)
USUAL_PORTS = {"http": 80, "https": 443}
UID = re.compile(r"[0-9][0-9.]{0,63}")
# What a viewer adds to the address of a series or a study. As on the disk, one instance stands for its whole series.
VIEW_OF_A_PLACE = re.compile(
    rf"(.*/studies/{UID.pattern}/series/{UID.pattern})/(?:metadata|instances|rendered|thumbnail)(?:/.*)?"
    rf"|(.*/studies/{UID.pattern})/metadata/?"
)
NOT_IN_A_KEY = re.compile(r"[\\\x00-\x1f\x7f\ud800-\udfff]")
LONGEST_PART = 255  # bytes, as in a file's name

# It never repeats the URL, which may hold a password.
BAD_URL = (
    "The address is not of the form s3://bucket/key or https://host/path/studies/UID/series/UID. It cannot hold a "
    "password, a query, a backslash, or a part that is empty, . or .. In Python, give it as a str, and not as a Path."
)
LACKS_A_UID = "The address ends in /studies or /series. Add the UID, or leave that word out to mean all of them."


@dataclass(frozen=True)
class Address:
    """A place in a store."""

    scheme: str  # s3, http or https
    host: str  # with any port. For S3 it is the bucket
    parts: tuple[str, ...]  # of its path
    is_folder: bool = False  # whether it is an S3 prefix that was given with a slash at its end

    def __str__(self) -> str:
        url = "/".join([f"{self.scheme}://{self.host}", *self.parts])
        return f"{url}/" if self.is_folder else url

    @property
    def is_s3(self) -> bool:
        return self.scheme == "s3"

    @property
    def key(self) -> str:
        return "/".join(self.parts)

    @property
    def name(self) -> str:
        """What a slide at this address is called: as its folder, or as its file without the extension."""
        if not self.parts:
            return self.host
        file = PurePosixPath(self.parts[-1])
        if self.is_folder or file.suffix[1:].isdigit():  # the last number of a DICOM UID is no extension
            return file.name
        return file.stem

    def lies_in(self, other: "Address") -> bool:
        """Tell whether it is the other place, or lies below it. Parts are compared whole."""
        is_same_host = (self.scheme, self.host) == (other.scheme, other.host)
        return is_same_host and self.parts[: len(other.parts)] == other.parts

    def split_at(self, word: str) -> tuple[Self, str | None]:
        """Split a DICOMweb address that ends in `word/UID` into its start and that UID. Return any other as it is."""
        if len(self.parts) >= 2 and self.parts[-2] == word and UID.fullmatch(self.parts[-1]):
            return replace(self, parts=self.parts[:-2]), self.parts[-1]
        return self, None

    def require_library(self) -> None:
        """Raise `CattctlError` if the extra for this kind of store is missing."""
        if self.is_s3:
            require_extra("s3", "Reading a slide from S3")
        else:
            require_extra("archive", "Speaking DICOMweb", ["dicomweb_client"])


def is_url(given: object) -> bool:
    """Tell whether an input is given by an s3://, http:// or https:// URL, and not by a path."""
    return isinstance(given, str | PurePosixPath) and SCHEME.match(str(given)) is not None


def parse(url: str) -> Address:
    """Return the address that a URL stands for, or raise `StoreError`. An S3 key is taken letter for letter."""
    if match := S3_URL.fullmatch(url):
        path = match["path"] or "/"
        return Address("s3", match["bucket"], _parts_of(path), is_folder=path.endswith("/"))
    match = WEB_URL.fullmatch(url)
    if not match:
        raise StoreError("bad_url", BAD_URL)
    scheme = match["scheme"].lower()
    host = match["host"].lower()
    port = int(match["port"] or USUAL_PORTS[scheme])
    if not 0 < port < 1 << 16:
        raise StoreError("bad_url", BAD_URL)
    if port != USUAL_PORTS[scheme]:
        host += f":{port}"
    return Address(scheme, host, _web_parts_of(match["path"] or "/"))


def is_plain_key(key: str) -> bool:
    """Tell whether a key could be a path below a folder. Servers and proxies read any other in different ways."""
    if NOT_IN_A_KEY.search(key):
        return False
    return all(part not in ("", ".", "..") and len(part.encode()) <= LONGEST_PART for part in key.split("/"))


def _web_parts_of(path: str) -> tuple[str, ...]:
    parts = _parts_of(path)
    if view := VIEW_OF_A_PLACE.fullmatch(path):
        return _parts_of(view[1] or view[2])
    if parts[-1:] in (("studies",), ("series",)):  # A script's variable may be empty, and must not mean everything.
        raise StoreError("bad_url", LACKS_A_UID)
    return parts


def _parts_of(path: str) -> tuple[str, ...]:
    if path == "/":
        return ()
    key = path.removeprefix("/").removesuffix("/")
    if not is_plain_key(key):
        raise StoreError("bad_url", BAD_URL)
    return tuple(key.split("/"))

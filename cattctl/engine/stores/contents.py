"""What every kind of store offers, and the faults that they share."""

import datetime
import hashlib
import json
from collections.abc import Generator, Iterable
from dataclasses import astuple, dataclass
from http import HTTPStatus
from typing import Protocol

from cattctl.engine.stores.address import Address
from cattctl.errors import StoreError
from cattctl.tree import Notify

BLOCK = 1 << 20  # bytes that are read at a time
CONNECT_TIMEOUT = 5  # seconds


@dataclass(frozen=True, order=True)
class StoredFile:
    """An object in a bucket, or an instance of a series. An archive tells none of the fields after `key`."""

    key: str  # the object's key, or the instance's UID
    size: int = 0
    etag: str = ""
    modified: int = 0  # a Unix time


@dataclass(frozen=True)
class Contents:
    """The files of one slide, as the store held them at one moment."""

    entry: str  # what to open, below the download's folder
    files: dict[str, StoredFile]  # by their paths below that folder

    @property
    def version(self) -> str:
        return stamp_of(self.files.values())

    @property
    def size(self) -> int:
        """The bytes that are known to come."""
        return sum(file.size for file in self.files.values())


@dataclass(frozen=True)
class StoredSlide:
    """A slide, as a listing of its store shows it.

    Attributes:
        url: What to give to an `Engine`.
        name: What its result is called.
        below: Its path below the place that was listed, such as "lung/a.svs". For DICOMweb it is the series' UID.
        stamp: It changes with any of its objects, or with the number of its instances.
        date: The day, in UTC, on which its newest object was stored. For a series, its own date or else its study's.
        accession: The accession number, if it is a DICOM series that has one.
        description: The series' description, if the store is a DICOMweb archive that has one.
        series_files: The paths of its objects below the place that was listed, if it is a DICOM series in a bucket.
    """

    url: str
    name: str
    below: str
    stamp: str
    date: datetime.date | None = None
    accession: str | None = None
    description: str | None = None
    series_files: tuple[str, ...] = ()


class Store(Protocol):
    """One kind of store. Each method may raise `StoreError`."""

    def slides_in(self, place: Address, notify: Notify) -> list[StoredSlide]:
        """Return the slides below a place."""

    def contents_of(self, slide: Address) -> Contents:
        """Return what the slide is made of now."""

    def read(self, slide: Address, file: StoredFile) -> Generator[bytes]:
        """Yield one of its files in blocks. It ends without an error only if it has given the whole file."""


def stamp_of(files: Iterable[StoredFile]) -> str:
    """Return a digest that changes if one of the files does."""
    return hashlib.sha256(json.dumps(sorted(map(astuple, files))).encode()).hexdigest()


def down(cause: str) -> StoreError:
    """Return the error for a store that gave no whole answer."""
    return StoreError("store_down", f"The store {cause}. Check it and the network, then try again.")


def refused(cause: str) -> StoreError:
    """Return the error for a store that cannot be asked with these settings."""
    return StoreError("store_refused", f"{cause}. Check the store's address, certificate and credentials.")


def changed() -> StoreError:
    """Return the error for a slide that is no longer what it was when the store was first asked."""
    return StoreError("slide_changed", "The slide changed while it was downloaded. Try again once it is whole.")


def absent() -> StoreError:
    """Return the error for an address at which there is no slide."""
    return StoreError("not_in_store", "The store has no slide at that address. Check it, or add the slide.")


def error_for(status: int) -> StoreError:
    """Return the error that an answer's HTTP status stands for."""
    if status in (HTTPStatus.NOT_FOUND, HTTPStatus.GONE):
        return absent()
    if status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS) or status >= 500:
        return down(f"answered with status {status}")
    if 300 <= status < 400:
        return refused("The store answered with a redirect, which is never followed")
    return refused(f"The store answered with status {status}")

"""Series in DICOMweb archives. Every URL is built from the archive's base, and none that a server returns is used."""

import re
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from datetime import date
from email.message import Message
from functools import partial
from http import HTTPStatus
from typing import Any

import requests
from dicomweb_client.web import DICOMwebClient

from cattctl.engine.slides.dicom.series import has_dicom_mark
from cattctl.engine.stores import contents
from cattctl.engine.stores.address import UID, Address
from cattctl.engine.stores.contents import BLOCK, CONNECT_TIMEOUT, Contents, StoredFile, StoredSlide, stamp_of
from cattctl.engine.stores.dicomweb_access import VARIABLE, ArchiveSession, client_for, session_for
from cattctl.engine.stores.multipart import only_part
from cattctl.errors import StoreError, UsageError
from cattctl.tree import Notify

ACCESSION = "00080050"
DESCRIPTION = "0008103E"
INSTANCE = "00080018"
INSTANCE_COUNT = "00201209"
MODALITY = "00080060"
SERIES = "0020000E"
SERIES_DATE = "00080021"
STUDY = "0020000D"
STUDY_DATE = "00080020"

PAGE = 500  # matches that are asked for at a time
RETRIEVAL_TIMEOUT = (CONNECT_TIMEOUT, 300)  # an archive may load a whole instance before it sends a byte
AS_STORED = 'multipart/related; type="application/dicom"; transfer-syntax=*'
INCOMPLETE = "The archive does not give every instance of the series. Try again once it is whole."
ANOTHER_INSTANCE = "The archive gave another instance than the one that was asked for, such as a lossy copy of it."
UID_WITHIN = 1 << 16  # bytes from a file's start

Match = dict[str, Any]  # a data set, in DICOM's JSON


class Archives:
    """Any DICOMweb archive. Each call makes its own connection, and reads the credentials anew."""

    def slides_in(self, place: Address, notify: Notify) -> list[StoredSlide]:
        base, study = place.split_at("studies")
        slides = []
        with _asking(base) as (_, client):
            fields = [STUDY, STUDY_DATE, ACCESSION, SERIES_DATE, DESCRIPTION, INSTANCE_COUNT]
            search = partial(client.search_for_series, study, fields=fields, search_filters={"Modality": "SM"})
            for series, match in sorted(_all_matches(search, SERIES).items()):
                if _value(match, MODALITY) not in ("SM", ""):  # a server may ignore the filter
                    continue
                its_study = study or _value(match, STUDY)
                if not (UID.fullmatch(series) and UID.fullmatch(its_study)):
                    notify(f"In {place}, passing over a series that has no valid UID.")
                    continue
                count = _value(match, INSTANCE_COUNT) or len(_instances(client, its_study, series))
                slides.append(_as_slide(f"{base}/studies/{its_study}/series/{series}", match, int(count)))
        return slides

    def contents_of(self, slide: Address) -> Contents:
        base, study, series = split_series(slide)
        with _asking(base) as (_, client):
            matches = client.search_for_series(
                study, fields=[INSTANCE_COUNT], search_filters={"SeriesInstanceUID": series}
            )
            counts = [int(_value(match, INSTANCE_COUNT) or 0) for match in matches if _value(match, SERIES) == series]
            instances = _instances(client, study, series)
        if len(instances) < max(counts, default=0) or not all(map(UID.fullmatch, instances)):
            raise StoreError("incomplete_series", INCOMPLETE)
        if not instances:
            raise contents.absent()
        return Contents(series, {f"{series}/{instance}.dcm": StoredFile(instance) for instance in instances})

    def read(self, slide: Address, file: StoredFile) -> Generator[bytes]:
        base, _, _ = split_series(slide)
        url = f"{slide}/instances/{file.key}"
        with (
            _asking(base) as (session, _),
            session.get(url, headers={"Accept": AS_STORED}, stream=True, timeout=RETRIEVAL_TIMEOUT) as answer,
        ):
            if answer.status_code in (HTTPStatus.NOT_FOUND, HTTPStatus.GONE, HTTPStatus.NO_CONTENT):
                raise StoreError("incomplete_series", INCOMPLETE)
            if answer.status_code != HTTPStatus.OK:
                raise contents.error_for(answer.status_code)
            try:
                yield from _only_if_it_is(file.key, _instance_in(answer))
            except (ValueError, requests.RequestException):
                raise contents.down("cut the download short") from None


def split_series(slide: Address) -> tuple[Address, str, str]:
    """Return the archive's base, the study's UID and the series' UID."""
    rest, series = slide.split_at("series")
    base, study = rest.split_at("studies")
    assert study and series
    return base, study, series


@contextmanager
def _asking(base: Address) -> Iterator[tuple[ArchiveSession, DICOMwebClient]]:
    """Give a session and a client on it, and put our own errors in place of theirs, which quote the URL."""
    try:
        with session_for(str(base)) as session:
            session.hooks["response"].append(_refuse_redirect)
            if not session.has_credentials:
                session.hooks["response"].append(_ask_for_credentials)
            yield session, client_for(str(base), session)
    except UsageError as error:
        raise StoreError("store_refused", str(error)) from None
    except requests.HTTPError as error:
        assert error.response is not None
        raise contents.error_for(error.response.status_code) from None
    except requests.exceptions.SSLError:
        raise contents.refused("No trusted TLS connection could be made") from None
    except (ValueError, TypeError, AttributeError, LookupError):
        raise contents.refused("The answer is not that of a DICOMweb archive") from None
    except OSError:
        raise contents.down("cannot be reached, or did not answer in time") from None


def _refuse_redirect(answer: requests.Response, **_: object) -> None:
    """Stop at a redirect, whose empty body the library would take for a search with no matches."""
    if 300 <= answer.status_code < 400:
        answer.close()
        raise contents.error_for(answer.status_code)


def _ask_for_credentials(answer: requests.Response, **_: object) -> None:
    """Say that none were sent, since those that are set may be for another spelling of the archive's address."""
    if answer.status_code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        answer.close()
        advice = f"Give them in the {VARIABLE} variables, with the scheme, host and port that the slide's URL has."
        raise StoreError("store_refused", f"The archive needs credentials, and none are set for its address. {advice}")


def _as_slide(url: str, match: Match, count: int) -> StoredSlide:
    series = _value(match, SERIES)
    return StoredSlide(
        url=url,
        name=series,
        below=series,
        stamp=stamp_of([StoredFile(series, count)]),
        date=_date(match, SERIES_DATE) or _date(match, STUDY_DATE),
        accession=_value(match, ACCESSION) or None,
        description=_value(match, DESCRIPTION) or None,
    )


def _date(match: Match, tag: str) -> date | None:
    try:
        return date.fromisoformat(_value(match, tag))
    except ValueError:
        return None


def _instances(client: DICOMwebClient, study: str, series: str) -> list[str]:
    return sorted(_all_matches(partial(client.search_for_instances, study, series), INSTANCE))


def _all_matches(search: Callable[..., list[Match]], tag: str) -> dict[str, Match]:
    """Return a search's matches by their UIDs. A server may give fewer than a page, or all at every offset."""
    found: dict[str, Match] = {}
    offset = 0
    while True:
        page = search(limit=PAGE, offset=offset)
        offset += len(page)
        by_uid = {_value(match, tag): match for match in page}
        if by_uid.keys() <= found.keys():
            if len(page) == PAGE:
                raise contents.refused("The archive gives the same page of a search at every offset")
            return found
        found |= by_uid


def _value(match: Match, tag: str) -> str:
    """Return an attribute's first value as text, which is empty if it has none."""
    values = match.get(tag, {}).get("Value") or [None]
    return "" if values[0] is None else str(values[0]).strip()


def _instance_in(answer: requests.Response) -> Iterator[bytes]:
    """Return the blocks of the DICOM file in an answer, which must be of a kind whose end can be told from a cut."""
    header = Message()
    header["Content-Type"] = answer.headers.get("Content-Type", "")
    boundary = header.get_boundary()
    if header.get_content_type() == "multipart/related" and boundary:
        return only_part(answer.iter_content(BLOCK), boundary.encode())
    has_known_end = "Content-Length" in answer.headers or "chunked" in answer.headers.get("Transfer-Encoding", "")
    if header.get_content_type() == "application/dicom" and has_known_end:
        return answer.iter_content(BLOCK)
    raise contents.refused("The answer is not that of a DICOMweb archive")


def _only_if_it_is(uid: str, blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Pass a DICOM file on if its header has this UID. It is not parsed, since this is not the isolated process."""
    start = b""
    while len(start) < UID_WITHIN and (block := next(blocks, None)) is not None:
        start += block
    has_uid = re.search(rf"(?<![0-9.]){re.escape(uid)}(?![0-9.])".encode(), start[:UID_WITHIN])
    if has_dicom_mark(start) and not has_uid:
        raise StoreError("incomplete_series", ANOTHER_INSTANCE)
    yield start
    yield from blocks

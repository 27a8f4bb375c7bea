"""Asking an S3 store, with the settings that Amazon's own tools read.

botocore does the asking. obstore would follow a redirect to another host, with the session's token, and cannot list a
bucket in which one key has an empty part. botocore is slow to load, so this is imported only for an s3:// URL.
"""

import os
import threading
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from http import HTTPStatus
from typing import Any

import botocore.session
import urllib3.exceptions
from botocore import UNSIGNED, credentials, exceptions
from botocore.config import Config

from cattctl.engine.stores import contents
from cattctl.engine.stores.contents import BLOCK, CONNECT_TIMEOUT, StoredFile
from cattctl.errors import StoreError

READ_TIMEOUT = 20  # seconds of silence
ATTEMPTS = 2  # of each request, since a connection that was kept open may have been dropped
NO_ANSWER = (exceptions.ConnectionError, exceptions.HTTPClientError)
CUT = (exceptions.IncompleteReadError, exceptions.FlexibleChecksumError, urllib3.exceptions.HTTPError)


class S3Client:
    """The connection to the S3 store that the environment names. Threads may share it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._client: Any = None

    def head(self, bucket: str, key: str) -> StoredFile:
        """Return what the store says of one object."""
        with self._asking() as client:
            answer = client.head_object(Bucket=bucket, Key=key)
            return _as_file(key, answer["ContentLength"], answer)

    def files_below(self, bucket: str, prefix: str, *, recursive: bool) -> list[StoredFile]:
        """Return the objects whose keys start with the prefix, without those that only mark a folder."""
        delimiter = {} if recursive else {"Delimiter": "/"}
        with self._asking() as client:
            pages = client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix, **delimiter)
            files = [_as_file(each["Key"], each["Size"], each) for page in pages for each in page.get("Contents", [])]
        return [file for file in files if file.key.startswith(prefix) and not file.key.endswith("/")]

    def read(self, bucket: str, file: StoredFile, most: int | None = None) -> Generator[bytes]:
        """Yield the object, or at `most` its first bytes, if it is still the one that was listed."""
        size = file.size if most is None else min(most, file.size)
        if not size:
            return
        options = {"IfMatch": file.etag} if file.etag else {}
        if size < file.size:
            options["Range"] = f"bytes=0-{size - 1}"
        with self._asking(is_listed=True) as client:
            answer = client.get_object(Bucket=bucket, Key=file.key, **options)
            with closing(answer["Body"]) as body:
                if answer.get("ContentLength", size) != size:
                    raise contents.changed()
                received = 0
                while block := body.read(BLOCK):
                    received += len(block)
                    yield block
        if received != size:
            raise contents.down("cut the download short")

    @contextmanager
    def _asking(self, *, is_listed: bool = False) -> Iterator[Any]:
        """Give botocore's client, and put our own errors in place of its own, which can quote a key or a secret."""
        try:
            with self._lock:
                self._client = self._client or connect()
                client = self._client
            yield client
        except StoreError:
            raise
        except Exception as error:
            fault = _explain(error, is_listed=is_listed)
            if fault.code == "store_refused":
                self._client = None  # so that credentials which have been renewed are read
            raise fault from None


def credential_sources(session: Any) -> list[Any]:
    """Return the only places where credentials are looked for. botocore's own list ends at the metadata address."""
    file = session.get_config_variable("credentials_file")
    profile = session.get_config_variable("profile")
    return [credentials.EnvProvider(), credentials.SharedCredentialProvider(file, profile)]


def connect() -> Any:
    """Return a client, which has not yet opened a connection. With no credentials, its requests are unsigned."""
    session = botocore.session.Session()
    session.register_component("credential_provider", credentials.CredentialResolver(credential_sources(session)))
    config = Config(
        signature_version="s3v4" if session.get_credentials() else UNSIGNED,
        defaults_mode="legacy",  # "auto" would ask the metadata address for the region
        connect_timeout=CONNECT_TIMEOUT,
        read_timeout=READ_TIMEOUT,
        retries={"mode": "standard", "total_max_attempts": ATTEMPTS},
        proxies={},
    )
    region = os.environ.get("AWS_REGION") or None  # botocore itself reads only AWS_DEFAULT_REGION
    client = session.create_client("s3", region, config=config)
    client.meta.events.register_first("needs-retry.s3", _refuse_redirect)
    return client


def _refuse_redirect(response: Any, **_: object) -> None:
    """Stop at a redirect, unless it only names the bucket's region. botocore would ask the same host without end."""
    if response is None:
        return
    answer, _parsed = response
    if 300 <= answer.status_code < 400 and "x-amz-bucket-region" not in answer.headers:
        raise contents.error_for(answer.status_code)


def _as_file(key: str, size: int, facts: dict[str, Any]) -> StoredFile:
    modified = facts.get("LastModified")
    return StoredFile(key, size, facts.get("ETag", ""), int(modified.timestamp()) if modified else 0)


def _explain(error: Exception, *, is_listed: bool) -> StoreError:
    if isinstance(error, exceptions.ClientError):
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        if is_listed and status in (HTTPStatus.NOT_FOUND, HTTPStatus.PRECONDITION_FAILED):
            return contents.changed()
        return contents.error_for(status)
    if isinstance(error, exceptions.SSLError):
        return contents.refused("No trusted TLS connection could be made (AWS_CA_BUNDLE names a private CA)")
    if isinstance(error, (*CUT, exceptions.ResponseStreamingError)):
        return contents.down("cut the download short")
    if isinstance(error, NO_ANSWER):
        return contents.down("cannot be reached, or did not answer in time")
    return contents.refused(f"The S3 settings, or the store's answer, cannot be used ({type(error).__name__})")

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
from cattctl.errors import StoreError, UsageError

READ_TIMEOUT = 20  # seconds of silence
ATTEMPTS = 2  # of each request, since a connection that was kept open may have been dropped
NO_ANSWER = (exceptions.ConnectionError, exceptions.HTTPClientError)
CUT = (exceptions.IncompleteReadError, exceptions.FlexibleChecksumError, urllib3.exceptions.HTTPError)
# Other tools take a store's address from these. Ignoring one would send the slides' names to Amazon.
OTHER_ENDPOINTS = ("AWS_ENDPOINT", "AWS_S3_ENDPOINT", "AWS_S3_ENDPOINT_URL", "S3_ENDPOINT", "S3_ENDPOINT_URL")
# botocore's own messages can quote a setting's value.
BAD_SETTINGS = {
    exceptions.ProfileNotFound: "AWS_PROFILE is empty, or names a profile that is in neither of the AWS files.",
    exceptions.PartialCredentialsError: "The S3 credentials have only one of the key's id and its secret.",
    exceptions.ConfigParseError: "The AWS config file or credentials file is malformed.",
    exceptions.InvalidRegionError: "The S3 region is not a valid name.",
    ValueError: "The S3 store's address (AWS_ENDPOINT_URL) must be a whole http:// or https:// URL.",
}
NO_CREDENTIALS = (
    "The store needs credentials, and none were found. Give a key in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
    "in the AWS profile. A role, single sign-on and credential_process are not used."
)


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
        is_unsigned = False
        try:
            with self._lock:
                self._client = self._client or connect()
                client = self._client
            is_unsigned = client.meta.config.signature_version is UNSIGNED
            yield client
        except StoreError:
            raise
        except Exception as error:
            fault = _explain(error, is_listed=is_listed, is_unsigned=is_unsigned)
            if fault.code == "store_refused":
                self._client = None  # so that credentials which have been renewed are read
            raise fault from None


def credential_sources(session: Any) -> list[Any]:
    """Return the only places where credentials are looked for. botocore's own list ends at the metadata address."""
    profile = session.get_config_variable("profile") or "default"
    return [
        credentials.EnvProvider(),
        credentials.SharedCredentialProvider(session.get_config_variable("credentials_file"), profile),
        credentials.ConfigProvider(session.get_config_variable("config_file"), profile),
    ]


def connect() -> Any:
    """Return a client, which has not yet opened a connection. Raises `UsageError` for settings that cannot work."""
    try:
        session = botocore.session.Session()
        client = _client_of(session)
    except tuple(BAD_SETTINGS) as error:
        raise UsageError(next(words for kind, words in BAD_SETTINGS.items() if isinstance(error, kind))) from None
    if ".amazonaws.com" in client.meta.endpoint_url and (setting := _ignored_endpoint(session)):
        raise UsageError(f"{setting} is not read, so the store would be Amazon's. Set AWS_ENDPOINT_URL instead.")
    return client


def _client_of(session: Any) -> Any:
    """Return a client for the session's settings. With no credentials, its requests are unsigned."""
    session.register_component("credential_provider", credentials.CredentialResolver(credential_sources(session)))
    found = session.get_credentials()
    if found and not f"{found.access_key}{found.secret_key}{found.token}".isprintable():
        raise UsageError("The S3 credentials hold a line break. Their file may have Windows line endings.")
    config = Config(
        signature_version="s3v4" if found else UNSIGNED,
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


def _ignored_endpoint(session: Any) -> str | None:
    """Return the name of a setting that gives other tools an address that is not Amazon's."""
    addresses = {name: os.environ.get(name) for name in OTHER_ENDPOINTS}
    if isinstance(section := session.get_scoped_config().get("s3"), dict):
        addresses["The endpoint_url under the profile's s3"] = section.get("endpoint_url")
    return next((name for name, url in addresses.items() if url and "amazonaws.com" not in url), None)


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


def _explain(error: Exception, *, is_listed: bool, is_unsigned: bool) -> StoreError:
    if isinstance(error, UsageError):
        return StoreError("store_refused", str(error))
    if isinstance(error, exceptions.ClientError):
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        return _explain_status(status, is_listed=is_listed, is_unsigned=is_unsigned)
    if isinstance(error, exceptions.SSLError):
        return contents.refused("No trusted TLS connection could be made (AWS_CA_BUNDLE names a private CA)")
    if isinstance(error, (*CUT, exceptions.ResponseStreamingError)):
        return contents.down("cut the download short")
    if isinstance(error, NO_ANSWER):
        return contents.down("cannot be reached, or did not answer in time")
    return contents.refused(f"The S3 settings, or the store's answer, cannot be used ({type(error).__name__})")


def _explain_status(status: int, *, is_listed: bool, is_unsigned: bool) -> StoreError:
    if is_listed and status in (HTTPStatus.NOT_FOUND, HTTPStatus.PRECONDITION_FAILED):
        return contents.changed()
    if is_unsigned and status == HTTPStatus.FORBIDDEN:
        return StoreError("store_refused", NO_CREDENTIALS)
    return contents.error_for(status)

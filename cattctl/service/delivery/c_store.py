"""Sending a result's DICOM objects to an archive by C-STORE."""

import logging
import re
import ssl
from pathlib import Path

import pydicom
from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian
from pynetdicom import AE, build_context
from pynetdicom.association import Association

from cattctl import UsageError
from cattctl.service.delivery import archive
from cattctl.service.delivery.destination import Parcel, Unavailable, no_answer

# In seconds.
CONNECT_TIMEOUT = 10
TIMEOUT = 30  # for each answer

# An AE title has up to 16 characters of ASCII, with no backslash. Spaces at its ends do not count.
TITLE = r"(?! )[ -\[\]-~]{1,16}(?<! )"
ADDRESS = rf"(?P<title>{TITLE})@(?:\[(?P<ipv6>[0-9a-fA-F:.]+)\]|(?P<host>[\w.-]+)):(?P<port>[0-9]{{1,5}})"
SYNTAXES = [ExplicitVRLittleEndian, ImplicitVRLittleEndian]  # Every archive must take the second.
SYNTAXES_REFUSED = 4  # as the result of a presentation context (PS3.8, table 9-18)


class CStore(archive.Archive):
    """An archive at TITLE@HOST:PORT. With `ca`, the connection uses TLS, and `certificate` proves who we are."""

    name = "c-store"

    def __init__(self, address: str, own_title: str, ca: Path | None = None, certificate: Path | None = None) -> None:
        parts = re.fullmatch(ADDRESS, address, re.ASCII)
        if not parts or not 0 < int(parts["port"]) < 65536:
            raise UsageError("Give --c-store as TITLE@HOST:PORT, where the AE title has up to 16 characters of ASCII.")
        if not re.fullmatch(TITLE, own_title):
            raise UsageError("--ae-title must have 1 to 16 characters of ASCII, and no backslash.")
        if certificate and not ca:
            raise UsageError("--c-store-cert needs --c-store-ca, which turns on TLS.")
        self._title = parts["title"]
        self._host = parts["ipv6"] or parts["host"]
        self._port = int(parts["port"])
        self._tls = (_tls_context(ca, certificate), self._host) if ca else None
        self._entity = AE(own_title)
        self._entity.connection_timeout = CONNECT_TIMEOUT
        self._entity.acse_timeout = TIMEOUT
        self._entity.dimse_timeout = TIMEOUT
        self._entity.network_timeout = TIMEOUT
        logging.getLogger("pynetdicom").propagate = False  # It quotes addresses and the objects' contents.

    def send(self, parcel: Parcel) -> None:
        """Store each object. One that is refused does not keep the other back."""
        objects = archive.read_objects(parcel)
        association = self._associate(list(objects.values()))
        try:
            statuses = {name: _store(association, dataset) for name, dataset in objects.items()}
        finally:
            association.release()
        archive.require_stored(statuses)

    def _associate(self, objects: list[pydicom.Dataset]) -> Association:
        """Return an association. If the archive takes neither object, it has ended already."""
        contexts = [build_context(dataset.SOPClassUID, list(SYNTAXES)) for dataset in objects]
        try:
            association = self._entity.associate(self._host, self._port, contexts, self._title, tls_args=self._tls)
        except OSError as error:  # The host's name is not known.
            raise no_answer(error) from error
        answer = association.acceptor.primitive
        if association.is_rejected and answer is not None:
            raise Unavailable(f"the archive rejected the association: {answer.reason_str}")
        if not association.is_established and not association.rejected_contexts:
            raise Unavailable("no answer, or the TLS handshake failed" if self._tls else "no answer")
        return association


def _store(association: Association, dataset: pydicom.Dataset) -> int:
    """Send one object, and return the archive's status for it."""
    for context in association.rejected_contexts:
        if context.abstract_syntax == dataset.SOPClassUID:
            is_syntax = context.result == SYNTAXES_REFUSED
            return archive.SYNTAX_NOT_SUPPORTED if is_syntax else archive.CLASS_NOT_SUPPORTED
    status = association.send_c_store(dataset).get("Status") if association.is_established else None
    if status is None:
        raise Unavailable("the archive broke off, or gave no answer in time")
    return int(status)


def _tls_context(ca: Path, certificate: Path | None) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=ca)
    except OSError:
        raise UsageError("--c-store-ca must hold certificates in PEM format.") from None
    try:
        if certificate:
            context.load_cert_chain(certificate, password="")  # or OpenSSL would ask at the terminal
    except OSError:
        raise UsageError("--c-store-cert must hold a certificate and its unencrypted key, in PEM format.") from None
    return context

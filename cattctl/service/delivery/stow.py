"""Sending a result's DICOM objects to an archive by STOW-RS."""

from xml.etree.ElementTree import ParseError

import pydicom
import requests

from cattctl import UsageError, dicomweb_client
from cattctl.service.delivery import archive
from cattctl.service.delivery.destination import Deferred, Parcel, Unavailable, http_failure, no_answer

CONFLICT = 409  # Nothing was stored, and the body may say why.
# What reading an answer raises if it is not a DICOM data set.
NOT_DICOM = (ValueError, LookupError, TypeError, AttributeError, ParseError)


class Stow(archive.Archive):
    """The DICOMweb archive with this base URL."""

    name = "stow"

    def __init__(self, url: str) -> None:
        dicomweb_client(url)  # which refuses a bad URL or bad credentials now
        self._url = url

    def send(self, parcel: Parcel) -> None:
        """Store the objects. Only the body of the answer counts, since status 200 or 202 may hide a failure."""
        objects = archive.read_objects(parcel)
        statuses = _statuses(self._store(list(objects.values())))
        if not statuses:
            raise Deferred("the answer names no object, so it may be a redirect or a page for signing in")
        archive.require_stored({name: statuses.get(dataset.SOPInstanceUID) for name, dataset in objects.items()})

    def _store(self, objects: list[pydicom.Dataset]) -> pydicom.Dataset:
        """Post the objects, and return the archive's answer."""
        try:
            # The client is new each time, so that a renewed token is read.
            answer: pydicom.Dataset = dicomweb_client(self._url).store_instances(objects)
        except UsageError as error:
            raise Unavailable(f"the credentials cannot be used: {error}") from error
        except requests.HTTPError as error:
            assert error.response is not None
            return _refusal(error.response)
        except (requests.JSONDecodeError, *NOT_DICOM) as error:
            raise Deferred("the answer is not DICOMweb's") from error
        except OSError as error:
            raise no_answer(error) from error
        return answer


def _refusal(response: requests.Response) -> pydicom.Dataset:
    """Return the reasons that came with a failure, or raise `NotTaken` if there are none."""
    if response.status_code != CONFLICT:
        raise http_failure(response.status_code)
    try:
        return pydicom.Dataset.from_json(response.json())
    except NOT_DICOM:
        raise http_failure(CONFLICT) from None


def _statuses(answer: pydicom.Dataset) -> dict[str, int | None]:
    """Return the status of each instance that the answer names, by its UID."""
    stored = {item.get("ReferencedSOPInstanceUID"): archive.SUCCESS for item in answer.get("ReferencedSOPSequence", [])}
    failures = answer.get("FailedSOPSequence", [])
    # A failure without a reason is still a failure.
    return stored | {item.get("ReferencedSOPInstanceUID"): item.get("FailureReason") or None for item in failures}

"""Whether a DICOM slide belongs to the patient and the case that its order names."""

from pathlib import Path

from cattctl import Reason, accession_of, patient_id_of
from cattctl.service.job import Job

# These are sent under the order's patient, so they quote nothing of the slide's.
OTHER_PATIENT = Reason("other_patient", "The slide's DICOM patient id is not the order's. Check the order's path.")
OTHER_CASE = Reason("other_case", "The slide's DICOM accession number is not the order's. Check the order's path.")


def contradiction(job: Job, slide: Path) -> Reason | None:
    """Return why a slide cannot be that of the job's order. What only one of the two states is not compared."""
    if job.order is None:
        return None
    patient_ids, case_ids = job.order["patient_ids"], job.order["case_ids"]
    patient = patient_id_of(slide) if patient_ids else None
    if patient and not any(_is_same_patient(patient, ordered) for ordered in patient_ids):
        return OTHER_PATIENT
    accession = accession_of(slide) if case_ids else None
    if accession and not any(_is_same_case(accession, ordered) for ordered in case_ids):
        return OTHER_CASE
    return None


def _is_same_patient(one: str, other: str) -> bool:
    """Compare two patient ids, which some systems pad with zeros."""
    return one.casefold().lstrip("0") == other.casefold().lstrip("0")


def _is_same_case(one: str, other: str) -> bool:
    """Compare two ids, of which one may go on to name a block or a slide, as S26-12-A1 does for S26-12."""
    shorter, longer = sorted([one.casefold(), other.casefold()], key=len)
    return longer.startswith(shorter) and not longer.removeprefix(shorter)[:1].isdigit()

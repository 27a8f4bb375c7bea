"""The message that answers an order."""

from dataclasses import replace

from cattctl import Result
from cattctl.service.hl7.escapes import escape
from cattctl.service.hl7.observations import Observation, decimal, observe
from cattctl.service.hl7.orders import Order
from cattctl.service.hl7.writing import components, segment, timestamp, write
from cattctl.service.job import Job

CODING_SYSTEM = "99CATT"  # HL7 keeps the names that start with 99 for local codes.
CONTROL_ID_LENGTH = 20  # the most that MSH-10 takes in version 2.5
LAST_WITH_OUL_R21 = "2.6"
NOTICE = "A model's output, from research software that is not a cleared medical device."

# For OBR-25 and OBX-11, by a job's outcome: F is final, R is not verified, and X is no result.
RESULT_STATUS = {"ok": "F", "review": "R", "rejected": "X", "error": "X", "cancelled": "X"}


def control_id_of(job: Job) -> str:
    """Return the control id of a job's result, which is the same each time that it is sent."""
    return job.id[:CONTROL_ID_LENGTH]


def result_message(job: Job, kind: str, link: str | None = None) -> bytes:
    """Return the result of a job that came as an order and has ended. `kind` is ORU^R01 or OUL^R21."""
    assert job.order and job.finished
    order = Order.from_dict(job.order)
    observations = observe(Result.from_dict(job.result) if job.result else None)
    observations += [Observation("SLIDE", "Slide", order.slide), Observation("JOB", "Job", job.id)]
    if link:
        observations.append(Observation("REPORT", "Report", link))
    findings = [
        _orc(job, order),
        _obr(job, order, job.finished),
        segment("NTE", set_id_nte="1", source_of_comment="L", comment=escape(NOTICE)),
        *(_obx(number, each, job.outcome) for number, each in enumerate(observations, 1)),
    ]
    envelope = order.envelope
    if kind == "ORU^R01":
        body = [*_pid(order), *findings, *_spm(order)]
    else:
        body = [*_pid(order), *_sac(order), *findings]
        envelope = replace(envelope, version=min(envelope.version, LAST_WITH_OUL_R21))
    return write(envelope, f"{kind}^{kind.replace('^', '_')}", control_id_of(job), job.finished, body)


def _pid(order: Order) -> list[str]:
    fields = {
        "patient_id": order.echo("PID-2"),
        "patient_identifier_list": order.echo("PID-3"),
        "patient_name": order.echo("PID-5"),
        "date_time_of_birth": order.echo("PID-7"),
        "administrative_sex": order.echo("PID-8"),
    }
    return [segment("PID", set_id_pid="1", **fields)] if any(fields.values()) else []


def _spm(order: Order) -> list[str]:
    if not order.echo("SPM-2"):
        return []
    kind = order.echo("SPM-4") or components("UNK", "Unknown", "NULLFL")  # The standard requires one.
    return [segment("SPM", set_id_spm="1", specimen_id=order.echo("SPM-2"), specimen_type=kind)]


def _sac(order: Order) -> list[str]:
    """Return the container. OUL^R21 has no SPM, so the specimen's id goes here if the order named no container."""
    specimen = order.echo("SPM-2").split("^")[0].replace("&", "^")
    fields = {
        "external_accession_identifier": order.echo("SAC-1"),
        "accession_identifier": order.echo("SAC-2"),
        "container_identifier": order.echo("SAC-3") or specimen,
    }
    return [segment("SAC", **fields)] if any(fields.values()) else []


def _orc(job: Job, order: Order) -> str:
    return segment(
        "ORC",
        order_control="RE",
        placer_order_number=order.echo("ORC-2") or order.echo("OBR-2"),
        filler_order_number=order.echo("ORC-3") or order.echo("OBR-3"),
        placer_group_number=order.echo("ORC-4"),
        order_status="CA" if job.state == "cancelled" else "CM",  # cancelled, or completed
    )


def _obr(job: Job, order: Order, finished: float) -> str:
    return segment(
        "OBR",
        set_id_obr="1",
        placer_order_number=order.echo("OBR-2") or order.echo("ORC-2"),
        filler_order_number=order.echo("OBR-3") or order.echo("ORC-3"),
        universal_service_identifier=order.echo("OBR-4") or components(job.model, job.model, CODING_SYSTEM),
        observation_date_time=timestamp(finished),
        results_rpt_status_chng_date_time=timestamp(finished),
        result_status=RESULT_STATUS[job.outcome],
    )


def _obx(number: int, observation: Observation, outcome: str) -> str:
    if isinstance(observation.value, str):
        value = escape(observation.value)
        value_type = "ST" if len(value) < 200 else "TX"  # ST is for short text
    else:
        value = decimal(observation.value)
        value_type = "NM"
    return segment(
        "OBX",
        set_id_obx=str(number),
        value_type=value_type,
        observation_identifier=components(observation.code, observation.title, CODING_SYSTEM),
        observation_sub_id=str(observation.number),
        observation_value=value,
        abnormal_flags="A" if observation.is_answer and outcome != "ok" else "",
        observation_result_status=RESULT_STATUS[outcome],
    )

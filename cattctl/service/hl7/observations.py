"""What a result's OBX segments say, for every task."""

from collections.abc import Iterator
from dataclasses import dataclass

from cattctl import Result, summarise

LONGEST_NUMBER = 16  # characters, in the type NM

# What the answer's own text starts with, for a system that shows nothing else.
WARNINGS = {
    "review": "REVIEW NEEDED",
    "rejected": "REJECTED, NOT SCORED",
    "error": "ERROR, NOT SCORED",
    "cancelled": "CANCELLED, NOT SCORED",
}


@dataclass(frozen=True)
class Observation:
    """One OBX. `is_answer` marks those that a system might show alone, which are flagged unless the status is `ok`."""

    code: str
    title: str
    value: str | float
    is_answer: bool = False
    number: int = 1  # among those that share its code. Strict receivers of version 2.7 need it in every OBX


def observe(result: Result | None) -> list[Observation]:
    """Return a result's observations, the answer first. A cancelled job has no result."""
    if result is None:
        return _verdict("cancelled", WARNINGS["cancelled"])
    summary = summarise(result)
    details = [Observation("DETAILS", "Details", "; ".join(summary.details))] if summary.details else []
    return [
        *_verdict(result.status, _headline(result, summary.answer)),
        *_reasons(result),
        *details,
        *_classes(result),
        *_value(result),
        *_risk(result),
        Observation("MODEL", "Model", result.model.name),
        Observation("MODEL_SHA256", "SHA-256 of the model", result.model.sha256),
    ]


def decimal(number: float) -> str:
    """Write a number as the type NM needs it: with no exponent, and with as many places as fit."""
    whole_digits = len(f"{number:.0f}")
    places = max(1, LONGEST_NUMBER - whole_digits - 1)
    return f"{number:.{places}f}".rstrip("0").rstrip(".")


def _verdict(status: str, headline: str) -> list[Observation]:
    return [
        Observation("PREDICTION", "Prediction", headline, is_answer=True),
        Observation("STATUS", "Status", status, is_answer=True),
    ]


def _headline(result: Result, answer: str | None) -> str:
    if result.status == "ok":
        return str(answer)
    codes = ", ".join(dict.fromkeys(reason.code for reason in result.reasons))
    warning = f"{WARNINGS[result.status]} ({codes})"
    return warning if answer is None else f"{warning}: {answer}"


def _reasons(result: Result) -> Iterator[Observation]:
    for number, reason in enumerate(result.reasons, 1):
        yield Observation("REASON", "Reason", f"{reason.code}: {reason.message}", number=number)


def _classes(result: Result) -> Iterator[Observation]:
    thresholds = result.thresholds or {}
    for name, probability in (result.probabilities or {}).items():
        if isinstance(result.prediction, list):
            yield Observation(f"LABEL_{name}", name, _label(result, name, name in result.prediction), is_answer=True)
        yield Observation(f"PROBABILITY_{name}", f"Probability of {name}", probability)
        if name in thresholds:
            yield Observation(f"THRESHOLD_{name}", f"Threshold of {name}", thresholds[name])


def _label(result: Result, name: str, is_present: bool) -> str:
    finding = "present" if is_present else "absent"
    if name in (result.uncertain_labels or []):
        finding = "uncertain"
    return finding if result.status == "ok" else f"{WARNINGS[result.status]}: {finding}"


def _value(result: Result) -> Iterator[Observation]:
    if result.value is not None:
        yield Observation("VALUE", str(result.target), result.value, is_answer=True)
    if result.interval:
        yield Observation("INTERVAL_LOW", "Lower end of the interval", result.interval.low)
        yield Observation("INTERVAL_HIGH", "Upper end of the interval", result.interval.high)
        yield Observation("INTERVAL_COVERAGE", "Coverage of the interval", result.interval.coverage)


def _risk(result: Result) -> Iterator[Observation]:
    if result.risk is not None:
        yield Observation("RISK", "Log of the hazard ratio to the median patient", result.risk, is_answer=True)
    if result.survival:
        for time, probability in zip(result.survival.times, result.survival.probabilities, strict=True):
            title = f"Probability of no event by {decimal(time)} ({result.target})"
            yield Observation(f"NO_EVENT_BY_{decimal(time)}", title, probability)

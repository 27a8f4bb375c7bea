"""The orders in an OML^O33 message."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

from cattctl.service.hl7.message import Segment
from cattctl.service.hl7.refusals import Condition, Refusal
from cattctl.service.hl7.settings import ACCESSION, Dialect, Position
from cattctl.service.hl7.writing import Envelope
from cattctl.service.job import Priority
from cattctl.service.slides import digest_of

MOST_ORDERS = 100  # in one message
LONGEST_ID = 200  # characters, as for any external_id
CANCELLING = ("CA", "DC", "OC", "OD")  # in ORC-1
PRIORITIES: dict[str, Priority] = {"S": "stat", "STAT": "stat", "A": "urgent", "ASAP": "urgent"}
PRIORITY_FIELDS = (Position("TQ1", 9), Position("ORC", 7, 6), Position("OBR", 27, 6), Position("OBR", 5))
ORDER_NUMBERS = (Position("ORC", 2), Position("OBR", 2), Position("ORC", 3), Position("OBR", 3), Position("SPM", 2))
# Where an order may have what a scanner wrote as the accession number.
CASE_IDS = (*ACCESSION, Position("SAC", 1), Position("SAC", 3), Position("ORC", 4), *ORDER_NUMBERS)

# The fields that the result sends back.
ECHOED = {"PID": (2, 3, 5, 7, 8), "SPM": (2, 4), "SAC": (1, 2, 3), "ORC": (2, 3, 4), "OBR": (2, 3, 4)}
IDENTIFIERS = ("SPM-2", "SAC-3", "ORC-2", "ORC-3", "OBR-2", "OBR-3")  # those that tell a patient's orders apart


@dataclass(frozen=True, kw_only=True)
class Order:
    """What a job keeps of its order. The job database stores these fields."""

    envelope: Envelope
    message: str  # a digest of the control id and the time of the message that brought it
    placed: str  # a digest of the sender and the order's number, which a cancellation repeats
    slide: str  # as the laboratory wrote it
    echoes: dict[str, str]  # fields as we write them, by positions such as PID-3
    patient_ids: list[str]  # of which a DICOM slide's patient id must be one, unless there are none
    case_ids: list[str]  # the same for its accession number

    @property
    def patient(self) -> str:
        """Return the best of the fields that say who the patient is."""
        return self.echo("PID-3") or self.echo("PID-2") or self.echo("PID-5")

    @property
    def test(self) -> str:
        """Return the code of the test that was ordered."""
        return self.echo("OBR-4").split("^")[0]

    def echo(self, position: str) -> str:
        """Return a field of the order, or nothing if it had none."""
        return self.echoes.get(position, "")

    def to_dict(self) -> dict[str, Any]:
        """Return the order as a job stores it."""
        return asdict(self)

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        """Read back what `to_dict` gave."""
        fields: dict[str, Any] = {**stored, "envelope": Envelope(**stored["envelope"])}
        return cls(**fields)


@dataclass(frozen=True, kw_only=True)
class Instruction:
    """What one ORC asks for: a new order, or the end of one."""

    order: Order
    number: str
    cancels: bool
    model: str  # empty in a cancellation
    accession: str
    priority: Priority

    @property
    def digest(self) -> str:
        """Return what a repeat of this order has too, whatever its control id and its time."""
        identifiers = [self.order.echo(position) for position in IDENTIFIERS]
        subject = self.order.patient, self.order.patient_ids, self.order.case_ids
        return digest_of(self.order.placed, subject, identifiers, self.order.test, self.model, self.order.slide)

    def covers(self, earlier: Order) -> bool:
        """Tell whether this cancellation means an earlier order. It may leave out all but the order's number."""
        is_slide = self.order.slide in ("", earlier.slide)
        return self._fits(earlier) and is_slide and _agree(self.order.patient, earlier.patient)

    def corrects(self, earlier: Order) -> bool:
        """Tell whether this is an earlier order again, for the same slide, but for another patient."""
        is_slide = self.order.slide == earlier.slide
        return self._fits(earlier) and is_slide and not _agree(self.order.patient, earlier.patient)

    def _fits(self, earlier: Order) -> bool:
        """Tell whether an earlier order has this sender and number, and no other specimen, number or test."""
        order = self.order
        have_same_ids = all(_agree(order.echo(position), earlier.echo(position)) for position in IDENTIFIERS)
        return order.placed == earlier.placed and have_same_ids and _agree(order.test, earlier.test)


def _agree(one: str, other: str) -> bool:
    """Tell whether two fields are the same in each component that both fill in."""
    pairs = zip(re.split("[~^]", one), re.split("[~^]", other), strict=False)
    return all(first == second for first, second in pairs if first and second)


class Scope:
    """The segments that bear on one order: its own, then its specimen's, then those of the whole message."""

    def __init__(self, *levels: Sequence[Segment]) -> None:
        self._levels = levels

    def segments(self, name: str) -> list[Segment]:
        """Return the nearest segments of a name."""
        for level in self._levels:
            if found := [segment for segment in level if segment.name == name]:
                return found
        return []

    def holder(self, position: Position) -> Segment | None:
        """Return the segment that has a value at this position. Several that differ are refused."""
        holders = {segment.whole(position.field): segment for segment in self.segments(position.segment)}
        holders.pop("", None)
        if len(holders) > 1:
            raise Refusal(Condition.SEGMENT_SEQUENCE_ERROR, f"An order has several different values in {position}.")
        return next(iter(holders.values()), None)

    def identifiers(self, positions: Sequence[Position]) -> Iterator[str]:
        """Yield the ids that are at these positions."""
        for position in positions:
            for segment in self.segments(position.segment):
                if identifier := segment.identifier(position.field, position.component or 1):
                    yield identifier


def read_orders(segments: Sequence[Segment], dialect: Dialect, models: Collection[str]) -> list[Instruction]:
    """Return what a message asks for, or refuse the whole of it. `models` are the names of the loaded bundles."""
    header = segments[0]
    _check_header(header, dialect)
    scopes = _group(segments)
    instructions = []
    for place, scope in enumerate(scopes, 1):
        try:
            instructions.append(_read_order(header, scope, dialect, models))
        except Refusal as refusal:
            raise in_order(refusal, place, len(scopes)) from None
    if len({instruction.cancels for instruction in instructions}) > 1:
        raise Refusal(Condition.SEGMENT_SEQUENCE_ERROR, "Send new orders and cancellations in separate messages.")
    return instructions


def in_order(refusal: Refusal, place: int, count: int) -> Refusal:
    """Return a refusal that says which of a message's orders is at fault."""
    return refusal if count == 1 else Refusal(refusal.condition, f"Order {place} of {count}: {refusal}")


def _check_header(header: Segment, dialect: Dialect) -> None:
    if (header.text(9, 1), header.text(9, 2)) != ("OML", "O33"):
        raise Refusal(Condition.UNSUPPORTED_MESSAGE_TYPE, "Only OML messages of the event O33 are taken (MSH-9).")
    # OML^O33 came with 2.5, but some systems put their own, older version on all that they send.
    if not re.fullmatch(r"2\.[3-9](\.\d)?", header.text(12)):
        raise Refusal(Condition.UNSUPPORTED_VERSION_ID, "MSH-12 must be a version from 2.3 to 2.9.")
    if header.text(11) != dialect.processing_id:
        cause = f"This server takes only messages with {dialect.processing_id} in MSH-11 (--hl7-processing-id)."
        raise Refusal(Condition.UNSUPPORTED_PROCESSING_ID, cause)
    if not header.whole(10):
        raise Refusal(Condition.REQUIRED_FIELD_MISSING, "MSH-10 must hold a control id.")


def _group(segments: Sequence[Segment]) -> list[Scope]:
    """Return a scope for each ORC. Nothing that could be another patient, specimen or order is passed over."""
    names = [segment.name for segment in segments]
    _check_sequence(names)
    if names.count("SPM") == 1 and names.index("SPM") > names.index("ORC"):  # as OML^O21 has it
        specimen = [segment for segment in segments if segment.name in ("SPM", "SAC")]
    else:
        specimen = []
    common: list[Segment] = []
    current = common
    scopes = []
    is_specimen_first = not specimen
    for segment in segments:
        if segment.name == "SPM" and is_specimen_first:
            current = specimen = []
        elif segment.name == "ORC":
            current = []
            scopes.append(Scope(current, specimen, common))
        current.append(segment)
    return scopes


def _check_sequence(names: Sequence[str]) -> None:
    outline = " ".join(name for name in names if name in ("MSH", "PID", "SPM", "ORC", "OBR", "DSC"))
    orders = "( ORC( OBR)?)+"
    if names.count("ORC") > MOST_ORDERS:
        raise Refusal(Condition.SEGMENT_SEQUENCE_ERROR, f"The message is over the limit of {MOST_ORDERS} orders.")
    if not re.fullmatch(f"MSH( PID)?(( SPM{orders})+|{orders}( SPM)?)", outline):
        cause = "Send one MSH, at most one PID, and then each SPM followed by its orders, each one ORC with one OBR."
        raise Refusal(Condition.SEGMENT_SEQUENCE_ERROR, cause)


def _read_order(header: Segment, scope: Scope, dialect: Dialect, models: Collection[str]) -> Instruction:
    control = scope.segments("ORC")[0].text(1)
    cancels = control in CANCELLING
    if control != "NW" and not cancels:
        cause = "ORC-1 must be NW for a new order, or CA to cancel one. To change an order, cancel it and send another."
        raise Refusal(Condition.TABLE_VALUE_NOT_FOUND, cause)
    number = next(scope.identifiers(ORDER_NUMBERS), "")
    if not number:
        raise Refusal(Condition.REQUIRED_FIELD_MISSING, "ORC-2 must hold the order's number.")
    accession = next(scope.identifiers(dialect.accession), "")
    if max(len(number), len(accession)) > LONGEST_ID:
        cause = f"The order's number and the accession number may each have {LONGEST_ID} characters."
        raise Refusal(Condition.DATA_TYPE_ERROR, cause)
    slide = _slide_of(scope, dialect.slide)
    if not slide and not cancels:
        raise Refusal(Condition.REQUIRED_FIELD_MISSING, f"{dialect.slide} must hold the slide's path.")
    checks_case = accession and "accession" not in dialect.unchecked
    order = Order(
        envelope=Envelope.of(header),
        message=digest_of(header.copy(10), header.copy(7)),
        placed=digest_of(header.copy(3), header.copy(4), number),
        slide=slide,
        echoes=_echoes(scope),
        patient_ids=[] if "patient" in dialect.unchecked else _patient_ids(scope),
        case_ids=sorted({accession, *scope.identifiers(CASE_IDS)}) if checks_case else [],
    )
    return Instruction(
        order=order,
        number=number,
        cancels=cancels,
        model="" if cancels else _model_of(scope, dialect.model, models),
        accession=accession,
        priority=_priority_of(scope),
    )


def _patient_ids(scope: Scope) -> list[str]:
    return [each for pid in scope.segments("PID") for field in (2, 3, 4) for each in pid.identifiers(field)]


def _priority_of(scope: Scope) -> Priority:
    """Return the highest priority that any of its fields gives an order."""
    given = {code.upper() for code in scope.identifiers(PRIORITY_FIELDS)}
    return next((priority for code, priority in PRIORITIES.items() if code in given), "routine")


def _slide_of(scope: Scope, position: Position) -> str:
    holder = scope.holder(position)
    if holder is None:
        return ""
    if position.component is None:
        return holder.whole(position.field)
    if holder.repeats(position.field):
        raise Refusal(Condition.DATA_TYPE_ERROR, f"{position} repeats. Send an order for each slide.")
    return holder.text(position.field, position.component)


def _model_of(scope: Scope, position: Position, models: Collection[str]) -> str:
    """Return the bundle that a coded field names, by its code or by its text. An only bundle need not be named."""
    holder = scope.holder(position)
    names: set[str] = set()
    if holder and holder.repeats(position.field):
        raise Refusal(Condition.DATA_TYPE_ERROR, f"{position} repeats. Send an order for each model.")
    if holder:
        components = [position.component] if position.component else [1, 2]
        names = {holder.text(position.field, component) for component in components} - {""}
    chosen = {model for model in models if not names or model in names or f"{model}.catt" in names}
    if len(chosen) != 1:
        raise Refusal(
            Condition.TABLE_VALUE_NOT_FOUND, f"{position} must name one of these models: {', '.join(models)}."
        )
    return chosen.pop()


def _echoes(scope: Scope) -> dict[str, str]:
    echoes: dict[str, str] = {}
    for name, fields in ECHOED.items():
        segments = scope.segments(name)
        if len(segments) == 1:  # Of a specimen's several containers, nothing says which is the slide.
            echoes |= {f"{name}-{field}": copy for field in fields if (copy := segments[0].copy(field))}
    return echoes

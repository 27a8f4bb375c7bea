"""From an order's bytes to what it asks for."""

import pytest
from hl7apy.consts import VALIDATION_LEVEL
from hl7apy.parser import parse_message
from hypothesis import given, settings
from hypothesis import strategies as st

from cattctl import UsageError
from cattctl.service.hl7 import acks
from cattctl.service.hl7.charsets import UTF_8
from cattctl.service.hl7.escapes import STANDARD, escape, unescape
from cattctl.service.hl7.message import read_header, read_segments
from cattctl.service.hl7.orders import read_orders
from cattctl.service.hl7.paths import our_path, parse_path_map
from cattctl.service.hl7.refusals import Condition, Refusal
from cattctl.service.hl7.settings import Dialect, Listening, Position, parse_address
from tests.peers.laboratory import order
from tests.service.hl7.parts import AWKWARD, with_header

ORDER = order(model="lung")
SECOND = "ORC|NW|ORD-2\rOBR|2|ORD-2|||||||||||b.svs\r"
quick = settings(max_examples=100, deadline=None, derandomize=True, database=None)


def read(message, models=("lung", "lymph"), **dialect):
    data = message if isinstance(message, bytes) else message.encode()
    dialect = Dialect(**dialect)
    return read_orders(read_segments(data, dialect.charset), dialect, models)


def facts(message, **dialect):
    return [(each.number, each.model, each.order.slide, each.accession) for each in read(message, **dialect)]


@quick
@given(AWKWARD)
def test_any_text_is_escaped_to_one_plain_component_and_comes_back(text):
    written = escape(text)
    assert not set(written) & set("|^~&\r\n\x0b\x1c")
    assert unescape(written, STANDARD, "utf-8") == text


@pytest.mark.parametrize(
    ("written", "text"),
    [
        (r"M\XC3BC\ller", "Müller"),
        (r"M\XC3\\XBC\ller", "Müller"),
        (r"M\Xfc\ller", "Müller"),
        (r"a\.br\b", "a\nb"),
        (r"C:\scans\a.svs", r"C:\scans\a.svs"),
        (r"\\server\F\E\a.svs", r"\\server\F\E\a.svs"),
        (r"C:\E\scans\E\a.svs", r"C:\scans\a.svs"),
    ],
)
def test_other_systems_escapes_are_understood_and_a_bare_windows_path_is_kept(written, text):
    assert unescape(written, STANDARD, "utf-8") == text


@pytest.mark.parametrize(
    "message",
    [
        ORDER.rstrip(),
        ORDER.replace("\r", "\n"),
        ORDER.replace("\r", "\r\n"),
        ORDER.replace("\r", "\n\n"),
        ORDER.replace("\rORC", "\nORC"),
        "\ufeff" + ORDER,
        ORDER.translate(str.maketrans("|^~\\&", "!*$/%")),
        ORDER.replace("^~\\&", "^~\\&#").replace("2.5.1", "2.8"),
        ORDER.replace("2.5.1", "2.3"),
        ORDER.replace("||lung", "||^lung"),
        ORDER.replace("||lung", "||lung.catt"),
        ORDER.replace("ORC|NW|ORD-1", "ORC|NW"),
        ORDER.replace("OBR|1|ORD-1", "OBR|1|"),
        ORDER.replace("||lung", "||lung^A model of lungs^L"),
        ORDER.replace("Private Road", "Private\nRoad") + "ZXY|local\r",
        ORDER.replace("SPM|1|ACC-ORD-1||lung\r", "") + "SPM|1|ACC-ORD-1||lung\r",
    ],
)
def test_an_order_reads_the_same_however_it_is_written(message):
    assert facts(message) == [("ORD-1", "lung", "a.svs", "ACC-ORD-1")]
    assert read(message)[0].order.echo("PID-3") == "700123^^^HOSPITAL^MR"


def test_each_order_takes_its_own_specimen():
    message = ORDER + SECOND + "SPM|2|B&LAB||lymph\rSAC||A-9\r" + SECOND.replace("2", "3")
    assert facts(message) == [
        ("ORD-1", "lung", "a.svs", "ACC-ORD-1"),
        ("ORD-2", "lung", "b.svs", "ACC-ORD-1"),
        ("ORD-3", "lymph", "b.svs", "A-9"),
    ]


def test_the_fields_are_settings_and_a_path_keeps_bare_delimiters():
    message = ORDER.replace("a.svs", "H&E/1^2.svs") + "ZDS|x^c.svs|lymph|A-1\r"
    assert facts(message)[0][2] == "H&E/1^2.svs"
    chosen = {"slide": Position.parse("zds-1.2"), "model": Position.parse("ZDS-2"), "accession": [Position("ZDS", 3)]}
    assert facts(message, **chosen) == [("ORD-1", "lymph", "c.svs", "A-1")]


def test_an_only_model_need_not_be_named_but_is_never_used_for_another():
    assert read(order(), models=["lung"])[0].model == "lung"
    with pytest.raises(Refusal, match="SPM-4 must name one of these models: lung"):
        read(order(model="lymph"), models=["lung"])


@pytest.mark.parametrize(
    ("message", "priority"),
    [
        (ORDER, "routine"),
        (order(model="lung", priority="S^Stat^HL70485"), "stat"),
        (order(model="lung", priority="A"), "urgent"),
        (ORDER.replace("ORC|NW|ORD-1", "ORC|NW|ORD-1|||||^^^^^S"), "stat"),
        (ORDER.replace("score^L|", "score^L|S"), "stat"),
    ],
)
def test_the_priority_is_read_from_any_of_its_fields(message, priority):
    assert read(message)[0].priority == priority


@pytest.mark.parametrize(
    ("charset", "codec", "name"),
    [
        ("8859/1", "latin-1", "Müller"),
        ("8859/5", "iso8859-5", "Иванов"),
        ("BIG-5", "big5", "許會"),
        ("", "utf-8", "Łódź"),
    ],
)
def test_the_character_set_is_that_of_msh_18(charset, codec, name):
    message = with_header(order(model="lung", name=name), {4: name, 18: charset}).encode(codec)
    assert read(message)[0].order.echo("PID-5") == f"{name}^Erika"
    (ack,) = acks.accept(read_header(message, UTF_8), "")
    assert f"|LIS|{name}|".encode(codec) in ack


def test_the_operator_may_name_the_character_set():
    message = order(model="lung", name="Müller").encode("latin-1")
    assert read(message, charset="8859/1")[0].order.echo("PID-5") == "Müller^Erika"


@pytest.mark.parametrize(
    ("message", "code", "cause"),
    [
        ("", 100, "must begin with MSH"),
        ("BHS|^~\\&\r" + ORDER, 100, "Batches"),
        (ORDER + ORDER, 100, "one MSH"),
        (ORDER + "PID|2||other\r" + SECOND, 100, "at most one PID"),
        (ORDER + "OBR|2|ORD-2\r", 100, "one OBR"),
        (ORDER + "SPM|2|B||lung\r", 100, "followed by its orders"),
        (ORDER + SECOND.replace("NW", "CA"), 100, "separate messages"),
        (ORDER + SECOND * 100, 100, "100 orders"),
        (ORDER + "NTE|1\r" * 2000, 100, "2,000 segments"),
        (ORDER.replace("Example", "Exa\rmple"), 100, "Line 3"),
        (ORDER + SECOND.replace("b.svs", ""), 101, "Order 2 of 2: OBR-13"),
        (with_header(ORDER, {10: ""}), 101, "MSH-10"),
        (with_header(order("", model="lung").replace("ACC-", ""), {10: "1"}), 101, "ORC-2"),
        (order(model="lung", name="Müller").encode("latin-1"), 102, "MSH-18"),
        (order(model="lung", name="x" * 5000), 102, "PID-5 is over"),
        (order("1" * 201, model="lung"), 102, "200 characters"),
        (ORDER.replace("||lung", "||lung~lymph"), 102, "SPM-4 repeats"),
        (ORDER[:100] + "\x0b" + ORDER, 102, "0x0B"),
        (with_header(ORDER, {18: "UNICODE UTF-16"}), 103, "MSH-18"),
        (order(), 103, "lung, lymph"),
        (ORDER.replace("||lung", "||lung^lymph"), 103, "lung, lymph"),
        (order(model="lung", control="XO"), 103, "ORC-1"),
        (with_header(ORDER, {9: "ADT^A01"}), 200, "MSH-9"),
        (with_header(ORDER, {11: "T"}), 202, "MSH-11"),
        (with_header(ORDER, {12: "2.2"}), 203, "MSH-12"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_cannot_be_acted_on_is_refused_with_its_cause(message, code, cause):
    with pytest.raises(Refusal, match=cause) as refusal:
        read(message)
    assert refusal.value.condition.value == code


@quick
@given(st.lists(st.tuples(st.integers(0, len(ORDER)), st.sampled_from([*b"|^~\\&\r\n\xff 0"])), max_size=6), st.data())
def test_a_damaged_message_is_read_or_refused_and_can_be_answered(insertions, data):
    message = bytearray(ORDER.encode())
    for place, byte in insertions:
        message.insert(place, byte)
    message = bytes(message[: data.draw(st.integers(0, 2 * len(message)))])
    try:
        assert [each.model for each in read(message)] == ["lung"]
    except Refusal as refusal:
        if refusal.condition is not Condition.SEGMENT_SEQUENCE_ERROR:
            (ack,) = acks.refuse(read_header(message, UTF_8), refusal)
            assert [segment.name for segment in read_segments(ack, UTF_8)] == ["MSH", "MSA", "ERR"]


@pytest.mark.parametrize(
    ("accept", "application", "taken", "faulty", "unsupported", "full"),
    [
        ("", "", "AA", "AE", "AR", "AR"),
        ("AL", "NE", "CA", "CE", "CR", "CE"),
        ("AL", "AL", "CA AA", "CE", "CR", "CE"),
        ("NE", "AL", "AA", "AE", "AR", "AR"),
        ("ER", "SU", "AA", "CE", "CR", "CE"),
        ("SU", "ER", "CA", "AE", "AR", "AR"),
        ("NE", "NE", "", "", "", ""),
    ],
)
def test_acknowledgements_are_those_that_the_sender_asks_for(accept, application, taken, faulty, unsupported, full):
    def codes(answers):
        return " ".join(read_segments(answer, UTF_8)[1].text(1) for answer in answers)

    header = read_header(with_header(ORDER, {15: accept, 16: application}).encode(), UTF_8)
    assert codes(acks.accept(header, "")) == taken
    refused = [codes(acks.refuse(header, Refusal(Condition(code), "Why."))) for code in (101, 200, 207)]
    assert refused == [faulty, unsupported, full]


@pytest.mark.parametrize(("version", "answered"), [("2.3", "2.5.1"), ("2.5.1", "2.5.1"), ("2.8.2", "2.8.2")])
def test_an_acknowledgement_is_valid_in_its_version(version, answered):
    header = read_header(with_header(ORDER, {12: version}).encode(), UTF_8)
    for ack in acks.accept(header, "Queued.") + acks.refuse(header, Refusal(Condition.DATA_TYPE_ERROR, "Why.")):
        parsed = parse_message(ack.decode(), VALIDATION_LEVEL.STRICT)
        assert parsed.validate() and parsed.version == answered


def test_an_acknowledgement_is_never_answered():
    header = read_header(with_header(ORDER, {9: "ACK^O33"}).encode(), UTF_8)
    assert acks.refuse(header, Refusal(Condition.UNSUPPORTED_MESSAGE_TYPE, "Why.")) == []


def test_a_laboratory_s_path_becomes_ours(tmp_path):
    (tmp_path / "a\\b.svs").touch()
    path_map = parse_path_map([r"\\server\scans=/mnt/scans", "S:\\=s3://scans/", r"\\server\scans\old=/mnt/old"])
    expected = {
        r"\\SERVER\Scans\2026\A.svs": "/mnt/scans/2026/A.svs",
        r"\\server\scans\old\a.svs": "/mnt/old/a.svs",
        r"s:\x\a.svs": "s3://scans/x/a.svs",
        r"2026\a.svs": "2026/a.svs",
        "a\\b.svs": "a\\b.svs",
        "s3://scans/a.svs": "s3://scans/a.svs",
    }
    assert {given: our_path(given, path_map, [tmp_path]) for given in expected} == expected
    with pytest.raises(Refusal, match="--hl7-path-map"):
        our_path(r"\\server\scans2\a.svs", path_map, [tmp_path])


def test_it_listens_on_loopback_unless_other_senders_are_named():
    default = Listening.parse(None, 0, [])
    assert default.host == "127.0.0.1" and default.allows("127.0.0.1") and not default.allows("192.0.2.1")
    named = Listening.parse(None, 0, ["192.0.2.0/28"])
    assert named.host == "0.0.0.0" and named.allows("192.0.2.1") and named.allows("::ffff:192.0.2.1")
    assert not named.allows("192.0.2.16") and not named.allows("127.0.0.1")
    assert Listening.parse(None, 0, ["127.0.0.2"]).host == "127.0.0.1"


@pytest.mark.parametrize(
    ("parse", "cause"),
    [
        (lambda: Listening.parse("0.0.0.0", 0, []), "--hl7-allow"),
        (lambda: Listening.parse(None, 0, ["lis"]), "IP address"),
        (lambda: Position.parse("SPM4"), "as SPM-4"),
        (lambda: Position.parse("SMP-4"), "no field SMP-4"),
        (lambda: parse_address("lis"), "HOST:PORT"),
        (lambda: parse_path_map(["S:"]), "THEIRS=OURS"),
    ],
)
def test_a_wrong_setting_is_named(parse, cause):
    with pytest.raises(UsageError, match=cause):
        parse()

"""Orders and results on real sockets, with python3-hl7 as the laboratory's system."""

import shutil
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

from cattctl.service.delivery import courier
from cattctl.service.delivery.ledger import Ledger
from cattctl.service.hl7 import listener, mllp
from cattctl.service.http import admissions
from tests.peers.laboratory import order
from tests.service.hl7.parts import NAME, answer_on, results_of, with_header
from tests.service.parts import SLIDE, until


def test_awkward_names_stay_text_and_reach_no_log(start, laboratory, root, caplog):
    caplog.set_level("INFO")
    shutil.copy(SLIDE, root / f"{NAME}.svs")
    with start(laboratory) as server:
        (ack,) = laboratory.send(server.port, order(NAME, f"{NAME}.svs", name=NAME))
        (result,) = results_of(laboratory, 1)
        refused = laboratory.send(server.port, order(NAME, model=NAME), order(NAME, f"../{NAME}"))
        (job,) = server.jobs()
    assert (ack["MSA-1"], ack["MSA-2"]) == ("AA", NAME) and [each["MSA-1"] for each in refused] == ["AE", "AE"]
    assert "outside the allowed roots" in refused[1]["ERR-8"]
    assert [result["PID-5"], result["ORC-2"], result["OBR-2"], job.external_id] == [NAME] * 4
    assert result["SPM-2"] == job.accession == f"ACC-{NAME}"
    assert (result.observations["SLIDE"], result.observations["STATUS"]) == (f"{NAME}.svs", "review")
    assert result.observations["REPORT"] == f"https://x/{job.id}"
    assert job.id in caplog.text and "Refused HL7" in caplog.text and "王" not in caplog.text


def test_every_order_is_answered_however_it_ends(start, laboratory, root, gated):
    (root / "broken.svs").write_bytes(b"II*\0")
    gated.gate.clear()
    with start(laboratory) as server:
        orders = [order("missing", "王" * 300), order("broken", "broken.svs"), order("withdrawn"), order("stopped")]
        cancellation = order("withdrawn", slide="", control="CA", control_id="2")
        acks = laboratory.send(server.port, *orders, cancellation, cancellation)
        server.service.cancel(server.jobs()[-1].id)
        gated.gate.set()
        results = {result["OBR-2"]: result for result in results_of(laboratory, 4)}
        late, unknown = laboratory.send(server.port, order("broken", "", control="CA"), order("other", control="CA"))
    assert [ack["MSA-1"] for ack in acks] == ["AA"] * 6
    assert {number: (each["OBR-25"], each.observations["PREDICTION"]) for number, each in results.items()} == {
        "missing": ("X", "ERROR, NOT SCORED (no_slide)"),
        "broken": ("X", "REJECTED, NOT SCORED (unreadable)"),
        "withdrawn": ("X", "CANCELLED, NOT SCORED"),
        "stopped": ("X", "CANCELLED, NOT SCORED"),
    }
    assert [(ack["MSA-1"], ack["ERR-3"]) for ack in (late, unknown)] == [("AE", "206"), ("AE", "204")]


def test_a_result_is_sent_again_under_its_control_id_until_that_is_acknowledged(start, laboratory):
    with laboratory.down(), start(laboratory) as server:
        assert server.ask(order(slide="none.svs")).startswith("MSA|AA")
        until(lambda: server.jobs()[0].finished)
    laboratory.answer_with("AE")
    with start(laboratory) as server:
        for answer in ("AE", "CR", "other id", "hang up", "AA"):
            laboratory.answer_with(answer)
            until(lambda answer=answer: answer in [result.answer for result in laboratory.results()])
        until(lambda: not Ledger(server.store.database).owed())
    results = laboratory.results()
    assert len({result.text for result in results}) == 1 and [each.answer for each in results].count("AA") == 1


def test_a_repeat_brings_a_result_that_was_given_up(start, laboratory, monkeypatch):
    def state():
        return [each.state for each in server.service.dispatch.ledger.of_job(job.id)]

    monkeypatch.setattr(courier, "GIVE_UP", 0)
    laboratory.answer_with("AE")
    with start(laboratory) as server:
        server.ask(order(slide="none.svs"))
        job = server.ended()
        until(lambda: state() == ["given_up"])
        laboratory.answer_with("AA")
        assert "repeats" in server.ask(order(slide="none.svs")) and state() != ["given_up"]
        until(lambda: state() == ["delivered"])
        assert "repeats" in server.ask(order(slide="none.svs")) and state() == ["delivered"]
    assert [result.answer for result in laboratory.results()] == ["AE", "AA"]


def test_a_repeated_order_is_one_job_and_any_other_order_is_its_own(held, root):
    shutil.copy(SLIDE, root / "b.svs")
    with ThreadPoolExecutor(4) as senders:
        answers = list(senders.map(held.ask, [order(control_id=f"m{number % 2}") for number in range(4)]))
    (first,) = held.jobs()
    assert all(answer.startswith("MSA|AA") and first.id in answer for answer in answers)
    others = [order(slide="b.svs"), order("ORD-2", control_id="m0"), with_header(order(), {3: "OTHER"})]
    assert all("Queued" in held.ask(other) for other in others)
    (root / "a.svs").unlink()
    assert first.id in held.ask(order(control_id="m2"))  # although the queue is full, and its slide has gone
    assert "queue is full" in (answer := held.ask(order("ORD-3"))) and answer.startswith("MSA|AR|ORD-3")
    assert len(held.jobs()) == 4


def test_a_frozen_section_gets_into_a_full_queue(held, monkeypatch):
    monkeypatch.setattr(admissions, "STAT_PLACES", 1)
    answers = [held.ask(order(f"ORD-{number}", priority=priority)) for number, priority in enumerate("RRRRRASS")]
    assert [answer.split("|")[1] for answer in answers] == ["AA"] * 4 + ["AR", "AR", "AA", "AR"]


def test_an_order_is_scored_anew_if_its_slide_arrived_or_changed_or_it_was_cancelled(held, root):
    message = order(slide="b.svs")
    assert "Queued" in held.ask(message) and "repeats" in held.ask(order(slide="b.svs", control_id="2"))
    shutil.copy(SLIDE, root / "b.svs")
    assert "Queued" in held.ask(message) and "repeats" in held.ask(message)
    (root / "b.svs").write_bytes(b"another scan")
    assert "Queued" in held.ask(message)
    assert "Cancelled" in held.ask(order(slide="b.svs", control="CA"))
    assert all(job.finished for job in held.jobs())
    assert "repeats" in held.ask(message) and "Queued" in held.ask(with_header(message, {7: "20260303"}))


def test_a_message_s_orders_are_all_taken_or_none_is(held):
    def several(*slides):
        return order() + "".join(f"ORC|NW|{number}\rOBR|1{'|' * 12}{slide}\r" for number, slide in enumerate(slides))

    assert held.ask(several("a.svs", "../x.svs")).startswith("MSA|AE|ORD-1|Order 3 of 3")
    assert held.ask(several(*["a.svs"] * 4)).startswith("MSA|AR") and not held.jobs()
    assert held.ask(several("a.svs", "a.svs")).startswith("MSA|AA")
    assert [job.external_id for job in held.jobs()] == ["ORD-1", "0", "1"]


def test_a_repeat_may_raise_an_order_s_priority_but_not_lower_it(held):
    for priority, expected in ("R", "routine"), ("S", "stat"), ("R", "stat"):
        held.ask(order(priority=priority))
        assert [job.priority for job in held.jobs()] == [expected]


def test_an_order_that_could_not_be_stored_is_not_acknowledged_as_taken(held, monkeypatch):
    def fail(*_):
        raise sqlite3.OperationalError("database or disk is full")

    monkeypatch.setattr(held.store, "add", fail)
    assert held.ask(order()).startswith("MSA|AR|ORD-1|The state folder cannot be written.")


def test_messages_may_come_in_any_pieces(held):
    stream = b"".join(mllp.frame(order(number).encode()) + b"\r\n" for number in "12")
    cut = stream.index(mllp.END) + 1
    with held.connect() as connection:
        reader = mllp.Reader(connection)
        connection.sendall(stream[:cut])
        with pytest.raises(TimeoutError):
            reader.read(0.05)
        connection.sendall(stream[cut:])
        assert [b"MSA|AA|1" in reader.read(60), b"MSA|AA|2" in reader.read(60)] == [True, True]


@pytest.mark.parametrize(
    ("first", "then", "seconds", "cause"),
    [
        (mllp.START + order().encode(), b"x" * 50_000, 60, "MSA|AE|ORD-1|The message is over the limit"),
        (mllp.START + order().encode(), b"x", 0.1, "MSA|AE|ORD-1|The message did not end"),
        (b"", b"\r\n" * 50_000, 60, "MSA|AE||Only blank lines"),
        (b"POST / HTTP/1.1\r\n\r\n" + mllp.frame(order().encode()), b"x", 60, "MSA|AE||This is not MLLP"),
    ],
    ids=["endless", "slow", "blank", "not MLLP"],
)
def test_a_message_that_never_ends_is_refused_and_the_next_is_served(held, monkeypatch, first, then, seconds, cause):
    def keep_sending():
        with suppress(OSError):
            connection.sendall(first)
            while not answered.wait(0.001):
                connection.sendall(then)

    answered = threading.Event()
    with monkeypatch.context() as patch, held.connect() as connection, ThreadPoolExecutor(1) as beside:
        patch.setattr(mllp, "MESSAGE_SECONDS", seconds)
        beside.submit(keep_sending)
        try:
            assert answer_on(connection).startswith(cause)
        finally:
            answered.set()
    assert not held.jobs() and held.ask(order()).startswith("MSA|AA")


def test_the_limit_on_size_is_exact(held):
    largest = (order() + "NTE|1||").ljust(mllp.LARGEST_MESSAGE, "x")
    assert "over the limit" in held.ask(largest + "x") and held.ask(largest).startswith("MSA|AA")


def test_idle_connections_make_room_for_a_new_one(held):
    with ExitStack() as connections:
        idle = [connections.enter_context(held.connect()) for _ in range(listener.MOST_CONNECTIONS)]
        assert held.ask(order()).startswith("MSA|AA") and idle[0].recv(1) == b""
        idle[1].sendall(mllp.frame(order().encode()))
        assert "repeats" in answer_on(idle[1])


def test_a_sender_that_was_not_named_is_not_heard(start, caplog):
    with start(allowed=["127.0.0.2"]) as server, server.connect() as connection:
        assert connection.recv(1) == b""
    assert "--hl7-allow does not name" in caplog.text


def test_a_server_with_no_root_says_so_at_its_start_and_to_an_order(start, root, caplog):
    with start(roots=[]) as server:
        assert "no --root" in caplog.text
        assert server.ask(order(slide=str(root / "a.svs"))).startswith("MSA|AE|ORD-1|Start the server with --root")

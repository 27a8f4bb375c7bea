"""When deliveries are tried, on a clock that the test moves."""

from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from cattctl.service import store as store_module
from cattctl.service.delivery import courier, ledger
from cattctl.service.delivery.destination import Deferred, Refused, Unavailable
from cattctl.service.delivery.dispatch import Dispatch
from cattctl.service.job import Job
from cattctl.service.store import Store

LONG = 900  # seconds


class Office:
    """One destination, which raises `failure`, or what `failures` holds for a job's external id."""

    name = "peer"

    def __init__(self, store):
        self.store, self.now, self.failure, self.failures, self.tried = store, 1e9, None, {}, []
        self.restart()

    def restart(self):
        self.dispatch = Dispatch(self.store, [self], Path(), self.describe)

    def describe(self, job):
        if job.external_id == "unreadable":
            raise PermissionError
        return job.describe()

    def wants(self, job, folder):
        return True

    def send(self, parcel):
        self.tried.append((self.now - 1e9, parcel.job.external_id))
        if failure := self.failure or self.failures.get(parcel.job.external_id):
            raise failure

    def end(self, *names, **fields):
        for name in names:
            self.store.add(job := Job(model="m", path=Path(), folder=Path(), digest="", external_id=name, **fields))
            self.store.finish(job, self.dispatch.destinations_for(job))
            self.now += 1e-4
        self.dispatch.wake()
        return job

    def run(self, seconds):
        for _ in range(seconds):
            while self.dispatch.couriers[0].deliver_next():
                pass
            self.now += 1

    def state(self, job):
        (delivery,) = self.dispatch.ledger.of_job(job.id)
        return delivery.state, delivery.problem

    @property
    def owed(self):
        return self.dispatch.ledger.owed().get(self.name, 0)


@pytest.fixture
def office(state, monkeypatch):
    with closing(Store(state / "jobs.sqlite")) as store:
        store.database.run("PRAGMA synchronous = OFF")
        office = Office(store)
        clock = SimpleNamespace(time=lambda: office.now, monotonic=lambda: office.now)
        for module in (courier, ledger, store_module):
            monkeypatch.setattr(module, "time", clock)
        yield office


def test_a_result_is_tried_after_doubling_pauses_and_then_every_ten_minutes(office):
    office.failure = Deferred("status 500")
    job = office.end("a")
    office.run(2300)
    assert [round(time) for time, _ in office.tried] == [0, 1, 3, 7, 15, 31, 63, 127, 255, 511, 1023, 1623, 2223]
    assert office.state(job) == ("owed", "status 500")


@pytest.mark.parametrize("failure", [Unavailable("no answer"), Deferred("status 500")])
def test_an_outage_costs_one_try_in_each_rest_and_then_everything_goes_at_once(office, failure):
    office.failure = failure
    office.end(*map(str, range(100)))
    office.run(LONG)
    assert len(office.tried) < LONG / courier.LONGEST_REST + 10 and office.owed == 100
    office.failure = None
    office.tried.clear()
    office.run(courier.LONGEST_REST + 1)
    assert office.owed == 0 and len(office.tried) == 100


@pytest.mark.parametrize("failure", [Unavailable("no answer in time"), Deferred("status 500"), KeyError("Müller")])
def test_results_that_always_fail_hold_up_no_other(office, failure, caplog):
    office.failures = dict.fromkeys(map(str, range(30)), failure)
    office.end(*office.failures)
    behind = office.end("behind")
    office.run(2)
    assert office.state(behind) == ("delivered", None)
    office.run(100)
    new = office.end("new")
    office.run(1)
    assert office.state(new) == ("delivered", None) and office.owed == 30 and "Müller" not in caplog.text


def test_a_result_that_cannot_be_read_holds_up_no_other(office):
    unreadable, behind = office.end("unreadable"), office.end("behind")
    office.run(1)
    assert office.state(unreadable) == ("owed", "an unexpected PermissionError")
    assert office.state(behind) == ("delivered", None)


def test_a_refusal_is_final_and_is_not_taken_for_an_outage(office):
    office.failures = dict.fromkeys(map(str, range(10)), Refused("status 0xC000"))
    refused, taken = office.end(*office.failures), office.end("good")
    office.run(1)
    assert (office.state(refused), office.state(taken)) == (("given_up", "status 0xC000"), ("delivered", None))
    office.restart()
    office.run(LONG)
    assert len(office.tried) == 11


def test_a_week_of_outage_gives_up_only_the_results_that_are_as_old(office):
    office.failure = Unavailable("no answer")
    old = office.end(*"abc")
    office.now += courier.GIVE_UP + 1
    new = office.end("new")
    office.run(2)
    assert (office.state(old), office.state(new)) == (("given_up", "no answer"), ("owed", "no answer"))
    assert office.owed == 1


def test_only_an_owed_delivery_keeps_a_job_from_expiring(office):
    office.failures = {"owed": Deferred("status 500")}
    office.end("owed")
    delivered = office.end("delivered")
    office.run(1)
    assert office.store.next_expired(office.now, office.dispatch.names).id == delivered.id


def test_an_order_is_owed_its_answer_by_a_server_that_was_restarted_without_hl7(office):
    office.end("a", order={"placer": "1"})
    assert office.dispatch.ledger.owed() == {"hl7": 1, "peer": 1}

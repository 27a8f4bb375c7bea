"""Calls on several threads that take turns at the devices."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from cattctl import Cancelled, DeviceQueue
from cattctl.engine.pipeline import Clock, Pipeline


class Slide:
    """A run of one call, which opens and encodes only when it is let."""

    def __init__(self, pool, ticket, devices, opens=True):
        self.begun, self.opened, self.served, self.encoded, self.cancel = (threading.Event() for _ in range(5))
        if opens:
            self.opened.set()
        self.device = pool.submit(self._run, ticket, devices)
        assert self.begun.wait(30)

    def _run(self, ticket, devices):
        with closing(Pipeline(devices, Clock())) as pipeline:
            (device,) = pipeline.run([("", self._call)], cancel=self.cancel, ticket=ticket)
        return device

    def _call(self, turn):
        self.begun.set()
        assert self.opened.wait(30)
        with turn.holding_device() as device:
            self.served.set()
            assert self.encoded.wait(30)
        return device

    def finish(self):
        self.encoded.set()
        return self.device.result(30)


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as threads:
        yield threads


def test_the_oldest_ticket_goes_next_even_if_another_slide_is_open_first(pool):
    queue = DeviceQueue()
    first = Slide(pool, queue.ticket(), 1)
    assert first.served.wait(30)
    slow = Slide(pool, queue.ticket(), 1, opens=False)
    quick = Slide(pool, queue.ticket(), 1)
    first.finish()
    assert not quick.served.wait(0.15)
    slow.opened.set()
    assert slow.served.wait(30) and not quick.served.is_set()
    assert (slow.finish(), quick.finish()) == (0, 0)


def test_a_slide_that_is_slow_to_open_keeps_one_device_waiting_and_no_more(pool):
    queue = DeviceQueue(2)
    slow = Slide(pool, queue.ticket(), 2, opens=False)
    second, third = (Slide(pool, queue.ticket(), 2) for _ in range(2))
    assert second.served.wait(30) and not third.served.wait(0.15)
    slow.opened.set()
    assert slow.served.wait(30)
    assert {slow.finish(), second.finish()} == {0, 1} and third.finish() in (0, 1)


def test_a_waiting_call_can_be_cancelled_and_gives_up_its_place(pool):
    queue = DeviceQueue()
    first, second, third = (Slide(pool, queue.ticket(), 1) for _ in range(3))
    second.cancel.set()
    with pytest.raises(Cancelled):
        second.device.result(30)
    assert (first.finish(), third.finish()) == (0, 0)


def test_an_engine_with_fewer_devices_gets_only_its_own_even_if_that_is_retired(pool):
    queue = DeviceQueue(2, first=1)
    assert Slide(pool, queue.ticket(), 1).finish() == 0
    with closing(Pipeline(1, Clock())) as pipeline:
        assert list(pipeline.run([("", lambda turn: turn.retire_device())], ticket=queue.ticket())) == [True]
    assert queue.working == 1
    assert [Slide(pool, queue.ticket(), devices).finish() for devices in (2, 2, 1)] == [1, 1, 0]

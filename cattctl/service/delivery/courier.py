"""When to try a delivery, when to try it again, and when to give up."""

import logging
import time
from collections import Counter
from collections.abc import Callable

from cattctl.service.delivery.destination import Deferred, Destination, NotTaken, Parcel, Refused, Unavailable
from cattctl.service.delivery.ledger import Delivery, Ledger
from cattctl.service.job import DAY

log = logging.getLogger(__name__)

# In seconds.
LONGEST_PAUSE = 600  # between two tries of a result that was not taken
LONGEST_REST = 30  # between two tries of a destination that is down
GIVE_UP = 7 * DAY  # after the job's end

FAILURES_WHEN_DOWN = 5  # in a row. A receiver whose own database is down may only answer 500 to everything.


class Courier:
    """Takes results to one destination.

    While the destination is down, the courier rests, and then tries a single result. An outage therefore costs the same
    however many results are owed. `pack` returns the parcel for a job's id.
    """

    def __init__(self, destination: Destination, ledger: Ledger, pack: Callable[[str], Parcel]) -> None:
        self.name = destination.name
        self.tries = Counter({"delivered": 0, "failed": 0, "given_up": 0})  # by how they ended
        self._destination = destination
        self._ledger = ledger
        self._pack = pack
        self._failures_in_a_row = 0
        self._rests_until = 0.0

    @property
    def is_down(self) -> bool:
        """Tell whether the destination seems to take no result at all."""
        return self._failures_in_a_row >= FAILURES_WHEN_DOWN

    def end_rest(self) -> None:
        """Let a new result be tried at once, since the fault may have lain with the earlier ones."""
        self._rests_until = 0.0

    def deliver_next(self) -> bool:
        """Try the delivery that is due next, and return whether there was one."""
        if time.monotonic() < self._rests_until:
            return False
        choose = self._ledger.most_promising if self.is_down else self._ledger.longest_due
        delivery = choose(self.name)
        if delivery is None:
            return False
        try:
            self._send(delivery)
        except Refused as refusal:
            self._give_up(delivery, str(refusal))
        except NotTaken as failure:
            self._note_failure(delivery, failure)
        else:
            self._note_success(delivery)
        return True

    def _send(self, delivery: Delivery) -> None:
        try:
            self._destination.send(self._pack(delivery.job))
        except NotTaken:
            raise
        except Exception as error:  # A result that trips a library must not stay first in line.
            log.debug("Job %s could not be sent.", delivery.job, exc_info=error)
            raise Deferred(f"an unexpected {type(error).__name__}") from error

    def _note_success(self, delivery: Delivery) -> None:
        self._ledger.deliver(delivery)
        self.tries["delivered"] += 1
        log.info("Job %s was delivered to %s.", delivery.job, self.name)
        if self.is_down:
            self._ledger.hasten(self.name)
        self._failures_in_a_row = 0

    def _note_failure(self, delivery: Delivery, failure: NotTaken) -> None:
        problem = str(failure)
        too_old = time.time() - GIVE_UP
        self._failures_in_a_row += 1
        if isinstance(failure, Unavailable):
            self._failures_in_a_row = max(self._failures_in_a_row, FAILURES_WHEN_DOWN)
        rest = _doubled(self._failures_in_a_row - FAILURES_WHEN_DOWN, LONGEST_REST) if self.is_down else 0
        self._rests_until = time.monotonic() + rest

        if delivery.began < too_old:
            self._give_up(delivery, problem)
        else:
            pause = rest if isinstance(failure, Unavailable) else _doubled(delivery.failures, LONGEST_PAUSE)
            self._ledger.postpone(delivery, problem, pause)
            self.tries["failed"] += 1
            message = "Job %s was not delivered to %s (%s). Trying again in %d s or more."
            log.warning(message, delivery.job, self.name, problem, pause)
        if isinstance(failure, Unavailable):  # At one try for each rest, the others' turns may be days away.
            for other in self._ledger.overdue(self.name, too_old):
                self._give_up(other, problem)

    def _give_up(self, delivery: Delivery, problem: str) -> None:
        self._ledger.give_up(delivery, problem)
        self.tries["given_up"] += 1
        log.error("Job %s was not delivered to %s (%s), and is given up.", delivery.job, self.name, problem)


def _doubled(times: int, most: float) -> float:
    """Return 1, 2, 4… seconds, up to `most`."""
    return float(min(2**times, most))

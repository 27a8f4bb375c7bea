"""A thread for each destination, so that one that is down or slow holds up no other."""

import logging
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from cattctl.service.delivery.courier import Courier
from cattctl.service.delivery.destination import Destination, Parcel, Refused
from cattctl.service.delivery.ledger import Ledger
from cattctl.service.job import Job
from cattctl.service.loop import Loop
from cattctl.service.store import Store

log = logging.getLogger(__name__)

HL7 = "hl7"  # the name of the destination that answers orders

# In seconds.
LOOK_EVERY = 1  # for a delivery that has come due
GRACE = 10  # that a stop gives the deliveries under way


class Dispatch:
    """Delivers what is owed to the destinations, from `start` until `stop`.

    A job's folder counts from `outputs`. `describe` returns what a client is told of a job.
    """

    def __init__(
        self,
        store: Store,
        destinations: Sequence[Destination],
        outputs: Path,
        describe: Callable[[Job], dict[str, Any]],
    ) -> None:
        self.names = [destination.name for destination in destinations]
        self.ledger = Ledger(store.database)
        self.couriers = [Courier(each, self.ledger, partial(self._pack, each.name)) for each in destinations]
        self._store = store
        self._destinations = destinations
        self._outputs = outputs
        self._describe = describe
        self._loops = [Loop(f"Delivering to {each.name}", each.deliver_next, LOOK_EVERY) for each in self.couriers]

    def destinations_for(self, job: Job) -> list[str]:
        """Return the names of the destinations that want a job that is about to end."""
        folder = self._outputs / job.folder
        names = [destination.name for destination in self._destinations if destination.wants(job, folder)]
        if job.order and HL7 not in self.names:  # An acknowledged order is owed its answer after any restart.
            names.append(HL7)
        return names

    def wake(self) -> None:
        """Look for new deliveries now."""
        for courier, loop in zip(self.couriers, self._loops, strict=True):
            courier.end_rest()
            loop.wake()

    def describe(self, job: Job) -> dict[str, dict[str, Any]]:
        """Return what a client is told of a job's deliveries, by destination."""
        return {delivery.destination: delivery.describe() for delivery in self.ledger.of_job(job.id)}

    def start(self) -> None:
        """Start delivering, beginning with what an earlier process left owed."""
        for name, count in self.ledger.owed().items():
            if name not in self.names:
                message = "Results owed to %s, which is no longer configured: %d. They wait until their jobs expire."
                log.warning(message, name, count)
        for loop in self._loops:
            loop.start()

    def stop(self) -> None:
        """Stop delivering. A delivery that is cut short is tried again after the next start."""
        for loop in self._loops:
            loop.stop(patience=0)
        deadline = time.monotonic() + GRACE
        for loop in self._loops:
            loop.stop(patience=max(0, deadline - time.monotonic()))

    def _pack(self, destination: str, job_id: str) -> Parcel:
        job = self._store.latest(id=job_id)
        if job is None:
            raise Refused("the job was deleted")
        # A laboratory's system keeps an order's last result, so an older one that came late would replace it.
        if destination == HL7 and self.ledger.is_superseded(job_id, destination):
            raise Refused("a later result of its order has been delivered")
        return Parcel(job, self._outputs / job.folder, self._describe(job))

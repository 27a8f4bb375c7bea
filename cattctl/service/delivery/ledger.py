"""The deliveries in the job database. `Store.finish` adds them, and each is then owed until it has ended."""

import time
from dataclasses import dataclass
from typing import Any, Literal

from cattctl.service.database import Database
from cattctl.service.job import iso_time

State = Literal["owed", "delivered", "given_up"]

BEGAN = "(SELECT finished FROM jobs WHERE id = job)"
COLUMNS = f"job, destination, state, failures, problem, {BEGAN}, ended"


@dataclass(frozen=True)
class Delivery:
    """One job's result on its way to one destination."""

    job: str  # its id
    destination: str  # its name
    state: State
    failures: int
    problem: str | None  # of the last failure, unless it has been delivered since
    began: float  # when its job ended
    ended: float | None

    def describe(self) -> dict[str, Any]:
        """Return what a client is told of the delivery."""
        ended = iso_time(self.ended) if self.ended else None
        return {"state": self.state, "failures": self.failures, "problem": self.problem, "ended": ended}


class Ledger:
    """Reads and changes deliveries. One that is owed has a time when it is `due`, and no other has."""

    def __init__(self, database: Database) -> None:
        self._run = database.run

    def of_job(self, job_id: str) -> list[Delivery]:
        """Return a job's deliveries, in every state."""
        return self._all("job = ? ORDER BY destination", job_id)

    def owed(self) -> dict[str, int]:
        """Count the deliveries that are owed, for each destination that has some."""
        return dict(self._run("SELECT destination, count(*) FROM deliveries WHERE due IS NOT NULL GROUP BY 1"))

    def is_superseded(self, job_id: str, destination: str) -> bool:
        """Tell whether the destination has taken the result of a later job for the same request."""
        later = "SELECT b.id FROM jobs AS a JOIN jobs AS b USING (digest) WHERE a.id = ? AND b.number > a.number"
        return bool(self._all(f"job IN ({later}) AND destination = ? AND state = 'delivered'", job_id, destination))

    def longest_due(self, destination: str) -> Delivery | None:
        """Return the delivery that has been due the longest."""
        return self._first_due(destination, "due")

    def most_promising(self, destination: str) -> Delivery | None:
        """Return the newest of the due deliveries that have failed least. This reads all that are due."""
        return self._first_due(destination, "failures, due DESC")

    def deliver(self, delivery: Delivery) -> None:
        """Note that the destination has taken the result."""
        self._change(delivery, "state = 'delivered', due = NULL, problem = NULL, ended = ?", time.time())

    def postpone(self, delivery: Delivery, problem: str, seconds: float) -> None:
        """Count a failure, and set the time of the next try."""
        self._change(delivery, "failures = failures + 1, problem = ?, due = ?", problem, time.time() + seconds)

    def give_up(self, delivery: Delivery, problem: str) -> None:
        """Count a failure as the last."""
        changes = "state = 'given_up', due = NULL, failures = failures + 1, problem = ?, ended = ?"
        self._change(delivery, changes, problem, time.time())

    def owe_again(self, job_id: str, destination: str) -> None:
        """Make a delivery due now, if it was given up."""
        chosen = "job = ? AND destination = ? AND state = 'given_up'"
        changes = "state = 'owed', due = ?, ended = NULL"
        self._run(f"UPDATE deliveries SET {changes} WHERE {chosen}", time.time(), job_id, destination)

    def overdue(self, destination: str, before: float) -> list[Delivery]:
        """Return the owed deliveries of the jobs that ended before this time."""
        return self._all(f"destination = ? AND due IS NOT NULL AND {BEGAN} < ?", destination, before)

    def hasten(self, destination: str) -> None:
        """Make all that is owed to the destination due now."""
        now = time.time()
        self._run("UPDATE deliveries SET due = ? WHERE destination = ? AND due > ?", now, destination, now)

    def _first_due(self, destination: str, order: str) -> Delivery | None:
        found = self._all(f"destination = ? AND due <= ? ORDER BY {order} LIMIT 1", destination, time.time())
        return found[0] if found else None

    def _all(self, where: str, *values: object) -> list[Delivery]:
        return [Delivery(*row) for row in self._run(f"SELECT {COLUMNS} FROM deliveries WHERE {where}", *values)]

    def _change(self, delivery: Delivery, changes: str, *values: object) -> None:
        statement = f"UPDATE deliveries SET {changes} WHERE job = ? AND destination = ?"
        self._run(statement, *values, delivery.job, delivery.destination)

"""Prometheus metrics. Their labels hold no text of a client's."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from cattctl.service.database import CALLBACK
from cattctl.service.delivery.dispatch import Dispatch
from cattctl.service.job import Job
from cattctl.service.store import Store

BUCKETS = (1, 3, 10, 30, 100, 300, 1000, 3000)  # seconds


class Metrics:
    """What /metrics shows."""

    def __init__(self, store: Store, dispatch: Dispatch) -> None:
        registry = CollectorRegistry()
        self.registry = registry
        ProcessCollector(registry=registry)
        Gauge("cattctl_jobs_unfinished", "Jobs queued or running.", registry=registry).set_function(store.unfinished)
        registry.register(DeliveryMetrics(dispatch))
        self._ended = Counter("cattctl_jobs", "Jobs that have ended.", ["model", "outcome"], registry=registry)
        self._seconds = Histogram(
            "cattctl_job_seconds",
            "From a job's acceptance to its result.",
            ["model"],
            registry=registry,
            buckets=BUCKETS,
        )

    def count(self, job: Job) -> None:
        """Count a job that has ended."""
        self._ended.labels(job.model, job.outcome).inc()
        if job.result and job.finished:
            self._seconds.labels(job.model).observe(job.finished - job.created)


class DeliveryMetrics(Collector):
    """The figures of each destination, read when they are asked for."""

    def __init__(self, dispatch: Dispatch) -> None:
        self._dispatch = dispatch

    def collect(self) -> Iterator[Metric]:
        """Yield the metrics. A destination that is no longer configured shows only what it is owed."""
        counts = dict.fromkeys(self._dispatch.names, 0) | self._dispatch.ledger.owed()
        owed = GaugeMetricFamily("cattctl_deliveries_owed", "Results not yet delivered.", labels=["destination"])
        for name, count in counts.items():
            owed.add_metric([name], count)
        tries = CounterMetricFamily("cattctl_deliveries", "Tries that have ended.", labels=["destination", "outcome"])
        down = GaugeMetricFamily("cattctl_destination_down", "1 if it takes no result.", labels=["destination"])
        for courier in self._dispatch.couriers:
            down.add_metric([courier.name], courier.is_down)
            for outcome, count in courier.tries.items():
                tries.add_metric([courier.name, outcome], count)
        yield from (owed, tries, down)
        yield GaugeMetricFamily("cattctl_callbacks_owed", "Results owed to the callback.", counts.get(CALLBACK, 0))

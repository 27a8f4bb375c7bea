"""Prometheus metrics. Their labels hold no text of a client's."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from cattctl.service.job import Job
from cattctl.service.store import Store

BUCKETS = (1, 3, 10, 30, 100, 300, 1000, 3000)  # seconds


class Metrics:
    """What /metrics shows."""

    def __init__(self, store: Store) -> None:
        registry = CollectorRegistry()
        self.registry = registry
        ProcessCollector(registry=registry)
        Gauge("cattctl_jobs_unfinished", "Jobs queued or running.", registry=registry).set_function(store.unfinished)
        owed = Gauge("cattctl_callbacks_owed", "Results not yet delivered.", registry=registry)
        owed.set_function(lambda: store.database.run("SELECT count(*) FROM deliveries")[0][0])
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

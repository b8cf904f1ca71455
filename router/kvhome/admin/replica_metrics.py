"""Prometheus metrics of one replica's own condition."""

from collections.abc import Callable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvhome.request.router import Router


class ReplicaMetrics(Collector):
    def __init__(self, router: Router) -> None:
        self._router = router
        # By name: what it means, and how to read it.
        self._gauges: dict[str, tuple[str, Callable[[], float]]] = {}
        admission = router.scheduler.admission
        self.add_gauge("open_requests", "Open on this replica.", lambda: len(admission.open))
        self.add_gauge(
            "body_bytes", "Of requests with no first token.", lambda: admission.body_bytes
        )

    def add_gauge(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        self._gauges[f"kvhome_{name}"] = meaning, read

    def collect(self) -> Iterator[Metric]:
        for name, (meaning, read) in self._gauges.items():
            yield GaugeMetricFamily(name, meaning, read())
        retries = self._router.scheduler.retries.retries
        yield CounterMetricFamily("kvhome_retries", "Attempts after a request's first.", retries)
        refusals = CounterMetricFamily(
            "kvhome_refusals", "Requests that the router failed or refused.", labels=["status"]
        )
        counts = dict.fromkeys((429, 502, 503, 504), 0) | self._router.refusals_by_status
        for status, count in sorted(counts.items()):
            refusals.add_metric([str(status)], count)
        yield refusals

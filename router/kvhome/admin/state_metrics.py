"""Prometheus metrics of the fleet and of etcd, read from the live state when scraped."""

from collections.abc import Callable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvhome.cluster.sync import ClusterSync
from kvhome.placement.node import Node
from kvhome.placement.state import FleetState
from kvhome.plumbing import clock


class StateMetrics(Collector):
    def __init__(self, state: FleetState, sync: ClusterSync | None) -> None:
        self._state, self._sync = state, sync

    def collect(self) -> Iterator[Metric]:
        prefixes = self._state.prefixes
        yield self._by_node("up", "1 if up or busy.", lambda node: node.health.usable)
        yield self._states()
        yield self._by_node("draining", "1 if draining or drained.", lambda node: node.draining)
        yield self._by_node("in_flight", "Open requests.", lambda node: node.ledger.in_flight)
        yield self._by_node(
            "sessions", "Live sessions.", lambda node: prefixes.residents[node.name]
        )
        yield self._by_node(
            "backlog_seconds",
            "Prefill queued by all replicas.",
            lambda node: node.ledger.backlog_seconds(clock.now()),
        )
        yield from self._predictions()
        hashed = self._state.policy == "hash"
        yield GaugeMetricFamily("kvhome_policy_hash", "1 if placing by session hash.", hashed)
        yield GaugeMetricFamily("kvhome_branches", "Branches in the map.", len(prefixes.branches))
        if sync := self._sync:
            yield GaugeMetricFamily("kvhome_etcd_up", "1 if connected.", sync.fault is None)
            yield GaugeMetricFamily(
                "kvhome_etcd_backlog", "Records waiting to be written.", sync.publisher.backlog
            )
            yield GaugeMetricFamily(
                "kvhome_etcd_paused", "1 if etcd is too full to write to.", sync.publisher.paused
            )
            yield CounterMetricFamily(
                "kvhome_etcd_unreadable", "Records that were skipped.", sync.mirror.unreadable
            )

    def _states(self) -> Metric:
        meaning = "1, with the node's state and the evidence for it."
        family = GaugeMetricFamily(
            "kvhome_node_state", meaning, labels=["node", "state", "evidence"]
        )
        for node in list(self._state.nodes.values()):
            family.add_metric([node.name, node.health.state, node.health.evidence or ""], 1)
        return family

    def _predictions(self) -> Iterator[Metric]:
        """Each error is to be divided by the total before it."""
        errors = self._state.rates.errors
        for name, meaning, value in (
            ("prompt_tokens", "Of turns with a count of cached tokens.", errors.prompt_tokens),
            ("error_tokens", "Absolute error of their cached tokens.", errors.cached_error_tokens),
            ("first_token_seconds", "Of streamed turns.", errors.first_token_seconds),
            ("error_seconds", "Absolute error of those times.", errors.first_token_error_seconds),
        ):
            yield CounterMetricFamily(f"kvhome_prediction_{name}", meaning, value)
        hits = GaugeMetricFamily(
            "kvhome_pool_hit_share", "How often the pool has what it was given.", labels=["model"]
        )
        for model in list(self._state.rates.models):
            if (share := self._state.rates.of(model).pool_hit_share).tried:
                hits.add_metric([model], share.value)
        yield hits

    def _by_node(self, name: str, meaning: str, read: Callable[[Node], float]) -> Metric:
        family = GaugeMetricFamily(f"kvhome_node_{name}", meaning, labels=["node"])
        for node in list(self._state.nodes.values()):
            family.add_metric([node.name], read(node))
        return family

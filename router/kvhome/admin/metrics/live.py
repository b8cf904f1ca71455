"""Prometheus metrics of the fleet, etcd and this replica, read from the live state when scraped."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from kvhome.admin.fleet_view import view_queues
from kvhome.admin.metrics.exposition import Value, metric
from kvhome.admin.overflow_view import view_overflow
from kvhome.cluster.sync import ClusterSync
from kvhome.fleet.node import Node
from kvhome.insight.views.queue_groups import QueueGroup, groups_in
from kvhome.plumbing import clock
from kvhome.request.router import Router
from kvhome.scheduling.request import WaitReason


class LiveMetrics(Collector):
    def __init__(self, router: Router, sync: ClusterSync | None) -> None:
        self._router, self._state, self._sync = router, router.scheduler.state, sync
        # Of the replica's other parts, by name: what each means, and how to read it.
        self.gauges: dict[str, tuple[str, Callable[[], float]]] = {}

    def collect(self) -> Iterator[Metric]:
        yield from self._replica()
        yield from self._nodes()
        yield from self._placement()
        yield from self._queues()
        yield from self._overflow()
        if sync := self._sync:
            publisher, mirror = sync.publisher, sync.mirror
            yield metric("etcd_up", "1 if connected and able to write.", sync.fault is None)
            yield metric("etcd_backlog", "Records waiting to be written.", publisher.backlog)
            yield metric(
                "etcd_paused", "1 if etcd is too full for sessions.", bool(publisher.paused)
            )
            yield metric(
                "etcd_rejected_total", "Records that etcd would not take.", publisher.rejected
            )
            yield metric("etcd_unreadable_total", "Records that were skipped.", mirror.unreadable)

    def _replica(self) -> Iterator[Metric]:
        admission, retries = self._router.scheduler.admission, self._router.scheduler.retries
        yield from (metric(name, meaning, read()) for name, (meaning, read) in self.gauges.items())
        yield metric("open_requests", "Open on this replica.", len(admission.open))
        yield metric("body_bytes", "Of requests with no first token.", admission.body_bytes)
        yield metric("retries_total", "Attempts after a request's first.", retries.retries)
        counts = dict.fromkeys((429, 502, 503, 504), 0) | self._router.refusals_by_status
        by_status: Value = {(str(status),): count for status, count in sorted(counts.items())}
        meaning = "Requests that the router failed or refused."
        yield metric("refusals_total", meaning, by_status, ["status"])

    def _nodes(self) -> Iterator[Metric]:
        nodes, live_sessions = list(self._state.nodes.values()), self._state.prefixes.live_sessions
        readers: dict[str, tuple[str, Callable[[Node], float]]] = {
            "up": ("1 if up or busy.", lambda node: node.health.usable),
            "draining": ("1 if draining or drained.", lambda node: node.draining),
            "in_flight": ("Open requests.", lambda node: node.load.in_flight),
            "sessions": ("Live sessions.", lambda node: live_sessions[node.name]),
            "backlog_seconds": ("Prefill queued by all replicas.", _backlog_seconds),
        }
        for name, (meaning, read) in readers.items():
            yield metric(f"node_{name}", meaning, {(n.name,): read(n) for n in nodes}, ["node"])
        states: Value = {(n.name, n.health.state, n.health.evidence or ""): 1 for n in nodes}
        meaning = "1, with the node's state and the evidence for it."
        yield metric("node_state", meaning, states, ["node", "state", "evidence"])

    def _queues(self) -> Iterator[Metric]:
        scheduler, now, nodes = (
            self._router.scheduler,
            clock.now(),
            list(self._state.nodes.values()),
        )
        sets: Value = {(n.name,): n.cache.working_set.tokens for n in nodes}
        yield metric("node_working_set_tokens", "What its active sessions take.", sets, ["node"])
        sizes: Value = {
            (n.name,): size for n in nodes if (size := n.cache.capacity.tokens) < math.inf
        }
        yield metric("node_capacity_tokens", "Of its cache, stated or learned.", sizes, ["node"])
        waits = Counter(each.wait.reason for each in scheduler.queue.waits.values())
        waiting: Value = {
            (reason,): waits[reason] for reason in WaitReason if reason is not WaitReason.RECOVERY
        }
        yield metric("waiting_requests", "In this replica's queue.", waiting, ["reason"])
        first = min((each.first_asked_at for each in scheduler.queue.waits), default=now)
        yield metric(
            "longest_wait_seconds", "In this replica's queue, from a first try.", now - first
        )
        yield from _tenant_queues(groups_in(scheduler.queue, clock_offset=0.0), now)
        queues = view_queues(scheduler, now)
        needed: Value = {(model,): queue.nodes_needed for model, queue in queues.items()}
        yield metric("nodes_needed", "For the model's load, at 80% use.", needed, ["model"])
        serving: Value = {(model,): queue.nodes for model, queue in queues.items()}
        yield metric(
            "nodes_serving", "Healthy, not draining, and with the model.", serving, ["model"]
        )

    def _overflow(self) -> Iterator[Metric]:
        overflow = view_overflow(self._router.scheduler, clock.now())
        providers = overflow.providers if overflow else []
        up: Value = {(each.name,): each.fault is None for each in providers}
        yield metric("overflow_up", "0 if the provider's last answer was a fault.", up, ["node"])
        if overflow and overflow.tokens_per_day:
            meaning = "What the cluster has bought today, over --overflow-tokens-per-day."
            yield metric("overflow_cap_used", meaning, overflow.cap_used)

    def _placement(self) -> Iterator[Metric]:
        state, errors = self._state, self._state.rates.errors
        yield metric("policy_hash", "1 if placing by session hash.", state.policy == "hash")
        yield metric("branches", "Branches in the map.", len(state.prefixes.branches))
        # Each error is to be divided by the total before it.
        for name, meaning, value in (
            ("prompt_tokens", "Of turns with a count of cached tokens.", errors.prompt_tokens),
            ("error_tokens", "Absolute error of their cached tokens.", errors.cached_error_tokens),
            ("first_token_seconds", "Of streamed turns.", errors.first_token_seconds),
            ("error_seconds", "Absolute error of those times.", errors.first_token_error_seconds),
        ):
            yield metric(f"prediction_{name}_total", meaning, value)
        shares = {model: state.rates.of(model).pool_hit_share for model in list(state.rates.models)}
        tried: Value = {(model,): share.value for model, share in shares.items() if share.tried}
        yield metric(
            "pool_hit_share", "How often the pool has what it was given.", tried, ["model"]
        )


def _tenant_queues(groups: Sequence[QueueGroup], now: float) -> Iterator[Metric]:
    waiting = Counter[tuple[str, ...]]()
    longest: dict[tuple[str, ...], float] = {}
    for group in groups:
        waiting[group.tenant, group.reason] += group.requests
        longest.setdefault((group.tenant,), max(0.0, now - group.since))
    yield metric(
        "tenant_waiting_requests", "In this replica's queue.", waiting, ["tenant", "reason"]
    )
    meaning = "In this replica's queue, from a first try."
    yield metric("tenant_longest_wait_seconds", meaning, longest, ["tenant"])


def _backlog_seconds(node: Node) -> float:
    return node.load.backlog_seconds(clock.now())

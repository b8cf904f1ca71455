"""Prometheus metrics of turns. No label holds a session id, and clients cannot grow the labels."""

from prometheus_client import CollectorRegistry, Counter, Histogram

from kvhome.insight.names import Variety
from kvhome.insight.record import Kind, TurnRecord
from kvhome.insight.totals import reread_by_cause
from kvhome.scheduling.request import Outcome

MAX_MODELS = 100
MAX_CLIENTS = 50
# From a warm turn on a GPU to a long answer on a CPU.
SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300, 600)


class TurnMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"kvhome_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(
                f"kvhome_{name}", meaning, ["node"], buckets=SECONDS, registry=registry
            )

        self._turns = counter("turns", "Ended turns.", "node", "model", "reason", "kind", "outcome")
        self.attempts = counter("attempts", "Tries of a request on a node.", "node", "outcome")
        self._tokens = counter("tokens", "As engines report them.", "node", "model", "type")
        self._breaks = counter("breaks", "Breaks, once for each cause.", "cause", "client")
        self._reread = counter("reread_tokens", "Tokens computed again.", "cause", "client")
        self._first_token = histogram("first_token_seconds", "From arrival, of streamed turns.")
        self._total = histogram("turn_seconds", "From arrival to the reply's end.")
        self._waits = Histogram(
            "kvhome_wait_seconds",
            "Of turns that waited in the router.",
            ["reason"],
            buckets=SECONDS,
            registry=registry,
        )
        self.dropped = counter("turn_log_dropped", "Turns that the turn log could not take.")
        self._models, self._clients = Variety(MAX_MODELS), Variety(MAX_CLIENTS)

    def observe(self, turn: TurnRecord) -> None:
        node, model = turn.node, self._models.of(turn.model, admit=not turn.failed)
        outcome = (
            "failed" if turn.failed else "ok" if turn.outcome is Outcome.COMPLETED else "cancelled"
        )
        self._turns.labels(node, model, turn.reason, turn.kind.value, outcome).inc()
        tokens = {
            "input": turn.input_tokens,
            "cache_read": turn.cache_read_tokens,
            "cache_write": turn.cache_write_tokens,
            "uncounted": turn.prompt_tokens if turn.cache_read_tokens is None else None,
            "output": turn.output_tokens,
        }
        for type, count in tokens.items():
            if count is not None:
                self._tokens.labels(node, model, type).inc(max(0, count))
        for cause, count in reread_by_cause(turn).items():
            labels = cause.value, self._clients.of(turn.client)
            self._breaks.labels(*labels).inc(turn.kind is Kind.BREAK)
            self._reread.labels(*labels).inc(count)
        if turn.first_token_seconds is not None:
            self._first_token.labels(node).observe(turn.first_token_seconds)
        if turn.wait_reason:
            self._waits.labels(turn.wait_reason.value).observe(turn.wait_seconds)
        if not turn.failed:
            self._total.labels(node).observe(turn.total_seconds)

    def forget(self, node: str) -> None:
        for metric in (self._turns, self.attempts, self._tokens, self._first_token, self._total):
            metric.remove_by_labels({"node": node})

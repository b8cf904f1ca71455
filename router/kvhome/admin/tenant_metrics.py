"""Prometheus metrics by tenant, read from the sums that bills are made of.

They have no node label, since tenants times nodes would be too many series.
"""

from collections import defaultdict
from collections.abc import Iterator

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from kvhome.admin.exposition import metric
from kvhome.insight.names import Variety
from kvhome.insight.periods import Periods

MAX_TENANTS = 100
TOKEN_TYPES = "input", "cache_read", "cache_write", "uncounted", "output"


class TenantMetrics(Collector):
    def __init__(self, periods: Periods) -> None:
        self._periods, self._tenants = periods, Variety(MAX_TENANTS)

    def collect(self) -> Iterator[Metric]:
        requests, failed, tokens, cost = (
            defaultdict[tuple[str, ...], float](int) for _ in range(4)
        )
        for totals in (self._periods.closed, self._periods.open):
            for account, sums in totals.accounts.items():
                whose, tally = (self._tenants.of(account.tenant), account.model), sums.all
                requests[whose] += tally.requests
                failed[whose] += tally.failed_requests
                estimated = "true" if account.estimated else "false"
                for type in TOKEN_TYPES:
                    tokens[*whose, type, estimated] += getattr(tally, f"{type}_tokens")
                for currency, money in tally.money.items():
                    cost[*whose, currency] += money.cost
        by = "tenant", "model"
        yield metric("tenant_requests_total", "Requests that reached a node.", requests, by)
        yield metric("tenant_failed_requests_total", "Of those, the ones that failed.", failed, by)
        yield metric("tenant_tokens_total", "As billed.", tokens, [*by, "type", "estimated"])
        yield metric("tenant_cost_total", "Of the requests with a price.", cost, [*by, "currency"])

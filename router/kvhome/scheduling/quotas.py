"""Tenants' limits on requests and tokens a minute, held across replicas.

Each replica keeps a tenant's whole allowance as a token bucket, and takes from it both what it
serves and what the others say they have served. So no request waits for etcd. Where replicas
together overdraw it before they hear of each other, the debt is repaid from the next seconds.
"""

import math
from dataclasses import dataclass, field
from itertools import count, islice

from kvhome.errors import Refusal
from kvhome.placement.state import FleetState
from kvhome.scheduling.request import Request
from kvhome.scheduling.tenant import Tenant
from kvhome.v1.state_pb2 import Quota

MINUTE_SECONDS = 60
# The others are told at once when this share of a limit has been used, and otherwise each second.
NEWS_SHARE = 0.02
# A replica's record tells of so many tenants at most, the latest to be active: about 70 KB.
MAX_SHARED = 1000


@dataclass(slots=True)
class _Bucket:
    per_minute: float
    # Below zero after an overdraft.
    left: float
    filled_at: float
    # All that this replica has taken, and how much of that the others have been told of.
    used: float = 0.0
    told: float = 0.0
    # By replica, the last count of its that has been taken from this bucket.
    heard: dict[str, Quota] = field(default_factory=dict)

    def refill(self, now: float) -> None:
        gained = self.per_minute * max(0.0, now - self.filled_at) / MINUTE_SECONDS
        self.left, self.filled_at = min(self.per_minute, self.left + gained), now

    def seconds_until(self, level: float) -> float:
        return max(0.0, level - self.left) / self.per_minute * MINUTE_SECONDS


class Quotas:
    def __init__(self, state: FleetState) -> None:
        self._state, self._ids = state, count(1)
        # By a hash of the tenant and the unit, each with its id. The latest to be used is last.
        self._buckets: dict[int, tuple[int, _Bucket]] = {}
        self._used_at: dict[int, float] = {}

    def check(self, tenant: Tenant, now: float) -> None:
        """Raises `Refusal` if it has used up either limit."""
        buckets = {unit: self._bucket(tenant, unit, now) for unit in tenant.per_minute}
        waits = {unit: bucket.seconds_until(1) for unit, bucket in buckets.items()}
        if any(waits.values()):
            unit = max(waits, key=waits.__getitem__)
            why = f"This tenant may use {tenant.per_minute[unit]:,} {unit} a minute."
            raise RateLimited(why, math.ceil(waits[unit]), buckets)

    def take(self, request: Request, expected_tokens: float, now: float) -> None:
        """For a request that is let in. `settle` corrects the tokens when it ends."""
        self.check(request.tenant, now)
        self._charge(request.tenant, "requests", 1, now)
        self.settle(request, expected_tokens, now)

    def settle(self, request: Request, tokens: float, now: float) -> None:
        self._charge(request.tenant, "tokens", tokens - request.charged_tokens, now)
        request.charged_tokens = tokens

    def tidy(self, now: float) -> None:
        for name, (_, bucket) in list(self._buckets.items()):
            self._catch_up(name, bucket, now)
            if bucket.left == bucket.per_minute and now - self._used_at[name] > MINUTE_SECONDS:
                del self._buckets[name], self._used_at[name]

    def _charge(self, tenant: Tenant, unit: str, amount: float, now: float) -> None:
        if not amount or unit not in tenant.per_minute:
            return
        bucket, state = self._bucket(tenant, unit, now), self._state
        # Cut off, a replica takes each of the others to be serving as much as it does.
        times = max(1, len(state.store.replicas)) if state.cut_off else 1
        bucket.left = min(bucket.per_minute, bucket.left - amount * times)
        bucket.used += 0 if state.cut_off else amount
        if abs(bucket.used - bucket.told) >= NEWS_SHARE * bucket.per_minute:
            state.load.changed.emit()

    def _bucket(self, tenant: Tenant, unit: str, now: float) -> _Bucket:
        name, per_minute = tenant.key.hash("quota", unit), tenant.per_minute[unit]
        if (entry := self._buckets.pop(name, None)) is None:
            others = self._elsewhere(name)
            left = min([per_minute, *(quota.left for quota in others.values())])
            entry = next(self._ids), _Bucket(per_minute, left, now, heard=others)
        self._buckets[name], self._used_at[name], bucket = entry, now, entry[1]
        # A reload may have changed the limit, and what has been used stays used.
        bucket.left, bucket.per_minute = bucket.left + per_minute - bucket.per_minute, per_minute
        self._catch_up(name, bucket, now)
        return bucket

    def _catch_up(self, name: int, bucket: _Bucket, now: float) -> None:
        bucket.refill(now)
        others = self._elsewhere(name)
        for replica, quota in others.items():
            before = bucket.heard.get(replica, Quota())
            # After an outage, what the other's own bucket no longer lacks has been made good.
            lacking = max(0.0, bucket.per_minute - quota.left)
            taken = min(quota.used - before.used * (before.id == quota.id), lacking)
            bucket.left = min(bucket.per_minute, bucket.left - taken)
        alive = self._state.store.replicas
        bucket.heard = {id: quota for id, quota in (bucket.heard | others).items() if id in alive}

    def _elsewhere(self, name: int) -> dict[str, Quota]:
        return {
            replica.id: replica.quotas[name]
            for replica in self._state.store.replicas.values()
            if replica.id != self._state.replica and name in replica.quotas
        }

    def to_tell(self) -> dict[int, Quota]:
        told = {}
        for name, (id, bucket) in islice(reversed(self._buckets.items()), MAX_SHARED):
            told[name] = Quota(id=id, used=bucket.used, left=bucket.left)
            bucket.told = bucket.used
        return told


class RateLimited(Refusal):
    """With the headers in which OpenAI's API states its limits."""

    def __init__(self, message: str, retry_seconds: int, buckets: dict[str, _Bucket]) -> None:
        super().__init__(429, message, retry_seconds)
        for unit, bucket in buckets.items():
            full_seconds = math.ceil(bucket.seconds_until(bucket.per_minute))
            self.headers[f"x-ratelimit-limit-{unit}"] = f"{bucket.per_minute:.0f}"
            self.headers[f"x-ratelimit-remaining-{unit}"] = str(max(0, int(bucket.left)))
            self.headers[f"x-ratelimit-reset-{unit}"] = f"{full_seconds}s"

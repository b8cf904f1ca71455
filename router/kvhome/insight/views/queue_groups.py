"""Who waits in the router, for what, and since when."""

from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from kvhome.insight.names import MAX_NAME_LENGTH, printable
from kvhome.scheduling.request import WaitReason
from kvhome.scheduling.waiting.queue import Queue

# Those that have waited longest are kept.
MAX_GROUPS = 100


class QueueGroup(Struct, frozen=True, gc=False):
    """One tenant's requests that wait for the same thing."""

    tenant: str
    model: str
    reason: WaitReason
    batch: bool
    requests: int
    # When the one that has waited longest was first sent, and its id.
    since: float
    request_id: str


def groups_in(queue: Queue, clock_offset: float) -> list[QueueGroup]:
    return merged(
        QueueGroup(
            tenant=request.tenant.name,
            model=printable((request.model or "")[:MAX_NAME_LENGTH]),
            reason=wait.reason,
            batch=request.batch,
            requests=1,
            since=round(request.first_asked_at + clock_offset, 1),
            request_id=printable(request.id[:MAX_NAME_LENGTH]),
        )
        for request, (wait, _, _) in queue.waits.items()
    )


def merged(groups: Iterable[QueueGroup]) -> list[QueueGroup]:
    """Groups that are alike become one. The longest wait comes first."""
    found: dict[tuple[object, ...], QueueGroup] = {}
    for group in sorted(groups, key=lambda each: each.since):
        key = group.tenant, group.model, group.reason, group.batch
        if first := found.get(key):
            group = replace(first, requests=first.requests + group.requests)
        found[key] = group
    return list(found.values())[:MAX_GROUPS]

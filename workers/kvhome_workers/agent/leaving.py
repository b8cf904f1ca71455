"""Having the routers drain the node, and waiting until all of them say that they have."""

import asyncio
import time
from collections.abc import Iterable
from typing import NamedTuple

from kvhome.cluster.etcd import EtcdError
from kvhome.errors import UserError
from kvhome.placement.store import Record
from kvhome.v1.state_pb2 import DrainReport, NodeState, Replica
from kvhome_workers.agent.registration import Registration

POLL_SECONDS = 0.2
# A router begins in a fraction of this, even one that has to connect to etcd again first.
BEGIN_SECONDS = 10


class Progress(NamedTuple):
    begun: bool = False
    carried: int = 0
    # Replicas that have requests on the node, sessions to carry, or may yet send it something.
    waiting_for: tuple[str, ...] = ()


def progress_of(name: str, records: Iterable[Record]) -> Progress:
    """Over all the engine's ranks."""
    drains: dict[str, int] = {}
    replicas = []
    for record in records:
        if isinstance(record, Replica):
            replicas.append(record)
        elif isinstance(record, NodeState) and record.name.partition("@")[0] == name:
            drains |= {record.name: record.drain} if record.drain and not record.left_at else {}
    carried, waiting_for = 0, set()
    for replica in replicas:
        for node, drain in drains.items():
            report = replica.drains.get(node, DrainReport())
            carried += report.carried if report.drain == drain else 0
            if report.drain != drain or report.in_flight or report.pending or not report.closed:
                waiting_for.add(replica.id)
    # With no replica, as just after etcd was restored, nobody has vouched for anything.
    return Progress(bool(drains and replicas), carried, tuple(sorted(waiting_for)))


async def leave(registration: Registration, name: str, seconds: float) -> str:
    """Says why the engine is safe to stop, or raises `UserError` if that is not known."""
    registration.update(leaving=True)
    started = hopeful_at = time.monotonic()
    while True:
        try:
            records = await registration.read(f"nodes/{name}")
            progress = progress_of(name, records + await registration.read("replicas/"))
        except EtcdError as error:
            hopeful_at, obstacle = time.monotonic(), f"etcd: {error}"
        else:
            if progress.begun and not progress.waiting_for:
                return f"sessions carried: {progress.carried}"
            if progress.begun:
                hopeful_at = time.monotonic()
            elif time.monotonic() - hopeful_at > BEGIN_SECONDS:
                raise UserError(f"no router drains a node named {name}: is that their name for it?")
            obstacle = f"waiting for {', '.join(progress.waiting_for) or 'a router to begin'}"
        if time.monotonic() - started > seconds:
            raise UserError(f"{name} is not known to be safe to stop: {obstacle}")
        await asyncio.sleep(POLL_SECONDS)

"""`kvhome nodes`, `kvhome policy`, `kvhome drain` and `kvhome undrain`."""

import asyncio
import time
from urllib.parse import quote

import msgspec
from cyclopts.types import NonNegativeFloat
from rich.console import Console

from kvhome.admin.client import LOCAL, Admin
from kvhome.admin.fleet_view import DrainView, FleetView, NodeView, RatesView
from kvhome.cli.tables import Page, counted, number
from kvhome.errors import UserError
from kvhome.placement.state import PolicyName
from kvhome.scheduling.drains import DRAIN_SECONDS

POLL_SECONDS = 0.1
# etcd elects a new leader in less than this.
OUTAGE_SECONDS = 10


async def nodes(*, admin: Admin = LOCAL, json: bool = False) -> None:
    """Show the fleet, and the rates learned for each node.

    Example: `kvhome nodes --admin http://127.0.0.1:9090`

    Parameters
    ----------
    json
        Print JSON instead of a table.
    """
    fleet = await admin.call("GET", "nodes", FleetView)
    if json:
        print(msgspec.json.encode(fleet).decode())
        return
    page = Page()
    page.table(
        [
            "node",
            "state",
            "models",
            ">sessions",
            ">in flight",
            ">prefill queued",
            ">working set",
            ">capacity",
        ],
        map(_row, fleet.nodes),
    )
    if rows := [_rates_row(node, *each) for node in fleet.nodes for each in node.rates.items()]:
        page.line()
        rates = [">prefill tok/s", ">blocking", ">pool tok/s", ">pool hits", ">cache lasts"]
        page.table(["node", "model", *rates], rows)
    for model, queue in fleet.queues.items():
        waiting = f"{counted(queue.waiting, 'request')} waiting for room"
        if not queue.idle_seconds and not queue.waiting:
            waiting = "no request is held back, since none is known to gain by it"
        needs = f"Its load needs {queue.nodes_needed:.1f} nodes, and it has {queue.nodes}"
        page.line(f"{model}: {waiting}. {needs}.")
    if fleet.policy == "hash":
        page.line("Turns are placed by session hash. `kvhome policy priced` ends that.")
    if fleet.etcd_fault:
        page.line(f"This replica cannot use etcd: {fleet.etcd_fault}")
    if fleet.etcd_paused:
        page.line(f"This replica writes no sessions to etcd: {fleet.etcd_paused}")


async def policy(
    name: PolicyName | None = None, /, *, admin: Admin = LOCAL, json: bool = False
) -> None:
    """Show how turns are placed, or switch every replica at once.

    Example: `kvhome policy hash`

    Parameters
    ----------
    name
        priced weighs caches and queues. hash goes by the session alone, and so moves most
        sessions once when it is switched on.
    json
        Print JSON.
    """
    method, path = ("PUT", f"policy/{name}") if name else ("GET", "nodes")
    fleet = await admin.call(method, path, FleetView)
    print(msgspec.json.encode({"policy": fleet.policy}).decode() if json else fleet.policy)
    if name and fleet.etcd_fault:
        raise UserError(f"other replicas will switch once etcd is back: {fleet.etcd_fault}")


async def drain(
    node: str,
    /,
    *,
    wait: bool = False,
    deadline: NonNegativeFloat = DRAIN_SECONDS,
    timeout: NonNegativeFloat = 900,
    admin: Admin = LOCAL,
    json: bool = False,
) -> None:
    """Give a node no new sessions, and carry the ones it has to new homes.

    The drain lasts until `kvhome undrain`, or until the engine restarts.

    Example: `kvhome drain 10.0.0.1:8000 --wait`

    Parameters
    ----------
    node
        Its name or URL.
    wait
        Return once the node is safe to stop.
    deadline
        Seconds for which it may go on serving sessions that have not been carried yet.
    timeout
        Seconds after which `--wait` fails. The drain goes on.
    json
        Print the node as JSON.
    """
    view = await admin.call("PUT", f"{_path(node)}?deadline={deadline}", NodeView)
    if wait:
        view = await _until_drained(admin, node if node == view.name else _engine_of(view), timeout)
    if json:
        print(msgspec.json.encode(view).decode())
    elif view.state == "drained" and view.drain:
        carried, left = view.drain.carried, view.drain.left
        print(f"{view.name} is safe to stop: {carried} sessions carried, {left} left to move later")
    else:
        print(f"{view.name} is draining")


async def undrain(node: str, /, *, admin: Admin = LOCAL, json: bool = False) -> None:
    """Let a drained node take sessions again.

    Example: `kvhome undrain 10.0.0.1:8000`

    Parameters
    ----------
    node
        Its name or URL.
    json
        Print the node as JSON.
    """
    view = await admin.call("DELETE", _path(node), NodeView)
    print(msgspec.json.encode(view).decode() if json else f"{view.name} is {view.state}")


def _row(node: NodeView) -> list[str]:
    why = node.fault if node.state == node.health else f"{node.health}: {node.fault}"
    state = f"{node.state} ({why})" if node.fault else node.state
    counts = str(node.sessions), str(node.in_flight), f"{node.backlog_seconds:.1f} s"
    return [
        node.name,
        state,
        ", ".join(node.models),
        *counts,
        number(node.working_set_tokens),
        number(node.capacity_tokens),
    ]


def _rates_row(node: NodeView, model: str, rates: RatesView) -> list[str]:
    load, hits, lasts = rates.pool_tokens_per_second, rates.pool_hit_share, node.survival_seconds
    return [
        *(node.name, model, f"{rates.prefill_tokens_per_second:,.0f}", f"{rates.blocking:.0%}"),
        "-" if load is None else f"{load:,.0f}",
        "-" if hits is None else f"{hits:.0%}",
        "-" if lasts is None else f"{lasts:,.0f} s",
    ]


def _path(node: str) -> str:
    return f"nodes/{quote(node, safe='')}/drain"


async def _until_drained(admin: Admin, name: str, timeout_seconds: float) -> NodeView:
    started = in_touch_at = time.monotonic()
    with Console(stderr=True).status("") as status:
        while True:
            fleet = await admin.call("GET", "nodes", FleetView)
            ranks = [node for node in fleet.nodes if name in (node.name, _engine_of(node))]
            view = _together(name, ranks)
            if view is None or view.drain is None:
                raise UserError(f"{name} is no longer draining: it was undrained or has restarted")
            if view.state == "drained":
                return view
            now = time.monotonic()
            if not fleet.etcd_fault:
                in_touch_at = now
            elif now - in_touch_at > OUTAGE_SECONDS:
                raise UserError(f"cannot know whether {name} is drained: etcd: {fleet.etcd_fault}")
            if now - started > timeout_seconds:
                raise UserError(f"{name} is not safe to stop yet: {_progress(view.drain)}")
            status.update(_progress(view.drain))
            await asyncio.sleep(POLL_SECONDS)


def _engine_of(node: NodeView) -> str:
    return node.name if node.rank is None else node.name.rpartition("@")[0]


def _together(name: str, ranks: list[NodeView]) -> NodeView | None:
    """An engine's ranks as one node, or None unless all of them are draining."""
    drains = [rank.drain for rank in ranks if rank.drain]
    if not ranks or len(drains) < len(ranks):
        return None
    drain = DrainView(
        in_flight=sum(each.in_flight for each in drains),
        pending=sum(each.pending for each in drains),
        carried=sum(each.carried for each in drains),
        left=sum(each.left for each in drains),
        waiting_for=sorted({replica for each in drains for replica in each.waiting_for}),
    )
    slowest = min(ranks, key=lambda rank: rank.state == "drained")
    return msgspec.structs.replace(slowest, name=name, drain=drain)


def _progress(drain: DrainView) -> str:
    counts = f"{drain.carried} carried, {drain.pending} to carry, {drain.in_flight} in flight"
    return counts + (f", waiting for {', '.join(drain.waiting_for)}" if drain.waiting_for else "")

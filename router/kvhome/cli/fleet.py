"""`kvhome nodes`, `kvhome drain` and `kvhome undrain`."""

import asyncio
import time
from urllib.parse import quote

import msgspec
from cyclopts.types import NonNegativeFloat
from rich.console import Console
from rich.table import Table

from kvhome.cli.admin_client import LOCAL, Admin
from kvhome.edge.fleet_view import DrainView, FleetView, NodeView
from kvhome.errors import UserError
from kvhome.placement.rehoming import DRAIN_SECONDS

POLL_SECONDS = 0.1
# etcd elects a new leader in less than this.
OUTAGE_SECONDS = 10


async def nodes(*, admin: Admin = LOCAL, json: bool = False) -> None:
    """Show the fleet.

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
    table = Table(box=None)
    for heading in ("node", "state", "models"):
        table.add_column(heading, overflow="fold")
    for heading in ("sessions", "in flight", "queued"):
        table.add_column(heading, justify="right")
    for node in fleet.nodes:
        state = f"{node.state} ({node.fault})" if node.fault else node.state
        counts = str(node.sessions), str(node.in_flight), f"{node.backlog_seconds:.1f} s"
        table.add_row(node.name, state, ", ".join(node.models), *counts)
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(table)
    if fleet.etcd_fault:
        console.print(f"This replica cannot reach etcd: {fleet.etcd_fault}")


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
        view = await _until_drained(admin, view.name, timeout)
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


def _path(node: str) -> str:
    return f"nodes/{quote(node, safe='')}/drain"


async def _until_drained(admin: Admin, name: str, timeout_seconds: float) -> NodeView:
    started = in_touch_at = time.monotonic()
    with Console(stderr=True).status("") as status:
        while True:
            fleet = await admin.call("GET", "nodes", FleetView)
            view = next((node for node in fleet.nodes if node.name == name), None)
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


def _progress(drain: DrainView) -> str:
    counts = f"{drain.carried} carried, {drain.pending} to carry, {drain.in_flight} in flight"
    return counts + (f", waiting for {', '.join(drain.waiting_for)}" if drain.waiting_for else "")

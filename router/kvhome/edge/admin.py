"""The admin port: metrics, and JSON under /api/v1/."""

import secrets
import time
from collections.abc import Iterable

import msgspec
from aiohttp import web
from prometheus_client import CollectorRegistry
from prometheus_client.aiohttp import make_aiohttp_handler

from kvhome.cluster.link import Link
from kvhome.edge.admin_guard import add_page_policy, admin_guard
from kvhome.edge.fleet_view import FleetView, NodeView, view_node
from kvhome.edge.http_errors import shaped_errors
from kvhome.errors import Refusal
from kvhome.placement.decision import Placer
from kvhome.placement.node import Node
from kvhome.placement.rehoming import DRAIN_SECONDS


class AdminEdge:
    def __init__(
        self,
        placer: Placer,
        link: Link | None,
        metrics: CollectorRegistry,
        insights: Iterable[web.AbstractRouteDef],
        token: str | None,
    ) -> None:
        self._placer, self._state, self._link = placer, placer.state, link
        app = web.Application(middlewares=[shaped_errors, admin_guard(token)])
        app.on_response_prepare.append(add_page_policy)
        self.runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        app.add_routes(
            [
                web.get("/metrics", make_aiohttp_handler(metrics)),
                web.get("/api/v1/nodes", self._nodes),
                web.put("/api/v1/nodes/{name}/drain", self._drain),
                web.delete("/api/v1/nodes/{name}/drain", self._undrain),
                *insights,
            ]
        )

    async def _nodes(self, request: web.Request) -> web.Response:
        state = self._state
        fault = self._link.fault if self._link else None
        nodes = [self._view(node) for node in state.nodes.values()]
        return _json(FleetView(state.replica, sorted(state.replicas), fault, nodes))

    async def _drain(self, request: web.Request) -> web.Response:
        node = self._changeable(request)
        try:
            seconds = float(request.query.get("deadline", DRAIN_SECONDS))
        except ValueError:
            raise Refusal(400, "`deadline` must be a number of seconds.") from None
        if not node.draining:
            drain = secrets.randbits(63) + 1
            self._state.change_node(node, time.time(), drain=drain, drain_seconds=seconds)
        return _json(self._view(node))

    async def _undrain(self, request: web.Request) -> web.Response:
        node = self._changeable(request)
        self._state.change_node(node, time.time(), drain=0)
        return _json(self._view(node))

    def _changeable(self, request: web.Request) -> Node:
        nodes, name = self._state.nodes, request.match_info["name"]
        by_url = {node.url: node for node in nodes.values()}
        if (node := nodes.get(name) or by_url.get(name.rstrip("/"))) is None:
            raise Refusal(404, f"there is no node {name!r}; the nodes are {', '.join(nodes)}")
        if self._link and self._link.fault:
            raise Refusal(503, f"other replicas cannot be told: etcd: {self._link.fault}")
        return node

    def _view(self, node: Node) -> NodeView:
        link = self._link
        in_touch = link is None or (not link.fault and link.publisher.is_published(node.state))
        return view_node(node, self._state, in_touch, time.time())


def _json(view: msgspec.Struct) -> web.Response:
    return web.Response(body=msgspec.json.encode(view), content_type="application/json")

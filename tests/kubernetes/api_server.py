"""The part of Kubernetes' API that discovery uses. tests/real_kubernetes has the real one."""

import asyncio
import json

from aiohttp import web

from kvhome.plumbing.address import Address, listen


def pod(name, address, uid=None, ready=True, terminating=False):
    conditions = {"ready": ready and not terminating, "serving": ready, "terminating": terminating}
    reference = {"kind": "Pod", "name": name, "uid": uid or f"uid-{name}"}
    return {"addresses": [address], "conditions": conditions, "targetRef": reference}


def endpoint_slice(*pods, name="vllm-1", ports=None, family="IPv4"):
    listed = [{"name": key, "port": port} for key, port in (ports or {"": 8000}).items()]
    fields = {"addressType": family, "endpoints": list(pods) or None, "ports": listed}
    return {"metadata": {"name": name}} | fields


class ApiServer:
    def __init__(self):
        self.slices, self.asked, self.status = {}, [], 200
        self._watches = []
        # The pods' metadata by name, and the queries that have asked for pods.
        self.pods, self.asked_for_pods, self.pods_status = {}, [], 200

    def label(self, name, labels=None, uid=None):
        self.pods[name] = {"name": name, "uid": uid or f"uid-{name}", "labels": labels}

    def put(self, listing):
        kind = "MODIFIED" if listing["metadata"]["name"] in self.slices else "ADDED"
        self.slices[listing["metadata"]["name"]] = listing
        self.send({"type": kind, "object": listing})

    def delete(self, name):
        self.send({"type": "DELETED", "object": self.slices.pop(name)})

    def send(self, event):
        """To every watch. Bytes go as they are, and None ends it."""
        for watch in self._watches:
            watch.put_nowait(json.dumps(event).encode() + b"\n" if type(event) is dict else event)

    async def start(self):
        app = web.Application()
        path = "/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices"
        app.router.add_get(path, self._answer)
        app.router.add_get("/api/v1/namespaces/{namespace}/pods", self._list_pods)
        self.runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        self.url = f"http://{await listen(self.runner, Address('127.0.0.1', 0))}"

    async def _list_pods(self, request):
        assert "as=PartialObjectMetadataList" in request.headers["accept"]
        self.asked_for_pods.append(only := request.query.get("fieldSelector"))
        pods = [p for name, p in self.pods.items() if only in (None, f"metadata.name={name}")]
        listing = {"items": [{"metadata": each} for each in pods] or None}
        return web.json_response(listing, status=self.pods_status)

    async def _answer(self, request):
        self.asked.append((request.match_info["namespace"], request.query["labelSelector"]))
        if self.status != 200:
            return web.Response(status=self.status)
        if "watch" not in request.query:
            listing = {"metadata": {"resourceVersion": "7"}, "items": list(self.slices.values())}
            return web.json_response(listing)
        assert request.query["resourceVersion"] == "7"
        self._watches.append(watch := asyncio.Queue())
        reply = web.StreamResponse()
        await reply.prepare(request)
        while line := await watch.get():
            await reply.write(line)
        return reply

"""Stands in for the scheduler, the kubelet and DNS: pods are processes, and images are ignored."""

import asyncio
from contextlib import suppress

import aiohttp

from tests.real_kubernetes.pod import NODE, Pod


class Kubelet:
    def __init__(self, plane):
        self._plane = plane
        # Every pod that has ever run, by uid.
        self.pods = {}
        self.slices = []
        (plane.folder / "hosts").touch()
        (plane.folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")

    async def run(self):
        await self._plane.call("POST", "/api/v1/nodes", {"metadata": {"name": NODE}})
        async with asyncio.TaskGroup() as tasks:
            while True:
                with suppress(aiohttp.ClientError):  # the API server is down
                    await self._sync(tasks)
                await asyncio.sleep(0.5)

    def addresses(self, namespace, service):
        """Where the Service would send a new connection."""
        return [
            endpoint["addresses"][0]
            for found, endpoint in self._ready_endpoints()
            if found == f"{service}.{namespace}.svc"
        ]

    async def _sync(self, tasks):
        wanted = set()
        for manifest in (await self._plane.call("GET", "/api/v1/pods"))["items"]:
            uid = manifest["metadata"]["uid"]
            if uid not in self.pods:
                self.pods[uid] = Pod(self._plane, manifest)
                tasks.create_task(self.pods[uid].run())
            if "deletionTimestamp" not in manifest["metadata"]:
                wanted.add(uid)
        for uid in self.pods.keys() - wanted:
            self.pods[uid].deleted.set()
        listed = await self._plane.call("GET", "/apis/discovery.k8s.io/v1/endpointslices")
        self.slices = listed["items"]
        lines = ["127.0.0.1 localhost"]
        for service, endpoint in self._ready_endpoints():
            own = f"{endpoint['hostname']}.{service}" if "hostname" in endpoint else service
            lines.append(f"{endpoint['addresses'][0]} {own}")
        # In place, since it is mounted in every pod, and never empty on the way.
        with (self._plane.folder / "hosts").open("r+") as hosts:
            hosts.write("\n".join(lines).ljust(8000) + "\n")

    def _ready_endpoints(self):
        for listing in self.slices:
            metadata = listing["metadata"]
            name = metadata["labels"]["kubernetes.io/service-name"]
            for endpoint in listing["endpoints"] or []:
                if endpoint["conditions"]["ready"]:
                    yield f"{name}.{metadata['namespace']}.svc", endpoint

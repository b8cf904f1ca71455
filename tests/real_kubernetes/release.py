"""A Helm release in a namespace of its own, and conversations that run against it."""

import asyncio
import base64
import json
import random
from contextlib import asynccontextmanager
from typing import NamedTuple

import aiohttp

from harness.processes import until
from harness.programs import ROOT
from tests.real_kubernetes.control_plane import HELM, KUBECTL, PATIENCE_SECONDS
from tests.support.fleet import Conversation, words

CHART = ROOT / "deploy/helm/kvhome"
WAIT = f"--timeout={PATIENCE_SECONDS}s"


class Turn(NamedTuple):
    node: str
    prompt_tokens: int
    cached_tokens: int


class Release:
    def __init__(self, plane, kubelet, http, namespace):
        self.plane, self.kubelet, self.http, self.namespace = plane, kubelet, http, namespace
        self._token = None

    async def helm(self, *arguments, stdin=None):
        return await self.plane.run(HELM, f"--namespace={self.namespace}", *arguments, stdin=stdin)

    async def kubectl(self, *arguments, stdin=None):
        return await self.plane.run(KUBECTL, "-n", self.namespace, *arguments, stdin=stdin)

    async def deploy(self, values, *flags):
        command = "upgrade", "--install", "kvhome", CHART, "--values=-", "--wait", WAIT
        await self.helm(*command, *flags, stdin=json.dumps(values))
        await self.settled()

    async def settled(self):
        await until(lambda: not any(p.deleted.is_set() for p in self.pods()), PATIENCE_SECONDS)

    async def rolled_out(self, deployment):
        await self.kubectl("rollout", "status", f"deploy/{deployment}", WAIT)
        await asyncio.sleep(1)  # the kubelet looks twice a second
        await self.settled()

    def pods(self, component=None):
        return [
            pod
            for pod in self.kubelet.pods.values()
            if pod.namespace == self.namespace and not pod.gone
            if component in (None, pod.labels.get("app.kubernetes.io/component"))
        ]

    async def secrets(self):
        listed = await self.plane.call("GET", f"/api/v1/namespaces/{self.namespace}/secrets")
        return {
            each["metadata"]["name"]: {k: base64.b64decode(v) for k, v in each["data"].items()}
            for each in listed["items"]
            if "helm" not in each["type"]
        }

    async def metrics(self, router):
        """By sample, as Prometheus writes it."""
        if not self._token:  # kept, for when the API server is down
            self._token = (await self.secrets())["kvhome"]["KVHOME_ADMIN_TOKEN"].decode()
        headers = {"Authorization": f"Bearer {self._token}"}
        return await self.scrape(f"http://{router.address}:9090", headers)

    async def scrape(self, url, headers=None):
        async with self.http.get(f"{url}/metrics", headers=headers) as reply:
            lines = (await reply.text()).splitlines()
        samples = (line.rsplit(" ", 1) for line in lines if line and not line.startswith("#"))
        return {sample: float(value) for sample, value in samples}

    async def loaded_on_demand(self, engine):
        """Tokens that requests waited for the pool to load. They count as hits all the same."""
        samples = await self.scrape(f"http://{engine.address}:8000")
        return sum(value for name, value in samples.items() if "external_kv_transfer" in name)

    async def routers_read(self, sample, value):
        async def agree():
            await asyncio.sleep(0.2)
            seen = [(await self.metrics(pod)).get(sample) for pod in self.pods("router")]
            return set(seen) == {value}

        await until(agree, PATIENCE_SECONDS)

    async def routing_to(self, engines):
        for pod in engines:
            await self.routers_read(f'kvhome_node_up{{node="{pod.name}"}}', 1)

    @asynccontextmanager
    async def stream(self, conversation, **fields):
        """Sends the next turn through any ready router, as the Service would."""
        router = random.choice(self.kubelet.addresses(self.namespace, "kvhome"))
        usage = {"stream": True, "stream_options": {"include_usage": True}}
        body = conversation.next_body() | usage | fields
        async with self.http.post(f"http://{router}:8080{conversation.path}", json=body) as reply:
            yield reply

    async def say(self, conversation):
        async with self.stream(conversation) as reply:
            return await finish(reply)


async def finish(reply: aiohttp.ClientResponse):
    *_, last, done = (await reply.text()).strip().split("\n\n")
    assert done == "data: [DONE]"
    usage = json.loads(last.removeprefix("data: "))["usage"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return Turn(reply.headers["x-kvhome-node"], usage["prompt_tokens"], cached)


def agent():
    """A long prompt of its own and short turns, so that any lost prefix shows."""
    conversation = Conversation(turn_bytes=100)
    conversation.system = words(40_000, f"agent{conversation.number}")
    return conversation

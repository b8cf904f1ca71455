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
        # Both are kept, for when the API server is down.
        self._admin_headers, self.client_headers = None, None

    async def helm(self, *arguments, stdin=None):
        return await self.plane.run(HELM, f"--namespace={self.namespace}", *arguments, stdin=stdin)

    async def kubectl(self, *arguments, stdin=None):
        return await self.plane.run(KUBECTL, "-n", self.namespace, *arguments, stdin=stdin)

    async def deploy(self, values, *flags, chart=CHART):
        command = "upgrade", "--install", "kvhome", chart, "--values=-", "--wait", WAIT
        await self.helm(*command, *flags, stdin=json.dumps(values))
        await self.settled()
        await self.read_keys()

    async def read_keys(self):
        """With the commands that the chart's notes give."""

        async def bearer(secret, key):
            output = f"--output=jsonpath={{.data.{key}}}"
            found = await self.kubectl("get", "secret", secret, output, "--ignore-not-found")
            return {"Authorization": f"Bearer {base64.b64decode(found).decode()}"} if found else {}

        self._admin_headers = await bearer("kvhome", "KVHOME_ADMIN_TOKEN")
        self.client_headers = await bearer("kvhome-api-key", "KVHOME_API_KEY")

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
        return await self.scrape(f"http://{router.address}:9090", self._admin_headers)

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
        url = f"http://{router}:8080{conversation.path}"
        async with self.http.post(url, json=body, headers=self.client_headers) as reply:
            yield reply

    async def say(self, conversation):
        async with self.stream(conversation) as reply:
            usage = await finish(reply)
        cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
        return Turn(await self.node_of(reply), usage["prompt_tokens"], cached_tokens)

    async def node_of(self, reply):
        """Clients with keys are not told which node served them, so this asks as an operator."""
        url = reply.url.with_port(9090).with_path("/api/v1/request")
        url = url.with_query(id=reply.headers["x-request-id"])

        async def recorded():
            async with self.http.get(url, headers=self._admin_headers) as answer:
                return (await answer.json())["requests"]

        return (await until(recorded))[-1]["node"]


async def finish(reply: aiohttp.ClientResponse):
    """Reads a stream to its end, and returns its usage."""
    *_, last, done = (await reply.text()).strip().split("\n\n")
    assert done == "data: [DONE]"
    return json.loads(last.removeprefix("data: "))["usage"]


def agent():
    """A long prompt of its own and short turns, so that any lost prefix shows."""
    conversation = Conversation(turn_bytes=100)
    conversation.system = words(40_000, f"agent{conversation.number}")
    return conversation

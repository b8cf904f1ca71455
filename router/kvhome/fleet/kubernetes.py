"""Follows a Service's EndpointSlices, and offers its pods to the membership."""

import asyncio
import logging
import os
import random
from pathlib import Path
from typing import Any

import aiohttp
import msgspec
import yaml
from kubernetes_asyncio import config
from kubernetes_asyncio.client import ApiClient, Configuration, DiscoveryV1Api

from kvhome.errors import UserError
from kvhome.fleet.endpoint_slices import Metadata, Service, Slice, members
from kvhome.fleet.membership import Member, Membership

log = logging.getLogger(__name__)

OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
# A connection that died in silence is noticed only when its watch should have ended.
WATCH_SECONDS = 60
ANSWER_SECONDS = 10
RETRY_SECONDS = 1


class _Listing(msgspec.Struct):
    metadata: Metadata
    items: list[Slice]


class _Event(msgspec.Struct):
    type: str
    object: Slice


class Discovery:
    """Every watch starts from a new list and new credentials, so that neither can expire.

    One Service's slices are small, and this leaves one way to recover from everything.
    """

    def __init__(self, service: str, membership: Membership, pool_port: int | None) -> None:
        self._service, self._membership, self._pool_port = (
            Service.parse(service),
            membership,
            pool_port,
        )
        self._members: list[Member] = []
        self.ready = asyncio.Event()
        # Why the fleet may be out of date, or None while it is being watched.
        self.fault: str | None = None

    async def run(self) -> None:
        while True:
            try:
                await self._follow()
            except (UserError, aiohttp.ClientError, OSError, msgspec.DecodeError) as error:
                if isinstance(error, UserError) and not self.ready.is_set():
                    raise
                fault = str(error) or "no answer"
                if self.fault is None:
                    log.warning("cannot watch Kubernetes, so the fleet stays as it is: %s", fault)
                self.fault = fault
            await asyncio.sleep(RETRY_SECONDS * random.uniform(0.5, 1.5))

    async def _follow(self) -> None:
        client, own_namespace = await _connect()
        namespace = self._service.namespace or own_namespace
        async with client:
            async with await self._ask(client, namespace, ANSWER_SECONDS) as reply:
                listing = msgspec.json.decode(await reply.read(), type=_Listing)
            slices = {item.metadata.name: item for item in listing.items}
            self._offer(slices)
            watch = await self._ask(
                client,
                namespace,
                WATCH_SECONDS + ANSWER_SECONDS,
                watch=True,
                resource_version=listing.metadata.resource_version,
                timeout_seconds=WATCH_SECONDS,
            )
            if not slices and not self.ready.is_set():
                log.warning("no Service %s/%s has endpoints yet", namespace, self._service.name)
            if self.fault:
                log.info("watching Kubernetes again")
            self.fault = None
            self.ready.set()
            async with watch:
                await self._apply(watch, slices)

    async def _apply(self, watch: aiohttp.ClientResponse, slices: dict[str, Slice]) -> None:
        async for line in watch.content:
            event = msgspec.json.decode(line, type=_Event)
            if event.type == "ERROR":  # the version that it started from has expired
                return
            if event.type == "DELETED":
                slices.pop(event.object.metadata.name, None)
            elif event.type != "BOOKMARK":
                slices[event.object.metadata.name] = event.object
            self._offer(slices)

    def _offer(self, slices: dict[str, Slice]) -> None:
        self._members = members(slices.values(), self._service, self._pool_port, self._members)
        self._membership.offer("kubernetes", self._members)

    async def _ask(
        self, client: ApiClient, namespace: str, seconds: float, **query: Any
    ) -> aiohttp.ClientResponse:
        # The library's own models take milliseconds of the event loop for each slice.
        reply: Any = await DiscoveryV1Api(client).list_namespaced_endpoint_slice(
            namespace,
            label_selector=f"kubernetes.io/service-name={self._service.name}",
            _preload_content=False,
            _request_timeout=seconds,
            **query,
        )
        assert isinstance(reply, aiohttp.ClientResponse)
        if reply.status == 401:
            raise UserError("Kubernetes does not accept this router's credentials")
        if reply.status == 403:
            raise UserError(
                f"Kubernetes does not let this router read namespace {namespace}: give it a Role "
                "there with `list` and `watch` on `endpointslices` of `discovery.k8s.io`"
            )
        if reply.status != 200:
            raise aiohttp.ClientError(f"the API server answered {reply.status} {reply.reason}")
        return reply


async def _connect() -> tuple[ApiClient, str]:
    """A client and its default namespace. As for kubectl, KUBECONFIG wins over a pod's account."""
    settings, path = Configuration(), os.environ.get("KUBECONFIG")
    try:
        if not path and "KUBERNETES_SERVICE_HOST" in os.environ:
            config.load_incluster_config(settings)
            namespace = OWN_NAMESPACE.read_text().strip()
        else:
            loader = await config.load_kube_config(path, None, settings, persist_config=False)
            current = loader.current_context or {}
            namespace = current["context"].get("namespace") or "default"
        return ApiClient(settings), namespace
    except (config.ConfigException, OSError) as error:
        raise UserError(f"no access to Kubernetes from a pod or by KUBECONFIG: {error}") from None
    except (yaml.YAMLError, TypeError, AttributeError, KeyError):
        # The parser's own message would quote the file, which holds credentials.
        raise UserError(f"{path or '~/.kube/config'} is not a kubeconfig file") from None

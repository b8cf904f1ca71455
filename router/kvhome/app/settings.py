"""Every setting of `kvhome serve`, declared once: each is a flag, a variable and a YAML key."""

import re
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter
from cyclopts.types import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from yarl import URL

from kvhome.cluster.settings import NAME, EtcdSettings, Secret
from kvhome.engines.client import Engines
from kvhome.errors import UserError
from kvhome.fleet.membership import Member
from kvhome.plumbing.address import Address
from kvhome.plumbing.tls import TlsSettings
from kvhome.pools import Pool, PoolKind
from kvhome.pools.grpc import GrpcPool
from kvhome.pools.lmcache import LMCache
from kvhome.pools.warmup import Warmup
from kvhome.scheduling.admission import Limits

DEFAULT = Limits()


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class FleetSettings:
    node: tuple[str, ...] = ()
    """An engine, as `URL[,name=NAME][,pool=URL][,cache-tokens=N]`. Repeat it for each. `pool` is
    the HTTP address of the engine's own LMCache server. `cache-tokens` is the size of its KV cache,
    for an engine whose metrics do not say."""
    kubernetes_service: str | None = None
    """Route to the pods of this Service, as `[NAMESPACE/]NAME[:PORT_NAME]`."""
    workers: bool = False
    """Route to the engines that `kvhome worker` registers in etcd."""
    engine_key: Secret = field(default=None, repr=False)
    """The engines' API key, for model lists and pool loads. Sent for a client only in place of a
    tenant's key."""
    pool: PoolKind = "none"
    """How a prefix gets onto another node."""
    pool_port: Annotated[int | None, Parameter(show_default=False)] = None
    """The HTTP port of the LMCache server on each engine's host, for nodes with no `pool`."""

    def members(self) -> list[Member]:
        """Those that `node` names."""
        if not (self.node or self.kubernetes_service or self.workers):
            raise UserError("no engines: name at least one, as in --node http://127.0.0.1:8000")
        if self.pool_port is not None and not 0 < self.pool_port < 2**16:
            raise UserError(f"--pool-port {self.pool_port} is not a port")
        members = [self._parse_node(text) for text in self.node]
        for what in ("name", "url"):
            values = sorted(getattr(member, what) for member in members)
            if twice := [a for a, b in pairwise(values) if a == b]:
                raise UserError(f"two nodes have the {what} {twice[0]}")
        return members

    def _parse_node(self, text: str) -> Member:
        address, *extras = (part.strip() for part in text.split(","))
        options = dict(extra.partition("=")[::2] for extra in extras)
        if options.keys() - {"name", "pool", "cache-tokens"}:
            form = "URL[,name=NAME][,pool=URL][,cache-tokens=N]"
            raise UserError(f"--node {text!r} is not {form}; repeat the flag")
        if not re.fullmatch("[1-9][0-9_]{0,14}", size := options.get("cache-tokens", "1")):
            raise UserError(
                f"cache-tokens={size} is not a positive number of tokens, such as 2000000"
            )
        cache_tokens = int(size.replace("_", "")) if "cache-tokens" in options else None
        url = base_url(address)
        name = options.get("name") or str(Address(url.raw_host or "", url.port or 0))
        if not NAME.fullmatch(name):
            raise UserError(f"node name {name!r} may hold only letters, digits, dots and dashes")
        pool_url = None
        if "pool" in options:
            pool_url = str(base_url(options["pool"]))
        elif self.pool_port:
            pool_url = f"http://{Address(url.raw_host or '', self.pool_port)}"
        elif self.pool == "lmcache":
            raise UserError(f"where is LMCache for {name}? Set --pool-port, or add ,pool=URL")
        return Member(name, str(url), pool_url, cache_tokens=cache_tokens)


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Settings(TlsSettings, EtcdSettings, FleetSettings):
    listen: str = "127.0.0.1:8080"
    """For HTTP traffic."""
    grpc_listen: str = "127.0.0.1:50051"
    """For gRPC traffic."""
    picker_listen: str | None = None
    """For a gateway that asks which endpoint to use, over Envoy's `ext_proc`."""
    picker_fallback: bool = False
    """Name a second endpoint, for the gateway to retry on. Not every gateway can read a list."""
    admin_listen: str = "127.0.0.1:9090"
    """For the dashboard, metrics and the admin API."""
    admin_token: Secret = field(default=None, repr=False)
    """Guards the admin port. Required unless that is on loopback, and the same on every replica."""
    advertise_host: str | None = None
    """Where other replicas reach the admin port. By default its own host, or this machine's name
    if it listens on all."""

    session_header: tuple[str, ...] = ()
    """A header that holds a session id, tried before the known ones."""
    tenants: Path | None = None
    """A YAML file of tenants, with their API keys and caps."""
    tenant_header: str | None = None
    """A header in which a trusted gateway names the tenant, in place of keys."""
    prices: Path | None = None
    """A YAML file of prices by model. Without it no money is shown."""
    turn_log: Path | None = None
    """Append a JSON line for each turn to this file, for `kvhome report`."""
    log_level: Literal["info", "warning", "error"] = "info"
    """`info` has a line for each request."""

    max_requests: PositiveInt = DEFAULT.requests
    """Open requests on this replica. The last tenth is kept for running sessions."""
    max_wait_seconds: PositiveFloat = DEFAULT.wait_seconds
    """How long a new session may wait for room before it is refused. A running one may wait three
    times this."""
    body_memory_mb: PositiveInt = DEFAULT.body_bytes // 2**20
    """Memory for the bodies of requests that have no first token yet."""
    carry_memory_mb: NonNegativeInt = 512
    """Memory for sessions' last requests, from which a drain carries them. Only with a pool."""
    first_token_seconds: PositiveFloat = DEFAULT.first_token_seconds
    """How long an engine may take to start answering. More is allowed for the prompt's length and
    for the queue ahead of it."""
    idle_seconds: PositiveFloat = DEFAULT.idle_seconds
    """How long a stream may stall. Engines send nothing while they write some tool calls."""
    shutdown_seconds: NonNegativeFloat = 300
    """How long open streams may go on after SIGTERM."""

    config: Path | None = None
    """A YAML file with any of these settings. Flags win over variables, and those over the file."""

    def limits(self) -> Limits:
        seconds = self.max_wait_seconds, self.first_token_seconds, self.idle_seconds
        return Limits(self.max_requests, self.body_memory_mb * 2**20, *seconds)

    def pool_client(self, engines: Engines) -> Pool | None:
        match self.pool:
            case "lmcache":
                return LMCache(engines)
            case "warmup":
                return Warmup(engines)
            case "grpc":
                return GrpcPool(self.secret or "", self.cluster, self.grpc_channel_credentials())
        return None

    def check(self) -> None:
        """What no one setting shows."""
        if not (self.admin_token or Address.parse(self.admin_listen).is_loopback):
            raise UserError(f"the admin port on {self.admin_listen} needs KVHOME_ADMIN_TOKEN")
        if self.workers and not self.etcd:
            raise UserError("--workers needs --etcd, where they register")
        if self.pool == "grpc" and not self.secret:
            raise UserError("--pool grpc needs the KVHOME_SECRET that the workers have")
        if self.pool == "lmcache" and self.kubernetes_service and not self.pool_port:
            raise UserError("where is LMCache in each pod? Set --pool-port")
        for name in ("engine_key", "admin_token"):
            if not (getattr(self, name) or "").isprintable():
                raise UserError(f"--{name.replace('_', '-')} holds a line break or the like")


def base_url(text: str) -> URL:
    """People also write it without a scheme, or as the SDKs want it, ending in /v1."""
    try:
        url = URL((text if "://" in text else f"http://{text}").rstrip("/").removesuffix("/v1"))
        if url.user or url.password:
            raise UserError("a node's URL cannot hold a password: use --engine-key")
        if url.scheme in ("http", "https") and url.host and url.port and not url.query_string:
            return url
    except ValueError:
        pass
    raise UserError(f"{text!r} is not a URL such as http://127.0.0.1:8000")

"""Where an engine publishes its KV events: one source for each data-parallel rank."""

from contextlib import suppress
from typing import NamedTuple, Self

from msgspec import Struct
from yarl import URL

from kvhome.engines.client import EngineError, Engines
from kvhome.errors import UserError
from kvhome.plumbing.address import Address


class Source(NamedTuple):
    """The two endpoints as the engine was given them."""

    endpoint: str
    replay_endpoint: str | None = None
    rank: int = 0

    @classmethod
    def parse(cls, text: str, rank: int) -> Self:
        endpoint, *extras = (part.strip() for part in text.split(","))
        options = dict(extra.partition("=")[::2] for extra in extras)
        endpoints = endpoint, *options.values()
        if options.keys() - {"replay"} or not all(e[:6] in ("tcp://", "ipc://") for e in endpoints):
            raise UserError(f"--events {text!r} is not tcp://HOST:PORT[,replay=tcp://HOST:PORT]")
        return cls(endpoint, options.get("replay"), rank)

    @property
    def engine_binds(self) -> bool:
        """Given a plain address, an engine connects to it, and its subscriber has to bind."""
        return any(sign in self.endpoint for sign in ("*", "::", "0.0.0.0", "ipc://"))


class _Publisher(Struct):
    endpoint: str
    replay_endpoint: str | None = None


class _Ports(Struct):
    endpoint_host: str
    endpoint_port_base: int
    replay_endpoint_port_base: int | None = None
    dp_size: int = 1

    def source(self, rank: int) -> Source:
        host, replay = self.endpoint_host, self.replay_endpoint_port_base
        replay_endpoint = f"tcp://{host}:{replay + rank}" if replay else None
        return Source(f"tcp://{host}:{self.endpoint_port_base + rank}", replay_endpoint, rank)


class _ServerInfo(Struct):
    kv_events: _Ports | None = None


async def discover(engines: Engines, url: str) -> list[Source]:
    """Asks in vLLM's way, then in SGLang's. Empty if the engine names none."""
    with suppress(EngineError):
        ranks = await engines.read_json(f"{url}/kv_event_sources", dict[int, _Publisher])
        return [Source(p.endpoint, p.replay_endpoint, rank) for rank, p in sorted(ranks.items())]
    with suppress(EngineError):
        if ports := (await engines.read_json(f"{url}/server_info", _ServerInfo)).kv_events:
            return [ports.source(rank) for rank in range(ports.dp_size)]
    return []


def dialled(endpoint: str, engine_url: str) -> str:
    """Where to reach an endpoint that the engine has bound."""
    host, _, port = endpoint.removeprefix("tcp://").rpartition(":")
    if host in ("*", "0.0.0.0", "[::]") and port.isdecimal():
        return f"tcp://{Address(URL(engine_url).raw_host or '', int(port))}"
    return endpoint

"""The routers that the affinity benchmark compares, each set up as its manual advises."""

from collections.abc import Sequence
from dataclasses import dataclass
from secrets import token_hex

from benchmarks.routers import HOST, Kvhome, Peer, Router
from harness.processes import free_port

SESSION_ID = "x-session-id"
ROUTING_KEY = "x-smg-routing-key"
# smg diverts some requests to a worker in its first minute, and a whole run is about that long.
SMG = "--policy cache_aware --worker-warmup-secs 0"


@dataclass(frozen=True)
class Entrant:
    package: str
    setup: str = ""
    flags: str = ""
    # Where clients put a session's id, if they send one.
    id_header: str | None = None
    mesh: bool = False

    def __str__(self) -> str:
        return f"{self.package}, {self.setup}" if self.setup else self.package

    def replicas(self, count: int, engines: Sequence[str], etcd: str, pool: bool) -> list[Router]:
        if self.package == "kvhome":
            flags = [f"--etcd={etcd}", f"--cluster={token_hex(4)}"]
            flags += ["--pool=lmcache"] if pool else []
            return [Kvhome(engines, *flags) for _ in range(count)]
        ports = [free_port() for _ in range(count)]
        meshes = [_mesh(port, ports) if self.mesh else "" for port in ports]
        return [Peer(self.package, engines, *f"{self.flags} {mesh}".split()) for mesh in meshes]


def _mesh(port: int, ports: Sequence[int]) -> str:
    """With no name given, a restarted replica takes a new one, as it must to be let back in."""
    seed = [f"--mesh-peer-urls {HOST}:{other}" for other in ports if other != port][:1]
    address = f"--mesh-host {HOST} --mesh-advertise-host {HOST} --mesh-port {port}"
    return " ".join(["--enable-mesh", address, *seed])


ENTRANTS = (
    Entrant("kvhome"),
    Entrant("smg", "cache-aware", SMG),
    Entrant("smg", "cache-aware, mesh", SMG, mesh=True),
    Entrant("sglang-router", "cache-aware", "--policy cache_aware"),
    Entrant("vllm-router", "cache-aware", "--policy cache_aware"),
    Entrant("kvhome", id_header=SESSION_ID),
    Entrant("smg", "sticky", f"{SMG} --sticky-sessions", ROUTING_KEY),
    Entrant("smg", "hash", "--policy consistent_hashing", ROUTING_KEY),
    Entrant("sglang-router", "manual", "--policy manual --assignment-mode min_group", ROUTING_KEY),
    Entrant("vllm-router", "hash", "--policy consistent_hash", SESSION_ID),
)

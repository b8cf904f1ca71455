"""Every setting of `kvhome serve`, declared once: each is a flag, a variable and a YAML key."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

import grpc
from cyclopts import Parameter
from cyclopts.types import NonNegativeFloat, NonNegativeInt
from yarl import URL

from kvhome.address import Address
from kvhome.cluster.etcd import Access
from kvhome.errors import UserError
from kvhome.placement.node import Node

# Names go into headers, URLs and etcd's keys.
NAME = re.compile(r"[\w.:\[\]-]{1,200}", re.ASCII)

Secret = Annotated[str | None, Parameter(show_default=False)]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Settings:
    node: tuple[str, ...] = ()
    """An engine, as `URL[,name=NAME][,pool=URL]`. Repeat it for each. `pool` is the HTTP address
    of the engine's own LMCache server."""
    engine_key: Secret = field(default=None, repr=False)
    """The engines' API key, for model lists and pool loads. Never sent for a client."""
    session_header: tuple[str, ...] = ()
    """A header that holds a session id, tried before the known ones."""

    pool: Literal["none", "lmcache", "warmup"] = "none"
    """How a prefix gets onto another node."""
    pool_port: Annotated[int | None, Parameter(show_default=False)] = None
    """The HTTP port of the LMCache server on each engine's host, for nodes with no `pool`."""
    carry_memory_mb: NonNegativeInt = 512
    """Memory for sessions' last requests, from which a drain carries them. Only with a pool."""

    etcd: str | None = None
    """`HOST:PORT[,...]`, with `https://` for TLS. Without it the state stays in this process."""
    cluster: str = "default"
    """Keeps fleets that share an etcd apart."""
    secret: Secret = field(default=None, repr=False)
    """Keys the hashes. Required with etcd, and the same on every replica."""
    etcd_user: str | None = None
    """A user who may read and write keys under `/kvhome/`."""
    etcd_password: Secret = field(default=None, repr=False)
    """That user's password."""
    etcd_ca: Path | None = None
    """The authority that signed etcd's certificate. Turns TLS on."""
    etcd_cert: Path | None = None
    """A client certificate for etcd."""
    etcd_key: Path | None = None
    """That certificate's private key."""

    listen: str = "127.0.0.1:8080"
    """For HTTP traffic."""
    grpc_listen: str = "127.0.0.1:50051"
    """For gRPC traffic."""
    admin_listen: str = "127.0.0.1:9090"
    """For metrics and the admin API."""
    shutdown_seconds: NonNegativeFloat = 300
    """How long open streams may go on after SIGTERM."""

    config: Path | None = None
    """A YAML file with any of these settings. Flags win over variables, and those over the file."""

    def nodes(self) -> list[Node]:
        if not self.node:
            raise UserError("no engines: name at least one, as in --node http://127.0.0.1:8000")
        nodes = [self._parse_node(text) for text in self.node]
        names = [node.name for node in nodes]
        if twice := [name for name in names if names.count(name) > 1]:
            raise UserError(f"two nodes are named {twice[0]}")
        return nodes

    def etcd_access(self) -> Access | None:
        if not self.etcd:
            return None
        if not self.secret:
            raise UserError(
                "--etcd needs KVHOME_SECRET, such as the output of `openssl rand -hex 32`"
            )
        if not NAME.fullmatch(self.cluster):
            raise UserError("--cluster may hold only letters, digits, dots and dashes")
        if bool(self.etcd_cert) != bool(self.etcd_key):
            raise UserError("--etcd-cert and --etcd-key go together")
        endpoints = [
            str(Address.parse(re.sub(r"^https?://|/$", "", endpoint.strip())))
            for endpoint in self.etcd.split(",")
        ]
        files = self.etcd_ca, self.etcd_key, self.etcd_cert
        tls = None
        if any(files) or "https://" in self.etcd:
            tls = grpc.ssl_channel_credentials(*map(_read, files))
        return Access(endpoints, self.etcd_user, self.etcd_password or "", tls)

    def _parse_node(self, text: str) -> Node:
        address, *extras = (part.strip() for part in text.split(","))
        options = dict(extra.partition("=")[::2] for extra in extras)
        if options.keys() - {"name", "pool"}:
            raise UserError(f"--node {text!r} is not URL[,name=NAME][,pool=URL]; repeat the flag")
        url = _base_url(address)
        name = options.get("name") or str(Address(url.raw_host or "", url.port or 0))
        if not NAME.fullmatch(name):
            raise UserError(f"node name {name!r} may hold only letters, digits, dots and dashes")
        pool_url = None
        if "pool" in options:
            pool_url = str(_base_url(options["pool"]))
        elif self.pool_port:
            pool_url = f"http://{Address(url.raw_host or '', self.pool_port)}"
        elif self.pool == "lmcache":
            raise UserError(f"where is LMCache for {name}? Set --pool-port, or add ,pool=URL")
        return Node(name, str(url), pool_url)


def _base_url(text: str) -> URL:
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


def _read(path: Path | None) -> bytes | None:
    try:
        return path.read_bytes() if path else None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None

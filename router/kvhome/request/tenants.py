"""Who a request is from. Each tenant has hashes of its own here, and blocks of its own there."""

from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from kvhome.errors import Refusal, UserError
from kvhome.plumbing.yaml_file import convert, load_yaml
from kvhome.prompt.fingerprint import Key
from kvhome.prompt.rewrites import OptionalRewrite, Rewrites
from kvhome.scheduling.tenant import Tenant

CREDENTIALS = ("authorization", "x-api-key")
MAX_NAME_CHARACTERS = 200
# Remembered so that a client's session id can be looked up without naming its tenant.
MAX_SEEN = 1000
# Of a key's SHA-256, in hex. That tells a tenant's keys apart, and gives none away.
KEY_ID_CHARACTERS = 8
# One value may stand for a list of it.
LISTS = ("keys", "models", "rewrite", "volatile-line")

_Limit = Annotated[int, msgspec.Meta(ge=1, le=10**12)]


class _Entry(msgspec.Struct, forbid_unknown_fields=True, rename="kebab"):
    keys: list[Annotated[str, msgspec.Meta(pattern=r"^[!-~]+$")]] = []
    max_requests: Annotated[int, msgspec.Meta(ge=1)] | None = None
    weight: Annotated[float, msgspec.Meta(ge=0.001, le=1e6)] = 1.0
    priority: Literal["interactive", "batch"] = "interactive"
    requests_per_minute: _Limit | None = None
    tokens_per_minute: _Limit | None = None
    models: Annotated[list[str], msgspec.Meta(min_length=1)] | None = None
    rewrite: list[OptionalRewrite] | None = None
    volatile_line: list[str] | None = None

    def per_minute(self) -> dict[str, int]:
        limits = {"requests": self.requests_per_minute, "tokens": self.tokens_per_minute}
        return {unit: limit for unit, limit in limits.items() if limit}


class Tenants:
    """Told apart by API keys, or by a header from a trusted gateway, or not at all."""

    def __init__(
        self,
        key: Key,
        path: Path | None,
        header: str | None,
        engine_key: str | None,
        rewrites: Rewrites = Rewrites(),  # noqa: B008
    ) -> None:
        """`rewrites` are for tenants that choose none of their own."""
        self._nobody = Tenant("", key, rewrites=rewrites)
        self._key, self._header = key, header.lower() if header else None
        self._engine_headers = {"authorization": f"Bearer {engine_key}"} if engine_key else {}
        self._by_name: dict[str, Tenant] = {}
        self._seen: dict[str, None] = {}
        # By the key's digest, so that the time a look-up takes says nothing of a key.
        self._by_key: dict[bytes, Tenant] = {}
        for name, entry in _load(path).items() if path else ():
            if bool(entry.keys) == bool(header):
                fault = "has keys, but --tenant-header is set" if header else "has no keys"
                raise UserError(f"{path}: tenant {name!r} {fault}")
            try:
                own_rewrites = rewrites.choosing(entry.rewrite, entry.volatile_line)
            except UserError as error:
                raise UserError(f"{path}: tenant {name!r}: {error}") from None
            tenant = self._by_name[name] = self.named(name)._replace(
                max_requests=entry.max_requests,
                weight=entry.weight,
                batch=entry.priority == "batch",
                per_minute=entry.per_minute(),
                models=tuple(entry.models or ()),
                rewrites=own_rewrites,
            )
            for digest in map(_digest, entry.keys):
                with_key = tenant._replace(key_id=digest.hex()[:KEY_ID_CHARACTERS])
                if self._by_key.setdefault(digest, with_key).name != name:
                    raise UserError(f"{path}: tenant {name!r} has a key of another tenant")

    def known(self) -> list[Tenant]:
        """Those in the file, and those that the header has named lately."""
        return [self.named(name) for name in {*self._by_name, *self._seen} or [""]]

    def named(self, name: str) -> Tenant:
        key = self._key.within("tenant", name) if name else self._key
        return self._by_name.get(name) or self._nobody._replace(name=name, key=key)

    def identify(self, headers: Mapping[str, str]) -> Tenant:
        if self._header:
            name = headers.get(self._header, "")
            if not (0 < len(name) <= MAX_NAME_CHARACTERS and name.isprintable()):
                raise Refusal(401, f"The {self._header} header must name a tenant.")
            self._seen[name] = self._seen.pop(name, None)
            if len(self._seen) > MAX_SEEN:
                del self._seen[next(iter(self._seen))]
            return self.named(name)
        if not self._by_key:
            return self._nobody
        bearer = headers.get("authorization", "").partition(" ")[2].strip()
        for api_key in (bearer, headers.get("x-api-key", "")):
            if tenant := self._by_key.get(_digest(api_key)):
                return tenant
        raise Refusal(401, "The API key is missing or wrong.")

    def for_engines(self, headers: dict[str, str]) -> dict[str, str]:
        """A tenant's key is for the router alone. The engine gets the router's in its place."""
        if not self._by_key:
            return headers
        return {k: v for k, v in headers.items() if k not in CREDENTIALS} | self._engine_headers


def _load(path: Path) -> dict[str, _Entry]:
    named = load_yaml(path, dict[Annotated[str, msgspec.Meta(min_length=1)], Any] | None)
    if not named:
        raise UserError(f"{path} names no tenants")
    return {name: _entry(written, f"{path}: tenant {name!r}") for name, written in named.items()}


def _entry(written: Any, where: str) -> _Entry:
    fields = convert(written, dict[str, Any] | None, where) or {}
    given = {name.replace("_", "-"): value for name, value in fields.items()}
    given |= {name: [given[name]] for name in LISTS if isinstance(given.get(name), str)}
    entry: _Entry = convert(given, _Entry, where)
    return entry


def _digest(api_key: str) -> bytes:
    return sha256(api_key.encode(errors="surrogateescape")).digest()

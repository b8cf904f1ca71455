"""Who a request is from. Each tenant has hashes of its own here, and blocks of its own there."""

from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from kvhome.errors import Refusal, UserError
from kvhome.plumbing.yaml_file import convert, load_yaml
from kvhome.prompt.fingerprint import Key
from kvhome.scheduling.request import Tenant

CREDENTIALS = ("authorization", "x-api-key")
MAX_NAME_CHARACTERS = 200
# Remembered so that a client's session id can be looked up without naming its tenant.
MAX_SEEN = 1000


class _Entry(msgspec.Struct, forbid_unknown_fields=True, rename="kebab"):
    keys: list[Annotated[str, msgspec.Meta(pattern=r"^[!-~]+$")]] = []
    max_requests: Annotated[int, msgspec.Meta(ge=1)] | None = None
    weight: Annotated[float, msgspec.Meta(ge=0.001, le=1e6)] = 1.0
    priority: Literal["interactive", "batch"] = "interactive"


class Tenants:
    """Told apart by API keys, or by a header from a trusted gateway, or not at all."""

    def __init__(
        self, key: Key, path: Path | None, header: str | None, engine_key: str | None
    ) -> None:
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
            tenant = self._by_name[name] = self.named(name)._replace(
                max_requests=entry.max_requests,
                weight=entry.weight,
                batch=entry.priority == "batch",
            )
            for api_key in entry.keys:
                if self._by_key.setdefault(_digest(api_key), tenant) is not tenant:
                    raise UserError(f"{path}: tenant {name!r} has a key of another tenant")

    def known(self) -> list[Tenant]:
        """Those in the file, and those that the header has named lately."""
        return [self.named(name) for name in {*self._by_name, *self._seen} or [""]]

    def named(self, name: str) -> Tenant:
        key = self._key.within("tenant", name) if name else self._key
        return self._by_name.get(name) or Tenant(name, key)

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
            return Tenant("", self._key)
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
    given = convert(written, dict[str, Any] | None, where) or {}
    if isinstance(given.get("keys"), str):
        given["keys"] = [given["keys"]]
    entry: _Entry = convert({k.replace("_", "-"): v for k, v in given.items()}, _Entry, where)
    return entry


def _digest(api_key: str) -> bytes:
    return sha256(api_key.encode(errors="surrogateescape")).digest()

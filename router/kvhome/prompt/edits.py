"""The edits that the router makes to a body. Any other body reaches the engine byte for byte.

They set a tenant's `cache_salt`, set the `model` to the name that one node knows it by, and remove
fields that would control the engine.
"""

from collections.abc import Collection, Mapping

import msgspec

from kvhome.prompt.fingerprint import Key


def tenant_salt(own_salt: str | None, key: Key) -> str:
    """Engines mix it into the hash of every block, so that tenants share none."""
    return key.within("salt", own_salt or "").state.hex()


def with_field(data: bytes, name: str, value: str) -> bytes:
    """For a field that is absent or null. It goes last, since of two equal keys the last counts."""
    end = data.rindex(b"}")
    comma = b"," if data.find(b'"', 0, end) >= 0 else b""
    return b"".join([memoryview(data)[:end], comma, msgspec.json.encode({name: value})[1:]])


def edited(data: bytes, changed: Mapping[str, str], removed: Collection[str] = ()) -> bytes:
    """The other fields' values keep their bytes."""
    fields = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
    return msgspec.json.encode({k: v for k, v in fields.items() if k not in removed} | {**changed})

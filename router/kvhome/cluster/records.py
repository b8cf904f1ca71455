"""Records as etcd's keys and values. protos/kvhome/v1/state.proto describes the format."""

from urllib.parse import quote, unquote

from google.protobuf.message import DecodeError

from kvhome.placement.branches import is_whole
from kvhome.placement.state import Record
from kvhome.v1.state_pb2 import (
    Branch,
    Eviction,
    Learned,
    NodeState,
    Policy,
    Prefix,
    Replica,
    StoredResponse,
    Worker,
)

VERSION_BYTES = 8
# Holds a hash made with the cluster's secret, so that a replica with another one can tell.
SECRET_KEY = "secret-check"
KINDS: dict[str, type[Record]] = {
    "branches": Branch,
    "prefixes": Prefix,
    "responses": StoredResponse,
    "evictions": Eviction,
    "rates": Learned,
    "policy": Policy,
    "workers": Worker,
    "nodes": NodeState,
    "replicas": Replica,
}
# etcd counts all the keys of a range for each page of it, so long ranges are read in parts.
SPLITS = [f"{kind}/{n:02x}" for kind in ("branches", "prefixes") for n in range(0, 256, 2)]


def key_of(record: Record) -> str:
    """Relative to the cluster's root."""
    match record:
        case Branch():
            return f"branches/{record.session:016x}/{record.branch:016x}"
        case Prefix():
            return f"prefixes/{record.hash:016x}/{record.node}"
        case StoredResponse():
            return f"responses/{record.hash:016x}"
        case Eviction():
            return f"evictions/{record.session:016x}/{record.branch:016x}/{record.node}"
        case Learned():
            return f"rates/{quote(record.model, safe='')}/{record.node}"
        case Policy():
            return "policy"
        case Worker():
            return f"workers/{record.name}"
        case NodeState():
            return f"nodes/{record.name}"
        case Replica():
            return f"replicas/{record.id}"


def named_by(key: str) -> Record:
    """An empty record with this key. Raises ValueError for a key that is not one of ours."""
    kind, _, name = key.partition("/")
    first, _, second = name.partition("/")
    match kind:
        case "branches":
            return Branch(session=int(first, 16), branch=int(second, 16))
        case "prefixes":
            return Prefix(hash=int(first, 16), node=second)
        case "responses":
            return StoredResponse(hash=int(name, 16))
        case "evictions":
            branch, _, node = second.partition("/")
            return Eviction(session=int(first, 16), branch=int(branch, 16), node=node)
        case "rates":
            return Learned(model=unquote(first), node=second)
        case "policy":
            return Policy()
        case "workers":
            return Worker(name=name)
        case "nodes":
            return NodeState(name=name)
        case "replicas":
            return Replica(id=name)
    raise ValueError("unknown kind of record")


def encode(record: Record) -> bytes:
    return record.version.to_bytes(VERSION_BYTES) + record.SerializeToString()


def version(value: bytes) -> int:
    return int.from_bytes(value[:VERSION_BYTES])


def decode(key: str, value: bytes) -> Record:
    """Raises ValueError for anything that this release cannot use."""
    try:
        record = KINDS[key.partition("/")[0]].FromString(value[VERSION_BYTES:])
    except (KeyError, DecodeError):
        raise ValueError("not a record") from None
    if key_of(record) != key or (isinstance(record, Branch) and not is_whole(record)):
        raise ValueError("not a whole record")
    if not isinstance(record, Branch):
        return record
    kept = Branch()
    kept.CopyFrom(record)  # parsing leaves it with twice the memory that it needs
    return kept

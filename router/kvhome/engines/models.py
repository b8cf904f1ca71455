"""The models that an engine lists, and the least that it can be asked of one."""

from typing import Any

import msgspec

from kvhome.engines.client import Engines
from kvhome.engines.connections import EngineError
from kvhome.engines.reading import ReplyReader
from kvhome.placement.node import Node
from kvhome.prompt.api import Api

# The entries of /v1/models, by id.
Models = dict[str, dict[str, Any]]

_HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
PROBES: dict[str, dict[str, object]] = {
    Api.CHAT.path: _HELLO,
    Api.MESSAGES.path: _HELLO,
    Api.COMPLETIONS.path: {"prompt": "Hello", "max_tokens": 1},
    Api.RESPONSES.path: {"input": "Hello", "max_output_tokens": 16, "store": False},
    "/v1/embeddings": {"input": "Hello"},
}


class _Listing(msgspec.Struct):
    data: list[dict[str, Any]]


async def list_models(engines: Engines, url: str) -> Models:
    """`max_model_len` is a positive number or None, and an adapter has that of its parent."""
    listing = await engines.read_json(f"{url}/v1/models", _Listing)
    models = {str(model["id"]): model for model in listing.data if "id" in model}
    for model in models.values():
        stated = model.get("max_model_len") or models.get(str(model.get("parent")), {}).get(
            "max_model_len"
        )
        model["max_model_len"] = stated if type(stated) is int and stated > 0 else None
    return models


async def probe(engines: Engines, node: Node, path: str) -> None:
    """Asks for one token, on this path if it can. Raises `EngineError` unless it comes."""
    path = path if path in PROBES else Api.COMPLETIONS.path
    body = msgspec.json.encode({"model": next(iter(node.models or ()), "")} | PROBES[path])
    reader = ReplyReader(streamed=False)
    reader.feed(await engines.read(node.url + path, body, node=node))
    reader.finish()
    if reader.fault:
        raise EngineError("its answer is an error", fault=reader.fault)

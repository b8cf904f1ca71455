"""What each way of handing KV from a prefill node to a decode node puts in the two requests."""

import secrets

import msgspec
from yarl import URL

from kvhome.engines.connections import EngineError
from kvhome.placement.node import Node
from kvhome.prompt.api import Api

# What would store a response, multiply the work, or clash with a limit of one token.
NOT_REPEATED = (
    *("store", "background", "n", "best_of", "use_beam_search", "min_tokens"),
    *("max_completion_tokens", "request_id", "echo", "prompt_logprobs"),
)
NIXL_FIELD = "kv_transfer_params"
HOLD_FOR_DECODE = {"do_remote_decode": True, "do_remote_prefill": False}
DEFAULT_BOOTSTRAP_PORT = 8998


class _PrefillReply(msgspec.Struct):
    kv_transfer_params: msgspec.Raw = msgspec.Raw()


def prefill_body(api: Api, body: bytes, holds_blocks: bool) -> bytes:
    """The same prompt, for one token that nobody reads."""
    given = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
    dropped = (*NOT_REPEATED, "stream_options")
    fields: dict[str, object] = {name: raw for name, raw in given.items() if name not in dropped}
    limit = {"max_output_tokens": 1, "store": False} if api is Api.RESPONSES else {"max_tokens": 1}
    # Only with this does vLLM take a limit below the thinking budget. A pool ignores it.
    if holds_blocks or (api is Api.MESSAGES and "thinking" in given):
        fields[NIXL_FIELD] = HOLD_FOR_DECODE
    return msgspec.json.encode(fields | limit | {"stream": False})


def nixl_fields(prefill_reply: bytes) -> dict[str, object]:
    """Where the blocks are. It names hosts, is opaque to us, and is good for one use."""
    try:
        where = msgspec.json.decode(prefill_reply, type=_PrefillReply).kv_transfer_params
    except (msgspec.DecodeError, RecursionError):
        raise EngineError("its answer is not JSON") from None
    if not bytes(where).startswith(b"{"):
        raise EngineError("it handed nothing off: give it the NixlConnector")
    return {NIXL_FIELD: where}


def nixl_release(fields: dict[str, object]) -> bytes:
    """For any other engine's /v1/completions. In refusing it, that one has the blocks freed."""
    return msgspec.json.encode({"model": f"none-{secrets.token_hex(4)}", "prompt": "x"} | fields)


def sglang_fields(prefill: Node, ranks: int) -> dict[str, object]:
    """For both legs, which meet in the room. Its number also picks the prefill node's rank."""
    room = secrets.randbits(62) // ranks * ranks + (prefill.rank_in_requests or 0)
    return {
        "bootstrap_host": URL(prefill.url).host,
        "bootstrap_port": prefill.bootstrap_port or DEFAULT_BOOTSTRAP_PORT,
        "bootstrap_room": room,
    }

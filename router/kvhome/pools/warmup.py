"""Loads a prefix by sending the prompt again. The engine pulls from whatever pool it has."""

import msgspec

from kvhome.engines.client import EngineError, Engines
from kvhome.engines.handoff import NOT_REPEATED
from kvhome.engines.reading import ReplyReader
from kvhome.placement.node import Node
from kvhome.prompt.api import Api, Call


def warmup_body(call: Call) -> bytes:
    fields = msgspec.json.decode(call.body, type=dict[str, msgspec.Raw])
    body: dict[str, object] = {k: v for k, v in fields.items() if k not in NOT_REPEATED}
    body["stream"] = True
    if call.api is Api.RESPONSES:
        body["store"] = False
    elif "thinking" not in body or call.api is not Api.MESSAGES:  # the limit must exceed the budget
        body["max_tokens"] = 1
    return msgspec.json.encode(body)


class Warmup:
    def __init__(self, engines: Engines) -> None:
        self._engines = engines

    async def load(self, node: Node, call: Call) -> float:
        reader = ReplyReader(streamed=True)
        url = node.url + call.api.path
        with await self._engines.ask(url, warmup_body(call), node=node) as reply:
            while chunk := await reply.read():
                reader.feed(chunk)
                if reader.has_output:
                    return 1.0
        raise EngineError("the warm-up ended with no token")

    async def hint(self, node: Node, call: Call) -> None:
        """The request itself is the load. A second one would compute the new tokens twice."""

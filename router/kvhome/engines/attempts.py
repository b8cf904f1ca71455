"""When a request that got no reply may be tried on another node."""

from collections.abc import Iterator
from contextlib import contextmanager

from kvhome.engines.client import EngineError, Unreachable
from kvhome.engines.health import take_out
from kvhome.errors import Refusal
from kvhome.placement.node import Node

# A request that an engine took and never answered may be what killed it.
MAX_UNANSWERED = 2


class Attempts:
    def __init__(self) -> None:
        self.tried: list[Node] = []
        # Once a reply has begun, part of it may have reached the client.
        self.answered = False
        self._unanswered = 0

    @contextmanager
    def on(self, node: Node) -> Iterator[None]:
        """Swallows a failure that leaves the request free to go elsewhere."""
        self.tried.append(node)
        try:
            yield
        except Unreachable as error:
            take_out(node, str(error))
        except EngineError as error:
            self._unanswered += 1
            if self.answered or self._unanswered >= MAX_UNANSWERED:
                raise Refusal(502, f"Node {node.name} failed: {error}.") from None

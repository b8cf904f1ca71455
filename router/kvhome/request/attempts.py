"""When a request may be tried again. Never once a byte of its reply has gone to the client."""

import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, TypeVar

from kvhome.engines.connections import EngineError, Stale, Unreachable
from kvhome.errors import Refusal
from kvhome.fleet.checks import HealthChecks
from kvhome.placement.node import Node
from kvhome.plumbing import clock
from kvhome.request.watchdog import TimedOut
from kvhome.scheduling.quarantine import PromptQuarantine

log = logging.getLogger(__name__)

# A request that an engine took and never answered may be what killed it.
MAX_FAILURES = 2
# When many nodes fail, retries add a fifth to the load, once a dead node's whole queue has gone.
RETRIES_PER_REQUEST = 0.2
MAX_SAVED_RETRIES = 500

T = TypeVar("T")


@dataclass
class Failover:
    """What all requests' attempts share."""

    health: HealthChecks
    suspects: PromptQuarantine
    saved_retries: float = MAX_SAVED_RETRIES
    retries: int = 0


def refusal_for(node: Node, error: EngineError) -> Refusal:
    return Refusal(
        504 if isinstance(error, TimedOut) else 502, f"Node {node.name} failed: {error}."
    )


class Attempts(Generic[T]):
    _choice: T

    def __init__(
        self,
        failover: Failover,
        choose: Callable[[Collection[Node]], T],
        request_id: str,
        prompt: int = 0,
    ) -> None:
        """`choose` is given the nodes already tried, and raises `Refusal` if none is left."""
        if prompt and failover.suspects.is_barred(prompt, clock.now()):
            raise Refusal(422, "Two engines have died on this prompt, so it is refused for now.")
        saved = failover.saved_retries + RETRIES_PER_REQUEST
        failover.saved_retries = min(MAX_SAVED_RETRIES, saved)
        self._failover, self._choose, self._prompt = failover, choose, prompt
        self._facts = {"request_id": request_id}
        self.answered = False
        self._tried: list[Node] = []
        self._failures: list[Refusal] = []
        self._stale_on: Node | None = None

    @property
    def may_reuse_connection(self) -> bool:
        return self._stale_on is None

    def choose(self) -> T:
        """After a stale connection it is the same node again, which may yet prove to have died."""
        if self._stale_on is None or self._stale_on in self._tried:
            try:
                self._choice = self._choose(self._tried)
            except Refusal as refusal:
                raise (self._failures[-1] if self._failures else refusal) from None
        return self._choice

    @contextmanager
    def on(self, node: Node) -> Iterator[None]:
        """Swallows a failure that leaves the request free to go again."""
        try:
            yield
        except Stale:
            self._stale_on = node
        except EngineError as error:
            log.warning("node %s failed: %s", node.name, error, extra=self._facts)
            self._tried.append(node)
            unreachable = isinstance(error, Unreachable)
            # If its connection had only just ended, it died with the request and was not just down.
            had_request = not unreachable or node is self._stale_on
            if had_request:
                self.blame(node)
            if unreachable:
                self._failover.health.take_out(node, str(error))
            if had_request:
                self._spend_retry(refusal_for(node, error))

    def judge(self, node: Node, status: int) -> None:
        """Takes the reply, unless it is the node's own error and another node can be tried."""
        if status >= 500 and self._may_retry and self._has_other_than(node):
            raise EngineError(f"it answered {status}")
        if status >= 500:
            self.blame(node)
        self.answered = True

    def blame(self, node: Node) -> None:
        """Either the node or the prompt is at fault. Each is judged by what it does next."""
        self._failover.health.failed(node)
        if self._prompt:
            self._failover.suspects.failed(self._prompt, node, clock.now())

    def acquit(self, node: Node) -> None:
        """The node has computed the prompt."""
        self._failover.suspects.clear(self._prompt)
        self._prompt = 0
        self._failover.health.succeeded(node)

    @property
    def _may_retry(self) -> bool:
        in_budget = self._failover.saved_retries >= 1
        return in_budget and not self.answered and len(self._failures) + 1 < MAX_FAILURES

    def _spend_retry(self, failure: Refusal) -> None:
        if not self._may_retry:
            raise failure from None
        self._failures.append(failure)
        self._failover.retries += 1
        self._failover.saved_retries -= 1

    def _has_other_than(self, node: Node) -> bool:
        try:
            self._choose([*self._tried, node])
        except Refusal:
            return False
        return True

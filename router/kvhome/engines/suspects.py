"""Prompts that engines have died on. Clients retry, so one such prompt could kill a whole fleet."""

from collections import deque

from kvhome.placement.node import Node
from kvhome.placement.state import SharedState

# One death may be chance.
DEATHS_ALLOWED = 2
# Longer than clients go on retrying.
REMEMBER_SECONDS = 300
# vLLM answers open requests with an error, and then exits. Health checks see that within this.
DYING_SECONDS = 10
# They are written in this replica's record, for the other replicas to count too.
MAX_SUSPECTS = 128


class Suspects:
    def __init__(self, state: SharedState) -> None:
        self._state = state
        self._deaths: deque[tuple[float, int]] = deque(maxlen=MAX_SUSPECTS)
        self._errors: deque[tuple[float, int, Node]] = deque(maxlen=MAX_SUSPECTS)

    def is_barred(self, prompt: int) -> bool:
        lists = [each.suspects for each in self._state.replicas.values() if each.suspects]
        return sum(list(each).count(prompt) for each in lists) >= DEATHS_ALLOWED

    def died(self, prompt: int, now: float) -> None:
        self._deaths.append((now, prompt))
        self._publish(now)

    def failed(self, prompt: int, node: Node, now: float) -> None:
        """It counts as a death if the node goes down next."""
        if node.fault is None:
            self._errors.append((now, prompt, node))

    def review(self, now: float) -> None:
        for error in list(self._errors):
            at, prompt, node = error
            if node.fault or now - at > DYING_SECONDS:
                self._errors.remove(error)
            if node.fault:
                self._deaths.append((now, prompt))
        while self._deaths and now - self._deaths[0][0] > REMEMBER_SECONDS:
            self._deaths.popleft()
        self._publish(now)

    def _publish(self, now: float) -> None:
        prompts = [prompt for _, prompt in self._deaths]
        published = self._state.replicas.get(self._state.replica)
        if prompts != (list(published.suspects) if published else []):
            own = self._state.own_replica()
            own.suspects[:] = prompts
            self._state.write(own, now)

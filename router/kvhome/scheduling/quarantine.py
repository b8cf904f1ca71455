"""Prompts that engines have died on. Clients retry, so one such prompt could kill a whole fleet."""

from xxhash import xxh32_intdigest

from kvhome.placement.node import Node
from kvhome.placement.state import FleetState

# One death may be chance.
DEATHS_ALLOWED = 2
# Longer than clients go on retrying.
REMEMBER_SECONDS = 300
# vLLM answers open requests with an error, and then exits. Health checks see that within this.
DYING_SECONDS = 10
# They are written in this replica's record, for the other replicas to count too.
MAX_SUSPECTS = 128
# A death is named by the prompt's hash with these last bits of it standing for the engine. So one
# death counts once, however many requests and replicas met it.
ENGINE_BITS = 16


class PromptQuarantine:
    def __init__(self, state: FleetState) -> None:
        self._state = state
        # By name, oldest first, each with its time.
        self._deaths: dict[int, float] = {}
        self._failures: dict[int, tuple[float, Node]] = {}

    def is_barred(self, prompt: int, now: float) -> bool:
        if self._failures:
            self.review(now)
        deaths = {name for each in self._state.store.replicas.values() for name in each.suspects}
        return sum(_is_of(prompt, name) for name in deaths) >= DEATHS_ALLOWED

    def failed(self, prompt: int, node: Node, now: float) -> None:
        """It counts as a death if the node goes down next."""
        if node.fault is None and len(self._failures) < MAX_SUSPECTS:
            engine = xxh32_intdigest(node.url.encode(), node.state.epoch) % 2**ENGINE_BITS
            self._failures[prompt >> ENGINE_BITS << ENGINE_BITS | engine] = now, node

    def clear(self, prompt: int) -> None:
        """An engine has computed it."""
        for kept in (self._deaths, self._failures):
            for name in [name for name in kept if _is_of(prompt, name)]:
                del kept[name]

    def review(self, now: float) -> None:
        for name, (at, node) in list(self._failures.items()):
            if node.fault:
                self._deaths[name] = now
            if node.fault or now - at > DYING_SECONDS:
                del self._failures[name]
        latest = list(self._deaths.items())[-MAX_SUSPECTS:]
        self._deaths = {name: at for name, at in latest if now - at < REMEMBER_SECONDS}

        published = self._state.store.replicas.get(self._state.replica)
        if list(self._deaths) != (list(published.suspects) if published else []):
            own = self._state.own_replica()
            own.suspects[:] = list(self._deaths)
            self._state.store.write(own, now)


def _is_of(prompt: int, name: int) -> bool:
    return prompt >> ENGINE_BITS == name >> ENGINE_BITS

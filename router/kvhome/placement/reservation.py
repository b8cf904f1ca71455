"""A decision acted on: the load that it holds, and what its outcome writes and teaches."""

from kvhome.placement.branches import describe
from kvhome.placement.decision import Decision, Placer
from kvhome.placement.learning import Timing, learn_from
from kvhome.placement.ledger import Work
from kvhome.placement.prefix_match import ANCHOR_REFRESH_SECONDS, anchors_to_write
from kvhome.placement.store import next_version
from kvhome.placement.usage import Usage
from kvhome.v1.state_pb2 import Branch, Copy, Prefix, StoredResponse

# A branch's version counts its turns in the high bits, and changes to a turn in the low ones.
TURN_STEP = 2**16
# Home and the homes before it, which a session may cheaply go back to.
MAX_COPIES = 4
# Work that takes this many times as long as an empty turn is worth telling other replicas of.
BIG_WORK = 4


class Reservation:
    """Made at dispatch. It must end with `settle` or `retract`; doing so twice is harmless."""

    def __init__(self, placer: Placer, decision: Decision, streamed: bool, now: float) -> None:
        self.decision = decision
        self.started_at = now
        self.first_token_at: float | None = None
        self._state, self._has_pool, self._ended = placer.state, placer.has_pool, False
        chosen, ledger = decision.chosen, decision.node.ledger
        self._work = Work(chosen.prefill_seconds, streamed, chosen.load_seconds)
        self._ahead = ledger.prefills, ledger.link_seconds(now)
        self._key = decision.lineage.session, decision.lineage.branch
        self._replaced = self._state.prefixes.branches.get(self._key)
        self._record = self._dispatched(now)
        self._state.store.write(self._record, now)
        ledger.open(self._work, now)
        empty_seconds = self._state.rates.of(decision.prompt.model).overhead_seconds.value
        if chosen.prefill_seconds + chosen.load_seconds > BIG_WORK * empty_seconds:
            self._state.load.announce(self._work, decision.node)

    def first_token(self, now: float) -> None:
        if self.first_token_at is None and not self._ended:
            self.first_token_at = now
            self.decision.node.ledger.prefilled(self._work, now)
            self._state.load.withdraw(self._work)
            self._write_anchors(now)

    def stored_as(self, response: int, now: float) -> None:
        session, branch = self._key
        node = self.decision.node.name
        record = StoredResponse(
            version=1, hash=response, node=node, session=session, branch=branch, used_at=now
        )
        self._state.store.write(record, now)

    def settle(self, usage: Usage, now: float) -> None:
        """The engine computed the prompt, or may have."""
        if not self._end(now) or self.decision.prompt.previous_response:
            return  # a stored response's counts cover a history that was not in the request
        if self.first_token_at is None and usage.prompt_tokens:
            self._write_anchors(now)
        if usage.prompt_tokens or self.first_token_at is not None:
            timing = Timing(self.started_at, self.first_token_at, now, *self._ahead)
            learn_from(self._state, self.decision, usage, timing, self._has_pool)
        if usage.prompt_tokens and (latest := self._still_latest()):
            record = next_version(latest)
            record.prompt_tokens = usage.prompt_tokens
            for copy in record.copies:
                if copy.node == self.decision.node.name:  # it was in use until now
                    copy.idle_seconds = self.started_at - now
            self._state.store.write(record, now)

    def retract(self, now: float) -> None:
        """The engine did not compute the prompt, so the branch is as it was."""
        if self._end(now) and (latest := self._still_latest()):
            record = next_version(self._replaced or latest)
            record.version = latest.version + 1
            if self._replaced is None:
                record.ClearField("copies")
            self._state.store.write(record, now)

    def _end(self, now: float) -> bool:
        was_open, self._ended = not self._ended, True
        self.decision.node.ledger.close(self._work, now)
        self._state.load.withdraw(self._work)
        return was_open

    def _still_latest(self) -> Branch | None:
        """The branch's record, unless a later turn has replaced this one."""
        latest = self._state.prefixes.branches.get(self._key)
        ours = latest and latest.version // TURN_STEP == self._record.version // TURN_STEP
        return latest if ours else None

    def _dispatched(self, now: float) -> Branch:
        decision, node = self.decision, self.decision.node
        session, branch, previous, side_call = decision.lineage
        record = describe(decision.prompt)
        record.session, record.branch, record.side_call = session, branch, side_call
        record.version = ((self._replaced or record).version // TURN_STEP + 1) * TURN_STEP
        record.turn = decision.turn
        record.client_id = decision.client.hash
        record.replica, record.used_at = self._state.replica, now
        record.copies.add(node=node.name, epoch=node.state.epoch, size=decision.prompt.size)
        if previous is not None and decision.inherited_size:
            others = [copy for copy in previous.copies if copy.node != node.name]
            record.copies.extend(
                Copy(
                    node=copy.node,
                    epoch=copy.epoch,
                    size=min(copy.size, decision.inherited_size),
                    idle_seconds=copy.idle_seconds + now - previous.used_at,
                )
                for copy in others[: MAX_COPIES - 1]
            )
        return record

    def _write_anchors(self, now: float) -> None:
        prompt, name, state = self.decision.prompt, self.decision.node.name, self._state
        epoch = self.decision.node.state.epoch
        for piece in anchors_to_write(prompt, self.decision.inherited_size, state.prefixes):
            anchor = prompt.hashes[piece]
            held = state.prefixes.anchors.holders(anchor).get(name)
            if held is None or held.epoch != epoch or now - held.used_at > ANCHOR_REFRESH_SECONDS:
                version = held.version + 1 if held else 1
                record = Prefix(version=version, hash=anchor, node=name, epoch=epoch, used_at=now)
                state.store.write(record, now)

"""What the engine's count says a turn lost, and whose doing that was."""

from collections.abc import Mapping
from typing import NamedTuple

from kvhome.insight.changes import PromptChange
from kvhome.insight.counts import Count
from kvhome.insight.record import Cause, Kind, Part
from kvhome.placement.node import Node
from kvhome.prompt.fingerprint import Fingerprint
from kvhome.v1.state_pb2 import Branch

# Tokens told from bytes are trusted this far, since prose, code and images differ in density.
ESTIMATE_SHARE = 0.75


class Loss(NamedTuple):
    causes: tuple[Cause, ...] = ()
    reread_tokens: int | None = 0


def judge(
    prompt: Fingerprint,
    change: PromptChange,
    count: Count | None,
    node: Node,
    nodes: Mapping[str, Node],
) -> Loss:
    before = change.before
    if before is None:
        return Loss(reread_tokens=0 if count else None)
    # Replies that this replica never saw asked for: the turns between went by without it.
    gap = len(prompt.replies) > before.replies + 1
    if count is None:
        causes = change.causes if change.kind is Kind.BREAK else ()
        return Loss((Cause.UNKNOWN,) if gap and causes else causes, None)

    intact = _intact_tokens(prompt, change, before, count)
    reread = count.short_of(_old_tokens(prompt, change, before, count) if change.causes else intact)
    if not reread:
        return Loss()
    # More text in fewer tokens: the template has dropped something, as some do old reasoning.
    appended = change.shared_size == before.sizes[-1]
    if gap or (appended and count.prompt_tokens < before.prompt_tokens):
        return Loss((Cause.UNKNOWN,), reread)
    fleets = (_fleet_cause(before, node, nodes),) if count.short_of(intact) else ()
    return Loss(change.causes + fleets, reread)


def _old_tokens(prompt: Fingerprint, change: PromptChange, before: Branch, count: Count) -> float:
    """The tokens that were sent before, measured from whichever counted prompt is nearer."""
    size, size_before = change.old_size, before.sizes[-1]
    if before.prompt_tokens and size_before - size < prompt.size - size:
        return min(count.prompt_tokens, before.prompt_tokens * min(1, size / size_before))
    return count.prompt_tokens * size / max(1, prompt.size)


def _intact_tokens(
    prompt: Fingerprint, change: PromptChange, before: Branch, count: Count
) -> float:
    """The tokens that the client did nothing to lose."""
    if change.part not in (None, Part.MESSAGES):
        return 0  # templates differ in which part of the head they write first
    if before.prompt_tokens and change.shared_size == before.sizes[-1]:
        return min(before.prompt_tokens, count.prompt_tokens)
    return ESTIMATE_SHARE * count.prompt_tokens * change.shared_size / max(1, prompt.size)


def _fleet_cause(before: Branch, node: Node, nodes: Mapping[str, Node]) -> Cause:
    copy = before.copies[0]
    if (home := nodes.get(copy.node)) and home.state.epoch != copy.epoch:
        return Cause.RESTARTED
    if copy.node != node.name:
        return Cause.MOVED
    # With no count for it, the turn before may have been abandoned, or may still be running.
    return Cause.EVICTED if before.prompt_tokens else Cause.UNKNOWN

"""How much of a prompt each node holds, by the map."""

from bisect import bisect_left
from collections.abc import Iterator

from kvhome.placement.branches import head_of, shared_replies, shared_size
from kvhome.placement.prefix_map import KEEP_SECONDS
from kvhome.placement.state import SharedState
from kvhome.prompt.fingerprint import PIECE_BYTES, Fingerprint
from kvhome.v1.state_pb2 import Branch


def anchors(prompt: Fingerprint, beyond_size: int = 0) -> Iterator[int]:
    """The pieces that every replica picks alike: the head's last, and one at each doubling."""
    if prompt.head_piece:
        yield prompt.head_piece
    depth, size = PIECE_BYTES, prompt.size
    while depth <= size:
        if depth > beyond_size:
            yield bisect_left(prompt.sizes, depth)
        depth *= 2


def inherited_size(prompt: Fingerprint, previous: Branch | None) -> int:
    """How many bytes an engine that holds the previous request can be expected to reuse."""
    if previous is None or prompt.model != previous.model:
        return 0
    size = shared_size(prompt, previous)
    only_effort_differs = not size and prompt.head[1:] == head_of(previous)[1:]
    if only_effort_differs and shared_replies(prompt, previous) == previous.replies > 0:
        # Some templates write the effort in the first tokens, and others ignore it.
        return min(prompt.size, previous.sizes[-1]) // 2
    return size


def held_sizes(
    prompt: Fingerprint, previous: Branch | None, inherited: int, state: SharedState, now: float
) -> dict[str, int]:
    """Bytes by node. What a node held before it restarted does not count."""
    held: dict[str, int] = {}
    nodes = state.nodes
    for piece in sorted(anchors(prompt, inherited)):
        size = prompt.sizes[piece]
        for name, (epoch, used_at, _) in state.prefixes.holders(prompt.hashes[piece]).items():
            if name in nodes and nodes[name].state.epoch == epoch and now - used_at < KEEP_SECONDS:
                held[name] = size
    if previous is None:
        return held
    for place, copy in enumerate(previous.copies):
        if copy.node in nodes and nodes[copy.node].state.epoch == copy.epoch:
            held[copy.node] = max(held.get(copy.node, 0), min(copy.size, inherited))
            eviction = state.evictions.get((previous.session, previous.branch, copy.node))
            if eviction and previous.prompt_tokens and (place or eviction.turn >= previous.turn):
                kept = previous.sizes[-1] * eviction.kept_tokens // previous.prompt_tokens
                held[copy.node] = min(held[copy.node], kept)
    return held

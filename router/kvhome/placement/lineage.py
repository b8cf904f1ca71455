"""Which session and branch a request belongs to. An id is a hint; the prefix is the truth."""

from collections.abc import Collection
from typing import NamedTuple

from kvhome.placement.branches import extends, head_of, shared_replies, shared_size
from kvhome.placement.prefix_map import LIVE_SECONDS, PrefixMap
from kvhome.prompt.client_id import ClientId
from kvhome.prompt.fingerprint import Fingerprint
from kvhome.v1.state_pb2 import Branch

# More live branches than this under one id are an application's users, not one user's forks.
MAX_LIVE_BRANCHES = 8
# A changed setting starts a branch, in case it is switched back, until a session has this many.
MAX_SETTING_BRANCHES = 4


class Lineage(NamedTuple):
    session: int
    branch: int
    # The request that this one follows from. Its home is this one's home.
    previous: Branch | None = None
    side_call: bool = False


def identify(prompt: Fingerprint, client: ClientId, known: PrefixMap, now: float) -> Lineage:
    # Strangers can open with the very same prompt, so the time is part of a new name.
    fresh = hash((prompt.hashes[-1], now)) % 2**64
    tip = known.deepest_tip(prompt)
    session = _session(prompt, client, tip, known)
    branches = known.branches_of(session)
    if not branches:
        follows = tip is not None and _follows(prompt, client, tip)
        return Lineage(session or fresh, fresh, tip if follows else None)

    previous = _closest(prompt, branches)
    if previous is not None and extends(prompt, previous):
        repeated = prompt.size == previous.sizes[-1]
        return Lineage(session, previous.branch, previous, previous.side_call and repeated)

    main = previous or max(branches, key=lambda branch: (_is_main(branch), branch.used_at))
    side_call = _is_side_call(prompt, main, related=previous is not None)
    if previous is not None and not side_call and len(prompt.replies) > previous.replies:
        edited = prompt.head == head_of(previous) and prompt.model == previous.model
        if edited or len(branches) >= MAX_SETTING_BRANCHES:
            return Lineage(session, previous.branch, previous)

    live = sum(b.side_call == side_call and now - b.used_at < LIVE_SECONDS for b in branches)
    if live >= MAX_LIVE_BRANCHES or (previous is None and client.may_be_shared):
        return Lineage(fresh, fresh)
    # An agent may ask for a title before its first real turn, which then follows from nothing.
    if previous is None and not side_call and (main.tools or not prompt.head.tools):
        previous = main
    return Lineage(session, fresh, previous, side_call)


def _session(prompt: Fingerprint, client: ClientId, tip: Branch | None, known: PrefixMap) -> int:
    """The session that the id names, unless the prompt belongs to one inferred under that id."""
    named = known.branches_of(client.hash)
    if tip is not None and tip.client_id == client.hash:
        return tip.session
    if not any(extends(prompt, branch) for branch in named):
        relative = known.relative(prompt)
        if relative is not None and relative.client_id == client.hash:
            return relative.session
    return client.hash


def _closest(prompt: Fingerprint, branches: Collection[Branch]) -> Branch | None:
    """The branch that the prompt extends, or else the one that shares most of its messages."""
    longest = max(branches, key=lambda b: (shared_size(prompt, b), extends(prompt, b)))
    if extends(prompt, longest):
        return longest
    kin = [b for b in branches if extends(prompt, b) or not b.side_call]
    scored = [(shared_replies(prompt, b), shared_size(prompt, b), b.used_at, b) for b in kin]
    related = [score for score in scored if score[0] or extends(prompt, score[-1])]
    return max(related, key=lambda score: score[:-1])[-1] if related else None


def _follows(prompt: Fingerprint, client: ClientId, tip: Branch) -> bool:
    """Whether a prompt under a new id goes on from a tip, and does not merely start like it."""
    if prompt.size == tip.sizes[-1]:
        return not (client.hash and tip.client_id)  # a repeat, unless two ids say otherwise
    return len(prompt.replies) > tip.replies or tip.open_ended


def _is_main(branch: Branch) -> bool:
    return not branch.side_call and bool(branch.tools or branch.replies)


def _is_side_call(prompt: Fingerprint, main: Branch, related: bool) -> bool:
    """A title or a summary: no tools in a session that has them, or another prompt altogether."""
    if prompt.head.tools:
        return False
    return bool(main.tools) or not (related or prompt.replies or prompt.head.system == main.system)

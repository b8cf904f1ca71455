"""The router's analysis of a client's requests, with no router and no engine."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from kvhome.insight.changes import PromptChange, compare
from kvhome.insight.hindsight import Explained, Reading, with_hindsight
from kvhome.insight.names import client_of
from kvhome.insight.record import Kind
from kvhome.insight.text_diff import first_difference, has_other_system
from kvhome.placement.branches import describe
from kvhome.placement.lineage import Lineage, identify
from kvhome.placement.prefix_map import PrefixMap
from kvhome.prompt.body import Body
from kvhome.prompt.client_id import client_id
from kvhome.prompt.fingerprint import Fingerprint, Key, fingerprint
from kvhome.prompt.parts import BYTES_PER_TOKEN
from kvhome.v1.state_pb2 import Branch

# A log has no times. At this pace, a branch is live for the twenty requests after its last.
SECONDS_PER_REQUEST = 30.0
KEY = Key().within("explain")


class Logged(NamedTuple):
    line: int
    # With lower-case names.
    headers: Mapping[str, str]
    body: Body


class _Seen(PrefixMap):
    """A log is small, so it can also be searched by the message that a prompt answers."""

    def __init__(self) -> None:
        super().__init__()
        self._by_ends: dict[tuple[int, int], tuple[int, int]] = {}

    def put(self, branch: Branch, now: float) -> None:
        super().put(branch, now)
        if not branch.side_call:
            self._by_ends[branch.opening, branch.last_message] = branch.session, branch.branch

    def relative(self, prompt: Fingerprint) -> Branch | None:
        """With no id and no reply in common, a turn still knows the one just before it."""
        key = self._by_ends.get((prompt.opening, prompt.answered))
        last = self.branches.get(key) if key else None
        if last is None or last.replies + 1 != len(prompt.replies):
            last = None
        return super().relative(prompt) or last


def explain_log(requests: Iterable[Logged], own_headers: Iterable[str] = ()) -> list[Explained]:
    known, own_headers = _Seen(), tuple(own_headers)
    # By branch, its last request and that request's place in the log.
    tips: dict[tuple[int, int], tuple[Logged, int]] = {}
    sessions: dict[int, str] = {}
    readings: list[Reading] = []

    def explained(request: Logged, prompt: Fingerprint, lineage: Lineage) -> Explained:
        change = compare(prompt, lineage, known.branches_of(lineage.session))
        before = change.before and tips[change.before.session, change.before.branch][0]
        session = sessions.setdefault(lineage.session, str(len(sessions) + 1))
        return _explained(request, prompt, session, change, before)

    for place, request in enumerate(requests):
        now, prompt = (place + 1) * SECONDS_PER_REQUEST, fingerprint(request.body, KEY)
        client = client_id(request.headers, request.body, KEY, own_headers)
        lineage = identify(prompt, client, known, now)
        seen = as_a_turn = explained(request, prompt, lineage)
        if lineage.side_call:
            as_a_turn = explained(request, prompt, lineage._replace(side_call=False))
        last = lineage.previous
        repeats = last is not None and last.hashes[-1] == prompt.hashes[-1]
        related = repeats or seen.follows_line is not None
        follows = tips[last.session, last.branch][1] if last and related else None
        name, _ = client_of(request.headers.get("user-agent", ""))
        readings.append(Reading(seen, as_a_turn, name, bool(prompt.head.tools), follows, repeats))

        known.put(_branch(prompt, lineage, client.hash, now), now)
        tips[lineage.session, lineage.branch] = request, place
    return list(with_hindsight(readings))


def _branch(prompt: Fingerprint, lineage: Lineage, client: int, now: float) -> Branch:
    branch = describe(prompt)
    branch.session, branch.branch, _, branch.side_call = lineage
    branch.client_id, branch.used_at = client, now
    branch.copies.add()
    return branch


def _explained(
    request: Logged, prompt: Fingerprint, session: str, change: PromptChange, before: Logged | None
) -> Explained:
    plain = Explained(
        line=request.line,
        session=session,
        kind=change.kind,
        follows_line=before.line if before else None,
        prompt_tokens=prompt.size // BYTES_PER_TOKEN,
    )
    if change.kind is not Kind.BREAK or before is None:
        return plain
    if prompt.head.tools and not prompt.replies and has_other_system(before.body, request.body):
        return replace(plain, kind=Kind.FIRST, follows_line=None)  # a sub-agent with the same tools
    shared_size, difference = first_difference(before.body, request.body)
    return replace(
        plain,
        causes=change.causes,
        tool_changes=change.tool_changes,
        reread_tokens=max(0, change.old_size - shared_size) // BYTES_PER_TOKEN,
        differs_in=change.part,
        differs_at_token=shared_size // BYTES_PER_TOKEN,
        difference=difference,
    )

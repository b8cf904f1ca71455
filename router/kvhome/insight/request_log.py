"""The router's analysis of a client's requests, with no router and no engine."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from kvhome.insight.changes import Change, compare
from kvhome.insight.names import client_of
from kvhome.insight.record import Cause, Kind, Part, ToolChange
from kvhome.insight.text_diff import Difference, first_difference
from kvhome.placement.branches import describe
from kvhome.placement.lineage import Lineage, identify
from kvhome.placement.prefix_map import PrefixMap
from kvhome.prompt.body import Body
from kvhome.prompt.client_id import client_id
from kvhome.prompt.fingerprint import Fingerprint, Key, fingerprint
from kvhome.v1.state_pb2 import Branch

# With no engine to count them, tokens are told from bytes.
BYTES_PER_TOKEN = 4
# A log has no times. At this pace, a branch is live for the twenty requests after its last.
SECONDS_PER_REQUEST = 30.0
KEY = Key().within("explain")


class Logged(NamedTuple):
    line: int
    # With lower-case names.
    headers: Mapping[str, str]
    body: Body


class Explained(Struct, kw_only=True):
    """Token counts are estimates."""

    line: int
    # Sessions are numbered from 1, as they appear.
    session: str
    kind: Kind
    causes: tuple[Cause, ...] = ()
    tool_changes: tuple[ToolChange, ...] = ()
    # The line that it was compared with.
    follows_line: int | None = None
    prompt_tokens: int
    reread_tokens: int = 0
    differs_in: Part | None = None
    differs_at_token: int | None = None
    difference: Difference | None = None


def explain_log(requests: Iterable[Logged], own_headers: Iterable[str] = ()) -> list[Explained]:
    known, own_headers = PrefixMap(), tuple(own_headers)
    tips: dict[tuple[int, int], Logged] = {}
    sessions: dict[int, str] = {}
    explained: list[Explained] = []
    # By line, the client and whether it sent tools.
    senders: dict[int, tuple[str, bool]] = {}
    for number, request in enumerate(requests, 1):
        now, prompt = number * SECONDS_PER_REQUEST, fingerprint(request.body, KEY)
        client = client_id(request.headers, request.body, KEY, own_headers)
        lineage = identify(prompt, client, known, now)
        change = compare(prompt, lineage, known.branches_of(lineage.session))
        before = change.before and tips[change.before.session, change.before.branch]
        session = sessions.setdefault(lineage.session, str(len(sessions) + 1))
        explained.append(_explained(request, prompt, session, change, before))

        known.put_branch(_branch(prompt, lineage, client.hash, now), now)
        tips[lineage.session, lineage.branch] = request
        name, _ = client_of(request.headers.get("user-agent", ""))
        senders[request.line] = name, bool(prompt.head.tools)
    return list(_with_hindsight(explained, senders))


def _branch(prompt: Fingerprint, lineage: Lineage, client: int, now: float) -> Branch:
    branch = describe(prompt)
    branch.session, branch.branch, _, branch.side_call = lineage
    branch.client_id, branch.used_at = client, now
    branch.copies.add()
    return branch


def _explained(
    request: Logged, prompt: Fingerprint, session: str, change: Change, before: Logged | None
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


def _with_hindsight(
    explained: list[Explained], senders: Mapping[int, tuple[str, bool]]
) -> Iterator[Explained]:
    """What a router cannot know at the time, the rest of a log can tell."""
    agents = {name for name, has_tools in senders.values() if has_tools}
    followed = {each.follows_line for each in explained}
    extended = {each.follows_line for each in explained if each.kind is Kind.APPEND}
    for each in explained:
        name, has_tools = senders[each.line]
        lone = each.kind is Kind.FIRST and each.line not in followed
        if lone and name in agents and not has_tools:
            yield replace(each, kind=Kind.SIDE_CALL)  # such as a title, asked for ahead of the turn
        elif Cause.COMPACTION in each.causes and each.follows_line in extended:
            # The whole history went on after it, so this was a sub-agent under the same id.
            line, session, tokens = each.line, each.session, each.prompt_tokens
            yield Explained(line=line, session=session, kind=Kind.FIRST, prompt_tokens=tokens)
        else:
            yield each

"""Makes the record of a turn that has ended."""

from kvhome.insight.changes import PromptChange, compare
from kvhome.insight.counts import Count, Counts
from kvhome.insight.losses import Loss, judge
from kvhome.insight.names import MAX_NAME_LENGTH, client_of, printable
from kvhome.insight.record import FORMAT_VERSION, Kind, Part, TurnRecord
from kvhome.placement.decision import Decision
from kvhome.placement.node import Node
from kvhome.placement.state import FleetState
from kvhome.placement.usage import Usage
from kvhome.scheduling.request import Attempt, Outcome


class Recorder:
    def __init__(self, state: FleetState) -> None:
        self._state = state
        self._counts: dict[str, Counts] = {}

    def forget(self, node: str) -> None:
        self._counts.pop(node, None)

    def record(self, attempt: Attempt, decision: Decision, now: float) -> TurnRecord:
        """From a request's last attempt."""
        request, usage, outcome = attempt.request, attempt.usage, attempt.outcome
        prompt, node, lineage = decision.prompt, decision.node, decision.lineage
        previous = lineage.previous
        own = previous if previous and previous.session == lineage.session else None
        parent = decision.client.parent or (previous.session if previous and not own else 0)

        count = self._count(node, usage)
        change = compare(prompt, lineage, self._state.prefixes.branches_of(lineage.session))
        loss = Loss(reread_tokens=None)
        # A turn that the engine never computed has lost nothing. If it is sent again, that may.
        if attempt.has_output:
            loss = judge(prompt, change, count, node, self._state.nodes)
        changed = bool(change.causes) and change.causes[0] in loss.causes

        uncached = count.prompt_tokens - count.cached_tokens if count else 0
        written = min(uncached, usage.written_tokens or 0)
        client, client_version = client_of(request.headers.get("user-agent", ""))
        first_token_at = attempt.reservation.first_token_at
        return TurnRecord(
            version=FORMAT_VERSION,
            started_at=request.arrived_at,
            request_id=_name(request.id),
            session=decision.session,
            branch=f"{lineage.branch:016x}",
            parent=f"{parent:016x}" if parent else None,
            turn=own.turn + 1 if own else 1,
            has_session_id=bool(decision.client.hash),
            client=client,
            client_version=client_version,
            tenant=request.tenant.name,
            model=_name(prompt.model),
            node=node.name,
            previous_node=own.copies[0].node if own and own.copies else None,
            reason=decision.reason.value,
            outcome=outcome,
            failed=outcome not in (Outcome.COMPLETED, Outcome.CANCELLED),
            attempts=len(request.attempts),
            prompt_tokens=usage.prompt_tokens,
            input_tokens=uncached - written if count else None,
            cache_read_tokens=count.cached_tokens if count else None,
            cache_write_tokens=written if count else None,
            output_tokens=usage.output_tokens,
            expected_cached_tokens=round(decision.chosen.cached_tokens),
            first_token_seconds=first_token_at and first_token_at - request.arrived_at,
            total_seconds=now - request.arrived_at,
            wait_seconds=request.wait_seconds,
            wait_reason=request.wait_reason,
            idle_seconds=max(0.0, request.arrived_at - own.used_at) if own else None,
            kind=_kind(change, loss),
            causes=loss.causes,
            tool_changes=change.tool_changes if changed else (),
            differs_in=change.part if changed else None,
            differs_at_token=_differs_at(decision, usage, change, loss, count) if changed else None,
            reread_tokens=loss.reread_tokens,
            joules=_joules(node, uncached, usage.output_tokens or 0) if count else None,
        )

    def _count(self, node: Node, usage: Usage) -> Count | None:
        if not usage.prompt_tokens or usage.prompt_tokens < 0:
            return None
        counts = self._counts.setdefault(node.name, Counts())
        return counts.read(usage.prompt_tokens, usage.cached_tokens)


def _kind(change: PromptChange, loss: Loss) -> Kind:
    if not loss.causes:
        return Kind.APPEND if change.kind is Kind.BREAK else change.kind
    switched_back = change.kind is Kind.BRANCH and loss.causes == change.causes
    return Kind.BRANCH if switched_back else Kind.BREAK


def _differs_at(
    decision: Decision, usage: Usage, change: PromptChange, loss: Loss, count: Count | None
) -> int:
    """The engine's count is finer than a record's checkpoints, unless the fleet lowered it."""
    if change.part in (Part.MODEL, Part.EFFORT):
        return 0
    if count and count.cached_tokens and loss.causes == change.causes:
        return count.cached_tokens
    tokens = usage.prompt_tokens or decision.prompt_tokens
    return round(tokens * change.shared_size / max(1, decision.prompt.size))


def _joules(node: Node, uncached_tokens: int, output_tokens: int) -> float | None:
    if node.worker is None:
        return None
    prefill, output = node.worker.joules_per_prefill_token, node.worker.joules_per_output_token
    return uncached_tokens * prefill + output_tokens * output if prefill or output else None


def _name(text: str) -> str:
    return printable(text[:MAX_NAME_LENGTH])

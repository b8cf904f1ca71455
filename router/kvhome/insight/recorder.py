"""Makes the record of a turn that has ended."""

from typing import Any

from kvhome.insight.changes import PromptChange, compare
from kvhome.insight.counts import Count, Counts
from kvhome.insight.losses import Loss, judge
from kvhome.insight.names import MAX_NAME_LENGTH, client_of, printable
from kvhome.insight.record import FORMAT_VERSION, Kind, Part, TurnRecord
from kvhome.insight.timing import earlier, time_spent
from kvhome.placement.decision import Decision
from kvhome.placement.node import Node
from kvhome.placement.state import FleetState
from kvhome.placement.usage import Usage
from kvhome.scheduling.request import Attempt, Outcome

NO_SESSION: dict[str, Any] = {"session": "", "turn": 0, "kind": Kind.OTHER}


class Recorder:
    def __init__(self, state: FleetState) -> None:
        self._state = state
        self._counts: dict[str, Counts] = {}

    def forget(self, node: str) -> None:
        self._counts.pop(node, None)

    def record(self, attempt: Attempt, now: float) -> TurnRecord:
        """From a request's last attempt."""
        request, node, outcome = attempt.request, attempt.node, attempt.outcome
        usage, estimated = attempt.billed()
        if estimated or attempt.decision is None:
            count, cached = None, usage.cached_tokens
            if attempt.decision is None and usage.prompt_tokens is not None:
                cached = cached or 0  # such routes have no cache to report on
        else:
            count = self._count(node, usage)
            cached = count.cached_tokens if count else None
        uncached = None if cached is None else (usage.prompt_tokens or 0) - cached
        written = None if uncached is None else min(uncached, usage.written_tokens or 0)

        client, client_version = client_of(request.headers.get("user-agent", ""))
        first_token_at = attempt.reservation.first_token_at
        model = request.edited.asked_model or request.model or ""
        return TurnRecord(
            version=FORMAT_VERSION,
            started_at=request.arrived_at,
            request_id=_name(request.id),
            trace_id=request.trace_id or None,
            route=request.route,
            client=client,
            client_version=client_version,
            tenant=request.tenant.name,
            key_id=request.tenant.key_id,
            model=_name(model),
            base_models=tuple(map(_name, self._state.model_names.bases(model))) if model else (),
            rewrites=request.edited.rewrites,
            node=node.name,
            prefill_node=attempt.prefill.node.name if attempt.prefill else None,
            reason=attempt.reason.value,
            outcome=outcome,
            failed=outcome not in (Outcome.COMPLETED, Outcome.CANCELLED),
            attempts=len(request.attempts),
            earlier_attempts=tuple(map(earlier, request.attempts[:-1])),
            prompt_tokens=usage.prompt_tokens,
            input_tokens=None if uncached is None else uncached - (written or 0),
            cache_read_tokens=cached,
            cache_write_tokens=written,
            output_tokens=usage.output_tokens,
            estimated=estimated,
            first_token_seconds=first_token_at and first_token_at - request.arrived_at,
            total_seconds=now - request.arrived_at,
            wait_seconds=request.wait_seconds,
            wait_reason=request.wait_reason,
            joules=None if uncached is None else _joules(node, uncached, usage.output_tokens or 0),
            **(self._of_turn(attempt, attempt.decision, count) if attempt.decision else NO_SESSION),
        )

    def _of_turn(self, attempt: Attempt, decision: Decision, count: Count | None) -> dict[str, Any]:
        """The fields that place it in its session, and say what it lost."""
        prompt, node, lineage = decision.prompt, decision.node, decision.lineage
        previous, runner_up = lineage.previous, decision.runner_up
        own = previous if previous and previous.session == lineage.session else None
        parent = decision.client.parent or (previous.session if previous and not own else 0)

        change = compare(prompt, lineage, self._state.prefixes.branches_of(lineage.session))
        loss = Loss(reread_tokens=None)
        # A turn that the engine never computed has lost nothing. If it is sent again, that may.
        if attempt.has_output:
            loss = judge(prompt, change, count, node, self._state.nodes)
        changed = bool(change.causes) and change.causes[0] in loss.causes
        return {
            "session": decision.session,
            "branch": f"{lineage.branch:016x}",
            "parent": f"{parent:016x}" if parent else None,
            "turn": own.turn + 1 if own else 1,
            "has_session_id": bool(decision.client.hash),
            "previous_node": own.copies[0].node if own and own.copies else None,
            "runner_up": runner_up and runner_up.node.name,
            "runner_up_extra_seconds": runner_up
            and runner_up.cost_seconds - decision.chosen.cost_seconds,
            "expected_cached_tokens": round(decision.chosen.cached_tokens),
            "idle_seconds": max(0.0, attempt.request.arrived_at - own.used_at) if own else None,
            "spent": time_spent(attempt, self._state.rates.of(prompt.model, node.name)),
            "kind": _kind(change, loss),
            "causes": loss.causes,
            "tool_changes": change.tool_changes if changed else (),
            "differs_in": change.part if changed else None,
            "differs_at_token": _differs_at(decision, attempt.usage, change, loss, count)
            if changed
            else None,
            "reread_tokens": loss.reread_tokens,
        }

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

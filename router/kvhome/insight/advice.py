"""Each cause in words: what happened, and what to do about it."""

from typing import Literal, NamedTuple

from kvhome.insight.record import Cause, ToolChange, TurnRecord
from kvhome.prompt.rewrites import Rewrite


class Advice(NamedTuple):
    title: str
    side: Literal["client", "fleet", "unknown"]
    # A clause, to be filled in by `what_happened`.
    happened: str
    fix: str


ADVICE = {
    Cause.MODEL: Advice(
        "Model changed",
        "client",
        "the client switched to another model",
        "Keep one model for a conversation, and give other models' work to a sub-agent.",
    ),
    Cause.EFFORT: Advice(
        "Effort changed",
        "client",
        "the client changed the reasoning effort or a template setting",
        "Choose the effort when a session starts, or change it just after a compaction.",
    ),
    Cause.TOOLS: Advice(
        "Tools changed",
        "client",
        "the client {tool_changes} tools",
        "Send the same tools in the same order on every turn, and announce modes in a message.",
    ),
    Cause.SYSTEM: Advice(
        "System prompt changed",
        "client",
        "the client changed the system prompt",
        "Keep the system prompt fixed, and put dates and other news in a new message.",
    ),
    Cause.HISTORY_EDIT: Advice(
        "History edited",
        "client",
        "the client changed or removed a message that it had already sent",
        "Only ever append. If old messages must be trimmed, trim many at once and seldom.",
    ),
    Cause.COMPACTION: Advice(
        "History compacted",
        "client",
        "the client replaced the history with a shorter one",
        "Some of this is unavoidable: compact seldom, and keep the tools and system prompt.",
    ),
    Cause.MOVED: Advice(
        "Moved to another node",
        "fleet",
        "the session moved from {previous_node} to {node}{why}",
        "Give the fleet a KV pool (--pool), and drain a node before stopping it.",
    ),
    Cause.EVICTED: Advice(
        "Evicted",
        "fleet",
        "the engine on {node} had evicted the prefix, after {idle} idle",
        "Give the engines more KV cache or a pool, or add a node.",
    ),
    Cause.RESTARTED: Advice(
        "Engine restarted",
        "fleet",
        "the engine on {previous_node} restarted, which emptied its cache",
        "Drain a node before restarting it (kvhome drain --wait), with a KV pool set.",
    ),
    Cause.UNKNOWN: Advice(
        "Unknown",
        "unknown",
        "the router missed part of the turn before, or the chat template rewrote the history",
        "Check that every replica reaches etcd, and whether the template drops old reasoning.",
    ),
}
# How to ask for each rewrite.
REPAIR_ADVICE = {
    Rewrite.BILLING_LINE: "Take --keep-billing-line away, or have the gateway drop that line.",
    Rewrite.TOOL_ORDER: "Give kvhome serve --rewrite tool-order.",
    Rewrite.SYSTEM_MESSAGES: "Give kvhome serve --rewrite system-messages.",
    Rewrite.VOLATILE_LINE: "Give kvhome serve --volatile-line: kvhome explain prints the pattern.",
}
WHY_MOVED = {
    "moved-busy": ", as its home was busy",
    "moved-drain": ", as its home was draining",
    "moved-down": ", as its home was down",
}


def what_happened(
    causes: tuple[Cause, ...], tool_changes: tuple[ToolChange, ...], **details: str
) -> str:
    details["tool_changes"] = " and ".join(tool_changes) or "changed the"
    clauses = [ADVICE[cause].happened.format_map(details) for cause in causes]
    later = [clause.removeprefix("the client ") for clause in clauses[1:]]
    sentence = ", and ".join(clauses[:1] + later)
    return sentence and f"{sentence[0].upper()}{sentence[1:]}."


def story(turn: TurnRecord) -> str:
    return what_happened(
        turn.causes,
        turn.tool_changes,
        node=turn.node,
        previous_node=turn.previous_node or turn.node,
        why=WHY_MOVED.get(turn.reason, ""),
        idle=duration(turn.idle_seconds or 0),
    )


def fix(causes: tuple[Cause, ...]) -> str:
    return " ".join(ADVICE[cause].fix for cause in causes)


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s" if seconds < 9.95 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"

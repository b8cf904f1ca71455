"""Whether KV passes from one node to another, by the requests that a router would send."""

import asyncio
from collections.abc import Sequence
from itertools import permutations

from kvhome.doctor.caching import Caching
from kvhome.doctor.finding import Finding
from kvhome.doctor.pool import prompt_for_both, what_it_took
from kvhome.doctor.probe import Probe
from kvhome.doctor.roles import can_hand_off
from kvhome.engines.client import EngineError
from kvhome.engines.handoff import nixl_fields, prefill_body
from kvhome.insight.advice import duration
from kvhome.placement.decision import Handoff
from kvhome.placement.node import Role
from kvhome.prompt.api import Call
from kvhome.prompt.edits import with_fields
from kvhome.request.legs import MAX_WRITE_SECONDS

ADVICE: dict[Handoff, str] = {
    "nixl": (
        "Give both engines the NixlConnector in --kv-transfer-config, the same model and data "
        "type, and a VLLM_NIXL_SIDE_CHANNEL_HOST that the other can reach."
    ),
    "pool": (
        "Give both engines the same shared storage, model path and PYTHONHASHSEED. "
        f"A router waits {MAX_WRITE_SECONDS:g} s at most for the pool's write."
    ),
    "sglang": (
        "The decode engine must reach the prefill engine's bootstrap port, at the host in that "
        "node's URL. Give both the same --disaggregation-transfer-backend and --page-size."
    ),
}


def pairs_of_roles(
    measured: Sequence[Caching], handoff: Handoff | None
) -> list[tuple[Caching, Caching]]:
    """A source and a target for each pair of roles that can hand off. The earliest are taken."""
    pairs: dict[tuple[Role, Role], tuple[Caching, Caching]] = {}
    for source, target in permutations(measured, 2):
        roles = source.probe.engine.node.role, target.probe.engine.node.role
        if can_hand_off(*roles, handoff):
            pairs.setdefault(roles, (source, target))
    return list(pairs.values())


async def check_handoff(source: Caching, target: Caching, handoff: Handoff) -> Finding:
    """Under `nixl` or `pool`, where a target that receives nothing computes the prompt itself."""
    pair, prompt = f"{source.probe.name} to {target.probe.name}", prompt_for_both(source, target)
    roles = f"{source.probe.engine.node.role} to {target.probe.engine.node.role}"
    by_nixl, failing = handoff == "nixl", source.probe.name
    try:
        if by_nixl:  # the target counts as cached only what the source had cached before its leg
            await source.probe.ask(prompt)
        first_leg = Call(prompt.api, prefill_body(prompt.api, prompt.body, by_nixl))
        reply = await source.probe.read(first_leg)
        if by_nixl:
            prompt = Call(prompt.api, with_fields(prompt.body, nixl_fields(reply)))
        else:
            await asyncio.sleep(MAX_WRITE_SECONDS)
        failing = target.probe.name
        sample = await target.probe.ask(prompt)
    except EngineError as error:
        found = f"{roles}: the leg on {failing} failed: {error}"
        return Finding("handoff", "fail", pair, found, ADVICE[handoff])

    found = f"{roles}: a prompt computed on one {what_it_took(sample, target)}"
    if target.was_hit(sample):
        return Finding("handoff", "ok", pair, found)
    if target.reports and (source.works or not by_nixl):
        return Finding("handoff", "fail", pair, found, ADVICE[handoff])
    return Finding("handoff", "skip", pair, f"{found}; only cached-token counts would tell")


async def check_sglang_handoff(pair: Probe) -> Finding:
    """SGLang's decode engine cannot compute a prompt, so any answer shows that the KV arrived."""
    try:
        sample = await pair.ask(pair.usual_prompt())
    except EngineError as error:
        return Finding("handoff", "fail", pair.name, str(error), ADVICE["sglang"])
    found = (
        f"{sample.prompt_tokens:,} tokens were computed and passed in {duration(sample.seconds)}"
    )
    return Finding("handoff", "ok", pair.name, f"prefill to decode: {found}")

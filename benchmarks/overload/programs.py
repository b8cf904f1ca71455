"""vllm-router's program scheduling, told all that it can use about simulated engines."""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from benchmarks.overload.agents import OUTPUT_TOKENS, Kind
from benchmarks.routers import Peer
from kvhome_workers.simulated.settings import EngineSettings

PACKAGE = "vllm-router"


class Setup(NamedTuple):
    title: str
    kinds_with_ids: tuple[Kind, ...]
    tuning: Mapping[str, object]


SETUPS = (
    Setup("vllm-router, as its manual advises", ("agent", "chat", "question"), {}),
    # Of the settings that were tried on these loads, these gave it the most turns.
    Setup(
        "vllm-router, tuned",
        ("agent",),  # Chats and questions then never wait in the router.
        {
            "max_segment_rounds": 40,  # No agent has to yield before its session ends.
            "enable_batch_gain_admission": False,
            "stats_window_size": 30,  # It holds no room until it has seen this many turns.
            "decode_buffer_tokens": OUTPUT_TOKENS,
        },
    ),
)


def router(engines: Sequence[str], settings: EngineSettings, tuning: Mapping[str, object]) -> Peer:
    """Requests with no id go past the scheduler, to the engine that has their prefix."""
    config = {
        "program_scheduling_enable_key": "auto",  # It then takes x-session-id for a program.
        "global_queue": True,
        "token_capacity_per_dp_rank": settings.stated_cache_tokens,
        **cost_models(settings),
        **tuning,
    }
    return Peer(
        *(PACKAGE, engines, "--policy=cache_aware", "--enable-program-scheduling"),
        f"--program-scheduling-config-json={json.dumps(config)}",
    )


def cost_models(settings: EngineSettings) -> dict[str, dict[str, float]]:
    """A perfect calibration: the simulated engine's costs have the form of the router's models."""
    thousand_seconds = 1000 / settings.prefill_tokens_per_second
    slowdown = 1000 / 2 / settings.prefill_doubling_tokens
    return {
        "prefill_cost_model": {
            "intercept_seconds": 0,
            "linear_seconds_per_1k_tokens": thousand_seconds,
            "quadratic_seconds_per_1k_tokens_squared": thousand_seconds * slowdown,
            # A decode step that shares its time with a chunk of prefill runs at this speed.
            "decode_throughput_alpha": (
                settings.step_seconds / (settings.step_seconds + settings.chunk_seconds)
            ),
        },
        "decode_throughput_model": {
            "fixed_step_seconds": settings.step_seconds,
            "batch_step_seconds_per_request": settings.step_seconds_per_sequence,
            "context_step_seconds_per_token": settings.step_seconds_per_token,
        },
    }

"""What differs between engines. A new one gets a file like vllm.py, and a place in DIALECTS."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from kvhome.fleet.habits import Habits
from kvhome.fleet.node import Role
from kvhome.scheduling.placement.handoff import HandoffRules

# The samples of a metric, by its name without the engine's prefix: each one's labels and value.
Samples = Mapping[str, list[tuple[dict[str, str], float]]]
# More data-parallel ranks than any deployment has.
MAX_RANKS = 1000


@dataclass
class RankLoad:
    running: int = 0
    waiting: int = 0


@dataclass
class EngineMetrics:
    """What /metrics says. A field keeps its default if the engine does not say."""

    ranks: defaultdict[int, RankLoad] = field(default_factory=lambda: defaultdict(RankLoad))
    started_at: float = 0.0
    # Counted since the engine started, over all its ranks.
    prompt_tokens: float = 0.0
    cached_tokens: float = 0.0
    output_tokens: float = 0.0
    # Of one rank's cache.
    cache_tokens: int | None = None
    host_cache_tokens: int | None = None
    # Hits come in multiples of this.
    block_tokens: int | None = None
    # Whether it can resume a prompt only where an earlier one ended, as linear attention must.
    checkpoints_only: bool = False
    prefix_caching: bool | None = None
    # The tokens that it has looked up in a KV connector. None if it has no such count.
    connector_tokens: float | None = None
    # The longest request that it takes, where that may be less than /v1/models says.
    context_tokens: int | None = None
    # Why it takes no requests at present, and how to change that.
    unavailable: str | None = None
    # If it was started to do only one of the two.
    role: Role | None = None
    # If these metrics may not show all its ranks: a path, and the fields of its answer whose
    # product counts them.
    rank_count_at: tuple[str, tuple[str, ...]] | None = None

    def why_unavailable(self, handoff: HandoffRules) -> str | None:
        if self.role and not handoff.is_mandatory:
            return f"it does {self.role} only: give kvhome --handoff sglang"
        return self.unavailable

    def shows_restart_since(self, earlier: "EngineMetrics") -> bool:
        if self.started_at and earlier.started_at:
            return is_later_start(self.started_at, earlier.started_at)
        return (
            self.prompt_tokens < earlier.prompt_tokens or self.output_tokens < earlier.output_tokens
        )


def is_later_start(started_at: float, earlier: float) -> bool:
    """A start time rests on the kernel's boot time, which can be one whole second off."""
    return started_at > earlier and abs(started_at - earlier - 1) > 0.005


class Dialect(NamedTuple):
    # Its metrics' names start with this and a colon.
    name: str
    # Its metrics of running and of waiting requests, and the label that names their rank.
    running_metric: str
    waiting_metric: str
    rank_label: str
    # The other metrics that `read_metrics` needs, which fills in what is particular to the engine.
    other_metrics: tuple[str, ...]
    read_metrics: Callable[[Samples, EngineMetrics], None]
    # Found in the text of an error: that its queue is full, and that a prompt is too long for it.
    says_busy: re.Pattern[bytes]
    says_too_long: re.Pattern[bytes]
    # The finish reasons with which it gives up on a request, though its status is 200.
    failed_finishes: tuple[str, ...]
    # Fields of a request that are refused, since they replace the prompt, run code, dial a host or
    # use another request's state; and fields that an honest client may send, which are removed.
    refused_fields: tuple[str, ...]
    refused_on_responses: tuple[str, ...]
    removed_fields: tuple[str, ...]
    # The beginnings of the names of headers that are not passed on.
    control_headers: tuple[str, ...]
    # Where it states its version.
    info_path: str
    # The flag that sets the size of its cache's blocks, for advice.
    block_size_flag: str
    habits: Habits
    # The settings at `info_path` that, when set, make its KV outlive it.
    kv_sharing_settings: tuple[str, ...] = ()
    # The start of an error that is its own fault, though its status is 400.
    says_failed: re.Pattern[bytes] | None = None
    # The `model` that makes it apply an adapter, from the adapter's `id` and `parent`.
    adapter_name: str = "{id}"


def total(samples: Samples, name: str) -> float:
    return sum(value for _, value in samples[name])

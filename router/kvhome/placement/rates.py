"""Rates learned from first-token times and reported tokens."""

from dataclasses import dataclass, field

# Attention makes a token at this depth cost twice what the first one does.
DOUBLING_DEPTH_TOKENS = 200_000
# The weight that is left to all earlier samples each time one is added.
MEMORY = 0.98


@dataclass(slots=True)
class Ratio:
    """A sum over a sum, so that big samples count for more. It starts from a guess, and forgets."""

    above: float
    below: float

    @property
    def value(self) -> float:
        return self.above / self.below

    def add(self, above: float, below: float) -> None:
        if below > 0:
            self.above = self.above * MEMORY + above
            self.below = self.below * MEMORY + below


def prefill_work(cached_tokens: float, prompt_tokens: float) -> float:
    """The tokens to compute, each weighted by its depth."""
    mean_depth = (cached_tokens + prompt_tokens) / 2
    return max(0.0, prompt_tokens - cached_tokens) * (1 + mean_depth / DOUBLING_DEPTH_TOKENS)


@dataclass(slots=True)
class Rates:
    """Of one model. Each guess weighs as much as one small sample."""

    tokens_per_byte: Ratio = field(default_factory=lambda: Ratio(250, 1000))
    prefill_seconds_per_token: Ratio = field(default_factory=lambda: Ratio(0.05, 500))
    first_token_seconds: Ratio = field(default_factory=lambda: Ratio(1, 1))
    # Seconds of delay for each second of prefill queued ahead: near 0 if the engine interleaves.
    blocking: Ratio = field(default_factory=lambda: Ratio(1, 1))
    # Hopeful, or the pool would never be tried: it has everything, at a tenth of computing it.
    pool_hit_share: Ratio = field(default_factory=lambda: Ratio(10_000, 10_000))
    pool_cost_share: Ratio = field(default_factory=lambda: Ratio(0.01, 0.1))

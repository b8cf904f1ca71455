"""Checkpoints and the host tier. tests/real_engines/hybrids compares them with vLLM."""

import pytest
from pytest import approx

from kvhome.errors import UserError
from kvhome_workers.simulated.blocks import Prompt
from kvhome_workers.simulated.settings import EngineSettings
from tests.simulated.test_model import engine, run

HYBRIDS = pytest.mark.parametrize("kind", ["linear", "window"])


class Player:
    """Plays prompts one after another. Each is a list of (name, tokens), for its parts."""

    def __init__(self, **settings):
        self.model, self.now = engine(**settings), 0

    def play(self, *parts):
        size, names, tokens = self.model.settings.match_tokens, [], 0
        for index, (_, length) in enumerate(parts):
            tokens += length
            path = tuple(name for name, _ in parts[: index + 1])
            names += [hash((path, depth)) for depth in range(len(names), tokens // size)]
        job = run(self.model, Prompt(tokens, names), self.now)
        self.now = job.ended_at
        return job

    def cached(self, *parts):
        return self.play(*parts).cached_tokens


@pytest.mark.parametrize(("kind", "edited"), [("dense", 6976), ("linear", 4992), ("window", 4992)])
def test_an_edit_takes_a_hybrid_back_to_an_earlier_prompts_end(kind, edited):
    player = Player(cache_kind=kind)
    assert player.cached(("a", 5000)) == 0
    assert player.cached(("a", 5000), ("b", 5000)) == 4992
    assert player.cached(("a", 5000), ("b", 2000), ("edit", 3000)) == edited


@HYBRIDS
def test_a_system_prompt_is_cached_from_the_third_session_on(kind):
    player = Player(cache_kind=kind)
    assert [player.cached(("system", 3000), (name, 1400)) for name in "abc"] == [0, 0, 2944]


def test_a_window_forgives_an_edit_only_while_the_prompt_is_no_longer_than_it():
    for tokens, cached in (1000, 896), (3000, 0):
        player = Player(cache_kind="window", window_tokens=1024)
        player.play(("a", tokens))
        assert player.cached(("a", tokens - 100), ("edit", 100)) == cached


@pytest.mark.parametrize(("unit", "appended"), [(None, 2560), (32, 2976)])
def test_a_match_unit_refines_a_prompts_end_but_not_where_prompts_part(unit, appended):
    player = Player(cache_kind="linear", block_size=640, prefix_match_unit=unit)
    player.play(("a", 3000))
    assert player.cached(("a", 3000), ("b", 100)) == appended
    assert [player.cached(("system", 3000), (name, 1400)) for name in "abc"] == [0, 0, 2560]


@HYBRIDS
def test_a_hybrid_holds_less_than_it_states_and_least_of_short_sessions(kind):
    def held_share(tokens):
        player = Player(cache_kind=kind, block_size=640, cache_tokens=1_000_000)
        sessions = range(2_000_000 // tokens)
        for name in sessions:
            player.play((name, tokens))
        held = 0
        while player.cached((sessions[-1 - held], tokens)):
            held += 1
        return held * tokens / 1_000_000

    assert held_share(2_000) < 0.6 < held_share(20_000) < 1


@pytest.mark.parametrize("kind", ["dense", "linear", "window"])
def test_what_the_cache_evicts_comes_back_from_host_memory_until_a_restart(kind):
    player = Player(cache_kind=kind, cache_tokens=30_000, host_cache_tokens=100_000)
    for name in "abcd":
        player.play((name, 20_001))
    job = player.play(("a", 20_001))
    assert (job.local_tokens, job.pool_tokens) == (0, 19_968)
    assert job.first_token_at - job.arrived_at == approx(0.2, abs=0.01)
    for name in "efghij":
        player.play((name, 20_001))
    assert player.cached(("a", 20_001)) == 0
    player.model.restart(player.now)
    assert player.cached(("j", 20_001)) == 0


@pytest.mark.parametrize(
    ("dialect", "shown"),
    [("vllm", 'cpu_kv_cache_size_tokens="5000"'), ("sglang", "sglang:hicache_host_total_tokens")],
)
@pytest.mark.parametrize("stated", [True, False])
async def test_metrics_show_the_host_tier_only_if_it_is_stated(start, dialect, shown, stated):
    client = await start(dialect=dialect, host_cache_tokens=5000, state_host_cache=stated)
    assert (shown in await (await client.http.get("/metrics")).text()) == stated


async def test_a_linear_model_shows_its_labels_and_serves_its_longest_prompt(start):
    client = await start(
        cache_kind="linear", block_size=640, prefix_match_unit=32, cache_tokens=6400
    )
    metrics = await (await client.http.get("/metrics")).text()
    for label in 'block_size="640"', 'mamba_cache_mode="align"', 'prefix_match_unit="32"':
        assert label in metrics
    assert [await client.cached("word" * 6399) for _ in range(2)] == [0, 6368]


@pytest.mark.parametrize("settings", [{}, {"cache_kind": "linear", "block_size": 100}])
def test_a_match_unit_needs_a_linear_model_whose_block_it_divides(settings):
    with pytest.raises(UserError, match="--prefix-match-unit"):
        EngineSettings(prefix_match_unit=32, **settings)

"""The simulated engine's caches hit where vLLM's do, and hold as much."""

from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families
from pytest import approx

from harness.engines.tiny import cache_labels
from tests.real_engines.hybrids import players
from tests.real_engines.hybrids.players import REPLY_TOKEN, text, turns

pytestmark = pytest.mark.asyncio(loop_scope="module")

RECORDED = Path(__file__).parents[2] / "simulated" / "recorded_metrics"
SESSION = turns("session", 3_000, 1_400, 4)
LAST = SESSION[-1]
# Each is some prompts, and the last one's cached tokens on the dense, linear and window models.
PLAYS = {
    "an append": ([*SESSION, LAST + text("more", 20)], (7_168, 7_040, 7_168)),
    "a resend": ([text("whole blocks", 2_560)] * 2, (2_432, 1_920, 2_432)),
    "an edit in mid-history": ([*SESSION, LAST[:6_900] + text("edit", 400)], (6_784, 5_760, 5_760)),
    "an earlier edit": ([*SESSION, LAST[:4_000] + text("edit", 400)], (3_968, 3_840, 2_944)),
    "a second session": ([text("system", 3_000) + text(n, 1_400) for n in "ab"], (2_944, 0, 0)),
    "a third session": (
        [text("system", 3_000) + text(n, 1_400) for n in "abc"],
        (2_944, 2_560, 2_944),
    ),
}


@pytest.mark.parametrize("name", PLAYS)
async def test_cached_tokens_agree(pair, name):
    prompts, last_hits = PLAYS[name]
    real = await players.play(pair.real, prompts)
    assert await players.play(pair.simulated, prompts) == real
    expected = dict(zip(("dense", "linear", "window"), last_hits, strict=True))
    if pair.name in expected:
        assert real[-1] == expected[pair.name]


async def test_a_hybrid_does_not_cache_a_reply(pair):
    prompt, hits = text("question", 3_030), []
    for url in pair.real, pair.simulated:
        await players.forget(url)
        await players.cached(url, prompt, reply_tokens=400)
        hits.append(await players.cached(url, prompt + [REPLY_TOKEN] * 400 + text("more", 30)))
    real, simulated = hits
    assert 0 < simulated <= len(prompt)
    # A real dense cache has the reply too, which the simulated engine never keeps.
    assert real == (3_328 if pair.name == "dense" else simulated)


@pytest.mark.parametrize(
    ("first_tokens", "step_tokens", "count"), [(2_000, 0, 1), (3_000, 700, 4), (12_000, 300, 6)]
)
async def test_a_full_cache_holds_as_many_sessions(pair, first_tokens, step_tokens, count):
    session_tokens = first_tokens + step_tokens * (count - 1)
    names = range(pair.stated_tokens // session_tokens + 2)
    sessions = [turns(name, first_tokens, step_tokens, count) for name in names]
    real = await players.held_tokens(pair.real, sessions)
    simulated = await players.held_tokens(pair.simulated, sessions)
    print(
        f"\n{pair.name} holds {real / pair.stated_tokens:.0%} of its stated size in sessions of "
        f"{session_tokens} tokens, and its twin {simulated / pair.stated_tokens:.0%}"
    )
    assert simulated == approx(real, abs=session_tokens)


async def test_labels_agree_with_the_simulated_and_the_recorded(pair):
    real, simulated = await cache_labels(pair.real), await cache_labels(pair.simulated)
    [recorded] = text_string_to_metric_families((RECORDED / f"{pair.name}.txt").read_text())
    by_processor = {"mamba_ssm_cache_dtype": real["mamba_ssm_cache_dtype"]}
    assert recorded.samples[0].labels | by_processor == real
    # The simulated engine states whole blocks, and works out its room from that.
    assert int(simulated.pop("kv_cache_size_tokens")) == approx(pair.stated_tokens, rel=0.02)
    assert int(simulated.pop("num_gpu_blocks")) == approx(int(real["num_gpu_blocks"]), rel=0.02)
    assert simulated.items() <= real.items()

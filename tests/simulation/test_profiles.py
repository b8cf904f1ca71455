"""The engine model, given a profile, takes the times that were published for that hardware."""

from typing import get_args

import pytest

from kvhome_loadtest.simulation.profiles import PROFILES, ProfileName
from kvhome_loadtest.simulation.scenario import Scenario
from kvhome_workers.simulated.blocks import Prompt
from kvhome_workers.simulated.model import EngineModel
from kvhome_workers.simulated.pool import SharedPool
from kvhome_workers.simulated.settings import EngineSettings

MARGIN = 0.05


def prompt(tokens, number=0):
    return Prompt(blocks=[hash((number, block)) for block in range(tokens // 64)], tokens=tokens)


def serve(profile, prompts, output_tokens=1, pool=None):
    """The last prompt's job, on an engine that has nothing else to do."""
    model = EngineModel(Scenario(profile=profile).engine(), pool)
    jobs = [model.submit(each, output_tokens, 0.0) for each in prompts]
    while jobs[-1].phase != "done":
        model.advance(model.wake_at)
    return jobs[-1]


@pytest.mark.parametrize(
    ("profile", "tokens", "seconds"),
    [
        ("gpt-oss-120b-h200", 8_192, 0.205),
        ("gpt-oss-120b-h200", 16_384, 0.426),
        ("gpt-oss-120b-h200", 32_768, 0.983),
        ("gpt-oss-120b-h200", 49_152, 1.695),
        ("qwen3-32b-2xh100", 8_192, 8_192 / 15_928),
        ("deepseek-v3-8xh800", 4_989, 4_989 / (73_700 * (1 - 0.563))),
        *(("vllm-router", x * 1000, 0.066 + 0.057 * x + 0.0044 * x**2) for x in (16, 64, 200)),
    ],
)
def test_prefill(profile, tokens, seconds):
    assert serve(profile, [prompt(tokens)]).first_token_at == pytest.approx(seconds, rel=MARGIN)


@pytest.mark.parametrize(
    ("profile", "requests", "tokens", "step_seconds"),
    [
        ("deepseek-v3-8xh800", 1, 4_989, 1 / 21),
        ("vllm-router", 1, 100_000, 0.0106 + 0.00042 + 0.142 * 0.1),
        ("vllm-router", 20, 1_000, 0.0106 + 0.00042 * 20 + 0.142 * 0.02),
    ],
)
def test_decode(profile, requests, tokens, step_seconds):
    job = serve(profile, [prompt(tokens, number) for number in range(requests)], output_tokens=101)
    assert (job.ended_at - job.first_token_at) / 100 == pytest.approx(step_seconds, rel=MARGIN)


def test_a_load_from_the_pool():
    pool, prompts = SharedPool(), [prompt(49_152)]
    serve("gpt-oss-120b-h200", prompts, pool=pool)
    job = serve("gpt-oss-120b-h200", prompts, pool=pool)
    assert job.first_token_at == pytest.approx(0.551, rel=MARGIN)


def test_the_flag_offers_every_profile_and_without_it_the_engines_are_the_default():
    assert set(get_args(ProfileName)) == set(PROFILES)
    assert Scenario().engine() == EngineSettings()

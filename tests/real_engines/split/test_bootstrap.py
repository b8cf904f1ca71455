"""SGLang's hand-off with no router in between, and the simulation's likeness to it."""

import asyncio
import secrets

import pytest

from kvhome_workers.simulated.server import SimulatedEngine
from kvhome_workers.simulated.settings import EngineSettings
from tests.real_engines.fleet import MODEL
from tests.real_engines.sglang.engine import KEY, TEMPLATE_TOKENS
from tests.real_engines.split.pairs import on, prompt, sessions
from tests.simulated.legs import APIS, MESSAGES, RESPONSES, request, send
from tests.simulated.recordings import shape

pytestmark = on("sglang")
PROMPT_WORDS = 100


async def both_legs(engines, api, body):
    async with sessions(engines, KEY) as both:
        async with both[0].get("/server_info") as info:
            port = (await info.json())["disaggregation_bootstrap_port"]
        room = {"bootstrap_host": "127.0.0.1", "bootstrap_port": port}
        body = body | room | {"model": MODEL, "bootstrap_room": secrets.randbits(63)}
        return await asyncio.gather(*(send(http, api, body) for http in both))


@pytest.mark.parametrize("api", APIS)
async def test_decode_engine_goes_on_from_the_prefill_engines_one_token(pair, api):
    first, cold = await both_legs(pair, api, request(api, prompt(api, PROMPT_WORDS), 6))
    _, warm = await both_legs(pair, api, request(api, prompt(api, PROMPT_WORDS), 6, stream=True))
    assert first.values("completion_tokens") + first.values("output_tokens") == [1]
    assert cold.text.startswith(first.text) and cold.text == warm.text != first.text
    assert cold.cached_tokens == first.cached_tokens < TEMPLATE_TOKENS
    assert warm.cached_tokens > PROMPT_WORDS


@pytest.mark.parametrize("api", APIS)
async def test_simulated_legs_have_the_shape_of_the_real_ones(pair, api):
    like = {"dialect": "sglang", "model": (MODEL,), "block_size": 1, "speed": 100}
    async with (
        SimulatedEngine(EngineSettings(handoff="prefill", **like)) as prefill,
        SimulatedEngine(EngineSettings(handoff="decode", **like)) as decode,
    ):
        shapes = []
        for engines in (pair, (prefill, decode)):
            for _ in range(2):  # The second time both have a hit, which Messages leaves out at 0.
                legs = await both_legs(engines, api, request(api, prompt("shape", PROMPT_WORDS), 4))
            shapes.append([shape(leg.objects[0]) for leg in legs])
    assert shapes[0] == shapes[1]


@pytest.mark.parametrize(
    ("api", "key", "kept"), [(MESSAGES, "messages", True), (RESPONSES, "input", False)]
)
async def test_later_system_message_keeps_the_prefix_on_messages_but_not_on_responses(
    pair, api, key, kept
):
    text = prompt(f"system {api}", PROMPT_WORDS)
    body = request(api, "", 2) | {key: [{"role": "user", "content": text}]}
    await both_legs(pair, api, body)
    body[key].append({"role": "system", "content": "Be brief."})
    _, later = await both_legs(pair, api, body)
    assert later.status == 200 and (later.cached_tokens > PROMPT_WORDS) == kept

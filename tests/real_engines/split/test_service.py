"""What a provider relies on, on both engines: a true count, aliases and the engine's version."""

from harness.processes import until
from tests.real_engines.fleet import MODEL
from tests.real_engines.replicas import succeeds
from tests.real_engines.split.front import fronting
from tests.real_engines.split.pairs import NAMED, on, prompt, sessions
from tests.simulated.legs import APIS, CHAT, COMPLETIONS, request

pytestmark = on("nixl", "sglang")


async def served_tokens(engine):
    return [await engine.metric(f"{kind}_tokens_total") for kind in ("prompt", "generation")]


async def test_a_stream_that_asks_for_no_usage_gets_none_and_is_counted(pair):
    async with fronting([pair.whole]) as front:
        for api in (CHAT, COMPLETIONS):
            before = await served_tokens(pair.whole)
            body = request(api, prompt(f"usage {api}", 40), 7) | NAMED | {"stream": True}
            answer, turn = await front.ask(api, body)
            assert not answer.values("usage") and all(each["choices"] for each in answer.objects)
            assert answer.text and answer.raw.endswith("[DONE]\n\n") and not turn.estimated
            counted = [before[0] + turn.prompt_tokens, before[1] + turn.output_tokens]

            async def engine_agrees(counted=counted):
                return await served_tokens(pair.whole) == counted

            await until(engine_agrees)


async def test_an_alias_reaches_the_model_on_every_api(pair):
    async with fronting([pair.whole], f"--model-alias=claude-*={MODEL}") as front:
        for api in APIS:
            body = request(api, prompt("alias", 10), 2) | {"model": "claude-any"}
            answer, turn = await front.ask(api, body)
            assert answer.text and (turn.model, turn.base_models) == ("claude-any", (MODEL,))


async def test_nodes_shows_the_engines_version(pair):
    async with (
        fronting([pair.whole]) as front,
        sessions([pair.whole], pair.whole.key) as [engine],
        engine.get("/server_info" if pair.handoff == "sglang" else "/version") as about,
    ):
        version = (await about.json())["version"]
        assert version in await succeeds("nodes", f"--admin={front.door.admin_url}")

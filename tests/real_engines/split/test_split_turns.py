"""Split turns on real engines, through a real `kvhome serve`."""

import asyncio
import json
import secrets

import pytest

from harness.processes import until
from tests.real_engines.fleet import BLOCK_TOKENS, CHUNK_TOKENS, serve_flags
from tests.real_engines.replicas import succeeds
from tests.real_engines.split.front import fronting
from tests.real_engines.split.pairs import NAMED, PAIRS, UNSPLIT, on, prompt, sessions
from tests.simulated.legs import APIS, CHAT, COMPLETIONS, followed, request, send

# Just over a number of whole chunks, since only those pass through a pool. A router that has
# learned nothing finds a much shorter prompt too cheap to split.
COLD_WORDS = 4 * CHUNK_TOKENS
CASES = [(api, stream) for api in APIS for stream in (False, True)]
PRIVATE = "remote_", "bootstrap", "127.0.0.1"
# What doctor says of them on chat, Messages and Responses.
LATER_SYSTEM_MESSAGES = {
    "nixl": ["warn", "warn", "warn"],
    "pool": ["warn", "ok", "warn"],
    "sglang": ["warn", "ok", "warn"],
}


def split_flags(pair):
    return [f"--handoff={pair.handoff}", *["--pool=lmcache"] * (pair.handoff == "pool")]


def cold(api, stream=False, words=COLD_WORDS):
    """Its salt keeps it from sharing a block with any other request."""
    # After a long list and no plain question, this small model would rather say nothing.
    text = f"{prompt(api, words)}\n\nFirst, a question. What is the capital of France?\nAnswer:"
    return request(api, text, 6, stream) | NAMED | {"cache_salt": secrets.token_hex()}


async def unsplit_text(pair, api):
    async with sessions([pair.whole], pair.whole.key) as [engine]:
        return (await send(engine, api, cold(api) | UNSPLIT)).text


async def computing(pair, asking):
    """The answer, its turn, and the prompt tokens that each engine computed meanwhile."""
    before = [await engine.computed_tokens() for engine in pair]
    answer, turn = await asking
    assert not [word for word in PRIVATE if word in answer.raw], answer.raw
    after = [await engine.computed_tokens() for engine in pair]
    return answer, turn, *(int(a - b) for a, b in zip(after, before, strict=True))


async def nothing_is_held(pair):
    async def is_free():
        return not any([await engine.holds_blocks() for engine in pair])

    await until(is_free, seconds=120)


@on(*PAIRS)
@pytest.mark.timeout(900, func_only=True)
async def test_a_cold_prompt_is_split_and_its_next_turn_is_warm(pair):
    """Each case has a new router, so that what was learned of this machine decides nothing."""
    for api, stream in CASES:
        async with fronting(pair, *split_flags(pair)) as front:
            body = cold(api, stream)
            first, turn, by_prefill, by_decode = await computing(pair, front.ask(api, body))
            print(f"\n{api} {stream=}: {by_prefill} + {by_decode} of {turn.prompt_tokens}", end="")
            assert (turn.prefill_node, turn.node) == (pair.prefill.name, pair.decode.name)
            assert first.text == await unsplit_text(pair, api) != ""
            assert by_prefill >= turn.prompt_tokens - 1 and by_decode < turn.prompt_tokens / 10
            assert first.cached_tokens == (turn.cache_read_tokens or 0) == 0

            asking = front.ask(api, followed(api, body, first.text, "Go on."))
            second, warm, by_prefill, by_decode = await computing(pair, asking)
            print(f", then {by_prefill} + {by_decode} of {warm.prompt_tokens}", end="")
            if pair.handoff != "sglang":
                assert (warm.prefill_node, by_prefill) == (None, 0)
            assert second.cached_tokens == warm.cache_read_tokens
            assert second.cached_tokens == warm.prompt_tokens - by_prefill - by_decode
            assert second.cached_tokens >= turn.prompt_tokens - BLOCK_TOKENS


@on(*PAIRS)
async def test_what_the_prefill_engine_already_had_counts_as_cached(pair):
    for api in APIS:
        async with fronting(pair, *split_flags(pair)) as front:
            body = cold(api)
            start = request(api, prompt(api, COLD_WORDS)[:1000], 1)
            if pair.handoff != "sglang":  # The router joins the weights' salt to the client's.
                start["cache_salt"] = await front.salt_for(
                    cold(CHAT) | {"cache_salt": body["cache_salt"]}
                )
            async with sessions([pair.prefill], pair.prefill.key) as [engine]:
                assert (await send(engine, api, body | start)).status == 200
            answer, turn, by_prefill, _ = await computing(pair, front.ask(api, body))
            assert turn.prefill_node == pair.prefill.name
            assert answer.cached_tokens == turn.cache_read_tokens == turn.prompt_tokens - by_prefill
            assert answer.cached_tokens >= 4 * BLOCK_TOKENS


@on("pool")
async def test_with_a_pool_that_cannot_be_asked_the_decode_engine_still_finds_the_prompt(pair):
    for api in APIS:
        async with fronting(pair, "--handoff=pool") as front:
            answer, turn, _, by_decode = await computing(pair, front.ask(api, cold(api)))
            print(
                f"\n{api}: the decode engine computed {by_decode} of {turn.prompt_tokens}", end=""
            )
            assert (turn.prefill_node, answer.cached_tokens) == (pair.prefill.name, 0)
            assert answer.text == await unsplit_text(pair, api)
            assert by_decode < turn.prompt_tokens / 10


@on(*PAIRS)
async def test_a_bad_request_gets_the_engines_error_with_nothing_of_the_hand_off(pair):
    async with fronting(pair, *split_flags(pair)) as front:
        for api, stream in CASES:
            for body in (cold(api, stream) | {"top_p": "high"}, cold(api, stream, words=4200)):
                answer = await send(front.http, api, body)
                assert answer.status == 400 or answer.values("error"), answer.raw
                assert answer.status < 500
                assert not [word for word in PRIVATE if word in answer.raw], answer.raw
        await nothing_is_held(pair)
        _, turn = await front.ask(CHAT, cold(CHAT))
        assert turn.prefill_node == pair.prefill.name


@on(*PAIRS)
@pytest.mark.parametrize("during", ["prefill", "decode"])
async def test_a_client_that_leaves_strands_no_blocks(pair, during):
    """vLLM frees a stranded hand-off after 30 s, and counts it as expired."""
    expiries = "nixl_num_kv_expired_reqs_total"
    endless = cold(COMPLETIONS, stream=True) | {"max_tokens": 3000, "ignore_eos": True}
    await nothing_is_held(pair)
    expired = await pair.prefill.metric(expiries)
    async with fronting(pair, *split_flags(pair)) as front:
        asking = asyncio.create_task(front.http.post(COMPLETIONS, json=endless))
        if during == "prefill":
            await front.has_sent_to(pair.prefill)
            asking.cancel()
        else:
            (await asking).close()
        [turn] = await until(front.turns)
        assert (turn.outcome, bool(turn.first_token_seconds)) == ("cancelled", during == "decode")
        # Its steps also bring both engines' metrics up to date.
        await front.ask(CHAT, cold(CHAT))
        await nothing_is_held(pair)
    assert await pair.prefill.metric(expiries) == expired


@on(*PAIRS)
async def test_killing_the_prefill_engine_fails_no_request_or_on_sglang_fails_it_clearly(pair):
    async with fronting(pair, *split_flags(pair)) as front:
        cut_short = [asyncio.create_task(send(front.http, api, cold(api, True))) for api in APIS]
        await front.has_sent_to(pair.prefill)
        pair.prefill.process.kill()
        answers = [*await asyncio.gather(*cut_short), await send(front.http, CHAT, cold(CHAT))]
        for api, answer in zip([*APIS, CHAT], answers, strict=True):
            if pair.handoff == "sglang":
                assert answer.status in (502, 503) and "prefill node" in answer.raw
            else:
                assert (answer.status, answer.text) == (200, await unsplit_text(pair, api))
            # Every reply's headers name the decode node, and so may an error.
            said = answer.raw.replace(pair.decode.name, "")
            assert not [word for word in PRIVATE if word in said], said
        turns = await until(lambda: len(turns := front.turns()) >= len(APIS) and turns)
        legs = [leg for turn in turns for leg in turn.earlier_attempts if leg.prefill]
        assert "failed" in {leg.outcome for leg in legs}
        await nothing_is_held([pair.decode])


@on(*PAIRS)
@pytest.mark.timeout(900, func_only=True)
async def test_doctor_makes_a_hand_off_and_finds_what_the_template_does(pair):
    flags = *serve_flags(list(pair)), *split_flags(pair)
    verdicts = {}
    for finding in json.loads(await succeeds("doctor", "--json", *flags, seconds=800))["findings"]:
        print("\n{verdict} {check}: {found}".format(**finding), end="")
        verdicts.setdefault(finding["check"], []).append(finding["verdict"])
    assert verdicts["handoff"] == verdicts["billing-line"] == ["ok"]
    assert verdicts["system-messages"] == LATER_SYSTEM_MESSAGES[pair.handoff]

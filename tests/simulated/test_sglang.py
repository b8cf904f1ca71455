"""Replays requests recorded from SGLang 1.0.1, and compares the answers."""

import json
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvhome.engines.metrics import parse_metrics
from tests.simulated.prompts import full
from tests.simulated.recordings import SGLANG_FILE, events, recorded, replay, shape

RECORDED = recorded(SGLANG_FILE)
LIKE_RECORDED = {"dialect": "sglang", "model": ("smol",), "block_size": 1, "max_model_len": 4096}
PROMPT = "a prompt " * 100


def messages(text):
    """The errors' wording. Their numbers come from the tokenizer."""
    return [re.sub(r"\d+", "N", found) for found in re.findall(r'"message": ?"(.*?)"', text)]


def assert_alike(text, record):
    if "text" in record:
        assert events(text) == events(record["text"])
    else:
        assert shape(json.loads(text)) == shape(record["json"])
    if record["name"].startswith(("error", "full")):
        assert messages(text) == messages(record.get("text") or json.dumps(record["json"]))


@pytest.mark.parametrize("name", [name for name in RECORDED if not re.match("full|metrics", name)])
async def test_answer_has_the_keys_events_and_errors_of_the_recorded_one(start, name):
    client = await start(**LIKE_RECORDED, api_key="k" if name == "error_key" else None)
    if "warm" in name:
        await replay(client, RECORDED[name.replace("warm", "cold")])
    assert_alike(await replay(client, RECORDED[name]), RECORDED[name])


@pytest.mark.parametrize("name", [name for name in RECORDED if name.startswith("full")])
async def test_full_queue_refuses_as_the_recorded_one_did(start, name):
    client = await start(**LIKE_RECORDED, max_queued_requests=2, speed=1e-6)
    with full(client.engine):
        assert_alike(await replay(client, RECORDED[name]), RECORDED[name])


def series(text):
    families = text_string_to_metric_families(text)
    return {(sample.name, *sorted(sample.labels)) for each in families for sample in each.samples}


async def test_every_metric_is_one_of_sglangs_and_the_router_reads_both_alike(start):
    client = await start(**LIKE_RECORDED, cache_tokens=8192)
    assert [await client.cached(PROMPT) for _ in range(2)] == [0, 224]
    text, real_text = await replay(client, RECORDED["metrics"]), RECORDED["metrics"]["text"]
    assert series(text) <= series(real_text)
    ours, real = parse_metrics(text.encode()), parse_metrics(real_text.encode())
    assert (ours.prompt_tokens, ours.cached_tokens, ours.output_tokens) == (450, 224, 2)
    for field in ("started_at", "cache_tokens", "block_tokens", "context_tokens"):
        assert getattr(ours, field) == getattr(real, field)
    assert list(ours.ranks) == list(real.ranks)


async def test_adapter_is_listed_by_its_name_but_applied_only_after_the_bases(start):
    client = await start(dialect="sglang", lora=("sql",))
    cards = (await client.get("/v1/models"))["data"]
    assert [(card["id"], card["parent"]) for card in cards] == [("sim", None), ("sql", "sim")]
    models = "sim", "sql", "sim:sql", "sim:sql"
    assert [await client.cached(PROMPT, model=model) for model in models] == [0, 192, 0, 192]


async def test_responses_never_applies_an_adapter(start):
    client = await start(dialect="sglang", lora=("sql",))
    await client.post("/v1/responses", model="sim", input=PROMPT)
    for model in ("sql", "sim:sql"):
        reply = await client.post("/v1/responses", model=model, input=PROMPT)
        assert reply["usage"]["input_tokens_details"]["cached_tokens"] == 192


async def test_billing_line_is_part_of_the_prompt(start):
    client, question = await start(dialect="sglang"), [{"role": "user", "content": PROMPT}]
    for serial in range(2):
        system = [{"type": "text", "text": f"x-anthropic-billing-header: cch={serial}"}]
        reply = await client.post("/v1/messages", system=system, messages=question, max_tokens=1)
        assert "cache_read_input_tokens" not in reply["usage"]

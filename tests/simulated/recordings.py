"""Requests that real engines have answered, and how to compare another answer with theirs."""

import json
from itertools import groupby
from pathlib import Path

VLLM_FILE = Path(__file__).with_name("recorded.jsonl")
SGLANG_FILE = Path(__file__).with_name("recorded_sglang.jsonl")
NAMES = ("type", "object", "role", "finish_reason", "stop_reason", "status")


def recorded(file):
    return {record["name"]: record for record in map(json.loads, file.read_text().splitlines())}


def encoded(body):
    if body is None or isinstance(body, str):
        return body
    return json.dumps(body).replace("TOO LONG", "a " * 9000)


def shape(value, key=None):
    """Keys, types and the values that name things, with repeats in a list folded."""
    if key == "sampling_params":
        return "unchecked"
    if isinstance(value, dict):
        return {key: shape(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [item for item, _ in groupby(map(shape, value))]
    return value if key in NAMES else type(value)


def events(text):
    lines = (line.split(": ", 1) for line in text.replace("[DONE]", '"done"').splitlines() if line)
    return [rest if field == "event" else shape(json.loads(rest)) for field, rest in lines]


async def replay(client, record):
    response = await client.http.request(
        record["method"], record["path"], data=encoded(record["body"]), headers=record["headers"]
    )
    assert response.status == record["status"]
    return await response.text()

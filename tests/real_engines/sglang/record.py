"""Records the replies of a real SGLang that the simulated engine is compared with in `make test`.

unshare --map-root-user --net .venv/bin/python -m tests.real_engines.sglang.record
"""

import asyncio
import json
import re

import aiohttp

from harness.engines.servers import bring_up_loopback
from tests.real_engines.fleet import MODEL
from tests.real_engines.sglang.engine import Engine
from tests.real_engines.sglang.install import PREFIX
from tests.simulated.recordings import SGLANG_FILE, encoded
from tests.support.fleet import PATHS

# How the names end of the metrics of load, size and tokens. All of them would be far longer.
KEPT_METRICS = "reqs|tokens_total|requests_total|num_tokens|token_usage|page_size|context_len"


def request(api, text, output_tokens=2, **fields):
    messages = [{"role": "user", "content": text}]
    prompt = {
        "chat": {"messages": messages, "max_tokens": output_tokens},
        "completions": {"prompt": text, "max_tokens": output_tokens},
        "messages": {"messages": messages, "max_tokens": output_tokens},
        "responses": {"input": text, "max_output_tokens": output_tokens},
    }[api]
    return PATHS[api], {"model": MODEL, "temperature": 0} | prompt | fields


def requests():
    """Each one's name, path and body. A warm one follows its cold one, under the same salt."""
    question = "Why is the sky blue, and why is the sea blue too? Explain it at length. Because"
    for api in PATHS:
        usage = {"stream_options": {"include_usage": True}} if "completions" in PATHS[api] else {}
        for suffix, fields in (("", {}), ("_stream", {"stream": True})):
            asked = fields | (usage if fields else {}) | {"cache_salt": api + suffix}
            for state in ("cold", "warm"):
                yield f"{api}_{state}{suffix}", *request(api, question, **asked)
            yield f"error_{api}_too_long{suffix}", *request(api, "TOO LONG", **fields)
            yield f"error_{api}_too_much_output{suffix}", *request(api, question, 4090, **fields)
        yield f"{api}_bad_json", PATHS[api], "{"
        yield f"{api}_unknown_model", *request(api, question, model="other", cache_salt=api + "1")
        yield f"{api}_unknown_adapter", *request(api, "Hi", model=f"{MODEL}:other")
    yield "chat_stream_no_usage", *request("chat", question, stream=True)
    yield "error_no_render", "/v1/chat/completions/render", request("chat", "Hi")[1]
    yield "count_tokens", "/v1/messages/count_tokens", request("messages", "Hi")[1]
    yield "tokenize", "/tokenize", {"model": MODEL, "prompt": "Hi"}
    yield "models", "/v1/models", None


async def exchange(http, name, path, body, headers=None):
    method = "GET" if body is None else "POST"
    async with http.request(method, path, data=encoded(body), headers=headers) as reply:
        # Some errors name a file of SGLang's, by its full path.
        answer = {"text": (await reply.text()).replace(str(PREFIX), "")}
    if reply.content_type == "application/json":
        answer = {"json": json.loads(answer["text"])}
    asked = {"name": name, "method": method, "path": path, "headers": headers or {}, "body": body}
    return asked | {"status": reply.status} | answer


async def record(engine):
    headers = {"authorization": f"Bearer {engine.key}", "content-type": "application/json"}
    async with aiohttp.ClientSession(engine.url, headers=headers) as http:
        records = [await exchange(http, *each) for each in requests()]
        wrong_key = {"authorization": "Bearer wrong"}
        records.append(await exchange(http, "error_key", *request("chat", "Hi"), wrong_key))
        rank = {"x-data-parallel-rank": "7"}
        records.append(await exchange(http, "error_no_such_rank", *request("chat", "Hi"), rank))
        async with engine.full():
            for api in PATHS:
                for suffix, stream in (("", False), ("_stream", True)):
                    refused = request(api, "Hi", stream=stream)
                    records.append(await exchange(http, f"full_{api}{suffix}", *refused))
        metrics = await exchange(http, "metrics", "/metrics", None)
    kept = re.findall(rf"(?m)^sglang:\w*(?:{KEPT_METRICS})\{{.*\n", metrics["text"])
    return [*records, metrics | {"text": "".join(kept)}]


async def main():
    bring_up_loopback()
    async with Engine() as engine:
        records = await record(engine)
    SGLANG_FILE.write_text("".join(json.dumps(r, separators=(",", ":")) + "\n" for r in records))


if __name__ == "__main__":
    asyncio.run(main())

"""The same request on each of the four APIs, and what its reply says. Real engines use it too."""

import json

import aiohttp

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
APIS = CHAT, COMPLETIONS, MESSAGES, RESPONSES
PREFILL_LEG = {"kv_transfer_params": {"do_remote_decode": True, "do_remote_prefill": False}}


def request(api, text, limit, stream=False):
    body = {"temperature": 0, "stream": stream}
    if stream and api in (CHAT, COMPLETIONS):
        body["stream_options"] = {"include_usage": True}
    if api == COMPLETIONS:
        return body | {"prompt": text, "max_tokens": limit}
    if api == RESPONSES:
        return body | {"input": text, "max_output_tokens": limit}
    return body | {"messages": [{"role": "user", "content": text}], "max_tokens": limit}


def followed(api, body, reply, text):
    """The conversation's next request, after this reply."""
    if api == COMPLETIONS:
        return body | {"prompt": body["prompt"] + reply + text}
    key = "input" if api == RESPONSES else "messages"
    earlier = [{"role": "user", "content": body[key]}] if isinstance(body[key], str) else body[key]
    later = {"role": "assistant", "content": reply}, {"role": "user", "content": text}
    return body | {key: [*earlier, *later]}


class Answer:
    """A reply, streamed or not."""

    def __init__(self, status, raw, cut=False):
        self.status, self.raw, self.cut = status, raw, cut
        lines = [line.removeprefix("data: ") for line in raw.splitlines()]
        self.objects = [json.loads(line) for line in lines if line.startswith("{")]

    def values(self, key):
        """Every value under this key, at any depth."""
        found = []
        json.loads(json.dumps(self.objects), object_hook=lambda o: found.append(o.get(key)) or o)
        return [value for value in found if value is not None]

    @property
    def handoff(self):
        """What to add to the request for the decode engine."""
        return {"kv_transfer_params": self.objects[0]["kv_transfer_params"]}

    @property
    def cached_tokens(self):
        return (self.values("cached_tokens") + self.values("cache_read_input_tokens") or [0])[-1]

    @property
    def text(self):
        """On Responses, whose last event repeats the text, only the deltas count."""
        deltas = [value for value in self.values("delta") if isinstance(value, str)]
        contents = [value for value in self.values("content") if isinstance(value, str)]
        return "".join(deltas or contents or [v for v in self.values("text") if isinstance(v, str)])


async def send(http, api, body, headers=None):
    async with http.post(api, json=body, headers=headers) as response:
        raw = b""
        try:
            async for data in response.content.iter_any():
                raw += data
        except aiohttp.ClientPayloadError:
            return Answer(response.status, raw.decode(), cut=True)
        return Answer(response.status, raw.decode())

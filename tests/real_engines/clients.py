"""One turn through each official SDK and through gRPC, and a conversation made of such turns."""

import json
import random
import warnings
from dataclasses import dataclass
from functools import partial

import anthropic
import grpc
import openai

from kvhome.v1 import router_pb2, router_pb2_grpc
from tests.real_engines.fleet import MODEL

OUTPUT_TOKENS = 6
WORDS = ("river", "stone", "cloud", "garden", "window", "letter", "market", "winter", "bridge")


@dataclass
class Door:
    """Where a client connects: a router replica, or an engine itself."""

    url: str
    key: str
    grpc_address: str = ""
    admin_url: str = ""


@dataclass
class Turn:
    headers: object
    text: str
    prompt_tokens: int
    cached_tokens: int

    @property
    def node(self):
        return self.headers["x-kvhome-node"]

    def __str__(self):
        return f"{self.cached_tokens}/{self.prompt_tokens} {self.headers['x-kvhome-reason']}"


def openai_client(door):
    return openai.OpenAI(base_url=f"{door.url}/v1", api_key=door.key, max_retries=0)


def completion_turn(create, text_of, stream, **prompt):
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    raw = create(model=MODEL, max_tokens=OUTPUT_TOKENS, temperature=0, **prompt, **options)
    chunks = list(raw.parse()) if stream else [raw.parse()]
    text = "".join(text_of(choice) or "" for chunk in chunks for choice in chunk.choices)
    usage = chunks[-1].usage
    return Turn(raw.headers, text, usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens)


def chat(door, history, stream):
    def text_of(choice):
        return (choice.delta if stream else choice.message).content

    with openai_client(door) as client:
        create = client.chat.completions.with_raw_response.create
        # After a long list, this small model would rather say nothing.
        at_length = {"min_tokens": OUTPUT_TOKENS}
        return completion_turn(create, text_of, stream, messages=history, extra_body=at_length)


def completions(door, history, stream):
    prompt = "".join(message["content"] for message in history)
    # The SDK calls this whole API deprecated, but engines serve it.
    quiet = warnings.catch_warnings(action="ignore", category=DeprecationWarning)
    with quiet, openai_client(door) as client:
        create = client.completions.with_raw_response.create
        return completion_turn(create, lambda choice: choice.text, stream, prompt=prompt)


def responses(door, history, stream):
    with openai_client(door) as client:
        raw = client.responses.with_raw_response.create(
            model=MODEL,
            input=history,
            max_output_tokens=OUTPUT_TOKENS,
            temperature=0,
            stream=stream,
        )
        reply = list(raw.parse())[-1].response if stream else raw.parse()
    cached_tokens = reply.usage.input_tokens_details.cached_tokens
    return Turn(raw.headers, reply.output_text, reply.usage.input_tokens, cached_tokens)


def messages(door, history, stream):
    request = {
        "model": MODEL,
        "messages": history,
        "max_tokens": OUTPUT_TOKENS,
        "extra_body": {"temperature": 0},
    }
    # This key travels as `x-api-key`, which vLLM does not read: the router has to translate it.
    with anthropic.Anthropic(base_url=door.url, api_key=door.key, max_retries=0) as client:
        if stream:
            with client.messages.stream(**request) as events:
                headers, reply = events.response.headers, events.get_final_message()
        else:
            raw = client.messages.with_raw_response.create(**request)
            headers, reply = raw.headers, raw.parse()
    usage = reply.usage
    cached_tokens = usage.cache_read_input_tokens  # SGLang leaves out a zero.
    written_tokens = usage.cache_creation_input_tokens
    prompt_tokens = usage.input_tokens + (cached_tokens or 0) + (written_tokens or 0)
    return Turn(headers, reply.content[0].text, prompt_tokens, cached_tokens)


def generate(door, history, stream):
    """Typed messages always stream. A reply in one piece is asked for with a `json_body`."""
    fields = {"model": MODEL, "messages": history, "max_tokens": OUTPUT_TOKENS, "temperature": 0}
    request = router_pb2.Request(**fields if stream else {"json_body": json.dumps(fields).encode()})
    with grpc.insecure_channel(door.grpc_address) as channel:
        stub = router_pb2_grpc.RouterStub(channel)
        call = stub.Generate(request, metadata=[("authorization", f"Bearer {door.key}")])
        events = list(call)
        headers = dict(call.initial_metadata())
    if stream:
        text = "".join(event.text for event in events)
    else:
        body = json.loads(b"".join(event.data for event in events))
        text = body["choices"][0]["message"]["content"]
    usage = events[-1].usage
    return Turn(headers, text, usage.prompt_tokens, usage.cached_tokens)


CLIENTS = {
    f"{api.__name__}-{'streamed' if stream else 'whole'}": partial(api, stream=stream)
    for api in (chat, completions, responses, messages, generate)
    for stream in (True, False)
}


class Conversation:
    """Sends no session id, and shares no block of text with one of another seed."""

    def __init__(self, client, seed):
        self._client = client
        self._random = random.Random(seed)
        self._history = []

    def say(self, door, tokens):
        self.write(tokens)
        return self.send(door)

    def write(self, tokens):
        words = " ".join(self._random.choices(WORDS, k=tokens))
        self._history.append({"role": "user", "content": f"\nA list: {words}.\nDescribe it:"})

    def locate(self, door):
        """What the router expects of the turn that has been written."""
        body = json.dumps({"model": MODEL, "messages": self._history}).encode()
        with grpc.insecure_channel(door.grpc_address) as channel:
            return router_pb2_grpc.RouterStub(channel).Locate(router_pb2.Request(json_body=body))

    def send(self, door):
        turn = self._client(door, self._history)
        assert turn.text
        self._history.append({"role": "assistant", "content": turn.text})
        return turn

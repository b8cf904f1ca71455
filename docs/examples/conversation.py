"""Two turns over gRPC. Usage: conversation.py HOST:PORT MODEL"""

import sys

import grpc

from kvhome.v1.router_pb2 import Message, Request
from kvhome.v1.router_pb2_grpc import RouterStub

address, model = sys.argv[1:]
messages = [Message(role="system", content="You review Python code. " * 100)]

with grpc.insecure_channel(address) as channel:
    router = RouterStub(channel)
    for question in ("What is a generator?", "And a coroutine?"):
        messages.append(Message(role="user", content=question))
        request = Request(model=model, messages=messages, max_tokens=20)
        first, *texts, last = router.Generate(request)
        messages.append(Message(role="assistant", content="".join(each.text for each in texts)))
        print(
            f"{first.decision.node} ({first.decision.reason}): "
            f"{last.usage.cached_tokens} of {last.usage.prompt_tokens} tokens cached"
        )

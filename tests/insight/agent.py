"""A scripted agent, whose every request is kept."""

import copy
import itertools

from tests.support.fleet import words

_numbers = itertools.count()


def tool(name, description="Does a thing."):
    return {"type": "function", "function": {"name": name, "description": description}}


class Agent:
    path = "/v1/chat/completions"

    def __init__(self, id="s", turn_bytes=2000, **headers):
        self.headers = (
            {"user-agent": "agent/1.2.3"} | ({"x-session-id": id} if id else {}) | headers
        )
        self.fields = {"model": "sim", "max_tokens": 2, "tools": [tool(name) for name in "abc"]}
        self.system = words(4000, "system")
        self.turn_bytes = turn_bytes
        self.messages = []
        self.sent = []

    def next_body(self):
        if self.messages:
            self.messages.append({"role": "assistant", "content": f"Answer {next(_numbers)}."})
        return self.ask()

    def ask(self):
        self.messages.append({"role": "user", "content": words(self.turn_bytes, next(_numbers))})
        return self.body()

    def body(self):
        messages = [{"role": "system", "content": self.system}, *self.messages]
        body = copy.deepcopy(self.fields | {"messages": messages})
        self.sent.append({"path": self.path, "headers": dict(self.headers), "body": body})
        return body

    def turns(self, count):
        for _ in range(count):
            self.next_body()
        return self

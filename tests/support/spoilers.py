"""An agent's conversation on each API, and the four ways in which it can spoil its own prefix."""

import itertools
import random

from tests.support.fleet import PATHS, words

WAYS = "billing-line", "tool-order", "system-messages", "volatile-line"
CHAT_APIS = "chat", "messages", "responses"
CLOCK = "^The time is "
# The settings of a router that repairs them all.
REPAIRS = {"rewrite": ("tool-order", "system-messages"), "volatile_line": (CLOCK,)}
_numbers = itertools.count()


class Agent:
    """Each turn it calls a tool, and is given the result."""

    def __init__(
        self,
        api,
        spoils=None,
        system_bytes=4000,
        turn_bytes=400,
        model="sim",
        task_bytes=0,
        name="",
        has_clock=True,
    ):
        self.api, self.path, self.spoils, self.model = api, PATHS[api], spoils, model
        self._name, self._turn_bytes, self._turn = name or f"a{next(_numbers)}", turn_bytes, 0
        self._has_clock = has_clock
        self._rules = words(system_bytes, self._name)
        self.messages = [{"role": "user", "content": words(task_bytes or turn_bytes, "task")}]

    def next_body(self):
        self._turn += 1
        if self._turn > 1:
            self.messages += self._exchange(f"call{self._turn}")
        if self.spoils == "system-messages":
            self.messages.append({"role": "system", "content": f"{self._turn} steps are done."})
        minute = self._turn if self.spoils == "volatile-line" else 0
        clock = f"The time is 9:{minute:02}.\n" if self._has_clock else ""
        system = [f"You are {self._name}.\n{clock}{self._rules}"]
        if self.spoils == "billing-line":
            system.insert(0, f"x-anthropic-billing-header: cc_version=2.1; cch={self._turn:05};")
        names = ["read", "write", "grep", "list"]
        if self.spoils == "tool-order":
            names = names[self._turn % 4 :] + names[: self._turn % 4]
            random.Random(self._turn).shuffle(rest := names[1:])
            names[1:] = rest
        body = {"model": self.model, "tools": [self._tool(name) for name in names]}
        blocks = [{"type": "text", "text": text} for text in system]
        return (
            body
            | {
                "chat": {"messages": [{"role": "system", "content": blocks}, *self.messages]},
                "messages": {"system": blocks, "messages": list(self.messages)},
                "responses": {"instructions": "\n".join(system), "input": list(self.messages)},
            }[self.api]
            | {"max_output_tokens" if self.api == "responses" else "max_tokens": 2}
        )

    def _tool(self, name):
        schema = {"type": "object", "properties": {"z": {"type": "string"}, "a": {"type": "null"}}}
        tool = {"name": name, "description": f"To {name} a file."}
        return {
            "chat": {"type": "function", "function": tool | {"parameters": schema}},
            "messages": tool | {"input_schema": schema},
            "responses": {"type": "function", **tool, "parameters": schema},
        }[self.api]

    def _exchange(self, id):
        result, call = words(self._turn_bytes, id), {"name": "read", "arguments": "{}"}
        if self.api == "chat":
            calls = [{"id": id, "type": "function", "function": call}]
            return [
                {"role": "assistant", "content": "Reading.", "tool_calls": calls},
                {"role": "tool", "tool_call_id": id, "content": result},
            ]
        if self.api == "messages":
            use = {"type": "tool_use", "id": id, "name": "read", "input": {}}
            answer = {"type": "tool_result", "tool_use_id": id, "content": result}
            return [{"role": "assistant", "content": [use]}, {"role": "user", "content": [answer]}]
        return [
            {"type": "function_call", "call_id": id, **call},
            {"type": "function_call_output", "call_id": id, "output": result},
        ]

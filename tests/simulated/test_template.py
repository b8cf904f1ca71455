import json

import msgspec
import pytest

from kvhome_workers.simulated.wire.bodies import ChatBody, CountTokensBody, ResponsesBody

MARK = {"cache_control": {"type": "ephemeral"}}
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "ls", "arguments": "{}"}}]}


def tokens(api, fields):
    base = {"messages": [{"role": "user", "content": "hi"}], "input": "hi"}
    return msgspec.json.decode(json.dumps(base | fields), type=api).tokens()


def text(words):
    return {"type": "text", "text": words}


def says(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}]}


def result(words):
    return says({"type": "tool_result", "tool_use_id": "1", "content": [text(words)]})


def tool(schema, **more):
    return {"tools": [{"name": "ls", "input_schema": schema, **more}]}


@pytest.mark.parametrize(
    ("api", "one", "other"),
    [
        (ChatBody, {}, says(text("hi")) | {"temperature": 1}),
        (
            ChatBody,
            {"messages": [CALL | {"content": ""}]},
            {"messages": [CALL | {"content": None}]},
        ),
        (CountTokensBody, tool({}), tool({}, **MARK) | says(text("hi") | MARK)),
        (
            CountTokensBody,
            {"system": "Be kind."},
            {"system": [text("x-anthropic-billing-header: cch=1"), text("Be kind.")]},
        ),
        (ResponsesBody, {}, {"input": [{"type": "message", "role": "user", "content": "hi"}]}),
    ],
)
def test_change_that_a_model_cannot_see_renders_the_same(api, one, other):
    assert tokens(api, one) == tokens(api, other)


@pytest.mark.parametrize(
    ("api", "one", "other"),
    [
        (ChatBody, {"reasoning_effort": "low"}, {"reasoning_effort": "high"}),
        (ChatBody, {"messages": [CALL]}, {"messages": [{"role": "assistant"}]}),
        (ChatBody, says({"image_url": {"url": "data:a"}}), says({"image_url": {"url": "data:b"}})),
        (CountTokensBody, tool({"a": 1, "b": 2}), tool({"b": 2, "a": 1})),
        (CountTokensBody, {}, {"thinking": {"type": "adaptive"}}),
        (CountTokensBody, result("one"), result("two")),
        (ResponsesBody, {}, {"reasoning": {"effort": "low"}}),
        (ResponsesBody, {"input": [{"output": "one"}]}, {"input": [{"output": "two"}]}),
    ],
)
def test_change_that_a_model_sees_renders_differently(api, one, other):
    assert tokens(api, one) != tokens(api, other)

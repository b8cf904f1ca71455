import json

import msgspec
import pytest

from kvhome_workers.simulated.settings import EngineSettings
from kvhome_workers.simulated.wire.bodies import ChatBody, CountTokensBody, ResponsesBody
from kvhome_workers.simulated.wire.errors import ApiError

MARK = {"cache_control": {"type": "ephemeral"}}
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "ls", "arguments": "{}"}}]}


def tokens(api, fields, **settings):
    base = {"messages": [{"role": "user", "content": "hi"}], "input": "hi"}
    return msgspec.json.decode(json.dumps(base | fields), type=api).tokens(
        EngineSettings(**settings)
    )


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


def conversation(*turns):
    items = [{"role": role, "content": content} for role, content in turns]
    return {"messages": items, "input": items}


LATER = conversation(("system", "A"), ("user", "hi"), ("system", "B"))


@pytest.mark.parametrize("api", [ChatBody, CountTokensBody, ResponsesBody])
@pytest.mark.parametrize("dialect", ["vllm", "sglang"])
def test_only_sglang_renders_the_billing_line_and_both_leave_a_system_message_in_place(
    api, dialect
):
    billed = conversation(("system", [text("x-anthropic-billing-header: cch=1\n"), text("A")]))
    assert (b"cch" in tokens(api, billed, dialect=dialect)) == (dialect == "sglang")
    assert b"hi<|end|>\n<|system|>\nB" in tokens(api, LATER, dialect=dialect)


@pytest.mark.parametrize(
    ("dialect", "api", "turns"),
    [
        ("vllm", CountTokensBody, [("system", "AB"), ("user", "hi")]),
        ("sglang", CountTokensBody, [("system", "A"), ("user", "hi\n\n<system>B</system>")]),
        ("sglang", ResponsesBody, [("system", "A\n\nB"), ("user", "hi")]),
    ],
)
def test_system_first_template_has_a_later_system_message_moved(dialect, api, turns):
    moved = tokens(api, LATER, dialect=dialect, system_first=True)
    assert moved == tokens(api, conversation(*turns))


@pytest.mark.parametrize(
    ("dialect", "api"), [("vllm", ChatBody), ("vllm", ResponsesBody), ("sglang", ChatBody)]
)
def test_system_first_template_refuses_where_the_engine_moves_nothing(dialect, api):
    with pytest.raises(ApiError, match="must come first"):
        tokens(api, LATER, dialect=dialect, system_first=True)


def test_reasoning_is_dropped_once_the_user_speaks_again():
    thought = "assistant", [{"type": "thinking", "thinking": "hmm"}, text("ok")]
    tool_result = "user", [{"type": "tool_result", "content": "done"}]
    working = conversation(("user", "hi"), thought, tool_result)
    answered = conversation(("user", "hi"), thought, ("user", "more"))
    assert b"hmm" in tokens(CountTokensBody, working, drop_reasoning=True)
    assert b"hmm" in tokens(CountTokensBody, answered)
    assert b"hmm" not in tokens(CountTokensBody, answered, drop_reasoning=True)

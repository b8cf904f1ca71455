"""What agents do beside their conversation is not taken for a break."""

import json

import pytest

from kvhome.insight.request_log import Logged, explain_log
from kvhome.prompt.body import ResponsesBody, decode
from tests.insight.agent import Agent, tool
from tests.insight.test_changes import labels
from tests.support.fleet import words


def beside(agent, system=None, tools=""):
    """Another conversation in the same log, under the same id."""
    other = Agent()
    other.headers, other.sent, other.system = agent.headers, agent.sent, system or agent.system
    other.fields["tools"] = [tool(name) for name in tools]
    return other


@pytest.fixture(params=["s", None], ids=["id", "no id"])
def agent(request):
    return Agent(request.param, turn_bytes=300)


def prefilled(agent):
    """Its last request, ending with how the reply must begin."""
    agent.sent[-1]["body"]["messages"].append({"role": "assistant", "content": "{"})


def test_titles_that_end_with_the_same_prefill_are_not_edits_of_each_other(agent):
    beside(agent, "Quota.").turns(1)
    for _ in range(3):
        prefilled(beside(agent, "Name it.").turns(1))
        agent.turns(1)
    assert labels(agent) == ["side_call", "side_call", "first", *["side_call", "append"] * 2]


def test_a_reply_that_takes_the_place_of_its_prefill_is_an_append(agent):
    for _ in range(4):
        prefilled(agent.turns(1))
    assert labels(agent) == ["first", *["append"] * 3]


def test_a_gateways_own_fields_on_the_last_reply_are_no_edit(agent):
    for _ in range(4):
        agent.next_body()["messages"][-2]["provider_specific_fields"] = {"refusal": None}
    assert labels(agent) == ["first", *["append"] * 3]


def test_a_side_call_that_is_sent_again_stays_a_side_call(agent):
    quota = beside(agent, "Quota.").turns(1)
    quota.body()
    agent.turns(2)
    quota.body()
    assert labels(agent.turns(1)) == [*["side_call"] * 2, "first", "append", "side_call", "append"]


def test_a_plain_chat_that_starts_after_its_title_is_no_side_call():
    chat = beside(Agent())
    beside(chat, "Name it.").turns(1)
    assert labels(chat.turns(2), 1) == ["first", "append"]


def test_a_title_made_from_the_history_of_a_plain_chat_is_a_side_call(agent):
    chat = beside(agent).turns(3)
    titler = beside(agent, "Name it.")
    titler.messages = chat.messages[:]
    titler.turns(1)
    assert labels(chat.turns(2), 3) == ["side_call", "branch", "append"]


def test_recaps_of_the_growing_history_break_nothing(agent):
    recapper = beside(agent, "Sum it up.")
    for _ in range(3):
        recapper.messages = agent.turns(2).messages
        recapper.body()
    assert set(labels(agent.turns(1))) <= {"first", "append", "branch", "side_call"}


def test_tools_that_are_dropped_for_good_are_a_break(agent):
    del agent.turns(3).fields["tools"]
    assert labels(agent.turns(2), 3) == ["tools", "append"]


@pytest.mark.parametrize("parent_turns", [1, 0], ids=["parent between", "back to back"])
def test_sub_agents_of_one_kind_do_not_compact_each_other(parent_turns):
    parent = Agent().turns(3)
    for _ in range(3):
        beside(parent, "Explore.", "ab").turns(4)
        parent.turns(parent_turns)
    parent.turns(1 - parent_turns)
    assert set(labels(parent)) == {"first", "append"}
    assert labels(parent).count("first") == 4


def test_a_sub_agent_with_its_parents_tools_is_told_by_its_system_prompt():
    parent = Agent().turns(4)
    beside(parent, words(2000, "explorer"), "abc").turns(2)
    assert labels(parent, 4) == ["first", "append"]


def test_a_compaction_that_also_edits_the_system_prompt_is_still_a_break():
    parent = Agent().turns(4)
    beside(parent, parent.system + " It is Friday.", "abc").turns(2)
    assert labels(parent, 4) == ["system compaction", "append"]


def test_a_note_taken_off_the_last_message_is_a_history_edit_from_the_second_turn():
    agent = Agent()
    for minute in range(4):
        agent.next_body()
        agent.sent[-1]["body"]["messages"][-1]["content"] += f"It is 9:{minute}."
    assert labels(agent) == ["first", *["history_edit"] * 3]


def test_a_clock_in_the_system_prompt_is_a_break_from_the_second_turn(agent):
    for minute in range(3):
        agent.system = f"It is 9:{minute}."
        agent.turns(1)
    assert labels(agent) == ["first", "system", "system"]


def test_an_edit_of_the_first_reply_is_a_history_edit(agent):
    agent.turns(4).messages[1]["content"] = "Without its reasoning."
    assert labels(agent.turns(2), 4) == ["history_edit", "append"]


def test_a_long_chain_of_stored_responses_is_one_session_of_appends():
    def logged(turn):
        body = {"model": "m", "input": f"Step {turn}.", "previous_response_id": f"r{turn}"}
        return Logged(turn, {"thread-id": "t"}, decode(json.dumps(body).encode(), ResponsesBody))

    requests = explain_log(map(logged, range(1, 21)))
    assert [(each.session, each.kind) for each in requests[1:]] == [("1", "append")] * 19

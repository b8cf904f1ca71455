"""No reply that real engines have given is taken for one in which they gave up."""

import json
from pathlib import Path

import pytest

from kvhome.engines.reading import ENDING_MARKS, ReplyReader

FOLDER = Path(__file__).parents[1] / "simulated"


@pytest.mark.parametrize("name", ["recorded.jsonl", "recorded_sglang.jsonl"])
def test_a_real_reply_has_no_fault_but_the_error_that_it_states(name):
    exchanges = map(json.loads, (FOLDER / name).read_text().splitlines())
    replies = [each for each in exchanges if each["status"] == 200 and each["path"] in ENDING_MARKS]
    assert replies
    for each in replies:
        reader = ReplyReader("text" in each, each["path"])
        reader.feed((each.get("text") or json.dumps(each["json"])).encode())
        reader.finish()
        is_error = each["name"].startswith(("error", "full"))
        assert (reader.gave_up, bool(reader.fault)) == (False, is_error), each["name"]

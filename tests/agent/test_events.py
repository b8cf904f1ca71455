"""recorded.jsonl holds batches from vLLM 0.32.0, the last of them with LMCache 0.5.7."""

import base64
import json
from pathlib import Path

import pytest

from kvhome_workers.agent.events import Cleared, Removed, Stored, Tag, decode
from tests.agent.publisher import batch, removed, stored, tag

LINES = Path(__file__).with_name("recorded.jsonl").read_text().splitlines()
RECORDED = {entry["name"]: entry["batches"] for entry in map(json.loads, LINES)}


def recorded(name):
    return [event for text in RECORDED[name] for event in decode(base64.b64decode(text)).events]


def test_recorded_stores_form_a_chain():
    [root], [child] = recorded("stored_root"), recorded("stored_with_parent")
    assert (len(root.hashes), root.parent, root.block_tokens) == (3, None, 32)
    assert (child.parent, child.group, child.kind) == (root.hashes[-1], 0, "full_attention")


def test_recorded_eviction_takes_a_chain_from_its_end():
    [child], gone = recorded("stored_with_parent"), recorded("removed_by_eviction")[:2]
    assert gone == [Removed([name], 0) for name in reversed(child.hashes)]


def test_recorded_clear_comes_before_the_next_store():
    assert list(map(type, recorded("first_after_clear"))) == [Cleared, Stored]


def test_pools_chunks_in_the_same_stream_are_left_out():
    assert [event.block_tokens for event in recorded("driven_cold")] == [32, 32]


def test_only_the_routers_tag_ties_blocks_to_a_session():
    assert recorded("session_id")[0].tag is None
    assert decode(batch(stored([1], None, tag(10, 3, 11)))).events[0].tag == Tag(10, 11, 3)
    assert decode(batch(stored([1], None, tag(10, 2**32)))).events[0].tag is None


@pytest.mark.parametrize("name", [-5, 2**64 - 1, b"\x01" * 32])
@pytest.mark.parametrize("tail", [[], ["GPU"], ["GPU", "adapter", None, 0]])
def test_arrays_of_older_releases_read_like_maps(name, tail):
    arrays = ["BlockStored", [name], 9, [7] * 16, 16, None, *tail], ["BlockRemoved", [name]]
    assert decode(batch(*arrays)).events == decode(batch(stored([name], 9), removed([name]))).events
    assert isinstance(decode(batch(["AllBlocksCleared"])).events[0], Cleared)


@pytest.mark.parametrize(
    "event",
    [
        stored([1], medium="CPU_PINNED"),
        removed([1], medium="DISK"),
        stored([1], medium=None, ownership="a-storage-backend"),
        ["BlockRemoved", [1], "CPU"],
        {"type": "SomethingNew"},
    ],
)
def test_other_tiers_and_unknown_kinds_are_left_out(event):
    assert decode(batch(event)).events == []


@pytest.mark.parametrize(
    "payload", [b"", b"words", batch([]), batch(stored(["words"])), batch({})], ids=range(5)
)
def test_what_is_not_a_batch_is_refused_without_being_quoted(payload):
    with pytest.raises(ValueError, match=r"^not a batch of KV events$"):
        decode(payload)

"""Arbitrary input for property tests, and a measure of the memory that reading it takes."""

import json
import tracemalloc
from contextlib import contextmanager

from hypothesis import strategies as st

ODD_VALUES = [0, -1, 2**32, 2**70, 10**400, 1e308, -1e308, "", "nan", "inf", "1e999", "\ud800"]
ODD_BYTES = [b"\0", b"\xff", b"\n", b"\\", b'"', b",", b"[" * 2000, b"]", b"}", b"1e999", b"NaN"]


def json_values(words):
    """Any JSON value, with `words` as its likeliest keys and strings."""
    text = st.sampled_from(words) | st.text(max_size=4)
    scalars = st.none() | st.booleans() | st.integers(0, 9) | st.sampled_from(ODD_VALUES) | text
    return st.recursive(
        scalars,
        lambda inner: st.lists(inner, max_size=4) | st.dictionaries(text, inner, max_size=4),
        max_leaves=8,
    )


@st.composite
def altered(draw, sample, values):
    """A copy of a valid sample with a few values set or removed, at any depth."""
    copy = json.loads(json.dumps(sample))
    for _ in range(draw(st.integers(0, 3))):
        if places := list(_places(copy)):
            parent, key = places[draw(st.integers(0, len(places) - 1))]
            if draw(st.integers(0, 4)):
                parent[key] = draw(values)
            else:
                del parent[key]
    return copy


def _places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


@st.composite
def damaged(draw, contents, pieces=ODD_BYTES):
    """Bytes from `contents`, often with some of them cut out or replaced."""
    data = draw(contents)
    for _ in range(draw(st.sampled_from([0, 0, 1, 3]))):
        start = draw(st.integers(0, len(data)))
        end = start + draw(st.sampled_from([0, 1, 5, len(data)]))
        data = data[:start] + draw(st.sampled_from(pieces) | st.binary(max_size=8)) + data[end:]
    return data


@contextmanager
def within_memory(most_bytes):
    """Fails if Python's allocations in the block ever add up to more."""
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] <= most_bytes
    finally:
        tracemalloc.stop()

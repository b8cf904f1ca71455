import os

import pytest

from kvhome.errors import UserError
from kvhome.plumbing.yaml_file import load_yaml
from tests.support.arbitrary import within_memory

BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12))


def loaded(tmp_path, text):
    (path := tmp_path / "f.yaml").write_text(text)
    return load_yaml(path)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('a: b\nc: "\\Uabcdef12"', ":2: .*out of range"),
        ('a: "\\U00110000"', ":1: .*out of range"),
        ("%YAML 1." + "1" * 5000, ":1: .*out of range"),
        ('a: "\\ud800"', ":1: .*surrogate"),
        ('a: "x\\0"', ":1: .*NUL"),
        ("a: x\0", "control character"),
        ("a: " + "[" * 600 + "]" * 600, ":1: .*nested more than 20"),
        ("- " * 600, ":1: .*nested more than 20"),
        (BOMB, ":6: .*100,000 keys and values"),
        ("a: &a [*a]", ":1: .*alias is inside"),
        ("? [a]\n: b", ":1: .*key is a list"),
        ("a: " + "x" * 5000, ":1: .*4,096 characters"),
        ("a: b\nc:d\n\ne: f", ":2: .*expected ':'"),
    ],
    ids=lambda text: ascii(text[:20]),
)
def test_a_bad_file_is_refused_with_its_line_and_cause(tmp_path, text, cause):
    with within_memory(2 * 2**20), pytest.raises(UserError, match=cause):
        loaded(tmp_path, text)


@pytest.mark.parametrize("space", ["\N{NO-BREAK SPACE}", "\N{NARROW NO-BREAK SPACE}"])
def test_a_no_break_space_is_read_as_a_space(tmp_path, space):
    text = "a: b\nc :\n  - d\n  - e \nf: [g, h]\n".replace(" ", space)
    assert loaded(tmp_path, text) == {"a": "b", "c": ["d", "e"], "f": ["g", "h"]}


def test_an_alias_stands_for_its_anchor(tmp_path):
    assert loaded(tmp_path, "a: &x {b: c}\nd: *x") == {"a": {"b": "c"}, "d": {"b": "c"}}


def test_a_huge_file_a_pipe_and_a_folder_are_refused_unread(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(2**28)
    for name, cause in [("huge", "larger than 1 MiB"), ("pipe", "regular"), (".", "regular")]:
        with within_memory(2 * 2**20), pytest.raises(UserError, match=cause):
            load_yaml(tmp_path / name)

"""`kvhome explain`, and the files that people give it."""

import gzip
import json

import pytest

from harness.processes import kvhome
from kvhome.cli.explain import explain
from kvhome.errors import UserError
from tests.insight.agent import Agent


def requests():
    agent = Agent()
    agent.system += "Café [b]\x1b[2J opens on Monday."
    agent.turns(2).system = agent.system.replace("Monday", "Friday")
    return agent.turns(1).sent


def lines(values, **spelling):
    return "".join(json.dumps(value, ensure_ascii=False, **spelling) + "\n" for value in values)


SENT = requests()
PLAIN = lines(SENT)
SHOUTED = {"X-Session-ID": ["s"], "Content-Length": 9, "Te": None}
FORMS = {
    "bare bodies": lines(each["body"] for each in SENT).encode(),
    "gzipped": gzip.compress(PLAIN.encode()),
    "from Windows": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "from PowerShell": PLAIN.encode("utf-16"),
    "no last newline": PLAIN.strip().encode(),
    "indented": lines(SENT, indent=2).encode(),
    "an array": json.dumps(SENT, indent=2).encode(),
    "bodies as strings": lines(e | {"body": json.dumps(e["body"])} for e in SENT).encode(),
    "whole URLs": lines(e | {"path": "http://h/x/chat/completions?a=b"} for e in SENT).encode(),
    "raw headers": lines(e | {"headers": SHOUTED} for e in SENT).encode(),
}


@pytest.fixture
def run(tmp_path, capsys):
    def run(content, **options):
        path = tmp_path / "log"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        explain(path, **options)
        return capsys.readouterr()

    return run


@pytest.mark.parametrize("form", FORMS)
def test_a_log_reads_the_same_however_it_was_saved(run, form):
    rows = [json.loads(line) for line in run(FORMS[form], json=True).out.splitlines()]
    labels = [(row["kind"], row["causes"]) for row in rows]
    assert labels == [("first", []), ("append", []), ("break", ["system"])]
    assert len({row["session"] for row in rows}) == 1


def test_lines_keep_their_numbers_past_blank_ones_and_other_routes(run):
    counting = SENT[0] | {"path": "/v1/messages/count_tokens"}
    printed = run("\n" + lines([{"path": "/v1/models"}, counting]) + PLAIN, json=True)
    assert [json.loads(line)["line"] for line in printed.out.splitlines()] == [4, 5, 6]
    assert "left out 2 for other routes, the first on line 2" in printed.err


def test_the_differing_text_is_shown_and_stays_text(run):
    printed = run(PLAIN).out
    assert "Line 3: The client changed the system prompt." in printed
    assert r"Café [b]\x1b[2J opens on Monday." in printed
    assert r"Café [b]\x1b[2J opens on Friday." in printed


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("", "holds no requests"),
        (PLAIN[:-50], "line 3: not JSON, or cut short"),
        (PLAIN + "7", "line 4: a request must be a JSON object"),
        (PLAIN + '{"a": 1}', "line 4: not a request"),
        (PLAIN + '{"messages": "hi"}', "line 4: .*messages"),
        (PLAIN + '{"prompt": [1.5]}', "line 4: .*token ids"),
        (PLAIN + "[" * 100_000, "line 4: not JSON"),
        (PLAIN.encode("cp1252"), "line 1: .*save the file as UTF-8"),
        (FORMS["gzipped"][:-30], "cannot read"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_bad_file_is_refused_with_the_line_and_the_cause(run, content, complaint):
    with pytest.raises(UserError, match=complaint):
        run(content)


async def test_fail_on_break_sets_the_exit_status(run, tmp_path):
    assert "0 breaks" in run(lines(SENT[:2]), fail_on_break=True).out
    (tmp_path / "broken").write_text(PLAIN)
    done = await kvhome("explain", tmp_path / "broken", "--fail-on-break")
    assert (done.returncode, done.stderr) == (1, "")
    assert "1 break," in done.stdout

"""`kvhome explain`, and the files that people give it."""

import gzip
import json
import re
from base64 import b64encode

import pytest

from harness.processes import kvhome
from kvhome.cli.explain import explain
from kvhome.errors import UserError
from kvhome.tools.explain.request_file import read_requests
from tests.insight.agent import Agent


def requests():
    agent = Agent()
    agent.system += "Café [b]\x1b[2J opens on Monday."
    agent.turns(2).system = agent.system.replace("Monday", "Friday")
    return agent.turns(1).sent


def lines(values, **spelling):
    return "".join(json.dumps(value, ensure_ascii=False, **spelling) + "\n" for value in values)


def at_url(sent):
    url = f"https://h{sent['path']}?key=sesame"
    return {"method": "POST", "url": url, "headers": sent["headers"], "body": sent["body"]}


def har(sent, encoding=None, step=1):
    def entry(second, each):
        text = json.dumps(each["body"])
        posted = {"text": b64encode(text.encode()).decode(), "encoding": encoding}
        request = {
            "url": at_url(each)["url"],
            "headers": [{"name": name, "value": value} for name, value in each["headers"].items()],
            "postData": posted if encoding else {"mimeType": "application/json", "text": text},
        }
        return {"startedDateTime": f"2026-03-01T09:00:{second:02}.000+01:00", "request": request}

    entries = [entry(*each) for each in enumerate(sent)][::step]
    return json.dumps({"log": {"version": "1.2", "entries": entries}}, indent=1)


SENT = requests()
PLAIN = lines(SENT)
SHOUTED = {"X-Session-ID": ["s"], "Content-Length": 9, "Te": None}
FORMS = {
    "bare bodies": lines(each["body"] for each in SENT).encode(),
    "gzipped": gzip.compress(PLAIN.encode(), mtime=0),
    "from Windows": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "from PowerShell": PLAIN.encode("utf-16"),
    "no last newline": PLAIN.strip().encode(),
    "indented": lines(SENT, indent=2).encode(),
    "an array": json.dumps(SENT, indent=2).encode(),
    "bodies as strings": lines(e | {"body": json.dumps(e["body"])} for e in SENT).encode(),
    "whole URLs": lines(e | {"path": "http://h/x/chat/completions?a=b"} for e in SENT).encode(),
    "claude-trace": lines({"request": at_url(e), "response": None} for e in SENT).encode(),
    "HAR": har(SENT).encode("utf-8-sig"),
    "HAR in base64": har(SENT, "base64").encode(),
    "HAR, newest first": har(SENT, step=-1).encode(),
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


def test_a_har_file_that_was_saved_without_bodies_says_so(run, capsys):
    with pytest.raises(UserError, match="holds no requests"):
        run(har(SENT).replace("postData", "_gone"))
    assert "left out 3 that were logged without their bodies" in capsys.readouterr().err


def test_the_routers_own_tag_names_one_session(run):
    tagged = (
        each | {"headers": {"x-session-id": f"{'a' * 16}-{turn // 3:016x}-{turn}"}}
        for turn, each in enumerate(SENT, 1)
    )
    assert "3 requests in 1 session: 1 break," in run(lines(tagged)).out


def test_the_differing_text_is_shown_and_stays_text(run):
    printed = run(PLAIN).out
    assert "Line 3: The client changed the system prompt." in printed
    assert r"Café [b]\x1b[2J opens on Monday." in printed
    assert r"Café [b]\x1b[2J opens on Friday." in printed


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("", "holds no requests"),
        ('{"log": {"entries": 7}}', "not a HAR file"),
        (PLAIN + "[" * 100_000, "line 4: not JSON"),
        (PLAIN.encode("cp1252"), "line 1: .*save the file as UTF-8"),
        ('{"log": {"entries": [{}]}}', "entry 1: a request must be"),
        ('{"parentUuid": null, "type": "user", "message": {}}', "transcript.*--listen"),
        ('{"type": "session_meta", "payload": {}}', "transcript.*--listen"),
        ('{"sessionId": "s", "messages": [{"type": "user"}]}', "transcript.*--listen"),
        ('{"info": {}, "messages": [{"parts": []}]}', "transcript.*--listen"),
        ('[{"role": "user", "content": "Hello."}]', "transcript.*--listen"),
        (FORMS["gzipped"][:-30], "cannot read"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_bad_file_is_refused_with_the_line_and_the_cause(run, content, complaint):
    with pytest.raises(UserError, match=complaint):
        run(content)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (PLAIN[:-50], "cut short or not JSON, the first on line 3"),
        (PLAIN + "7", "line 4: a request must be a JSON object"),
        (PLAIN + '{"a": 1}', "line 4: not a request"),
        (PLAIN + '{"messages": "hi"}', "line 4: .*messages"),
        (PLAIN + '{"prompt": [1.5]}', "line 4: .*token ids"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_bad_line_is_named_with_its_cause(tmp_path, capsys, content, complaint):
    (path := tmp_path / "requests").write_text(content)
    assert len(list(read_requests(path))) >= 2
    assert re.search(complaint, capsys.readouterr().err)


async def test_fail_on_break_sets_the_exit_status(run, tmp_path):
    assert "0 breaks" in run(lines(SENT[:2]), fail_on_break=True).out
    (tmp_path / "broken").write_text(PLAIN)
    done = await kvhome("explain", tmp_path / "broken", "--fail-on-break")
    assert (done.returncode, done.stderr) == (1, "")
    assert "1 break," in done.stdout

"""A capture that holds more than clean requests is read for those that it has."""

import base64
import gzip
import json

import pytest

from kvhome.errors import UserError
from kvhome.tools.explain.request_file import read_requests

BODY = {"model": "m", "messages": [{"role": "user", "content": "Hello"}]}
URL = "https://host.test/v1/messages"
GOOD = {"url": URL, "body": BODY}
GZIPPED = base64.b64encode(gzip.compress(json.dumps(BODY).encode(), mtime=0)).decode()
ODD_RECORDS = [
    {"url": URL, "postData": {"text": GZIPPED, "encoding": "base64"}},
    {"url": URL, "body": "\x1f\x8b\x08"},
    {"url": URL, "body": {"messages": 7}},
    {"url": URL, "headers": 7, "body": BODY},
    {"event": "heartbeat"},
    None,
]
ODD_LINES = [*map(json.dumps, ODD_RECORDS), json.dumps(GOOD)[:40], "Proxy started on port 8000"]


@pytest.mark.parametrize("place", [0, 1, 2])
@pytest.mark.parametrize("odd", ODD_LINES)
def test_an_odd_line_is_left_out_with_a_note(tmp_path, capsys, odd, place):
    lines = [json.dumps(GOOD)] * 2
    lines.insert(place, odd)
    (path := tmp_path / "capture").write_text("\n".join(lines))
    assert len(list(read_requests(path))) == 2
    note = capsys.readouterr().err
    assert "left out 1 " in note and f"line {place + 1}" in note


@pytest.mark.parametrize("odd", ODD_RECORDS)
def test_so_is_an_odd_entry_of_a_har_file(tmp_path, capsys, odd):
    entries = [{"request": each} for each in (GOOD, odd, GOOD)]
    (path := tmp_path / "capture.har").write_text(json.dumps({"log": {"entries": entries}}))
    assert len(list(read_requests(path))) == 2
    assert "entry 2" in capsys.readouterr().err


def test_an_array_that_is_cut_short_gives_its_whole_items(tmp_path, capsys):
    (path := tmp_path / "capture").write_text(json.dumps([GOOD] * 3)[:-20])
    assert len(list(read_requests(path))) == 2
    assert "cut short" in capsys.readouterr().err


@pytest.mark.parametrize("odd", ODD_LINES)
def test_a_file_with_nothing_else_is_refused(tmp_path, odd):
    (path := tmp_path / "capture").write_text(odd)
    with pytest.raises(UserError, match="line 1"):
        list(read_requests(path))

"""Reads a file of JSON values, as people have it: one a line, indented, or in an array."""

import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from kvhome.errors import UserError

STANDARD_INPUT = Path("-")
_SPACE = re.compile(r"[\s\ufeff]*")


class Line(NamedTuple):
    number: int
    value: Any


def text_lines(path: Path) -> Iterator[str]:
    """Gzipped or not, in any encoding that JSON allows."""
    try:
        with ExitStack() as stack:
            file: Any = (
                sys.stdin.buffer if path == STANDARD_INPUT else stack.enter_context(path.open("rb"))
            )
            if file.peek(2).startswith(b"\x1f\x8b"):
                file = gzip.GzipFile(fileobj=file)
            encoding = json.detect_encoding(file.peek(4))
            yield from stack.enter_context(io.TextIOWrapper(file, encoding, "surrogateescape"))
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise UserError(
            f"cannot read {path}: {getattr(error, 'strerror', None) or error}"
        ) from None


def json_values(path: Path) -> Iterator[Line]:
    """Each with the line on which it starts. Those of an array are numbered by their place."""
    lines = enumerate(text_lines(path), 1)
    for number, line in lines:
        if _SPACE.fullmatch(line):
            continue
        try:
            value = json.loads(line.lstrip("\ufeff"))
        except (ValueError, RecursionError):
            yield from _spanning(path, number, line + "".join(rest for _, rest in lines))
        else:
            yield from _spread(number, value)


def _spanning(path: Path, number: int, text: str) -> Iterator[Line]:
    decoder, end, counted = json.JSONDecoder(), 0, 0
    while (space := _SPACE.match(text, end)) and (start := space.end()) < len(text):
        number, counted = number + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            fault = getattr(error, "msg", "too large or too deep").removesuffix(" at")
            raise UserError(f"{path}, line {number}: not JSON, or cut short ({fault})") from None
        yield from _spread(number, value)


def _spread(number: int, value: Any) -> Iterator[Line]:
    if isinstance(value, list):
        yield from (Line(place, each) for place, each in enumerate(value, 1))
    else:
        yield Line(number, value)

"""Finds a trace's files and reads them a document at a time, in whichever format they have."""

import gzip
import json
import lzma
import re
import tarfile
import zlib
from collections.abc import Iterator
from io import BufferedReader
from itertools import chain
from pathlib import Path, PurePath
from typing import IO, cast

import msgspec
from xxhash import xxh64_intdigest

from kvhome.errors import UserError
from kvhome_loadtest.traces import claude_code, mooncake
from kvhome_loadtest.workloads.session import Session

SUFFIXES = (".json", ".jsonl", ".json.gz", ".jsonl.gz")
ARCHIVE_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.xz")
GZIP_MARK = b"\x1f\x8b"  # browsers unpack some downloads, and keep their names
BYTE_ORDER_MARK = b"\xef\xbb\xbf"


def read_trace(path: Path) -> Iterator[Session]:
    """The sessions of a file, a folder or a tar archive. A broken one raises `UserError`."""
    found, name, end_seconds = False, str(path), 0.0
    try:
        for number, (name, file) in enumerate(_files(path)):
            arrivals = mooncake.Arrivals(_scope(str(number)), end_seconds)
            for session in _sessions(name, number, file, arrivals):
                found = True
                yield session
            end_seconds = arrivals.latest_seconds  # timed files play one after another
    except (OSError, EOFError, zlib.error, lzma.LZMAError, tarfile.TarError) as error:
        cause = getattr(error, "strerror", None) or str(error).splitlines()[0]
        name = getattr(error, "filename", None) or name
        raise UserError(f"cannot read {name}: {cause}") from None
    if not found:
        raise UserError(f"{path} holds no requests; a trace's files end in {', '.join(SUFFIXES)}")


def _files(path: Path) -> Iterator[tuple[str, IO[bytes]]]:
    if path.is_dir():
        for child in sorted(path.rglob("*")):
            if child.is_file() and _is_trace(child):
                yield from _files(child)
    elif path.name.lower().endswith(ARCHIVE_SUFFIXES):
        with tarfile.open(path) as archive:
            for member in archive:
                if _is_trace(PurePath(member.name)) and (file := archive.extractfile(member)):
                    yield f"{path}/{member.name}", file
    else:
        with path.open("rb") as file:
            yield str(path), file


def _is_trace(path: PurePath) -> bool:
    return path.name.lower().endswith(SUFFIXES) and not path.name.startswith(".")


def _sessions(
    name: str, file_number: int, file: IO[bytes], arrivals: mooncake.Arrivals
) -> Iterator[Session]:
    gzipped = cast(BufferedReader, file).peek(2).startswith(GZIP_MARK)
    lines = gzip.GzipFile(fileobj=file) if gzipped else file
    for line_number, document in _documents(name, enumerate(lines, 1)):
        label = f"trace-{file_number}-{line_number}"
        if isinstance(document, list):
            raise UserError(f"{name}, line {line_number}: a JSON array; give each item a line")
        try:
            if isinstance(document, dict) and "requests" in document:
                recording = msgspec.convert(document, claude_code.Recording, strict=False)
                yield claude_code.session(label, _scope(label), recording)
            else:
                request = msgspec.convert(document, mooncake.Request, strict=False)
                yield arrivals.session(label, request)
        except ValueError as error:
            raise UserError(f"{name}, line {line_number}: {error}") from None


def _documents(name: str, lines: Iterator[tuple[int, bytes]]) -> Iterator[tuple[int, object]]:
    """One document a line, unless the first is indented over the whole file."""
    first = True
    for number, line in lines:
        text = line.removeprefix(BYTE_ORDER_MARK).strip()
        if not text:
            continue
        if first and not text.endswith(b"}") and (text == b"{" or b'"timestamp"' not in text):
            text = b"".join(chain([text, b"\n"], (rest for _, rest in lines)))
        first = False
        try:
            yield number, msgspec.json.decode(text)
        except (ValueError, RecursionError):
            raise _syntax_error(name, number, text) from None


def _syntax_error(name: str, line_number: int, text: bytes) -> UserError:
    cause = "not plain JSON in UTF-8"
    if found := re.search(rb"[:,[]\s*(NaN|-?Infinity)", text):
        cause = f"{found[1].decode()} is not a number that JSON allows"
        line_number += text.count(b"\n", 0, found.end())
        return UserError(f"{name}, line {line_number}: {cause}")
    try:
        json.loads(text.decode().rstrip())  # slower, but it knows the line and the column
    except json.JSONDecodeError as error:
        line_number += error.lineno - 1
        cause = f"not JSON at column {error.colno} ({error.msg})"
    except (ValueError, RecursionError):
        pass
    return UserError(f"{name}, line {line_number}: {cause}")


def _scope(label: str) -> int:
    return xxh64_intdigest(label.encode()) >> 2

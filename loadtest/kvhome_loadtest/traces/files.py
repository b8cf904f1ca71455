"""Finds a trace's files and reads them a document at a time, in whichever format they have."""

import lzma
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import IO

import msgspec
from xxhash import xxh64_intdigest

from kvhome.errors import UserError
from kvhome.plumbing.json_file import records_in
from kvhome_loadtest.traces import claude_code, mooncake
from kvhome_loadtest.workloads.session import Session

SUFFIXES = (".json", ".jsonl", ".json.gz", ".jsonl.gz")
ARCHIVE_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.xz")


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
    for number, where, document, _ in records_in(file, name):
        label = f"trace-{file_number}-{number}"
        try:
            if isinstance(document, dict) and "requests" in document:
                recording = msgspec.convert(document, claude_code.Recording, strict=False)
                yield claude_code.session(label, _scope(label), recording)
            else:
                request = msgspec.convert(document, mooncake.Request, strict=False)
                yield arrivals.session(label, request)
        except ValueError as error:
            raise UserError(f"{where}: {error}") from None
        except RecursionError:
            raise UserError(f"{where}: its sub-agents are nested too deeply") from None


def _scope(label: str) -> int:
    return xxh64_intdigest(label.encode()) >> 2

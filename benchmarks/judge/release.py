"""The last release's router, which today's simulation plays as one of the contenders."""

import io
import subprocess
import sys
import tarfile
import tempfile
from importlib import import_module
from pathlib import Path

from msgspec import defstruct

RELEASE = "e262026"
# Each module that the simulation imports and the release lacks, with the one that stood for it.
FORMER_MODULES = {
    "kvhome.scheduling.tenant": "kvhome.scheduling.request",
}


def unpack(repository: Path, folder: Path) -> Path:
    """Gives the folder to put on the path."""
    router = folder / RELEASE
    if not router.exists():
        command = ["git", "-C", str(repository), "archive", RELEASE, "router"]
        archive = subprocess.run(command, capture_output=True, check=False)
        if archive.returncode:
            why = archive.stderr.decode().strip()
            raise SystemExit(f"the judge needs the commit {RELEASE} in this clone: {why}")
        with (
            tempfile.TemporaryDirectory(dir=folder) as unpacked,
            tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files,
        ):
            files.extractall(unpacked, filter="data")
            Path(unpacked, "router").rename(router)
    return router


def adapt() -> None:
    """Gives the release's router the names and signatures that today's simulation uses."""
    for name, former in FORMER_MODULES.items():
        sys.modules[name] = import_module(former)
    parsed = vars(import_module("kvhome.prompt.parsed"))
    optional_salt = ("cache_salt", object, None)
    parsed["ParsedRequest"] = defstruct("Parsed", [optional_salt], bases=(parsed["ParsedRequest"],))

"""Programs for tests and benchmarks, from PATH or else installed from conda-forge under .cache/."""

import asyncio
import shutil
import sys
from pathlib import Path

import rattler

ROOT = Path(__file__).parents[1]
PROGRAMS = ROOT / ".cache" / "programs"


def program(name, package=None):
    """The path of a program. It is installed if missing, so that no test has to skip."""
    package = package or name
    installed = PROGRAMS / package / "bin" / name
    if found := shutil.which(name):
        return found
    if not installed.exists():
        asyncio.run(_install(package))
    return str(installed)


async def _install(package):
    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], [package], virtual_packages=machine)
    await rattler.install(records, PROGRAMS / package, show_progress=False)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(program(*name.split(":")))

"""Programs for tests and benchmarks, from PATH or else installed from conda-forge under .cache/."""

import asyncio
import multiprocessing
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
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
        install_package(package, PROGRAMS / package)
    return str(installed)


def install_package(spec, prefix):
    """In a process that ends without Python's shutdown, which rattler's threads can crash."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as child:
        child.submit(_install, spec, prefix).result()


def _install(spec, prefix):
    machine = rattler.VirtualPackage.detect()
    records = asyncio.run(rattler.solve(["conda-forge"], [spec], virtual_packages=machine))
    asyncio.run(rattler.install(records, prefix, show_progress=False))


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(program(*name.split(":")))

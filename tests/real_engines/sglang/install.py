"""Installs SGLang under .cache/, with a Python of its own. It serves the model that vLLM does."""

import asyncio
import hashlib
import shutil
import sys
from pathlib import Path

import rattler

from harness.engines.install import CACHE, run
from harness.programs import program

PREFIX = CACHE / "sglang"
PYTHON = PREFIX / "bin" / "python"
CONSTRAINTS = Path(__file__).with_name("constraints.txt")
STAMP = PREFIX / "installed"


def recipe_digest():
    return hashlib.sha256(CONSTRAINTS.read_bytes() + Path(__file__).read_bytes()).hexdigest()


def is_installed():
    return STAMP.exists() and STAMP.read_text() == recipe_digest()


def mooncake_libraries():
    """Mooncake, which carries KV from prefill to decode, links to libibverbs even over TCP."""
    return Path(program("ibv_devices", "rdma-core")).parents[1] / "lib"


async def install_python():
    """The pinned wheels are for Python 3.12, whichever version runs the tests."""
    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], ["python 3.12.*"], virtual_packages=machine)
    await rattler.install(records, PREFIX, show_progress=False)


def install_packages():
    """Exactly the listed ones, because SGLang's own requirements include many that need a GPU."""
    uv = sys.executable, "-m", "uv", "pip", "install", "--quiet"
    run(*uv, f"--python={PYTHON}", "--no-deps", f"--requirement={CONSTRAINTS}")


if __name__ == "__main__" and not is_installed():
    print(f"Installing SGLang in {PREFIX} (about 7 GB)", flush=True)
    shutil.rmtree(PREFIX, ignore_errors=True)
    asyncio.run(install_python())
    install_packages()
    mooncake_libraries()  # Now, since the tests run where there is no network.
    STAMP.write_text(recipe_digest())

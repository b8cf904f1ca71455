"""Installs SGLang under .cache/, with a Python of its own. It serves the model that vLLM does."""

import hashlib
import shutil
import sys
from pathlib import Path

from harness.engines.install import CACHE, run
from harness.programs import install_package, program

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


def install_packages():
    """Exactly the listed ones, because SGLang's own requirements include many that need a GPU."""
    uv = sys.executable, "-m", "uv", "pip", "install", "--quiet"
    run(*uv, f"--python={PYTHON}", "--no-deps", f"--requirement={CONSTRAINTS}")


if __name__ == "__main__" and not is_installed():
    print(f"Installing SGLang in {PREFIX} (about 7 GB)", flush=True)
    shutil.rmtree(PREFIX, ignore_errors=True)
    install_package("python 3.12.*", PREFIX)  # which the pinned wheels are for
    install_packages()
    mooncake_libraries()  # Now, since the tests run where there is no network.
    STAMP.write_text(recipe_digest())

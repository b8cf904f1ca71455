"""Installs the client libraries under .cache/. The Vercel AI SDK needs Node.js and npm."""

import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
CACHE = HERE.parents[1] / ".cache" / "clients"
PYTHON = CACHE / "python" / "bin" / "python"
NODE_FOLDER = CACHE / "node"

if __name__ == "__main__":
    uv = sys.executable, "-m", "uv", "--quiet"
    subprocess.run([*uv, "venv", "--allow-existing", PYTHON.parents[1]], check=True)
    subprocess.run([*uv, "pip", "sync", f"--python={PYTHON}", HERE / "constraints.txt"], check=True)
    NODE_FOLDER.mkdir(exist_ok=True)
    for name in ("package.json", "ask.mjs"):
        shutil.copy(HERE / name, NODE_FOLDER)
    subprocess.run(["npm", "install", "--silent", "--no-audit"], cwd=NODE_FOLDER, check=True)

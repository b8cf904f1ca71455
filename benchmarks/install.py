"""Other people's programs, pinned, each in a virtual environment of its own under .cache/."""

import subprocess
import sys
from functools import cache
from pathlib import Path

CONSTRAINTS = Path(__file__).parent / "constraints"
CACHE = Path(__file__).parents[1] / ".cache" / "benchmarks"


@cache
def installed(package: str) -> Path:
    """The folder of the package's commands. It is installed if missing or pinned anew."""
    home, pins = CACHE / package, CONSTRAINTS / f"{package}.txt"
    stamp = home / "installed"
    if not stamp.exists() or stamp.read_text() != pins.read_text():
        print(f"Installing {package} in {home}", file=sys.stderr)
        _uv("venv", "--clear", "--python", sys.executable, home)
        _uv("pip", "install", "--compile-bytecode", "--python", home, "-c", pins, package)
        stamp.write_text(pins.read_text())
    return home / "bin"


def version(package: str) -> str:
    lines = (CONSTRAINTS / f"{package}.txt").read_text().splitlines()
    return dict(line.split("==") for line in lines if "==" in line)[package]


def _uv(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *arguments], check=True)


if __name__ == "__main__":
    for each in sorted(CONSTRAINTS.glob("*.txt")):
        print(installed(each.stem))

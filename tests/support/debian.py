"""etcd 3.5.30 or later, unpacked under .cache/. conda-forge has only 3.4, and no promtool.

Both come from a later Debian release, through the mirror that this machine's apt already uses.
apt checks the signatures, and keeps its lists in a folder of ours, so the system is left alone.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from harness.programs import PROGRAMS

# The first Debian release whose etcd shows its status to the root role alone.
SUITE = "forky"
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def install(name="etcd", package="etcd-server"):
    """Returns the folder that holds the program."""
    installed = PROGRAMS / f"{name}-{SUITE}"
    if not installed.exists():
        PROGRAMS.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=PROGRAMS) as folder:
            _unpack(package, Path(folder)).rename(installed)
    return installed / "usr" / "bin"


def _unpack(package, folder):
    (folder / "lists" / "partial").mkdir(parents=True)
    (folder / "sources.list").write_text(
        f"deb [signed-by={KEYRING}] {_mirror(package)} {SUITE} main\n"
    )
    options = [
        f"-oDir::Etc::SourceList={folder / 'sources.list'}",
        "-oDir::Etc::SourceParts=-",
        f"-oDir::State::Lists={folder / 'lists'}",
        f"-oDir::Cache={folder}",
    ]
    for command in (["update", "--error-on=any"], ["download", f"{package}/{SUITE}"]):
        subprocess.run(["apt-get", *options, *command], cwd=folder, stdout=sys.stderr, check=True)
    subprocess.run(["dpkg", "-x", *folder.glob("*.deb"), folder / "unpacked"], check=True)
    return folder / "unpacked"


def _mirror(package):
    """This works before the machine's first `apt-get update`, too."""
    command = ["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"]
    for uri in subprocess.check_output(command, text=True).split():
        if uri.rstrip("/").endswith("/debian"):
            return uri
    sys.exit(f"apt has no Debian mirror. Put a recent {package} on PATH, and run pytest directly.")


if __name__ == "__main__":
    print(install(*sys.argv[1:]))

"""etcd 3.5.30 or later, unpacked under .cache/. conda-forge has only 3.4.

It comes from a later Debian release, through the mirror that this machine's apt already uses.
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
INSTALLED = PROGRAMS / f"etcd-{SUITE}"


def install():
    """Returns the folder that holds `etcd`."""
    if not INSTALLED.exists():
        PROGRAMS.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=PROGRAMS) as folder:
            _unpack(Path(folder)).rename(INSTALLED)
    return INSTALLED / "usr" / "bin"


def _unpack(folder):
    (folder / "lists" / "partial").mkdir(parents=True)
    (folder / "sources.list").write_text(f"deb [signed-by={KEYRING}] {_mirror()} {SUITE} main\n")
    options = [
        f"-oDir::Etc::SourceList={folder / 'sources.list'}",
        "-oDir::Etc::SourceParts=-",
        f"-oDir::State::Lists={folder / 'lists'}",
        f"-oDir::Cache={folder}",
    ]
    for command in (["update", "--error-on=any"], ["download", f"etcd-server/{SUITE}"]):
        subprocess.run(["apt-get", *options, *command], cwd=folder, stdout=sys.stderr, check=True)
    subprocess.run(["dpkg", "-x", *folder.glob("*.deb"), folder / "unpacked"], check=True)
    return folder / "unpacked"


def _mirror():
    """This works before the machine's first `apt-get update`, too."""
    command = ["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"]
    for uri in subprocess.check_output(command, text=True).split():
        if uri.rstrip("/").endswith("/debian"):
            return uri
    sys.exit("apt has no Debian mirror. Put etcd 3.5.30 on PATH, and run the target's pytest line.")


if __name__ == "__main__":
    print(install())
